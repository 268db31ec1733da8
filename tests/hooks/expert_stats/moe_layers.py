"""A script for the CPU platform: vLLM's own MoE layers under the hook, arranged as no CPU server can be.

It takes a checkpoint, for its config, and prints what each arrangement wrote and what it should have.
"""

import contextlib
import json
import os
import sys
from unittest import mock

import torch
from vllm import forward_context
from vllm.config import set_current_vllm_config
from vllm.distributed import ensure_model_parallel_initialized, init_distributed_environment
from vllm.engine.arg_utils import EngineArgs

import radiance_hooks
from radiance_hooks.engine import post_load, runtime
from radiance_hooks.hooks.expert_stats import seams

EXPERTS, TOP_K, HIDDEN = 8, 2, 128


@contextlib.contextmanager
def serving(config, layers):
    """Load `layers` as a model. Yields a function that runs a padded step, and a list for the file's layers."""
    model = torch.nn.ModuleList(layers)
    for parameter in model.parameters():
        if parameter.is_floating_point():
            parameter.data.normal_(std=0.1)
    post_load.run(runtime.engine, model, config, config.model_config, is_draft=False)
    recorder, seams.recorder, written = seams.recorder, None, []
    recorder.start(torch.zeros(0).device)

    @contextlib.contextmanager
    def step(real, padded):
        recorder.expect("target", real)
        with forward_context.set_forward_context(None, config, num_tokens=padded):
            yield

    yield step, written
    recorder.stop()
    written += json.loads(recorder.path.read_text())["layers"]
    config.compilation_config.static_forward_context.clear()


def tally(ids, weights=None):
    weights = None if weights is None else weights.flatten().double()
    return ids.flatten().long().bincount(weights, minlength=EXPERTS).tolist()


def plain_layers(count, **options):
    from vllm.model_executor.layers.fused_moe.layer import FusedMoEFactory

    return [
        FusedMoEFactory(EXPERTS, TOP_K, HIDDEN, 64, prefix=f"layers.{i}", **options) for i in range(count)
    ]


def route(layer, logits):
    return layer.router.select_experts(torch.zeros(len(logits), HIDDEN), logits)


def padding(config):
    """Five tokens in a batch of eight, with no padding mask from vLLM, after a warm-up pass."""
    layers, logits = plain_layers(3), torch.randn(3, 8, EXPERTS)
    with serving(config, layers) as (step, written):
        for real in (0, 5):
            with step(real, 8):
                for layer, own in zip(layers, logits, strict=True):
                    route(layer, own)
    top, ids = logits[:, :5].topk(TOP_K)
    weights = [tally(*pair) for pair in zip(ids, top.softmax(-1), strict=True)]
    return {"written": written, "counts": list(map(tally, ids)), "weights": weights}


def load_balancer(config):
    from vllm.model_executor.layers.fused_moe.router.base_router import BaseRouter

    (layer,), logits = plain_layers(1), torch.randn(6, EXPERTS)
    mirrored = mock.patch.object(BaseRouter, "_apply_eplb_mapping", lambda router, ids: EXPERTS - 1 - ids)
    with mirrored, serving(config, [layer]) as (step, written), step(6, 6):
        physical = route(layer, logits)[1]
    return {"written": written, "counts": [tally(logits.topk(TOP_K).indices)], "physical": tally(physical)}


def bypasses(config):
    """A monolithic kernel, a layer that never asks its router, one that does so at times, and a usual one."""
    layers = plain_layers(4)
    method = layers[0].routed_experts.quant_method
    method.__class__ = type("Monolith", (type(method),), {"is_monolithic": True})
    with serving(config, layers) as (step, written):
        for routed in (layers[2:], layers[3:]):
            with step(3, 3):
                for layer in routed:
                    route(layer, torch.randn(3, EXPERTS))
    return {"written": written}


