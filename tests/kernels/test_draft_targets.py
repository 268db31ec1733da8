"""The draft head's kernels compile for NVIDIA and AMD cards, and fit them. No GPU is needed.

The work happens in a child process, this file run as a script, because the interpreter must be off.
"""

import json
import os
import re
import sys

import pytest
import triton
from cross_compile import SHARED_BYTES, compile_instead_of_launching


def report(target, batches):
    import torch

    import radiance_kernels as kernels
    from radiance_kernels.draft import coarse_pass

    binaries = compile_instead_of_launching(target)
    coarse_pass.uses_ptx = lambda: target.startswith("sm_")
    codes, rows = torch.empty(10, 3888, 128, dtype=torch.int8), torch.empty(1, 3888, dtype=torch.int32)
    for tokens in batches:
        x = torch.empty(tokens, 5120, dtype=torch.bfloat16)
        coarse = kernels.coarse_scores(x, codes, torch.empty(3888), 2, x.new_empty(3888, 16))
        scores, ids = kernels.rescore(x, coarse, x, rows, rows)
        kernels.rescore(x, coarse, x.to(torch.int8), rows, rows, torch.empty(tokens))
        kernels.top_candidates(scores, ids, 16)
        kernels.spread_candidates(scores, ids, 3888, x.dtype)
    distinct = {binary.hash: binary for binary in binaries}.values()
    return [[b.name, b.metadata.shared, b.asm.get("ptx") or b.asm["amdgcn"]] for b in distinct]


@pytest.mark.parametrize(
    ("target", "batches", "variants"),
    [
        ("sm_90", [1, 3, 8], 1),
        *(
            pytest.param(name, [1, 9, 16, 17, 32, 33, 64, 256], 4, marks=pytest.mark.matrix)
            for name in SHARED_BYTES
            if name.startswith("sm_")
        ),
        pytest.param("gfx1201", [1, 9, 17, 256], 3, marks=pytest.mark.matrix),
    ],
)
@pytest.mark.cross_compile
def test_kernels_compile_once_for_each_tile(target, batches, variants, run_script):
    environment = os.environ | {"TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": ""}
    binaries = run_script(__file__, target, json.dumps(batches), environment=environment)
    names, shared, code = zip(*binaries, strict=True)
    once = ["_to_int8", "_rescore", "_rescore", "_top_candidates", "_spread_candidates"]
    assert sorted(names) == sorted(once + ["_coarse_scores"] * variants)
    assert max(shared) <= SHARED_BYTES[target]
    for text in (text for name, text in zip(names, code, strict=True) if name == "_coarse_scores"):
        if target == "gfx1201":
            assert "v_wmma_i32" in text and ".vgpr_spill_count: 0" in text
        else:  # integer tensor cores, 16-byte loads, and no weight handled by itself
            integers, floats = instructions_for(target)
            assert integers in text and "cp.async.cg" in text and "ld.shared.b8" not in text
            assert re.search(floats, text)  # the leading columns use the tensor cores too


def instructions_for(target):
    """Before 3.8, Triton reaches sm_100's tensor cores through `mma.sync` for integers and for the smallest tile."""
    if target != "sm_100":
        return ".s8.s8", r"\.f32\.bf16\.bf16"
    if triton.__version__.startswith(("3.6.", "3.7.")):
        return ".s8.s8", r"\.kind::f16|\.f32\.bf16\.bf16"
    return ".kind::i8", r"\.kind::f16"


if __name__ == "__main__":
    print(json.dumps(report(sys.argv[1], json.loads(sys.argv[2]))))
