"""The check at load passes the real kernels and fails on wrong ones."""

from types import SimpleNamespace

import pytest
import torch

import radiance_kernels as kernels
from radiance_hooks import KernelError
from radiance_hooks.hooks.draft_head.head import Coarse, DraftHead, Shard
from radiance_hooks.hooks.draft_head.load_check import check_kernels
from radiance_kernels import reference

ROWS = 1000
KERNELS = ("coarse_scores", "rescore", "top_candidates", "spread_candidates")


def make_head(device, listed=None, coarse=(2, 16), rows=ROWS, width=192, dtype=torch.bfloat16, **shard):
    torch.manual_seed(0)
    weight = torch.empty(rows, width, dtype=dtype, device=device).normal_(std=0.02)
    weight[5] = torch.nan  # a broken row is no fault of the kernels
    return DraftHead(
        Shard(SimpleNamespace(weight=weight), 0, rows, **shard), rows, listed, coarse and Coarse(*coarse)
    )


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"coarse": (4, 16), "dtype": torch.float16, "ranks": 2},
        {"listed": range(0, 99, 5), "coarse": None},
        {"listed": [7]},
        pytest.param({"coarse": (2, 256), "rows": 248_320, "width": 5120}, marks=pytest.mark.gpu),
    ],
)
def test_the_real_kernels_pass(device, monkeypatch, options):
    head, called = make_head(device, **options), set()

    def noting(name, kernel):
        return lambda *args: called.add(name) or kernel(*args)

    for name in KERNELS:
        monkeypatch.setattr(kernels, name, noting(name, getattr(kernels, name)))
    check_kernels(head, 256 if device == "cuda" else 9, torch.float32)
    assert called == set(KERNELS if head.coarse else KERNELS[2:])


def changed(where, change):
    def wrong(twin, *args):
        result = twin(*args)
        result[where] = change(result[where])
        return result

    return wrong


def changed_output(at, change):
    return lambda twin, *args: tuple(change(x) if i == at else x for i, x in enumerate(twin(*args)))


def off(tensor):
    return tensor * 1.05


WRONG = {
    "5% off": ("coarse_scores", changed(..., off)),
    "5% off for the last token": ("coarse_scores", changed(-1, off)),
    "5% off in a middle tile": ("coarse_scores", changed((..., slice(512, 640)), off)),
    "5% off in the last tile": ("coarse_scores", changed((..., slice(-128, None)), off)),
    "NaN after 32 tokens": ("coarse_scores", changed(slice(32, None), lambda x: x * torch.nan)),
    "5% off in the leading columns": ("coarse_scores", lambda twin, *args: twin(*args[:4], off(args[4]))),
    "scores for absent rows": ("coarse_scores", changed(..., torch.nan_to_num)),
    "logits 5% off": ("rescore", changed_output(0, off)),
    "other ids": ("rescore", changed_output(1, lambda ids: ids.roll(1, 1))),
    "the next token": ("top_candidates", changed_output(1, lambda ids: ids + 1)),
    "zero for the other tokens": ("spread_candidates", changed(..., lambda x: x.nan_to_num(neginf=0))),
}


@pytest.mark.parametrize("case", WRONG)
def test_a_wrong_kernel_fails(monkeypatch, case):
    """The twins stand in for the kernels that are right, and pass."""
    head, (name, wrong) = make_head("cpu"), WRONG[case]
    for each in KERNELS:
        monkeypatch.setattr(kernels, each, getattr(reference, each))
    check_kernels(head, 256, torch.float32)
    monkeypatch.setattr(kernels, name, lambda *args: wrong(getattr(reference, name), *args))
    with pytest.raises(KernelError, match=f"{name} disagrees with its torch twin"):
        check_kernels(head, 256, torch.float32)
