"""What `gdn_decode` and `fp8_gemm` take on a Hopper card. The server tests show that they then fire."""

from types import SimpleNamespace

import pytest
import torch

from radiance_hooks import LoadContext


@pytest.fixture
def decide(monkeypatch):
    from vllm.model_executor.layers.quantization.utils import quant_utils

    from radiance_hooks.hooks.gdn_decode import plan

    monkeypatch.setattr(plan, "_obstacle", lambda *arguments: None)
    monkeypatch.setattr(plan, "unmeasured", lambda hook: None)

    def reason(key="kFp8DynamicTokenSym", compiled=False, lora=None, state=torch.float32):
        out_proj = SimpleNamespace(
            quant_method=None, input_size_per_partition=128, _input_quant_key=getattr(quant_utils, key, None)
        )
        gdn = SimpleNamespace(out_proj=out_proj, num_spec=0, get_state_dtype=lambda: (torch.bfloat16, state))
        model = torch.nn.Module()
        model.do_not_compile = not compiled
        found = plan.take_over(gdn, LoadContext("", model, SimpleNamespace(lora_config=lora), None, False))
        assert hasattr(gdn, "radiance_decoder") == (found is None)
        return found

    return reason


@pytest.mark.parametrize(
    ("layer", "words"),
    [
        ({"key": "none"}, "per-token FP8"),
        ({"key": "kFp8Dynamic128Sym"}, "per-token FP8"),
        ({"lora": object()}, "per-token FP8"),
        ({"compiled": True}, "compiled"),
        ({"state": torch.bfloat16}, "float32 state"),
    ],
)
@pytest.mark.parametrize("switch", ["auto", "1"])
def test_auto_takes_only_what_is_measured_faster(radiance, decide, layer, words, switch):
    radiance.install(RADIANCE_HOOK_GDN_DECODE=switch)
    assert decide() is None
    if switch == "1":
        assert decide(**layer) is None
    else:
        assert words in decide(**layer) and "RADIANCE_HOOK_GDN_DECODE=1" in decide(**layer)


@pytest.mark.parametrize(("requests", "ours"), [(0, False), (1, True), (64, True), (65, False)])
def test_large_plain_steps_stay_with_vllm(requests, ours):
    from radiance_hooks.hooks.gdn_decode.site import Decoder

    step = SimpleNamespace(
        num_decodes=requests, num_actual_tokens=requests, non_spec_state_indices_tensor=torch.arange(100)
    )
    assert (Decoder(drafts=False)._requests(step) is not None) == ours


@pytest.fixture
def fp8_linear(monkeypatch, radiance):
    """Makes linears as CUTLASS leaves them. The torch twin stands in for the GEMM, and notes each width."""
    from vllm.model_executor.kernels.linear.scaled_mm.cutlass import CutlassFP8ScaledMMLinearKernel

    from radiance_hooks.hooks.fp8_gemm import plan
    from radiance_kernels import reference
    from radiance_kernels.gemm import fp8

    def gemm(q, scale, weight, *rest, **options):
        assert weight.is_contiguous()
        make.widths.add(len(weight))
        return reference.fp8_gemm(q, scale, weight, *rest, **options)

    def make(rows):
        kernel = object.__new__(CutlassFP8ScaledMMLinearKernel)
        kernel.layer_param_names, kernel.logical_output_size = ("weight", "weight_scale"), rows
        kernel.config, kernel.quant_fp8 = SimpleNamespace(activation_quant_key=plan.kFp8DynamicTokenSym), None
        weight, scales = torch.randn(rows, 32).to(torch.float8_e4m3fn).T, torch.rand(rows, 1)
        return SimpleNamespace(kernel=kernel, weight=weight, weight_scale=scales, bias=None, input_size=32)

    radiance.install()
    for name, answer in ("_model_obstacle", None), ("cannot_run", None), ("is_hopper", True):
        monkeypatch.setattr(plan, name, lambda *arguments, answer=answer: answer)
    monkeypatch.setattr(plan, "_checked", set())
    monkeypatch.setattr(fp8, "fp8_gemm", gemm)
    make.widths = set()
    return make


def test_replicated_and_merged_linears_are_checked_at_load(fp8_linear):
    from radiance_hooks.hooks.fp8_gemm.plan import take_over
    from radiance_hooks.hooks.gdn_merge.plan import _join

    context = LoadContext("", None, None, SimpleNamespace(dtype=torch.bfloat16), False)
    linears = fp8_linear(128), fp8_linear(16)
    assert [take_over(linear, context) for linear in linears] == [None, None]
    assert _join(linears, "FP8", context).few_tokens is linears[0].kernel.radiance_few_tokens
    assert fp8_linear.widths == {128, 16, 144}
