"""The producers as they write 16 bits or static FP8, against their torch twins."""

import json
import re

import pytest
import torch

import radiance_kernels
from radiance_kernels import reference
from radiance_kernels.producers.quantise import quantise_reference
from radiance_kernels.producers.quantise_static import quantise_static_reference


def cases(draw, tokens, width, head):
    x, weight = draw(tokens, 2 * width)[:, width:], draw(width) / 4
    heads = draw(tokens, width // head, 2 * head)[:, :, head:]
    yield "add_rms_quant", (x, draw(tokens, width), weight, 1e-6)
    yield "add_rms_quant", (x, None, weight, 1e-6)
    yield "silu_mul_quant", (draw(tokens, 2 * width),)
    yield "gdn_norm_quant", (x, heads, 1 + weight[:head], 1e-6)
    yield "gdn_norm_quant", (heads, x, 1 + weight[:head], 1e-6, "sigmoid")
    yield "grouped_conv_quant", (x, draw(tokens, 2, 3, width // head)[:, 1], draw(3, width), 2)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
@pytest.mark.parametrize(("tokens", "width", "head"), [(3, 5120, 128), (2, 1248, 96), (0, 256, 128)])
def test_each_value_is_within_a_rounding_of_the_twins(device, dtype, tokens, width, head):
    generator = torch.Generator(device).manual_seed(0)

    def draw(*shape):
        return torch.randn(shape, device=device, generator=generator).to(dtype)

    for name, given in cases(draw, tokens, width, head):
        actual, expected = (
            getattr(module, name)(*given, plain=True) for module in (radiance_kernels, reference)
        )
        torch.testing.assert_close(actual, expected, rtol=2 * torch.finfo(dtype).eps, atol=1e-6)


@pytest.mark.parametrize(("width", "head"), [(6144, 128), (1248, 96)])
def test_the_static_gated_norm_rounds_the_plain_one_and_saturates(device, width, head):
    torch.manual_seed(0)
    x, z = torch.randn(2, 3, width, device=device).bfloat16()
    given, scale = (x, z, 1 + x[0, :head] / 4, 1e-6, "silu"), torch.tensor(1 / 200, device=device)
    actual = radiance_kernels.gdn_norm_quant(*given, scale=scale)[0].float()
    assert torch.equal(
        actual,
        quantise_static_reference(radiance_kernels.gdn_norm_quant(*given, plain=True)[0], scale).float(),
    )
    assert (actual == reference.gdn_norm_quant(*given, scale=scale)[0].float()).float().mean() > 0.99
    assert actual.max() == 448


@pytest.mark.parametrize("has_residual", [True, False])
def test_the_static_norm_rounds_the_plain_one_and_saturates(device, has_residual):
    torch.manual_seed(0)
    x, residual = torch.randn(2, 3, 5120, device=device).bfloat16()
    given = x, residual if has_residual else None, x[0] / 4, 1e-6
    scale, (y, total) = (
        torch.tensor(1 / 200, device=device),
        radiance_kernels.add_rms_quant(*given, plain=True)[::2],
    )
    q, _, new_residual, plain = radiance_kernels.add_rms_quant(*given, scale=scale, keep=True)
    assert torch.equal(q.float(), quantise_static_reference(y, scale).float()) and q.float().max() == 448
    assert torch.equal(plain, y) and torch.equal(new_residual, total)
    assert (q.float() == reference.add_rms_quant(*given, scale=scale)[0].float()).float().mean() > 0.99
    assert len(radiance_kernels.add_rms_quant(*given, scale=scale)) == 3


def test_a_norm_whose_weight_has_no_offset(device):
    x, residual = torch.randn(2, 3, 256, device=device).bfloat16()
    y, *_ = radiance_kernels.add_rms_quant(x, residual, x[0], 1e-6, offset=0, plain=True)
    expected = torch.nn.functional.rms_norm(x.double() + residual, [256], x[0].double(), 1e-6)
    torch.testing.assert_close(y.double(), expected, rtol=2**-8, atol=1e-6)


@pytest.mark.parametrize("group_size", [None, 128])
def test_the_convolution_stops_at_a_blocks_start_and_can_quantise(device, group_size):
    x, delta, base = (
        torch.randn(shape, device=device).bfloat16() for shape in ((16, 1280), (16, 2, 80), (2, 1280))
    )
    plain = radiance_kernels.grouped_conv_quant(x, delta, base, 8, plain=True)[0]
    q, scale = radiance_kernels.grouped_conv_quant(x, delta, base, 8, group_size=group_size)
    expected = quantise_reference(plain, group_size)
    assert torch.equal(q.float(), expected[0].float()) and torch.equal(scale, expected[1])
    x[7] = torch.nan
    assert torch.equal(radiance_kernels.grouped_conv_quant(x, delta, base, 8, plain=True)[0][8:], plain[8:])


@pytest.mark.matrix
@pytest.mark.cross_compile
def test_on_hopper_they_let_the_next_kernel_start(run_script):
    assert run_script(__file__) == [["launch_dependents", "wait"]] * 6


if __name__ == "__main__":
    from cross_compile import compile_instead_of_launching

    binaries = compile_instead_of_launching("sm_90")
    for name, given in cases(lambda *shape: torch.ones(shape, dtype=torch.bfloat16), 1, 1024, 128):
        getattr(radiance_kernels, name)(*given, plain=True)
    print(json.dumps([re.findall(r"griddepcontrol\.(\w+)", binary.asm["ptx"]) for binary in binaries]))
