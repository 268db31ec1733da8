"""Registers launchers as `torch.ops.radiance_kernels.*`, so that torch.compile keeps each as one node."""

from collections.abc import Callable
from typing import Any

import torch

_LIBRARY = torch.library.Library("radiance_kernels", "FRAGMENT")


def define_op(schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> Callable[..., Any]:
    """Define an inference-only op. This costs less per eager call than `torch.library.custom_op`."""
    name = _LIBRARY.define(schema, tags=(torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag))
    _LIBRARY.impl(name, run, "CUDA")
    _LIBRARY.impl(name, run, "CPU")
    _LIBRARY.impl(name, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(f"radiance_kernels::{name}", fake, lib=_LIBRARY)
    return getattr(torch.ops.radiance_kernels, name).default
