"""vLLM's own `vllm bench serve` against a stock server and a hooked one, in turns on one card.

python benchmarks/over_http.py [PRESET] [-- ARGUMENTS OF vllm serve]
"""

import argparse
import contextlib
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from preset_server import fired_in, serve, write_preset

from radiance_hooks.bench.presets import PRESETS
from radiance_hooks.testing import private_environment
from radiance_hooks.testing.server import Server

PROMPTS, INPUT, OUTPUT = 3, 1024, 256
CACHE = "--kv-cache-memory-bytes", "2G", "--no-enable-prefix-caching"


def measure(server: Server, model: Path) -> dict[str, float]:
    result = server.folder / "result.json"
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "bench", "serve", "--base-url", server.url]
    command += ["--model", str(model), "--served-model-name", "tiny"]
    command += ["--dataset-name", "random", "--ignore-eos"]
    command += ["--random-input-len", str(INPUT), "--random-output-len", str(OUTPUT), "--temperature", "0"]
    command += ["--num-prompts", str(PROMPTS), "--max-concurrency", "1", "--num-warmups", "1"]
    command += ["--save-result", "--result-filename", str(result)]
    subprocess.run(command, env=private_environment(), stdout=sys.stderr, check=True)
    found = json.loads(result.read_text())
    if found["total_output_tokens"] != PROMPTS * OUTPUT:
        raise SystemExit(f"{found['total_output_tokens']} tokens came back, not {PROMPTS * OUTPUT}")
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("preset", nargs="?", choices=PRESETS, default="27b-block-fp8", metavar="PRESET")
    parser.add_argument("arguments", nargs="*")
    chosen = parser.parse_args()
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        model = folder / "model"
        arguments = *write_preset(chosen.preset, model), *CACHE, *chosen.arguments
        servers = {
            name: serve(model, arguments, folder / name, name == "hooks") for name in ("stock", "hooks")
        }
        for server in servers.values():
            stack.callback(server.stop)
            server.start()
        for server in servers.values():
            server.wait_until_ready()
        if not (fired := fired_in(servers["hooks"])):
            raise SystemExit("refused: no hook fired")
        turns = [
            {name: measure(server, model) for name, server in servers.items()} for _ in range(chosen.rounds)
        ]
    print(
        f"{chosen.preset}, one request at a time, {INPUT} tokens in and {OUTPUT} out; {', '.join(sorted(fired))}"
    )
    for key in "median_tpot_ms", "median_ttft_ms", "output_throughput":
        stock, hooks = ([round(turn[name][key], 3) for turn in turns] for name in servers)
        ratio = statistics.median(stock) / statistics.median(hooks)
        print(f"{key:20} stock {stock}  hooks {hooks}  {ratio if key.endswith('_ms') else 1 / ratio:.3f}x")


if __name__ == "__main__":
    main()
