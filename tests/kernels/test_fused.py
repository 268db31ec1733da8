"""The fused producers against their torch twins: in the interpreter, or on the card where there is one."""

import functools

import pytest
import torch

import radiance_kernels
from radiance_kernels import reference
from radiance_kernels.producers.quantise import quantise_reference

EPS = 1e-6
KERNELS = ["add_rms_quant", "add_rms_quant keep", "silu_mul_quant", "gdn_norm_quant", "gate_mul_quant"]
MODEL_WIDTHS = dict(zip(KERNELS, [5120, 5120, 17408, 6144, 6144], strict=True))

every_kernel = pytest.mark.parametrize("name", KERNELS)
both_schemes = pytest.mark.parametrize("group_size", [None, 128])


def function(module, name):
    name, *flags = name.split()
    return functools.partial(getattr(module, name), **dict.fromkeys(flags, True))


def make_inputs(name, tokens, width, device, dtype=torch.bfloat16, head_dim=128, seed=0):
    generator = torch.Generator(device).manual_seed(seed)

    def randn(*shape, spread=2.0):
        return torch.empty(shape, device=device, dtype=dtype).normal_(0, spread, generator=generator)

    if name == "silu_mul_quant":
        return [randn(tokens, 2 * width)]
    pair = [randn(tokens, width), randn(tokens, width)]
    if name == "gate_mul_quant":
        return pair
    return [*pair, randn(head_dim if name == "gdn_norm_quant" else width, spread=0.5), EPS]


def map_rows(function, args):
    """Apply `function` to the arguments that have one row per token."""
    return [function(arg) if isinstance(arg, torch.Tensor) and arg.dim() > 1 else arg for arg in args]


def ordinal(values):
    """Number floats so that neighbours differ by one, and both zeros are zero."""
    integer = torch.int8 if values.itemsize == 1 else torch.int16
    bits = values.view(integer).int()
    return torch.where(bits < 0, -(bits & torch.iinfo(integer).max), bits)


