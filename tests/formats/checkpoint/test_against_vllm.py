"""Seeded property tests with vLLM's own CSF decoder as the oracle.

They run in a child process, this file as a script, to keep vLLM out of the test process.
"""

import json
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest
import torch

from radiance_hooks.formats.checkpoint.csf import CODECS
from radiance_hooks.formats.checkpoint.csf.stream import ScaleDecoder
from radiance_hooks.formats.checkpoint.errors import CheckpointError
from radiance_hooks.formats.checkpoint.source import Source
from radiance_hooks.testing import cpu_environment
from radiance_hooks.testing.fp4local import csf_parts, random_scales

SEEDS, MUTATIONS = 150, 20


def random_matrix(rng, encoding):
    if encoding == "csf":
        shape = 16 * rng.integers(1, 9), 2 * rng.integers(1, 30)
    else:
        shape = 32 * rng.integers(1, 14), rng.integers(1, 70)
    if rng.random() < 0.2:
        return rng.integers(0, 256, shape, np.uint8)
    return random_scales(rng, *shape, outliers=rng.choice([0, 0.003, 0.1])) + rng.integers(
        0, 256, dtype=np.uint8
    )


def mutated(rng, parts):
    name = rng.choice(list(parts))
    array = parts[name].numpy().copy()
    flat, kind = array.reshape(-1), rng.integers(7)
    here, there = rng.integers(max(flat.size, 1), size=2)
    if kind == 0 or not flat.size:
        array = np.append(array, np.zeros((1, *array.shape[1:]), array.dtype), axis=0)
    elif kind == 1:
        array = np.delete(array, 0, axis=rng.integers(array.ndim))
    elif kind == 2:
        array = array.view(f"i{array.itemsize}")
    elif kind == 3:
        flat[here], flat[there] = flat[there], flat[here]
    elif kind == 4:
        flat[here] = flat[here - 1]
    elif kind == 5:
        flat[here % 16] = rng.integers(200, 256)
    else:
        flat[here] ^= 1 << int(rng.integers(8 * array.itemsize))
    return parts | {name: torch.tensor(array)}


def decoded(transform, parts, refusal):
    try:
        return dict(transform(parts.items()))["m"].view(torch.uint8).tolist()
    except refusal:
        return None


def report():
    from vllm.model_executor.layers.quantization.utils.nvfp4_utils import csf_weights_transform

    from radiance_hooks.testing import interpreter

    interpreter.install()
    tally, disagreements = Counter(), []
    for encoding in "csf", "csf_32x2_v1":
        stock = csf_weights_transform([encoding])
        for seed in range(SEEDS):
            rng = np.random.default_rng(seed)
            matrix = random_matrix(rng, encoding)
            parts = csf_parts("m", matrix, encoding)
            devices = [None, torch.device("cpu")] if seed % 5 == 0 else [None]  # the interpreter is slow
            results = [decoded(ScaleDecoder(Source("memory"), lambda d=d: d), parts, ()) for d in devices]
            if any(result != matrix.tolist() for result in [*results, decoded(stock, parts, ())]):
                disagreements.append([encoding, seed])
            for mutation in range(MUTATIONS):
                damaged = mutated(rng, parts)
                ours = decoded(ScaleDecoder(Source("memory")), damaged, CheckpointError)
                tally[f"{encoding} {'refused' if ours is None else 'decoded'}"] += 1
                if ours is not None and ours != decoded(stock, damaged, ValueError):
                    disagreements.append([encoding, seed, mutation])
    return {"tally": tally, "disagreements": disagreements}


@pytest.mark.server
def test_streams_decode_as_in_vllm_and_mutated_ones_agree_or_are_refused():
    child = subprocess.run([sys.executable, __file__], env=cpu_environment(), capture_output=True, text=True)
    assert child.returncode == 0, child.stderr[-6000:]
    results = json.loads(child.stdout.splitlines()[-1])
    assert results["disagreements"] == []
    assert len(results["tally"]) == 4 and min(results["tally"].values()) > SEEDS * MUTATIONS / 10


@pytest.mark.parametrize("encoding", CODECS)
def test_each_row_takes_the_lowest_base_that_covers_most(encoding):
    window, rng = 1 << CODECS[encoding].bits, np.random.default_rng(0)
    for low, high in (0, 256), (0, 20), (100, 104), (236, 256):
        matrix = rng.integers(low, high, (32, 10), np.uint8)
        cover = [((matrix >= b) & (matrix <= b + window - 1)).sum(1) for b in range(257 - window)]
        assert CODECS[encoding].split(matrix)[0].tolist() == np.argmax(cover, axis=0).tolist()


if __name__ == "__main__":
    print(json.dumps(report()))
