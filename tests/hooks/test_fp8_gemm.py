"""Which calls take our FP8 GEMMs, also from inside one compiled graph."""

from types import SimpleNamespace

import pytest
import torch

from radiance_hooks.linears.attach import attach
from radiance_hooks.linears.block_fp8 import BesideCutlass, BlockFp8
from radiance_hooks.linears.inputs import PER_128
from radiance_hooks.testing.quantise import quantise_block_fp8
from radiance_kernels import reference
from radiance_kernels.gemm.plans import Plan, Row


class BesideTwin(BesideCutlass):
    """The torch twin stands in for the library, and notes the token counts that reach it."""

    @classmethod
    def unbound(cls, q, scale, weights, bias, rows, dtype):
        BesideTwin.counts.append(len(q))
        q, scale = PER_128.quantise(q) if scale is None else (q, scale)
        return reference.block_fp8_gemm(q, scale, *weights, bias, dtype=dtype)


class StockKernel:
    apply_input_quant = False

    def apply_weights(self, layer, x, bias=None):
        return "stock"


@pytest.fixture
def linear(device):
    BesideTwin.counts = []
    layer = SimpleNamespace(**quantise_block_fp8(torch.randn(128, 256, device=device) / 16))
    gemm = BesideTwin(BesideTwin.weights_of(layer), 128, torch.bfloat16)
    kernel = StockKernel()
    attach(BlockFp8(layer, kernel), gemm, "fp8_gemm")
    return kernel, layer


@pytest.mark.parametrize("quantised", [False, True])
def test_one_graph_chooses_by_token_count(device, linear, quantised):
    (kernel, layer), graphs = linear, []

    def forward(x):
        given = PER_128.carry(*PER_128.quantise(x), x.dtype) if quantised else x
        return kernel.apply_weights(layer, given)

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    compiled = torch.compile(forward, backend=backend, fullgraph=True)
    for tokens in 65, 2, 64:
        x = torch.randn(tokens, 256, device=device).bfloat16()
        torch._dynamo.mark_dynamic(x, 0)
        expected = reference.block_fp8_gemm(*PER_128.quantise(x), layer.weight, layer.weight_scale)
        torch.testing.assert_close(compiled(x), expected, atol=0.01, rtol=0.01)
    assert len(graphs) == 1 and BesideTwin.counts == [65]


def test_many_plain_tokens_take_stocks_route(device, linear):
    kernel, layer = linear
    x = torch.zeros(65, 256, device=device).bfloat16()
    assert kernel.apply_weights(layer, x) == "stock"


def test_a_token_count_at_which_stock_measured_faster_stays_with_it(linear):
    gemm, plan = linear[0].radiance_gemm, Plan(8, 1, 256, 3)
    gemm.ours.choices, gemm.ours._limits = (Row(8, plan, False, 1, 2), Row(64, plan, False, 2, 1)), [8]
    assert [gemm.takes(tokens) for tokens in (1, 8, 9, 64)] == [True, True, False, False]


def test_another_dtype_than_the_models_takes_stocks_route(device, linear):
    kernel, layer = linear
    x = torch.zeros(2, 256, device=device)
    assert kernel.apply_weights(layer=layer, x=x) == "stock"


def test_it_is_on_by_default_under_cuda_graphs(radiance, monkeypatch):
    """A CPU server has no graphs, so it never comes this far."""
    from vllm.config import CompilationConfig

    from radiance_hooks.hooks.fp8_gemm import plan

    radiance.install(text="")
    monkeypatch.setattr(plan, "why_off_on_this_card", lambda hook: None)
    config = SimpleNamespace(compilation_config=CompilationConfig(cudagraph_mode="FULL_AND_PIECEWISE"))
    assert plan._off_by_default(BlockFp8(None), SimpleNamespace(vllm_config=config)) is None
