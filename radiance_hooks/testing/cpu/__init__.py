"""A vLLM platform under which the CUDA wheel runs its Triton kernels, and ours, in the interpreter."""
