"""What `expert_stats` adds to a decode step, in real vLLM engines under CUDA graphs.

    python benchmarks/expert_stats.py [--experts 128]

The model has Qwen3-30B-A3B's 48 layers, with 24 of its 128 experts by default so that three engines fit on one
card. A token does the same work, and a batch less, so that the hook's share is not understated.
"""

import argparse
import tempfile
from pathlib import Path

from paired_engines import Engine, compare, warm_up

from radiance_hooks.formats import expert_usage

MODEL = {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "dtype": "bfloat16",
    "vocab_size": 151936,
    "hidden_size": 2048,
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
}


def start(experts: int, folder: Path) -> dict[str, Engine]:
    """The engines write their statistics every second, 30 times as often as by default."""

    def counting(name: str, batched: bool) -> dict[str, str]:
        options = {"PERIOD": "1", "BATCHED": str(batched)}
        switches = {"DS_STATS_DIR": str(folder / name), "RADIANCE_REQUIRE": "expert_stats"}
        return switches | {
            f"RADIANCE_HOOK_EXPERT_STATS__{option}": value for option, value in options.items()
        }

    arms = {
        "stock": {},
        "expert_stats": counting("batched", True),
        "a launch per layer": counting("each", False),
    }
    model = MODEL | {"num_experts": experts}
    return {name: Engine(model, switches, moe_backend="triton") for name, switches in arms.items()}


def finish(engines: dict[str, Engine], folder: Path) -> None:
    """A timing counts only if every token was counted meanwhile."""
    for engine in engines.values():
        engine.close()
    for name in ("batched", "each"):
        layers = expert_usage.load([folder / name]).layers
        if any(layer.note or sum(layer.counts) != 8 * layer.served for layer in layers):
            raise SystemExit(f"the {name} engine did not count every token")
        print(f"{name}: {layers[0].tokens} tokens counted in each of {len(layers)} layers")


def main() -> None:
    from timing import describe_machine

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--experts", type=int, default=24)
    with tempfile.TemporaryDirectory() as folder:
        engines = start(parser.parse_args().experts, Path(folder))
        try:
            warm_up(engines)
            print(describe_machine())
            compare(engines)
        finally:
            finish(engines, Path(folder))


if __name__ == "__main__":
    main()
