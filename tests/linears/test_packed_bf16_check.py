"""The check at load of `packed_bf16` passes the right kernels and fails wrong ones."""

import pytest
import torch

from radiance_hooks import KernelError
from radiance_hooks.hooks.packed_bf16 import check
from radiance_hooks.linears.packed_bf16 import PackedBf16Gemm
from radiance_hooks.toolkit import checks
from radiance_kernels.formats.packed_bf16 import pack, portable


@pytest.fixture
def weight(device, monkeypatch):
    monkeypatch.setattr(checks, "_verdicts", {})
    dense = (
        torch.randn(160, 256, generator=torch.Generator().manual_seed(0))
        * torch.logspace(-3, -1, 160)[:, None]
    )
    dense[5], dense[7, 9], dense[8, 3], dense[150, 200] = 0, torch.nan, torch.inf, 1e-12
    return dense.bfloat16().to(device)


def test_right_kernels_pass_whatever_the_weights_hold(weight):
    packed = pack(weight)
    assert checked_gemm(packed, weight, (None, weight[0, :160]), 600).rows == 160
    check.check_lookup(packed, weight)


def test_a_gemm_that_loses_one_tiny_exception_fails(weight, monkeypatch):
    broken = pack(weight.masked_fill(weight == weight[150, 200], 0))
    wrong, run = check.PackedBf16Gemm([broken.data], 160, weight.dtype, 256), check.PackedBf16Gemm.run
    monkeypatch.setattr(check.PackedBf16Gemm, "run", lambda gemm, *arguments: run(wrong, *arguments))
    with pytest.raises(KernelError, match="multiplies by other weights"):
        checked_gemm(pack(weight), weight, (None,), 8)


def test_a_gemm_with_one_row_three_percent_off_fails(weight, monkeypatch):
    right, factors = check.PackedBf16Gemm.run, torch.ones_like(weight[:, 0])
    factors[1] = 1.03
    monkeypatch.setattr(check.PackedBf16Gemm, "run", lambda *arguments: right(*arguments) * factors)
    with pytest.raises(KernelError, match="the result is wrong"):
        checked_gemm(pack(weight), weight, (None,), 8)


def test_one_wrong_bit_in_a_later_layer_fails(weight):
    packed = pack(weight)
    checked_gemm(packed, weight, (None,), 8)
    packed.parts().low[9, 3, 255] ^= 1
    with pytest.raises(KernelError, match="do not unpack to themselves"):
        checked_gemm(packed, weight, (None,), 8)


def test_a_wrong_lookup_fails(weight, monkeypatch):
    monkeypatch.setattr(portable, "gather", lambda out, packed, ids: out.zero_())
    with pytest.raises(KernelError, match="rows differ"):
        check.check_lookup(pack(weight), weight)


def checked_gemm(packed, weight, biases, most_tokens):
    gemm = PackedBf16Gemm([packed.data], packed.rows, weight.dtype, packed.depth)
    check.check_packed(gemm.checked([packed.data], biases, most_tokens), packed, weight, most_tokens)
    return gemm
