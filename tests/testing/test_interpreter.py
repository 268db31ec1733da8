"""The mended interpreter computes what torch does. On a card the same tests check the GPU itself."""

import pytest
import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

exp = tl.exp


@triton.jit
def _copy(source, target, N: tl.constexpr):
    index = tl.arange(0, N)
    tl.store(target + index, tl.load(source + index).to(target.dtype.element_ty))


@triton.jit
def _multiply_and_add_one(a, b, product, successor, N: tl.constexpr):
    index = tl.arange(0, N)
    tl.store(product + index, tl.load(a + index) * tl.load(b + index))
    tl.store(successor + index, tl.load(a + index) + 1.0)


@triton.jit
def _matmul(a, b, out, N: tl.constexpr):
    index = tl.arange(0, N)[:, None] * N + tl.arange(0, N)[None, :]
    tl.store(out + index, tl.dot(tl.load(a + index), tl.load(b + index)))


@triton.jit
def _aliased_exp(values):
    index = tl.program_id(0)
    tl.store(values + index, exp(tl.load(values + index)))


@triton.jit
def _count(out, n):
    for i in range(n):
        tl.store(out + i, i.to(tl.int64) << 33)


def randn(*shape, device):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(sum(shape))).to(device)


def convert(values, dtype):
    out = torch.empty_like(values, dtype=dtype)
    _copy[(1,)](values, out, values.numel())
    return out.float()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.float8_e5m2])
def test_casts_round_to_nearest_even(device, dtype):
    spread = randn(2048, device=device) * torch.logspace(-4, 2, 2048, device=device)
    ties = torch.arange(2048, device=device) / 8
    values = torch.cat([spread, ties])
    assert torch.equal(convert(values, dtype), values.to(dtype).float())


def test_fp8_casts_saturate(device):
    values = torch.tensor([449.0, 500.0, -1e9, float("inf")], device=device)
    assert convert(values, torch.float8_e4m3fn).tolist() == [448, 448, -448, 448]


def test_bf16_arithmetic_works_on_values(device):
    a, b = randn(2, 256, device=device).bfloat16()
    product, successor = torch.empty_like(a), torch.empty_like(a)
    _multiply_and_add_one[(1,)](a, b, product, successor, 256)
    assert torch.equal(product, a * b)
    assert torch.equal(successor, a + 1)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float8_e4m3fn])
def test_dot_accumulates_in_fp32(device, dtype):
    a, b = (randn(2, 32, 32, device=device) * 3).round().to(dtype)  # small integers: the product is exact
    out = torch.empty(32, 32, device=device)
    _matmul[(1,)](a, b, out, 32)
    assert torch.equal(out, a.float() @ b.float())


def test_aliased_builtin_and_grid_callable(device):
    values = randn(5, device=device)
    expected = values.exp()
    _aliased_exp[lambda args: [args["values"].size(0)]](values)
    torch.testing.assert_close(values, expected)


def test_loop_variable_is_a_tensor(device):
    out = torch.zeros(3, dtype=torch.int64, device=device)
    _count[(1,)](out, 3)
    assert out.tolist() == [0, 1 << 33, 2 << 33]


def test_second_install_changes_nothing():
    from triton.runtime.interpreter import InterpretedFunction

    from radiance_hooks.testing import interpreter

    interpreter.install()
    first = InterpretedFunction.run
    interpreter.install()
    assert InterpretedFunction.run is first


@triton.jit
def _log1p(x, out):
    at = tl.arange(0, 4)
    tl.store(out + at, libdevice.log1p(tl.load(x + at)))


def test_libdevice_has_log1p(device):
    x = torch.tensor([-0.5, -1e-10, 0.0, 3.0], device=device)
    out = torch.empty_like(x)
    _log1p[(1,)](x, out)
    torch.testing.assert_close(out, x.log1p(), rtol=1e-6, atol=0)


def test_a_remembered_shape_keeps_its_own_type_and_a_bad_one_is_refused_each_time(device):
    for element in tl.float32, tl.bfloat16, tl.pointer_type(tl.float32), tl.float32:
        for shape in [2, 8], [8, 2], [4]:
            handle = object()
            made = tl.tensor(handle, tl.block_type(element, shape))
            assert made.handle is handle and made.dtype is element
            assert [size.value for size in made.shape] == shape
            assert made.numel.value == made.type.numel == torch.Size(shape).numel()
        with pytest.raises(ValueError, match="power of 2"):
            tl.block_type(element, [3])
