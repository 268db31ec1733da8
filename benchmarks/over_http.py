"""vLLM's own `vllm bench serve` under load, against a stock server and a hooked one, in turns on one card.

    python benchmarks/over_http.py [--clients N] [--layers N] [PRESET] [-- ARGUMENTS OF vllm serve]

Both servers must fit on the card. Without a preset it takes 48 layers of 27b-block-fp8.
"""

import argparse
import contextlib
import importlib
import json
import os
import statistics
import sys
import tempfile
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from preset_server import TOKENIZER, fired_in, parse_options, serve, starting, write_preset

from radiance_hooks.testing import private_environment
from radiance_hooks.testing.server import Server

INPUT, OUTPUT, WARM_UP_OUTPUT = 700, 150, 12  # tokens on average
RANGES = {"input": 0.9, "output": 0.66}  # how far a length may be from the average, as a share of it
REQUESTS_PER_CLIENT = 4
MEASURES = "output_throughput", "median_ttft_ms", "median_tpot_ms", "p99_itl_ms"
Result = dict[str, Any]


def measure(server: Server, model: Path, clients: int, output: int) -> Result:
    """Calls what the command `vllm bench serve` calls, so that vLLM is imported only once.

    Every call sends the same prompts. A new salt keeps the prefix cache from knowing them.
    """
    from vllm.benchmarks import serve as benchmark
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    requests = REQUESTS_PER_CLIENT * clients
    words = [
        "--base-url",
        server.url,
        "--model",
        "tiny",
        "--tokenizer",
        str(model / TOKENIZER),
        "--disable-tqdm",
    ]
    words += ["--dataset-name", "random", "--random-range-ratio", json.dumps(RANGES), "--ignore-eos"]
    words += ["--random-input-len", str(INPUT), "--random-output-len", str(output)]
    words += ["--num-prompts", str(requests), "--max-concurrency", str(clients)]
    words += ["--temperature", "1"]  # greedy requests would repeat one token, and so share their experts
    words += ["--extra-body", json.dumps({"cache_salt": uuid.uuid4().hex})]
    parser = FlexibleArgumentParser()
    benchmark.add_cli_args(parser)
    with contextlib.redirect_stdout(sys.stderr):
        found = benchmark.main(parser.parse_args(words))
    if found["completed"] != requests:
        raise SystemExit(f"{found['completed']} of {requests} requests completed:\n{server.output()[-6000:]}")
    return found


def take_turns(
    servers: Mapping[str, Server], model: Path, clients: int, rounds: int
) -> dict[str, list[Result]]:
    """An untimed round with short answers comes first, so that nothing compiles in a timed one."""
    for server in servers.values():
        server.wait_until_ready()
    for server in servers.values():
        measure(server, model, clients, WARM_UP_OUTPUT)
    if not fired_in(servers["hooks"]):
        raise SystemExit("refused: no hook fired")
    results: dict[str, list[Result]] = {name: [] for name in servers}
    for turn in range(rounds):
        for name in sorted(servers, reverse=bool(turn % 2)):
            results[name].append(measure(servers[name], model, clients, OUTPUT))
    if len(totals := {found["total_output_tokens"] for arm in results.values() for found in arm}) != 1:
        raise SystemExit(f"the rounds gave different numbers of tokens: {sorted(totals)}")
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--clients", type=int, default=8)
    chosen = parse_options(parser)
    if min(chosen.rounds, chosen.clients) < 1:
        parser.error("--rounds and --clients must be at least 1")
    preset, layers = chosen.preset or "27b-block-fp8", chosen.layers or (None if chosen.preset else 48)
    os.environ.update(private_environment())
    folder = Path(tempfile.mkdtemp(prefix="radiance-http-"))
    print(f"the servers' output and events go to {folder}", file=sys.stderr, flush=True)
    model = folder / "model"
    arguments = *write_preset(preset, model, layers), *chosen.arguments
    servers = {name: serve(model, arguments, folder / name, name == "hooks") for name in ("stock", "hooks")}
    with starting(servers.values()):
        importlib.import_module("vllm.benchmarks.serve")  # it is slow, so do it while the servers start
        results = take_turns(servers, model, chosen.clients, chosen.rounds)
        print(
            f"{preset}, {layers or 'all'} layers, {chosen.clients} clients, about {INPUT} tokens in and {OUTPUT} out"
        )
        print(f"fired: {', '.join(sorted(fired_in(servers['hooks'])))}")
        for key in MEASURES:
            stock, hooks = ([round(float(found[key]), 3) for found in results[name]] for name in servers)
            ratio = statistics.median(stock) / statistics.median(hooks)
            print(
                f"{key:20} stock {stock}  hooks {hooks}  {ratio if key.endswith('_ms') else 1 / ratio:.3f}x"
            )
        for name, server in servers.items():
            if preempted := int(server.metric("num_preemptions_total")):
                print(f"{name} preempted {preempted} requests, which slowed it: raise --cache")
        sys.stdout.flush()


if __name__ == "__main__":
    main()
