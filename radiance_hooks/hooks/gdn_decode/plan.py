"""The post-load step. It returns why a layer stays as it is, or sets it up."""

import os
from typing import Any

import torch
from vllm import envs

from radiance_hooks import LoadContext
from radiance_hooks.hooks.fp8_input import Scheme, accepted_by, cannot_run
from radiance_hooks.hooks.gdn_decode import HOOK
from radiance_hooks.hooks.gdn_decode.site import Decoder
from radiance_hooks.toolkit import compat
from radiance_hooks.toolkit.auto import unless_forced, unmeasured
from radiance_kernels.gdn import MOST_TOKENS


def take_over(gdn: Any, context: LoadContext) -> str | None:
    if reason := _obstacle(gdn, context) or _unwanted(gdn, context):
        return reason
    setattr(gdn, compat.packed_gdn_switch(gdn), False)
    gdn.radiance_decoder = Decoder(drafts=gdn.num_spec > 0)
    return None


def _obstacle(gdn: Any, context: LoadContext) -> str | None:
    if gdn.use_replayssm:
        return "ReplaySSM keeps the state in another form"
    if envs.VLLM_BATCH_INVARIANT:
        return "VLLM_BATCH_INVARIANT is set, and steps with a prefill take other kernels"
    if compat.offloads_weights(context.vllm_config):
        return "weights are offloaded, and our kernels read them early"
    if gdn.num_spec >= MOST_TOKENS:
        return f"there are more than {MOST_TOKENS - 1} drafts"
    if gdn.head_k_dim != gdn.head_v_dim or gdn.head_k_dim not in (16, 32, 64, 128):
        return "its key and value heads do not share a size of 16, 32, 64 or 128"
    if gdn.conv1d.bias is not None or gdn.activation not in ("silu", "swish") or gdn.beta_scale != 1:
        return "its convolution or its gates are not the usual ones"
    if gdn.get_state_dtype()[0] != context.model_config.dtype:
        return "the convolution's cache has another type than the activations"
    return cannot_run(context.vllm_config, context.model_config)


def _unwanted(gdn: Any, context: LoadContext) -> str | None:
    if "VLLM_GDN_DECODE_KERNEL" in os.environ:
        return unless_forced(HOOK, "VLLM_GDN_DECODE_KERNEL asks for a kernel by name")
    if gdn.get_state_dtype()[1] != torch.float32:
        return unless_forced(HOOK, "its gain is measured with a float32 state only")
    if context.vllm_config.lora_config is not None or accepted_by(gdn.out_proj, "out_proj") != Scheme(None):
        return unless_forced(HOOK, "it gains only between linears that take per-token FP8 from our kernels")
    if compat.is_compiled(context.model):
        return unless_forced(HOOK, "its gain is not measured in compiled models")
    return unmeasured(HOOK)
