"""The shorter launch hands the driver what Triton's own route does. Run as a file, it records both."""

import json
import os
import sys
import types

import pytest


def scaled_copy():
    import triton
    import triton.language as tl

    @triton.jit(do_not_specialize=["count"])
    def kernel(
        source, target, bias, stride, count, factor, BLOCK: tl.constexpr, NEGATE: tl.constexpr = False
    ):
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        values = tl.load(source + at * stride, at < count) * factor
        if bias is not None:
            values += tl.load(bias)
        tl.store(target + at, -values if NEGATE else values, at < count)

    return kernel


def calls(device):
    """Each differs from the first in one thing that Triton specialises on, or in one that it does not."""
    import torch

    source, target = torch.arange(4096.0, device=device), torch.zeros(64, device=device)
    first = {"source": source, "bias": None, "stride": 16, "count": 64, "factor": 2.0, "BLOCK": 64}
    changes = [{}, {"stride": 32}, {"count": 1}, {"factor": 3.0}, {"source": source[4:]}]
    changes += [{"stride": 1}, {"stride": 3}, {"source": source[1:]}, {"source": source.half()}]
    changes += [{"bias": source[8:]}, {"BLOCK": 32}, {"NEGATE": True}, {"num_warps": 1}]
    for at, change in enumerate(changes * 2):
        named = first | change
        yield [(2,), (2, 1), (2, 1, 3)][at % 3], (named.pop("source"), target), named


def record():
    import torch
    import triton
    from triton.backends.compiler import GPUTarget

    from radiance_hooks.hooks.lean_step import launches

    launched = []

    def launcher(source, metadata):
        def launch(x, y, z, stream, function, packed, told, enter, leave, *arguments):
            values = [it.data_ptr() if torch.is_tensor(it) else it for it in arguments]
            launched.append(([x, y, z, stream, function, packed, values], enter is None))

        return launch

    driver = types.SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: len(launched),
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
        launcher_cls=launcher,
        utils=types.SimpleNamespace(
            load_binary=lambda name, binary, *rest: (object(), id(binary), 0, 0, 1024),
            get_device_properties=lambda device: {"max_shared_mem": 1 << 16},
            unload_module=lambda module: None,
        ),
    )
    triton.runtime.driver.set_active(driver)
    kernel, cases = scaled_copy(), list(calls("cpu"))

    def launch_all():
        launched.clear()
        for grid, args, named in cases:
            kernel[grid](*args, **named)
        return {"launches": [it for it, _ in launched], "direct": [direct for _, direct in launched]}

    found = {"triton": launch_all()}
    launches.runners_kernels = lambda: [kernel]
    launches.shorten_runners_kernels()
    found["short"] = launch_all()
    triton.knobs.runtime.launch_exit_hook.add(print)
    found["watched"] = launch_all()
    triton.knobs.runtime.launch_exit_hook.remove(print)
    kernel = scaled_copy()
    found["another"] = launch_all()
    return found


@pytest.fixture(scope="module")
def recorded(run_script):
    return run_script(
        __file__, environment=os.environ | {"TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": ""}
    )


def test_the_driver_gets_the_same_kernel_grid_stream_and_arguments(recorded):
    assert recorded["short"]["launches"] == recorded["triton"]["launches"]
    assert len({launch[4] for launch in recorded["short"]["launches"]}) == 9


def test_only_the_first_launch_of_a_specialisation_takes_tritons_route(recorded):
    assert not any(recorded["triton"]["direct"])
    assert recorded["short"]["direct"] == [False] + [True] * 4 + [False] * 8 + [True] * 13


def test_launch_hooks_get_tritons_route(recorded):
    assert recorded["watched"] == recorded["triton"]


def test_other_kernels_keep_tritons_route(recorded):
    assert recorded["another"]["direct"] == recorded["triton"]["direct"]


@pytest.mark.gpu
def test_a_card_computes_the_same():
    import torch

    from radiance_hooks.hooks.lean_step.launches import DirectRun

    stock, short = scaled_copy(), scaled_copy()
    short.run = DirectRun(short)
    for grid, (source, target), named in calls("cuda"):
        expected = torch.zeros_like(target)
        stock[grid](source, expected, **named)
        short[grid](source, target.zero_(), **named)
        assert torch.equal(target, expected)


if __name__ == "__main__":
    sys.stdout.write("\n" + json.dumps(record()) + "\n")
