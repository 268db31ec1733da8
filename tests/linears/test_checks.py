"""The check at load passes each right GEMM and fails each wrong one. The table of decisions shows what follows."""

import pytest
import torch
import triton

from radiance_hooks import KernelError
from radiance_hooks.linears.block_fp8 import BesideCutlass
from radiance_hooks.linears.fp8 import Fp8Gemm
from radiance_hooks.linears.mxfp4 import Mxfp4Gemm
from radiance_hooks.testing.quantise import quantise_block_fp8, quantise_fp8, quantise_mxfp4
from radiance_hooks.toolkit import checks
from radiance_kernels.formats import mxfp4
from radiance_kernels.gemm.bound import BoundGemm

ROWS, DEPTH = 640, 256


def weights_for(kind, device, seed=0):
    """Rows differ in size by a factor of a hundred, as trained ones do, and one is zero."""
    dense = torch.randn(ROWS, DEPTH, generator=torch.Generator().manual_seed(seed)).to(device)
    dense *= torch.logspace(-3, -1, ROWS, device=device)[:, None]
    if kind is Mxfp4Gemm:
        stored = tuple(quantise_mxfp4(dense).values())
        stored[0][5] = 0
        return tuple(mxfp4.pack(*stored)) if mxfp4.reads_packed(torch.device(device)) else stored
    weight, scale = (quantise_fp8 if kind is Fp8Gemm else quantise_block_fp8)(dense).values()
    weight.view(torch.uint8)[5] = 0
    return weight.T if kind is Fp8Gemm else weight, scale


def times(factor, where):
    def spoil(out):
        out[where] *= factor
        return out

    return spoil


FAULTS = {
    "5% too large": times(1.05, ...),
    "zeros": torch.zeros_like,
    "NaN after row 16": times(torch.nan, (..., slice(16, None))),
    "NaN after token 16": times(torch.nan, slice(16, None)),
    "NaN between the checked tiles": times(torch.nan, (..., 200)),
    "one small row 5% off": times(1.05, (..., 1)),
    "one row of the middle tile": times(0, (..., 300)),
    "the last row": times(0, (..., -1)),
    "the last token": times(0, -1),
}
each_gemm = pytest.mark.parametrize("kind", [Fp8Gemm, BesideCutlass, Mxfp4Gemm])


@pytest.fixture(autouse=True)
def nothing_checked_yet(monkeypatch):
    monkeypatch.setattr(checks, "_verdicts", {})


@each_gemm
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_right_gemm_passes(device, kind, dtype):
    bias = torch.linspace(-1, 1, ROWS, device=device).to(dtype)
    weights = weights_for(kind, device)
    assert kind(weights, ROWS, dtype).checked(weights, [None, bias], 64).rows == ROWS
    assert list(checks._verdicts.values()) == [None, None]


@each_gemm
@pytest.mark.parametrize("fault", FAULTS)
def test_a_wrong_gemm_fails(monkeypatch, device, kind, fault):
    right = BoundGemm.__call__
    monkeypatch.setattr(BoundGemm, "__call__", lambda *arguments: FAULTS[fault](right(*arguments)))
    with pytest.raises(KernelError, match=f"the {kind.NAME} GEMM failed its check at load.*is wrong"):
        kind(weights := weights_for(kind, device), ROWS, torch.bfloat16).checked(weights, [None], 64)


def test_a_kernel_that_does_not_compile_is_tried_once():
    tries = []

    def broken():
        tries.append(1)
        raise ImportError("no Gluon here")

    for _ in range(2):
        with pytest.raises(
            KernelError, match="a kernel failed its check at load: ImportError: no Gluon here"
        ):
            checks.once("a kernel", (), broken)
    assert tries == [1]


@each_gemm
def test_a_gemm_follows_weights_that_have_moved(device, kind):
    first, second = (weights_for(kind, device, seed) for seed in (0, 1))
    gemm = kind(first, ROWS, torch.bfloat16)
    inputs = gemm.test_input(3, device)
    before, after = (gemm(*inputs, weights, None) for weights in (first, second))
    assert torch.equal(after, kind(second, ROWS, torch.bfloat16)(*inputs, second, None))
    assert not torch.equal(after, before)


def test_every_launch_in_a_check_waits_for_the_card_and_no_later_one_does(monkeypatch):
    """The interpreter calls no launch hooks, so this does it as a compiled kernel would."""
    waits = []
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: waits.append(None))

    def launch_twice_and_fail():
        for _ in range(2):
            triton.knobs.runtime.launch_enter_hook(None)
        raise ArithmeticError

    with pytest.raises(KernelError):
        checks.each("a kernel", launch_twice_and_fail)
    triton.knobs.runtime.launch_enter_hook(None)
    assert len(waits) == 2


def test_a_workspace_that_vllm_makes_during_a_check_is_forgotten(monkeypatch):
    from vllm.v1.worker import workspace

    manager = workspace.WorkspaceManager(torch.device("cpu"))
    monkeypatch.setattr(workspace, "_manager", manager)
    earlier = manager.get_persistent_resource("earlier", object)
    with checks.tentatively(torch.nn.Module()):
        locks = manager.get_persistent_resource("locks", object)
    assert manager.get_persistent_resource("locks", object) is not locks
    assert manager.get_persistent_resource("earlier", object) is earlier
