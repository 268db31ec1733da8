"""Kernels for mixtures of experts (MoE): a whole block for a few tokens, and counts of the chosen experts."""

from radiance_kernels.moe.block import MoeBlock, Routed
from radiance_kernels.moe.weights import Experts, Router

__all__ = ["Experts", "MoeBlock", "Routed", "Router"]
