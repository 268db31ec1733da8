"""Every fused producer compiles for NVIDIA and AMD cards, and only once per token bucket. No GPU is needed.

The work happens in a child process, this file run as a script, because the interpreter must be off.
"""

import json
import re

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
        kernels.add_rms_quant(x, x, weight, 1e-6, keep=True)
    kernels.silu_mul_quant(x, group_size=group_size)
    kernels.gdn_norm_quant(x, x, weight[: 96 if group_size else 128], 1e-6, group_size=group_size)
    kernels.gate_mul_quant(x, heads, group_size=group_size)


def report():
    import torch

    from radiance_kernels import TOKEN_BUCKETS, unsupported_reason
    from radiance_kernels.common import launch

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
    for name, mode in ("released first", launch.RELEASE_FIRST), ("waited first", launch.WAIT_FIRST):
        binaries = compile_instead_of_launching("sm_90", mode)
        call_each_kernel(1, torch.bfloat16, None)
        results[name] = [re.findall(r"griddepcontrol\.(\w+)", binary.asm["ptx"]) for binary in binaries]
    results["cuda_initialised"] = torch.cuda.is_initialized()
    return results


@pytest.fixture(scope="module")
def results(run_script):
    return run_script(__file__)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.cross_compile
def test_each_kernel_compiles(results, target):
    names, sizes = zip(*results[target], strict=True)
    assert names == ("_add_rms_quant", "_silu_mul_quant", "_gdn_norm_quant", "_gate_mul_quant") * 2
    assert all(sizes)


@pytest.mark.cross_compile
def test_token_buckets_cover_every_token_count(results):
    assert results["compiled_after_warm_up"] == []


@pytest.mark.cross_compile
def test_the_order_of_waiting_and_releasing(results):
    assert results["released first"] == [["launch_dependents", "wait"]] * 4
    assert results["waited first"] == [["wait", "launch_dependents"]] * 4


@pytest.mark.parametrize("inductor_pdl", [False, True])
def test_with_inductors_dependent_launch_the_producers_wait_first(monkeypatch, inductor_pdl):
    import torch
    from torch._inductor import config

    from radiance_kernels.common import launch

    monkeypatch.setattr(launch, "unsupported_reason", lambda device, fp8: None)
    monkeypatch.setattr(launch, "interpreting", lambda: False)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    with config.patch("triton.enable_pdl", inductor_pdl):
        mode = launch.target_of.__wrapped__(torch.device("cuda")).pdl
    assert mode == (launch.WAIT_FIRST if inductor_pdl else launch.RELEASE_FIRST)


def test_import_leaves_cuda_alone(results):
    assert not results["cuda_initialised"]


def test_a_cpu_needs_the_interpreter(results):
    assert "TRITON_INTERPRET" in results["cpu_reason"]


if __name__ == "__main__":
    print(json.dumps(report()))
