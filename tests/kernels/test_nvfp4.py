"""`nvfp4_dequant` is bit-exact: with its twin, and the twin with the format's definition."""

import pytest
import torch

from radiance_kernels import nvfp4_dequant, reference
from radiance_kernels.loading.nvfp4 import nvfp4_dequant_into


def inputs(rows, width, device):
    generator = torch.Generator(device).manual_seed(rows)
    packed = torch.randint(256, (rows, width // 2), generator=generator, dtype=torch.uint8, device=device)
    scales = torch.randint(127, (rows, width // 16), generator=generator, dtype=torch.uint8, device=device)
    return packed, scales.view(torch.float8_e4m3fn), torch.tensor([3.324236e-05], device=device)


def same_bits(a, b):
    return a.dtype == b.dtype == torch.bfloat16 and torch.equal(a.view(torch.int16), b.view(torch.int16))


def test_worked_example(device):
    packed = torch.tensor(
        [[0x10, 0x32, 0x54, 0x76, 0x98, 0xBA, 0xDC, 0xFE]], dtype=torch.uint8, device=device
    )
    scale = torch.tensor([[8.0]], device=device).to(torch.float8_e4m3fn)
    for dequant in nvfp4_dequant, reference.nvfp4_dequant:
        out = dequant(packed, scale, torch.tensor(0.25, device=device))
        assert out.tolist() == [[0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12]]


@pytest.mark.parametrize("global_scale", [3.324236e-05, 1.0, 0.7, 1e30])
def test_every_code_with_every_scale(device, global_scale):
    byte = torch.arange(256, dtype=torch.uint8, device=device)
    scales = byte[:, None].repeat(1, 32).view(torch.float8_e4m3fn)
    arguments = byte.repeat(256, 1), scales, torch.tensor([global_scale], device=device)
    out, expected = nvfp4_dequant(*arguments), reference.nvfp4_dequant(*arguments)
    assert torch.equal(out.isnan(), expected.isnan()) and out.isnan().sum() == 2 * 512
    assert same_bits(out.nan_to_num(), expected.nan_to_num())


@pytest.mark.parametrize(("rows", "width"), [(0, 160), (1, 16), (37, 160), (3, 4112)])
def test_shapes(device, rows, width):
    arguments = inputs(rows, width, device)
    assert same_bits(nvfp4_dequant(*arguments), reference.nvfp4_dequant(*arguments))


@pytest.mark.parametrize("rows", [1, 5])
def test_unaligned_slices_into_part_of_a_table(device, rows):
    packed, scales, global_scale = inputs(rows, 192, device)
    arguments = packed[:, 3:83], scales[:, 1:11], global_scale
    table = torch.full((rows + 2, 160), torch.nan, dtype=torch.bfloat16, device=device)
    nvfp4_dequant_into(table[1:-1], *arguments)
    assert same_bits(table[1:-1], reference.nvfp4_dequant(*arguments))
    assert table[0].isnan().all() and table[-1].isnan().all()


def test_bad_input(device):
    packed, scales, global_scale = inputs(4, 32, device)
    for arguments, message in [
        ((packed.char(), scales, global_scale), "packed must be"),
        ((packed[:, :12], scales, global_scale), "packed must be"),
        ((packed, scales[:3], global_scale), "block_scale must be"),
        ((packed, scales.float(), global_scale), "block_scale must be"),
        ((packed, scales, global_scale.repeat(2)), "global_scale must be"),
    ]:
        with pytest.raises(ValueError, match=message):
            nvfp4_dequant(*arguments)
    with pytest.raises(ValueError, match="out must be"):
        nvfp4_dequant_into(
            torch.empty(3, 32, dtype=torch.bfloat16, device=device), packed, scales, global_scale
        )


def test_fake_and_schema(device):
    torch.library.opcheck(nvfp4_dequant, inputs(4, 32, device), test_utils=["test_faketensor"])
    compiled = torch.compile(lambda *a: nvfp4_dequant(*a) * 2, fullgraph=True, backend="aot_eager")
    assert same_bits(compiled(*inputs(4, 32, device)), reference.nvfp4_dequant(*inputs(4, 32, device)) * 2)


@pytest.mark.gpu
def test_offsets_beyond_32_bits(device):
    packed, scales, global_scale = inputs(14_000_000, 160, device)
    expected = reference.nvfp4_dequant(packed[-100:], scales[-100:], global_scale)
    assert same_bits(nvfp4_dequant(packed, scales, global_scale)[-100:], expected)