def deepseek(config, backend="auto"):
    """A layer that looks experts up by token id, and one that scores them."""
    from vllm.model_executor.layers.fused_moe import deep_gemm_mega_moe as mega
    from vllm.models.deepseek_v4.nvidia import model

    text = config.model_config.hf_config
    text.update({"n_routed_experts": EXPERTS, "n_shared_experts": None, "swiglu_limit": None})
    text.update({"norm_topk_prob": True, "routed_scaling_factor": 1.5, "topk_method": "noaux_tc"})
    text.update({"moe_intermediate_size": 128, "num_hash_layers": 1})
    config.kernel_config.moe_backend, config.parallel_config.enable_expert_parallel = (
        backend,
        backend != "auto",
    )
    with (  # DeepGEMM needs a card. The routing ahead of it is DeepSeek's own.
        mock.patch.object(mega, "check_deep_gemm_mega_moe_supported"),
        mock.patch.object(mega.DeepGemmMegaMoEExperts, "forward", autospec=True),
        mock.patch.object(model, "_use_mega_gate", return_value=False),
    ):
        layers = [model.DeepseekV4MoE(config, prefix=f"layers.{i}.ffn", num_hash_layers=1) for i in range(2)]
        x, tokens = torch.randn(8, HIDDEN), torch.arange(8)
        with serving(config, layers) as (step, written), step(5, 8):
            for layer in layers if backend == "auto" else ():
                layer.experts.routed_experts.quant_method.process_weights_after_loading(
                    layer.experts.routed_experts
                )
            for layer in layers:
                layer(x, tokens)
    scores = (
        torch.nn.functional.softplus(layers[1].gate(x)[0]).sqrt() + layers[1].gate.e_score_correction_bias
    )
    ids = layers[0].gate.tid2eid[:5], scores[:5].topk(TOP_K).indices
    return {"written": written, "counts": list(map(tally, ids)), "experts": type(layers[0].experts).__name__}


def mega_moe(config):
    return deepseek(config, "deep_gemm_mega_moe")


def shares(config):
    """The tokens that each rank would count, for two data-parallel batches of 5 and 3 on two-way TP."""
    from radiance_hooks.hooks.expert_stats.rows import Ranks, share_of

    batches = [[f"{name}{i}" for i in range(size)] for name, size in (("a", 5), ("b", 3))]
    across = forward_context.DPMetadata(torch.tensor([5, 3]))
    context = forward_context.create_forward_context(None, config, across)
    padded = [[*batch, "padding"] for batch in batches]
    arrangements = {
        "replicated": (1, lambda dp, tp: batches[dp]),
        "gathered": (1, lambda dp, tp: batches[0] + batches[1]),
        "sharded": (
            2,
            lambda dp, tp: padded[dp][tp * len(padded[dp]) // 2 : (tp + 1) * len(padded[dp]) // 2],
        ),
        "sharded, then gathered": (2, lambda dp, tp: padded[0] + padded[1]),
    }
    counted = {name: [] for name in arrangements}
    for name, (shards, rows_of) in arrangements.items():
        for dp, tp in ((0, 0), (0, 1), (1, 0), (1, 1)):
            with across.sp_local_sizes(shards):
                share = share_of(len(rows_of(dp, tp)), context, Ranks(dp, tp, 2))
            counted[name] += rows_of(dp, tp)[share.start : share.stop][: len(batches[dp]) - share.first]
    return {"counted": counted, "unknown": share_of(4, context, Ranks(0, 0, 2))}


def no_folder(config):
    config.kernel_config.moe_backend, config.parallel_config.enable_expert_parallel = "auto", False
    del os.environ["RADIANCE_HOOK_EXPERT_STATS__DIR"]
    os.environ["RADIANCE_HOOK_EXPERT_STATS"] = "1"
    radiance_hooks.install()
    post_load.run(
        runtime.engine, torch.nn.ModuleList(plain_layers(1)), config, config.model_config, is_draft=False
    )
    status = radiance_hooks.status()["expert_stats"]
    return status.state, status.reason


def main(checkpoint, rendezvous):
    radiance_hooks.install()
    config = EngineArgs(checkpoint, enforce_eager=True, max_model_len=64).create_engine_config()
    from radiance_hooks.testing.cpu import worker  # noqa: F401  # lets this process run MoE layers

    torch.manual_seed(0)
    with set_current_vllm_config(config), torch.inference_mode():
        init_distributed_environment(1, 0, f"file://{rendezvous}", 0, "gloo")
        ensure_model_parallel_initialized(1, 1)
        cases = padding, load_balancer, bypasses, shares, deepseek, mega_moe, no_folder
        print(json.dumps({case.__name__: case(config) for case in cases}))


if __name__ == "__main__":
    main(*sys.argv[1:])
