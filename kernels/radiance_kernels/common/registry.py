"""Registers launchers as `torch.ops.radiance_kernels.*`, so that torch.compile keeps each as one node."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

_LIBRARY = torch.library.Library("radiance_kernels", "FRAGMENT")


def define_op(schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> Callable[..., Any]:
    """Define an inference-only op. This costs less per eager call than `torch.library.custom_op`."""
    name = _LIBRARY.define(schema, tags=(torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag))
    _LIBRARY.impl(name, run, "CUDA")
    _LIBRARY.impl(name, run, "CPU")
    _LIBRARY.impl(name, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(f"radiance_kernels::{name}", fake, lib=_LIBRARY)
    return getattr(torch.ops.radiance_kernels, name).default


def define_producer(schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> Callable[..., Any]:
    """Prefills without a CUDA graph wait for the CPU, so a call that nothing traces skips torch's dispatcher."""
    op = define_op(schema, run, fake)

    def call(x: torch.Tensor, *rest: Any) -> Any:
        is_traced = torch.compiler.is_compiling() or is_in_torch_dispatch_mode() or x.is_meta
        return (op if is_traced else run)(x, *rest)

    return call
