"""A real `vllm serve` of one of the bench command's presets, on loopback."""

import argparse
import contextlib
import json
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from radiance_hooks.bench.firing import UNTIMED
from radiance_hooks.bench.presets import PRESETS, text_config, write_tokenizer
from radiance_hooks.testing.server import Server

# vLLM captures CUDA graphs up to twice this many tokens, so fewer would lower its default ceiling of 512.
REQUESTS = 256


def parse_options(parser: argparse.ArgumentParser) -> argparse.Namespace:
    """Adds the options that choose a model and its cache. `arguments` in the result is for `vllm serve`."""
    parser.add_argument("--layers", type=int, help="cut the preset down, and its vocabulary in proportion")
    parser.add_argument("--cache", metavar="SIZE", help="of each server's KV cache, such as 6G")
    parser.add_argument("preset", nargs="?", choices=PRESETS, metavar="PRESET")
    parser.add_argument("arguments", nargs="*")
    # Where an option stands between the preset and `--`, argparse rejects what follows.
    words = sys.argv[1:]
    end = next(
        (at for at, word in enumerate(words[:-1]) if word == "--" and words[at + 1][:1] == "-"), len(words)
    )
    chosen = parser.parse_args(words[:end])
    chosen.arguments += words[end + 1 :] + (["--kv-cache-memory-bytes", chosen.cache] if chosen.cache else [])
    return chosen


def write_preset(name: str, folder: Path, layers: int | None = None) -> tuple[str, ...]:
    """With a tokenizer, so that the server has text to stream."""
    return *PRESETS[name].write(folder, layers), *write_tokenizer(folder)


def fired_in(server: Server) -> set[str]:
    """The hooks that have fired, of those that can change a step."""
    return {event["hook"] for event in server.events("hook.fired")} - set(UNTIMED)


def _default_cache(model: Path) -> tuple[str, str]:
    """A model with recurrent layers must have a cache block for each request that may run, or vLLM does not start.

    Such a block is 17 MB for 32 layers of the 35B-A3B, and 51 MB for the whole 27B.
    """
    if "linear_attention" in text_config(json.loads((model / "config.json").read_text())).get(
        "layer_types", ()
    ):
        return "--num-gpu-blocks-override", str(REQUESTS + 1)
    return "--kv-cache-memory-bytes", "4G"


def serve(
    model: Path,
    arguments: Sequence[str],
    folder: Path,
    hooks: bool,
    env: Mapping[str, str] | None = None,
) -> Server:
    """It is not started yet. A step may hold as many tokens as in a default server on Hopper."""
    sizes = ["--max-model-len", "4608", "--max-num-batched-tokens", "8192", "--max-num-seqs", str(REQUESTS)]
    if not any(word.replace("_", "-").startswith("--kv-cache-memory") for word in arguments):
        sizes += _default_cache(model)
    return Server(model, *sizes, *arguments, hooks=hooks, env=env, gpu=True, folder=folder)


@contextlib.contextmanager
def starting(servers: Iterable[Server]) -> Iterator[None]:
    """Starts all side by side without waiting for them, and stops them when the block ends."""
    with contextlib.ExitStack() as stack:
        for server in servers:
            stack.callback(server.stop)
            server.start()
        yield
