"""Time CSF decoding and PLE expansion on the shapes of Qwen3.8-Flash-Next-FP4-Local.

    python benchmarks/loading.py [--json FILE] [csf] [scaling] [ple] [ordinary]

It needs vLLM 0.34 or later, whose decoder is the baseline, and uses a GPU if there is one.
"""

import argparse
import functools
import itertools
import json
import platform
import re
import statistics
import sys
import tempfile
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
import triton
from safetensors.torch import save_file

from radiance_hooks.formats.checkpoint.csf import CODECS
from radiance_hooks.formats.checkpoint.csf import MARK as CSF_MARK
from radiance_hooks.formats.checkpoint.csf.stream import ScaleDecoder
from radiance_hooks.formats.checkpoint.ple import MARK as PLE_MARK
from radiance_hooks.formats.checkpoint.ple_stream import expand_shard
from radiance_hooks.formats.checkpoint.source import Source, Weights
from radiance_hooks.testing.fp4local import random_scales, random_table
from radiance_kernels.loading.nvfp4 import nvfp4_dequant, nvfp4_dequant_reference

PROJECTIONS = {"down_proj": (2560, 40), "gate_proj": (640, 160), "up_proj": (640, 160)}
MATRICES, SHARD_ROWS, TABLE_WIDTH = 73_728, 2_500_012, 160
GPU = torch.device("cuda") if torch.cuda.is_available() else None
DEVICES = {"cpu": None} | ({"gpu": GPU} if GPU else {})
CLOCK = time.perf_counter if GPU else time.process_time  # CPU time ignores a machine's other work
Row = dict[str, Any]


def race(arms: Mapping[str, Callable[[], object]], repeats: int) -> dict[str, list[float]]:
    """Seconds for each arm: the median, the fastest and the slowest. Arms take turns, so noise hits all."""
    times: dict[str, list[float]] = {name: [] for name in arms}
    for _ in range(1 + repeats):
        for name, arm in arms.items():
            start = CLOCK()
            arm()
            if GPU:
                torch.cuda.synchronize()
            times[name].append(CLOCK() - start)
    return {name: [f(runs[1:]) for f in (statistics.median, min, max)] for name, runs in times.items()}


def consume(stream: Callable[[Weights], Weights], weights: Weights, to: torch.device | None = None) -> None:
    deque((tensor.to(to) if to else tensor for _, tensor in stream(weights)), maxlen=0)


def ours(device: torch.device | None) -> Callable[[Weights], Weights]:
    return lambda weights: ScaleDecoder(Source("memory"), lambda: device)(weights)


@functools.cache
def layer_parts(encoding: str) -> list[tuple[str, torch.Tensor]]:
    """The parts of one layer's 1,536 matrices, in file order, each in memory of its own."""
    codec, rng = CODECS[encoding], np.random.default_rng(0)
    samples = {
        name: [codec.encode(random_scales(rng, *shape)) for _ in range(8)]
        for name, shape in PROJECTIONS.items()
    }
    return [
        (f"experts.{expert}.{name}.weight_scale.{part}", torch.tensor(array))
        for expert in range(512)
        for name in PROJECTIONS
        for part, array in sorted(zip(codec.parts, samples[name][expert % 8], strict=True))
    ]


def csf_stream(encoding: str, matrices: int) -> list[tuple[str, torch.Tensor]]:
    parts = (
        (f"layers.{i}.{name}", tensor) for i in itertools.count() for name, tensor in layer_parts(encoding)
    )
    return list(itertools.islice(parts, matrices * len(CODECS[encoding].parts)))


def csf() -> Iterator[Row]:
    from vllm.model_executor.layers.quantization.utils.nvfp4_utils import csf_weights_transform

    for encoding, matrices in ("csf", 6144), ("csf_32x2_v1", 1536):
        weights, stock = csf_stream(encoding, matrices), csf_weights_transform([encoding])
        sample = csf_stream(encoding, 700)
        expected, arms = dict(stock(sample)), {}
        for where, device in DEVICES.items():
            found = dict(ours(device)(sample))
            if any(
                not torch.equal(found[n].view(torch.uint8).cpu(), t.view(torch.uint8))
                for n, t in expected.items()
            ):
                sys.exit(f"{encoding} on the {where} differs from vLLM's decoder")
            # With a GPU, both arms begin with parts in host memory and end with scales on the card.
            arms[f"vllm {where}"] = functools.partial(consume, stock, weights, device)
            arms[f"ours {where}"] = functools.partial(consume, ours(device), weights, device)
        times = race(arms, 5)
        for where in DEVICES:
            yield {
                "what": f"{encoding}, {where}",
                "vllm_us_per_matrix": [1e6 * t / matrices for t in times[f"vllm {where}"]],
                "ours_us_per_matrix": [1e6 * t / matrices for t in times[f"ours {where}"]],
                "speedup": times[f"vllm {where}"][0] / times[f"ours {where}"][0],
            }