def assert_agree(actual, expected):
    """Scales agree within fp32 rounding. Other values are at most a step apart, and over 99.9% are equal."""
    for ours, theirs in zip(actual, expected, strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        if ours.dtype == torch.float32:
            assert_scales_agree(ours, theirs)
        else:
            steps = (ordinal(ours) - ordinal(theirs)).abs()
            assert steps.max() <= 1
            assert steps.count_nonzero() < 0.001 * steps.numel()


def assert_scales_agree(ours, theirs):
    """A scale comes from one 16-bit value, which like any other may, rarely, round to its neighbour."""
    error = (ours / theirs - 1).abs()
    assert error.max() <= 2**-7
    assert (error > 2**-22).sum() < 0.001 * error.numel()


def assert_identical(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        assert ours.dtype == theirs.dtype
        assert torch.equal(ours.float(), theirs.float())


def check(name, args, **kwargs):
    actual = function(radiance_kernels, name)(*args, **kwargs)
    assert_agree(actual, function(reference, name)(*args, **kwargs))
    return actual


def among_nans(tensor, margin=16):
    """The same values, as a slice of a buffer whose other rows, heads and columns are NaN."""
    sizes = [size + 2 for size in tensor.shape[:-1]] + [tensor.shape[-1] + 2 * margin]
    inner = (*[slice(1, -1)] * (tensor.dim() - 1), slice(margin, -margin))
    return tensor.new_full(sizes, float("nan"))[inner].copy_(tensor)


@pytest.fixture(autouse=True)
def poisoned_allocations():
    """Fill fresh tensors with NaN, so that an element that a kernel never writes cannot pass."""
    torch._C._set_deterministic_algorithms(True, warn_only=True)  # the public setter imports Inductor
    yield
    torch._C._set_deterministic_algorithms(False)


@every_kernel
@both_schemes
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_model_widths(device, name, group_size, dtype):
    width = MODEL_WIDTHS[name]
    args = make_inputs(name, 3, width, device, dtype)
    before = map_rows(torch.clone, args)
    q, scale, *_ = check(name, args, group_size=group_size)
    assert q.is_contiguous()
    assert (scale.shape, scale.stride()) == (((3, width // 128), (1, 3)) if group_size else ((3, 1), (1, 1)))
    assert_identical(args[:3], before[:3])


@every_kernel
@pytest.mark.parametrize(("width", "head_dim"), [(1, 1), (7, 7), (96, 32), (1001, 77), (4608, 2304)])
def test_odd_widths(device, name, width, head_dim):
    args = make_inputs(name, 3, width, device, head_dim=head_dim)
    if width == 1 and name.startswith("add_rms"):
        args[2] = args[2].float() / 3  # the result is 1 + weight, which a bf16 weight puts on a rounding tie
    check(name, args)


@every_kernel
@both_schemes
def test_very_wide_rows(device, name, group_size):
    check(name, make_inputs(name, 2, 547 * 128, device), group_size=group_size)


@every_kernel
@both_schemes
def test_many_tokens(device, name, group_size):
    check(name, make_inputs(name, radiance_kernels.TOKEN_BUCKETS[-1], 384, device), group_size=group_size)


@every_kernel
@both_schemes
@pytest.mark.parametrize("margin", [3, 16])
def test_slices_of_nan_filled_buffers(device, name, group_size, margin):
    args = make_inputs(name, 3, 1152, device)
    check(name, map_rows(lambda rows: among_nans(rows, margin), args), group_size=group_size)


@pytest.mark.parametrize("name", ["gdn_norm_quant", "gate_mul_quant"])
@both_schemes
@pytest.mark.parametrize("head_dim", [32, 96, 128, 256])
def test_strided_heads(device, name, group_size, head_dim):
    x, gate, *rest = make_inputs(name, 3, 1536, device, head_dim=head_dim)
    head_major_x = x.view(3, -1, head_dim).transpose(0, 1).contiguous().transpose(0, 1)
    gate_view = among_nans(gate.view(3, -1, head_dim))
    check(name, [x, gate_view, *rest], group_size=group_size)
    check(name, [head_major_x, gate_view, *rest], group_size=group_size)


@every_kernel
@pytest.mark.parametrize(("group_size", "floor"), [(None, 1 / (448 * 512)), (128, 1e-10 / 448)])
def test_zero_row_gives_zeros_and_the_smallest_scale(device, name, group_size, floor):
    args = make_inputs(name, 3, 384, device)
    map_rows(lambda rows: rows[1].zero_(), args)
    q, scale, *_ = check(name, args, group_size=group_size)
    assert not q[1].float().any()
    torch.testing.assert_close(scale[1], torch.full_like(scale[1], floor), rtol=1e-6, atol=0)


@every_kernel
@both_schemes
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, under the interpreter
def test_nan_padding_leaves_other_rows_alone(device, name, group_size):
    kernel, args = function(radiance_kernels, name), make_inputs(name, 4, 384, device)
    clean = kernel(*args, group_size=group_size)
    map_rows(lambda rows: rows[1::2].fill_(float("nan")), args)
    padded = kernel(*args, group_size=group_size)
    assert_identical([out[::2] for out in padded], [out[::2] for out in clean])
    assert padded[0][1::2].float().isnan().all()


@every_kernel
@both_schemes
def test_zero_tokens(device, name, group_size):
    args = make_inputs(name, 0, 256, device)
    actual = function(radiance_kernels, name)(*args, group_size=group_size)
    assert actual[0].shape == (0, 256)
    assert_identical(actual, function(reference, name)(*args, group_size=group_size))


@every_kernel
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_large_inputs_saturate_the_sigmoid(device, name):
    check(name, map_rows(lambda rows: rows * 100, make_inputs(name, 3, 1152, device)))


@pytest.mark.parametrize("name", KERNELS[:2])
@both_schemes
def test_first_layer_has_no_residual(device, name, group_size):
    x, _, weight, eps = make_inputs(name, 3, 1152, device)
    assert check(name, [x, None, weight, eps], group_size=group_size)[2] is x


@pytest.mark.parametrize("name", ["add_rms_quant keep", "gdn_norm_quant"])
def test_fp32_weight_and_large_eps(device, name):
    x, other, weight, _ = make_inputs(name, 3, 1152, device)
    check(name, [x, other, torch.nn.Parameter(weight.float() / 3), 0.5])


@both_schemes
def test_codes_are_exactly_those_of_the_returned_activation(device, group_size):
    args = make_inputs("add_rms_quant keep", 16, 1152, device)
    q, scale, _, y = radiance_kernels.add_rms_quant(*args, group_size=group_size, keep=True)
    assert_identical([q, scale], quantise_reference(y, group_size))


@pytest.mark.parametrize("activation", ["swish", "sigmoid"])
def test_gdn_activations(device, activation):
    check("gdn_norm_quant", [*make_inputs("gdn_norm_quant", 3, 1152, device), activation])


def test_twins_match_torch_layers_in_fp64():
    functional = torch.nn.functional
    x, other, weight, _ = make_inputs("add_rms_quant", 4, 256, "cpu")
    a, b, w = x.double(), other.double(), weight.double()
    per_head = functional.rms_norm(a.view(4, 8, 32), [32], w[:32], EPS).flatten(1)
    for (q, scale, *_), exact in [
        (reference.add_rms_quant(x, other, weight, EPS), functional.rms_norm(a + b, [256], 1 + w, EPS)),
        (reference.silu_mul_quant(torch.cat([x, other], 1)), functional.silu(a) * b),
        (reference.gdn_norm_quant(x, other, weight[:32], EPS), per_head * functional.silu(b)),
        (reference.gdn_norm_quant(x, other, weight[:32], EPS, "sigmoid"), per_head * b.sigmoid()),
        (reference.gate_mul_quant(x, other), a * b.sigmoid()),
    ]:
        assert (q.float().abs().amax(1) == 448).all()
        # Half an FP8 step and two bf16 roundings; among the subnormals, half their fixed step.
        torch.testing.assert_close(q.double(), exact / scale, rtol=2**-4 + 2**-7, atol=2**-10)


X = torch.zeros(2, 256, dtype=torch.bfloat16)
W = X[0]


@pytest.mark.parametrize("module", [radiance_kernels, reference])
@pytest.mark.parametrize(
    ("name", "args", "group_size", "error", "message"),
    [
        ("silu_mul_quant", [X.float()], None, TypeError, "gate_up must be bfloat16 or float16"),
        ("silu_mul_quant", [W], None, ValueError, r"gate_up must be \[tokens, width\]"),
        ("silu_mul_quant", [X[:, :255]], None, ValueError, "even width, not 255"),
        ("silu_mul_quant", [X[:, :0]], None, ValueError, "at least one column"),
        ("silu_mul_quant", [X[:, ::2]], None, ValueError, "last stride of 1"),
        ("silu_mul_quant", [X[:, :128]], 128, ValueError, "multiple of it, not 64"),
        ("silu_mul_quant", [X], 64, ValueError, "must be None or 128, not 64"),
        ("add_rms_quant", [X, X[:1], W, EPS], None, ValueError, "residual has shape"),
        ("add_rms_quant", [X, X.half(), W, EPS], None, TypeError, "residual is torch.float16"),
        ("add_rms_quant", [X, X, W[:128], EPS], None, ValueError, "weight has 128 elements"),
        ("add_rms_quant", [X, X, W.int(), EPS], None, TypeError, "weight must be bfloat16"),
        ("add_rms_quant", [X, X, W.to("meta"), EPS], None, ValueError, "weight is on meta"),
        ("add_rms_quant keep", [X, None, X, EPS], None, ValueError, "weight must be a contiguous"),
        ("gdn_norm_quant", [X, X, W, EPS, "gelu"], None, ValueError, "not 'gelu'"),
        ("gdn_norm_quant", [X, X, W[:96], EPS], None, ValueError, "heads of weight's length, 96"),
        ("gdn_norm_quant", [X.view(2, 4, 64), X, W[:128], EPS], None, ValueError, "heads of weight's length"),
        ("gate_mul_quant", [X, X[:, :128]], None, ValueError, "gate has shape"),
    ],
)
def test_bad_input_is_named(module, name, args, group_size, error, message):
    with pytest.raises(error, match=message):
        function(module, name)(*args, group_size=group_size)


def all_producers(x, other, weight, group_size):
    """Every producer, fed with views and with one another's results, as a compiled model feeds them."""
    *first, residual, y = radiance_kernels.add_rms_quant(
        x, None, weight, EPS, group_size=group_size, keep=True
    )
    halves = torch.cat([y, other], 1)
    heads = halves.unflatten(1, (-1, 256))[:, :, 128:]
    outputs = [
        *first,
        *radiance_kernels.add_rms_quant(y, residual, weight, EPS, group_size=group_size),
        *radiance_kernels.silu_mul_quant(halves, group_size=group_size),
        *radiance_kernels.gdn_norm_quant(y, heads, weight[:128], EPS, group_size=group_size),
        *radiance_kernels.gate_mul_quant(halves[:, : y.shape[1]], heads, group_size=group_size),
    ]
    return [*outputs, outputs[1] * 2]  # compiled code reads a scale, with the strides that the fake gave it


@both_schemes
def test_ops_pass_opcheck(device, group_size):
    x, other, weight, _ = make_inputs("add_rms_quant", 3, 256, device)
    ops = torch.ops.radiance_kernels
    for op, args in [
        (ops.add_rms_quant, (x, other, weight, EPS, 1, True)),
        (ops.add_rms_quant, (x, None, weight, EPS, 1, False)),
        (ops.silu_mul_quant, (x,)),
        (ops.gdn_norm_quant, (x, other, weight[:128], EPS, "silu")),
        (ops.gate_mul_quant, (x, other)),
    ]:
        torch.library.opcheck(op, (*args, group_size))


@both_schemes
def test_one_inductor_graph_serves_every_token_count(device, group_size):
    torch.compiler.reset()
    compiled = torch.compile(
        all_producers, fullgraph=True, options={"cpp.vec_isa_ok": True}
    )  # skip slow probes
    for call, tokens in enumerate([3, 2, 7]):
        x, other, weight, _ = make_inputs("add_rms_quant", tokens, 256, device)
        torch._dynamo.mark_dynamic(x, 0)
        torch._dynamo.mark_dynamic(other, 0)
        with torch.compiler.set_stance("fail_on_recompile" if call else "default"):
            actual = compiled(x, other, weight, group_size)
        assert_identical(actual, all_producers(x, other, weight, group_size))


@pytest.mark.gpu
@both_schemes
@pytest.mark.parametrize("tokens", radiance_kernels.TOKEN_BUCKETS)
def test_cuda_graph_replays_on_new_values(device, tokens, group_size):
    inputs = make_inputs("add_rms_quant", tokens, 5120, device)[:3]
    all_producers(*inputs, group_size)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = all_producers(*inputs, group_size)
    for seed in range(1, 20):
        for old, new in zip(
            inputs, make_inputs("add_rms_quant", tokens, 5120, device, seed=seed), strict=False
        ):
            old.copy_(new)
        graph.replay()
        assert_identical(replayed, all_producers(*inputs, group_size))


@pytest.mark.gpu
@pytest.mark.parametrize("name", KERNELS[1:])
@both_schemes
def test_offsets_beyond_32_bits(device, name, group_size):
    args = make_inputs(name, 61_700, 17_408 if name == "silu_mul_quant" else 34_816, device)
    actual = function(radiance_kernels, name)(*args, group_size=group_size)
    expected = function(reference, name)(*map_rows(lambda rows: rows[-32:], args), group_size=group_size)
    assert_agree([out[-32:] for out in actual], expected)


def stock_activation(name, args):
    """What vLLM's own kernels hand to its stand-alone quantisation."""
    if name == "silu_mul_quant":
        y = args[0].new_empty(len(args[0]), args[0].shape[1] // 2)
        torch.ops._C.silu_and_mul(y, *args)
        return y
    if name == "gate_mul_quant":
        from vllm.kernels.triton.fused_sigmoid_gate_mul import fused_sigmoid_gate_mul

        return fused_sigmoid_gate_mul(*args)[0]
    x, other, weight, eps = args
    if name == "gdn_norm_quant":
        from vllm.models.qwen3_5.common.fused_gdn_gated_norm import fused_gdn_gated_rms_norm

        y = torch.empty_like(x)
        fused_gdn_gated_rms_norm(x, other, weight, y, eps, x.shape[1] // 128, 128, True, "silu")
        return y
    from vllm.models.qwen3_5.nvidia.ops.fused_norm_quant import gemma_add_rms_norm

    return gemma_add_rms_norm(x, other.clone(), weight, eps)


@pytest.mark.gpu
@every_kernel
@both_schemes
@pytest.mark.parametrize(
    "tokens", [128, 129]
)  # one for each bucket, with enough rows to judge a rate of 0.1%
def test_agrees_with_stock_vllm(device, name, group_size, tokens):
    from vllm._custom_ops import scaled_fp8_quant
    from vllm.model_executor.layers.quantization.utils.fp8_utils import per_token_group_quant_fp8

    args = make_inputs(name, tokens, MODEL_WIDTHS[name], device)
    map_rows(lambda rows: rows[1:2].zero_(), args)
    y = stock_activation(name, args)
    if group_size:
        expected = per_token_group_quant_fp8(y, group_size, column_major_scales=True, use_ue8m0=False)
    else:
        expected = scaled_fp8_quant(y, use_per_token_if_dynamic=True)
    actual = function(radiance_kernels, name)(*args, group_size=group_size)[:2]
    assert_agree(actual, expected)
    assert actual[1].stride() == expected[1].stride()


@every_kernel
@pytest.mark.parametrize(("tokens", "rounded"), [(2, False), (3, True)])
def test_scales_become_powers_of_two_from_a_token_count_on(device, name, tokens, rounded):
    args = make_inputs(name, tokens, 1024, device)
    exact = function(radiance_kernels, name)(*args, group_size=128)[1]
    scale = check(name, args, group_size=128, round_from=3)[1]
    assert torch.equal(scale, exact.double().log2().ceil().exp2().float() if rounded else exact)


@pytest.mark.parametrize("module", [radiance_kernels, reference])
def test_rounded_scales_of_zero_rows_and_of_exact_powers(device, module):
    x = torch.zeros(3, 128, device=device, dtype=torch.bfloat16)
    x[1, 0], x[2, 0] = 448 / 8, 450 / 8
    q, scale = module.gate_mul_quant(x, None, group_size=128, round_from=1)
    assert scale.flatten().tolist() == [2**-33, 1 / 8, 1 / 4]
    assert q[:, 0].float().tolist() == [0, 448, 224]


@pytest.mark.gpu
def test_rounded_scales_are_those_of_stock_vllm(device):
    from vllm.model_executor.layers.quantization.utils.fp8_utils import per_token_group_quant_fp8

    x = make_inputs("gate_mul_quant", 300, 5120, device)[0]
    expected = per_token_group_quant_fp8(x, 128, column_major_scales=True, use_ue8m0=True)
    assert_agree(radiance_kernels.gate_mul_quant(x, None, group_size=128, round_from=1), expected)
