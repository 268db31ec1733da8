"""Hooks that only tests switch on."""

import os
import threading
from unittest import mock

_one_at_a_time = threading.Lock()  # vLLM starts its workers from several threads


def passing(wrapped, instance, args, kwargs):
    return wrapped(*args, **kwargs)


def sigmoid_for_silu(wrapped, instance, args, kwargs):
    """A wrong kernel of a plausible kind: the GDN norm with the other gate."""
    return wrapped(*args[:4], "sigmoid", **kwargs)


def fail_on_second_rank(wrapped, instance, args, kwargs):
    import torch

    if torch.distributed.get_rank() == 1:
        raise torch.OutOfMemoryError("no memory on purpose")
    return wrapped(*args, **kwargs)


def break_layer(layer, context):
    layer.mlp.act_fn = None
    layer.input_layernorm.weight.data = layer.input_layernorm.weight.data + 5
    raise ValueError("broken on purpose")


def estrange_workers(wrapped, instance, args, kwargs):
    """Start rank 0 without hooks, and rank 1 with another option."""
    variable = "RADIANCE_HOOK_FUSED_QUANT__SILU" if kwargs["rank"] else "RADIANCE_HOOKS"
    with _one_at_a_time, mock.patch.dict(os.environ, {variable: "0"}):
        return wrapped(*args, **kwargs)


def always(wrapped, instance, args, kwargs):
    return True


def twin_for_mxfp4(wrapped, gemm, args, kwargs):
    from radiance_kernels import reference

    if gemm.matrix.NAME != "mxfp4":
        return wrapped(*args, **kwargs)
    gemm.choices, gemm._limits = tuple(args[0][-1:]), []
    gemm._launches = [lambda out, *inputs: out.copy_(reference.gemm(gemm.matrix, *inputs))]
    return None


def shifted(wrapped, instance, args, kwargs):
    return wrapped(*args, **kwargs).roll(1, 1)


def shifted_out(wrapped, instance, args, kwargs):
    result = wrapped(*args, **kwargs)
    return result._replace(out=result.out.roll(1, 1))


def narrow_negated(wrapped, instance, args, kwargs):
    wide, narrow = wrapped(*args, **kwargs)
    return wide, -3 * narrow


def larger(wrapped, instance, args, kwargs):
    return wrapped(*args, **kwargs) * 1.05


def larger_output(wrapped, instance, args, kwargs):
    wrapped(*args, **kwargs)
    args[0].mul_(1.05)


def larger_scales(wrapped, instance, args, kwargs):
    q, scale, *rest = wrapped(*args, **kwargs)
    return (q, scale * 1.05, *rest) if scale is not None else (q * 1.05, None, *rest)


def make_odd(block, context):
    import torch

    import radiance_hooks

    shared, routed = block.shared_expert, block.experts.routed_experts
    oddity = radiance_hooks.options("odd_block")["oddity"]
    if oddity == "bias":
        shared.down_proj.bias = torch.nn.Parameter(torch.full_like(block.gate.weight[0], 0.01), False)
    elif oddity == "scale":
        shared.down_proj.forward = lambda x, forward=shared.down_proj.forward: forward(1.1 * x)
    elif oddity == "forward_hook":
        shared.act_fn.register_forward_hook(lambda module, given, result: result.roll(1, -1))
    elif oddity == "late_forward_hook":  # after the check at load, which does not call the block

        def watch_router(*_):
            block.gate.register_forward_hook(lambda *_: radiance_hooks.fired("odd_block", site="router"))

        block.register_forward_pre_hook(watch_router)
    else:
        routed.forward_modular = lambda *a, run=routed.forward_modular, **k: 1.5 * run(*a, **k)
