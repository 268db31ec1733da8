"""The gate kernel's static FP8 and NVFP4 outputs, and its ungated form."""

import json

import pytest
import torch

from radiance_kernels import gate_mul_quant, reference


def inputs(tokens, width, device, dtype=torch.bfloat16):
    """Column slices of wider buffers that are otherwise NaN, with rows of very different sizes."""
    buffers = torch.full((2, tokens, width + 32), float("nan"), dtype=dtype, device=device)
    values = torch.randn(2, tokens, width, generator=torch.Generator().manual_seed(width))
    values[0] *= torch.logspace(-3, 2, tokens)[:, None] if tokens > 1 else 1
    buffers[:, :, 16:-16] = values
    return buffers[0, :, 16:-16], buffers[1, :, 16:-16]


def differing(a, b):
    assert (a.shape, a.dtype) == (b.shape, b.dtype)
    return int((a.view(torch.uint8) != b.view(torch.uint8)).sum())


@pytest.fixture
def poisoned(monkeypatch):
    """Fresh outputs hold NaN codes, so that a byte which the kernel does not write shows."""
    new_empty = torch.Tensor.new_empty

    def filled(*args, **kwargs):
        tensor = new_empty(*args, **kwargs)
        tensor.view(torch.uint8).fill_(0xFF) if tensor.numel() else None
        return tensor

    monkeypatch.setattr(torch.Tensor, "new_empty", filled)


@pytest.mark.usefixtures("poisoned")
@pytest.mark.parametrize("scheme", ["scale", "global_scale"])
@pytest.mark.parametrize(
    ("tokens", "width", "dtype"),
    [(0, 64, torch.bfloat16), (1, 16, torch.bfloat16), (3, 2128, torch.float16), (130, 80, torch.bfloat16)],
)
def test_equal_to_the_twin(device, scheme, tokens, width, dtype):
    x, gate = inputs(tokens, width, device, dtype)
    x[1:2] = 0
    options = {scheme: torch.tensor([0.05 if scheme == "scale" else 21.3], device=device)}
    gated = (x.float() * gate.float().sigmoid()).to(dtype)
    expected = reference.gate_mul_quant(x, gate, **options)
    assert [
        differing(*pair) for pair in zip(gate_mul_quant(gated, None, **options), expected, strict=True)
    ] == [0, 0]
    # Two sigmoids may differ in the last bit, which now and then reaches a code.
    for ours, twin in zip(gate_mul_quant(x, gate, **options), expected, strict=True):
        assert differing(ours, twin) <= twin.numel() // 1000


@pytest.mark.parametrize("group_size", [None, 128])
def test_dynamic_schemes_need_no_gate(device, group_size):
    x = inputs(3, 384, device)[0]
    q, scale = gate_mul_quant(x, None, group_size=group_size)
    expected = reference.gate_mul_quant(x, None, group_size=group_size)
    assert differing(q, expected[0]) == 0
    torch.testing.assert_close(scale, expected[1], rtol=2e-7, atol=0)


def test_static_codes_saturate(device):
    x = torch.tensor([[1.0, -3.0, 1e4, -1e4]], dtype=torch.bfloat16, device=device)
    q, scale = gate_mul_quant(x, torch.zeros_like(x), scale=(given := torch.tensor(0.25, device=device)))
    assert (q.float().tolist(), scale is given) == ([[2, -6, 448, -448]], True)


def test_nvfp4_ties_go_to_the_even_code(device):
    x = torch.tensor(
        [[6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, -6, -0.5, -1, -1.5, -2, -3, -4, 0]], device=device
    )
    packed, scales = gate_mul_quant(x.bfloat16(), None, global_scale=torch.ones(1, device=device))
    assert packed.tolist() == [[0x07, 0x22, 0x44, 0x66, 0x9F, 0xBA, 0xDC, 0x0E]]
    assert scales.float().flatten().tolist() == [1] + [0] * 511


def test_a_nan_row_leaves_the_others_alone(device):
    x, gate = inputs(3, 64, device)
    scale = torch.ones(1, device=device)
    clean = gate_mul_quant(x, gate, global_scale=scale)[0], gate_mul_quant(x, gate, scale=scale)[0]
    x[1] = float("nan")
    dirty = gate_mul_quant(x, gate, global_scale=scale)[0], gate_mul_quant(x, gate, scale=scale)[0]
    assert [differing(a[::2], b[::2]) for a, b in zip(clean, dirty, strict=True)] == [0, 0]


def test_bad_arguments_are_named(device):
    (x, gate), one = inputs(2, 24, device), torch.ones(1, device=device)
    with pytest.raises(ValueError, match="multiple of 16, not 24"):
        gate_mul_quant(x, gate, global_scale=one)
    with pytest.raises(ValueError, match="at most one"):
        gate_mul_quant(x, gate, scale=one, group_size=128)
    with pytest.raises(ValueError, match="scale must be one float32"):
        gate_mul_quant(x, gate, scale=one.repeat(2))


@pytest.mark.cross_compile
def test_each_output_compiles_for_each_card(run_script):
    """In a child process, this file run as a script, because the interpreter must be off."""
    assert run_script(__file__) == {"sm_90": 3, "sm_120": 3, "gfx1201": 3}


if __name__ == "__main__":
    from cross_compile import TARGETS, compile_instead_of_launching

    compiled, (x, gate) = {}, inputs(2, 2304, "cpu")
    for target in TARGETS:
        binaries = compile_instead_of_launching(target)
        gate_mul_quant(x, gate, scale=torch.ones(1))
        gate_mul_quant(x, gate, global_scale=torch.ones(1))
        gate_mul_quant(x, None)
        compiled[target] = sum(bool(binary.kernel) for binary in binaries)
    print(json.dumps(compiled))
