"""Hooks that only the tests of the race switch on."""

import radiance_hooks

_called = []


def ours(wrapped, instance, args, kwargs):
    _called.append(instance)
    return wrapped(*args, **kwargs)


def larger(wrapped, instance, args, kwargs):
    return 1.05 * wrapped(*args, **kwargs)


def clock(call, tokens):
    """From `from_tokens` on ours is slow. A dense plan of one group is a little faster than any other."""
    import torch

    from radiance_hooks.race.timing import Timing

    options = radiance_hooks.options("made_up_clock")
    _called.clear()
    call()
    if not _called or getattr(call, "__name__", "") == "stock":  # vLLM's MoE block may call our dense GEMM
        return Timing(100, options["spread"])
    us = options["ours"] + options["by_rank"] * torch.distributed.get_rank()
    if hasattr(_called[-1], "choice") and _called[-1].choice(tokens).plan.groups == 1:
        us *= 0.9
    return Timing(200 if tokens >= options["from_tokens"] else us, options["spread"])
