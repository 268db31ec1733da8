"""A vLLM platform under which the CUDA wheel runs its Triton kernels, and ours, in the interpreter.

It imports `radiance_kernels` only inside functions, so that a test can serve with kernels that do not import.
"""
