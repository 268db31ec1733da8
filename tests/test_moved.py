"""The import paths of release 0.1, for the kernels and for what hooks share."""

import importlib

import pytest


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("radiance_kernels.mxfp4", "radiance_kernels.gemm.mxfp4"),
        ("radiance_kernels.mxfp4.plans", "radiance_kernels.gemm.mxfp4.plans"),
        ("radiance_kernels.fp8.gemm", "radiance_kernels.gemm.fp8.gemm"),
        ("radiance_kernels.quantise", "radiance_kernels.producers.quantise"),
        ("radiance_kernels.coarse_copy", "radiance_kernels.draft.coarse_copy"),
        ("radiance_kernels.nvfp4", "radiance_kernels.loading.nvfp4"),
        ("radiance_hooks.hooks.passes", "radiance_hooks.toolkit.passes"),
        ("radiance_hooks.hooks.patterns", "radiance_hooks.toolkit.patterns"),
        ("radiance_hooks.hooks.wrapping", "radiance_hooks.toolkit.wrapping"),
    ],
)
def test_an_old_path_gives_the_moved_module(old, new):
    assert importlib.import_module(old) is importlib.import_module(new)


def test_the_names_of_fp8_input_still_work(device):
    import torch
    from radiance_hooks.hooks.fp8_input import Scheme, per_token

    q, scale, dtype, leading = per_token(torch.full((2, 3, 64), 7.0, device=device).bfloat16())
    assert (leading, dtype) == ((2, 3), torch.bfloat16) and (q.float() * scale == 7).all()
    assert torch.equal(per_token(Scheme(None).carry(q, scale, dtype))[1], scale)
