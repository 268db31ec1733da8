"""Every fused producer compiles for NVIDIA and AMD cards, and only once per token bucket. No GPU is needed.

The work happens in a child process, this file run as a script, because the interpreter must be off.
"""

import json

import pytest
from cross_compile import TARGETS, compile_instead_of_launching


def call_each_kernel(tokens, dtype, group_size):
    import torch

    import radiance_kernels as kernels

    x, weight = torch.empty(tokens, 2304, dtype=dtype), torch.empty(2304, dtype=dtype)
    heads = torch.empty(tokens, 18, 256, dtype=dtype)[:, :, 128:]
    if group_size:
        kernels.add_rms_quant(x, None, weight, 1e-6, group_size=group_size)
    else:
        kernels.add_rms_quant_y(x, x, weight, 1e-6)
    kernels.silu_mul_quant(x, group_size=group_size)
    kernels.gdn_norm_quant(x, x, weight[: 96 if group_size else 128], 1e-6, group_size=group_size)
    kernels.gate_mul_quant(x, heads, group_size=group_size)


def report():
    import torch

    from radiance_kernels import TOKEN_BUCKETS, unsupported_reason

    results = {"cpu_reason": unsupported_reason("cpu")}
    for target in TARGETS:
        binaries = compile_instead_of_launching(target)
        call_each_kernel(1, torch.bfloat16, None)
        call_each_kernel(TOKEN_BUCKETS[-1], torch.float16, 128)
        kind = "hsaco" if target.startswith("gfx") else "cubin"
        results[target] = [[binary.name, len(binary.asm[kind])] for binary in binaries]

    binaries = compile_instead_of_launching("sm_90")
    for tokens in TOKEN_BUCKETS:
        call_each_kernel(tokens, torch.bfloat16, None)
    warm = {binary.hash for binary in binaries}
    for tokens in [*range(1, 300), 1024, 4097]:
        call_each_kernel(tokens, torch.bfloat16, None)
    results["compiled_after_warm_up"] = [binary.name for binary in binaries if binary.hash not in warm]
    results["cuda_initialised"] = torch.cuda.is_initialized()
    return results


@pytest.fixture(scope="module")
def results(run_script):
    return run_script(__file__)


@pytest.mark.parametrize("target", TARGETS)
def test_each_kernel_compiles(results, target):
    names, sizes = zip(*results[target], strict=True)
    assert names == ("_add_rms_quant", "_silu_mul_quant", "_gdn_norm_quant", "_gate_mul_quant") * 2
    assert all(sizes)


def test_token_buckets_cover_every_token_count(results):
    assert results["compiled_after_warm_up"] == []


def test_import_leaves_cuda_alone(results):
    assert not results["cuda_initialised"]


def test_a_cpu_needs_the_interpreter(results):
    assert "TRITON_INTERPRET" in results["cpu_reason"]


if __name__ == "__main__":
    print(json.dumps(report()))