def scaling() -> Iterator[Row]:
    streams = {"tenth": csf_stream("csf", MATRICES // 10), "all": csf_stream("csf", MATRICES)}
    for where, device in DEVICES.items():
        times = race({name: functools.partial(consume, ours(device), s) for name, s in streams.items()}, 3)
        yield {
            "what": f"csf, {MATRICES} matrices against a tenth, {where}",
            "seconds": times["all"],
            "ratio": times["all"][0] / times["tenth"][0],
        }


def resident(field: str) -> int:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) << 10


def ple() -> Iterator[Row]:
    packed, block_scale = random_table(np.random.default_rng(0), SHARD_ROWS, TABLE_WIDTH)
    scale, output = torch.tensor([3.324236e-05]), SHARD_ROWS * TABLE_WIDTH * 2
    expected = nvfp4_dequant_reference(packed[-4096:], block_scale[-4096:], scale)
    for where, device in DEVICES.items():
        expand_shard(packed[:64], block_scale[:64], scale, device)  # compiles
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        before = resident("VmRSS")
        if device:
            torch.cuda.reset_peak_memory_stats()
            before += torch.cuda.memory_allocated()
        tail = expand_shard(packed, block_scale, scale, device)[-4096:].clone()
        peak = resident("VmHWM") + (torch.cuda.max_memory_allocated() if device else 0)
        if not torch.equal(tail.cpu(), expected):
            sys.exit(f"the PLE shard on the {where} differs from the reference")
        times = race({where: functools.partial(expand_shard, packed, block_scale, scale, device)}, 3)
        yield {
            "what": f"one PLE shard from host memory, {where}",
            "seconds": times[where],
            "extra_mib": (peak - before - output) / 2**20,
        }
    if GPU:
        inputs = [tensor.to(GPU) for tensor in (packed, block_scale, scale)]
        table = nvfp4_dequant(*inputs)
        target = torch.empty_like(table)
        copy_ms = triton.testing.do_bench(lambda: target.copy_(table), return_mode="median")
        kernel_ms = triton.testing.do_bench(lambda: nvfp4_dequant(*inputs), return_mode="median")
        kernel, copy = (packed.nbytes + block_scale.nbytes + output) / kernel_ms, 2 * output / copy_ms
        yield {
            "what": "PLE kernel",
            "kernel_tb_per_s": kernel / 1e9,
            "copy_tb_per_s": copy / 1e9,
            "percent_of_copy": 100 * kernel / copy,
        }


def ordinary() -> Iterator[Row]:
    """One layer of 512 experts. The hooks only search its header, far below the noise, so that is timed alone."""
    from vllm.model_executor.model_loader.weight_utils import safetensors_weights_iterator

    plain = {}
    for expert, (name, (rows, columns)) in itertools.product(range(512), PROJECTIONS.items()):
        layer = f"model.language_model.layers.0.mlp.experts.{expert}.{name}"
        plain[f"{layer}.weight"] = torch.randint(256, (rows, 8 * columns), dtype=torch.uint8)
        plain[f"{layer}.weight_scale"] = torch.rand(rows, columns).to(torch.float8_e4m3fn)
        plain |= {f"{layer}.{scalar}": torch.rand(()) for scalar in ("weight_scale_2", "input_scale")}
    parameters = {name: torch.empty_like(tensor, device=GPU) for name, tensor in plain.items()}
    with tempfile.TemporaryDirectory() as folder:
        save_file(plain, file := f"{folder}/model.safetensors")

        def load() -> None:
            for name, tensor in safetensors_weights_iterator([file], False):
                parameters[name].copy_(tensor)

        def hooks() -> None:
            source = Source(folder, [file])
            if source.may_hold(CSF_MARK) or source.may_hold(PLE_MARK):
                sys.exit("an ordinary checkpoint was taken for an encoded one")

        times = race({"load": load, "hooks": hooks}, 9)
    yield {
        "what": "an ordinary NVFP4 load from the page cache",
        "load_us_per_tensor": [1e6 * t / len(plain) for t in times["load"]],
        "hooks_us_per_tensor": [1e6 * t / len(plain) for t in times["hooks"]],
        "percent_added": 100 * times["hooks"][0] / times["load"][0],
    }


def main() -> None:
    import vllm

    sections = {section.__name__: section for section in (csf, scaling, ple, ordinary)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(sections)}; all by default")
    parser.add_argument("--json", type=Path, help="also write the rows to this file")
    options = parser.parse_args()
    if unknown := set(options.sections) - set(sections):
        parser.error(f"no such section: {', '.join(sorted(unknown))}")
    torch.set_num_threads(1)  # both decoders use one thread; a pool only slows the baseline's small copies
    cpus = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()) or [platform.machine()]
    setup = {"cpu": cpus[0], "card": torch.cuda.get_device_name() if GPU else None}
    setup |= {module.__name__: module.__version__ for module in (vllm, torch, triton, np)}
    print(setup, "\ntimes are: median / fastest / slowest")
    rows = []
    for name in options.sections or sections:
        for row in sections[name]():
            rows.append(setup | row)
            figures = {key: np.atleast_1d(value) for key, value in row.items() if key != "what"}
            text = (f"{key} {' / '.join(f'{v:.3g}' for v in values)}" for key, values in figures.items())
            print(f"{row['what']}: {', '.join(text)}", flush=True)
    if options.json:
        options.json.write_text(json.dumps(rows, indent=1) + "\n")


if __name__ == "__main__":
    main()
