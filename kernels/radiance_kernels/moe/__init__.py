"""Kernels for mixtures of experts (MoE): a whole block, and counts of the chosen experts."""

from radiance_kernels.moe.block import MoeBlock, Routed
from radiance_kernels.moe.chosen import ChosenExperts
from radiance_kernels.moe.plans import AnyExperts
from radiance_kernels.moe.weights import Experts, Router

__all__ = ["AnyExperts", "ChosenExperts", "Experts", "MoeBlock", "Routed", "Router"]
