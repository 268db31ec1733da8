"""The loading kernels compile for NVIDIA and AMD cards. No GPU is needed.

The work happens in a child process, this file run as a script, because the interpreter must be off.
"""

import json
import os

import pytest


def report():
    import torch
    from cross_compile import TARGETS, compile_instead_of_launching

    from radiance_kernels.loading import csf, nvfp4

    fixed, patches = torch.zeros(2, 40, 1296, dtype=torch.uint8), torch.zeros(3, dtype=torch.int64)
    table = fixed[0], fixed[0, :, :162].view(torch.float8_e4m3fn), torch.ones(1)
    on_cpu = nvfp4.nvfp4_dequant(*table), csf.csf_decode(fixed[0], torch.zeros(0, dtype=torch.uint32))
    results = {"cpu": [list(tensor.shape) for tensor in on_cpu]}
    nvfp4.interpreting = lambda: True  # so that CPU tensors reach the launch
    for target in TARGETS:
        binaries = compile_instead_of_launching(target)
        csf.csf_decode_batch(fixed, patches, 160)
        csf.csf_decode_batch(fixed, patches[:0], 637, 1)
        csf.csf32_decode_batch(fixed[:, 0, :32], fixed[:, 0, :688], patches[:0])
        nvfp4.nvfp4_dequant(*table)
        results[target] = [[b.name, len(b.kernel), b.metadata.shared] for b in binaries]
    return results


@pytest.mark.cross_compile
def test_kernels_compile_and_the_twins_serve_a_plain_cpu(run_script):
    environment = os.environ | {"TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": ""}
    results = run_script(__file__, environment=environment)
    assert results.pop("cpu") == [[40, 2592], [640, 160]]
    assert list(results) == ["sm_90", "sm_120", "gfx1201"]
    for binaries in results.values():
        names = [name for name, size, _ in binaries if size]
        assert names == [
            "_slabs_kernel",
            "_patch_kernel",
            "_slabs_kernel",
            "_bands_kernel",
            "_dequant_kernel",
        ]
        assert binaries[-1][2] == 0, "the PLE kernel passes its values through shared memory"


if __name__ == "__main__":
    print(json.dumps(report()))
