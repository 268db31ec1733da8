"""A real `vllm serve` of one of the bench command's presets, on loopback."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path

import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from radiance_hooks.bench.firing import UNTIMED
from radiance_hooks.bench.presets import PRESETS, text_config
from radiance_hooks.testing.server import Server


def write_preset(name: str, folder: Path, layers: int | None = None) -> tuple[str, ...]:
    """With a tokenizer that has a word for every token, so that the server has text to stream."""
    arguments = PRESETS[name].write(folder, layers)
    config = text_config(json.loads((folder / "config.json").read_text()))
    words = {f"w{at}": at for at in range(config["vocab_size"])}
    tokenizer = Tokenizer(models.WordLevel(words, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    return arguments


def fired_in(server: Server) -> set[str]:
    """The hooks that have fired, of those that can change a step."""
    return {event["hook"] for event in server.events("hook.fired")} - set(UNTIMED)


def serve(
    model: Path, arguments: Sequence[str], folder: Path, hooks: bool, env: Mapping[str, str] | None = None
) -> Server:
    """It is not started yet. `arguments` must size the cache."""
    sizes = "--max-model-len", "4608", "--max-num-batched-tokens", "4096", "--max-num-seqs", "32"
    return Server(model, *sizes, *arguments, hooks=hooks, env=env, gpu=True, folder=folder)
