"""The post-load step. It returns why a layer stays as it is, or sets it up."""

import dataclasses
import os
from typing import Any

import torch

from radiance_hooks import LoadContext
from radiance_hooks.binding import compat
from radiance_hooks.hooks.gdn_decode import HOOK
from radiance_hooks.hooks.gdn_decode.advice import consider_replayssm
from radiance_hooks.hooks.gdn_decode.check import check_step
from radiance_hooks.hooks.gdn_decode.many_drafts import STOCK_TOKENS
from radiance_hooks.hooks.gdn_decode.race import why_slower
from radiance_hooks.hooks.gdn_decode.site import Decoder
from radiance_hooks.linears import describe
from radiance_hooks.toolkit import obstacles
from radiance_hooks.toolkit.auto import unless_forced, why_off_on_this_card
from radiance_hooks.toolkit.gdn import why_no_kernels
from radiance_kernels.common.launch import RELEASE_FIRST, target_of


def take_over(gdn: Any, context: LoadContext) -> str | None:
    if reason := why_no_kernels(HOOK, gdn, context) or _unwanted(gdn, context):
        return reason
    decoder = Decoder(drafts=compat.verified_drafts(context.vllm_config) > 0, early=False)
    check_step(gdn, decoder, context)
    # Our early reads are safe only in a chain of our own kernels, into which Inductor may put some of its own.
    decoder = dataclasses.replace(decoder, early=target_of(gdn.A_log.device).pdl == RELEASE_FIRST)
    if not _stands_alone(gdn) and (reason := why_slower(gdn, decoder, context)):
        return reason
    setattr(gdn, compat.packed_gdn_switch(gdn), False)
    usual, *wider = sorted(compat.decode_widths(context.vllm_config))
    gdn.radiance_decoder = dataclasses.replace(decoder, usual_tokens=usual if wider else 0)
    consider_replayssm(context.vllm_config)
    return None


def _stands_alone(gdn: Any) -> bool:
    """Whether there are more drafts than vLLM's ReplaySSM kernel verifies, so that ours has no fallback."""
    return gdn.use_replayssm and gdn.num_spec >= STOCK_TOKENS


def _unwanted(gdn: Any, context: LoadContext) -> str | None:
    if _stands_alone(gdn):
        return None
    if "VLLM_GDN_DECODE_KERNEL" in os.environ:
        return unless_forced(HOOK, "VLLM_GDN_DECODE_KERNEL asks for a kernel by name")
    if gdn.get_state_dtype()[1] != torch.float32 and (
        reason := unless_forced(HOOK, "its gain is measured with a float32 state only", may_gain=True)
    ):
        return reason
    out_proj = describe(gdn.out_proj)
    if obstacles.lora(context) or not (out_proj.input.dynamic or out_proj.starts_early):
        return unless_forced(HOOK, "it gains only ahead of an out_proj that takes its input from our kernels")
    if compat.is_compiled(context.model):
        return unless_forced(HOOK, "its gain is not measured in compiled models", may_gain=True)
    return why_off_on_this_card(HOOK)
