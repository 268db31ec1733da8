"""A hooked server under concurrent requests of mixed lengths, some of them cancelled. Needs a card.

    python benchmarks/soak.py [PRESET] [-- ARGUMENTS OF vllm serve]

It fails on any error, NaN or growth in memory, and if one of our kernels compiles after start-up.
"""

import argparse
import asyncio
import json
import math
import random
import re
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

import aiohttp
from preset_server import fired_in, serve, write_preset

from radiance_hooks.bench.presets import PRESETS
from radiance_hooks.testing.server import Server

CLIENTS = 48  # more than the server runs at once
CACHE = "--kv-cache-memory-bytes", "12G"
# The first quarter of the time fills the allocator's pools. After it, each may grow by this share.
GROWTH = {"allocated": 0.001, "reserved": 0.01, "host": 0.02}
VARIABLES = {
    "RADIANCE_HOOKS_CONFIG": str(Path(__file__).absolute().parent / "soak_probe" / "hooks.toml"),
    "RADIANCE_STRICT": "1",
    "RADIANCE_HOOK_DRAFT_HEAD__FP8_LINEARS": "1",  # which gives fp8_gemm work in an MXFP4 model
    "VLLM_SERVER_DEV_MODE": "1",  # for /collective_rpc
    "VLLM_COMPUTE_NANS_IN_LOGITS": "1",
}


async def request(session: aiohttp.ClientSession, url: str, dice: random.Random, tally: Counter[str]) -> None:
    """Lengths are even on a log scale. A fifth hang up on some token, and a tenth whenever a timer says."""
    prompt = [dice.randrange(256) for _ in range(int(4096 ** dice.random()))]
    length, fate = int(256 ** dice.random()), dice.random()
    body = {"model": "tiny", "prompt": prompt, "max_tokens": length, "ignore_eos": True, "stream": True}
    body |= {"temperature": dice.choice((0, 0.8)), "logprobs": 1}
    stop_at, patience = dice.randrange(length) if fate < 0.2 else None, dice.random() if fate > 0.9 else 120
    received = 0
    try:
        async with asyncio.timeout(patience), session.post(f"{url}/v1/completions", json=body) as response:
            response.raise_for_status()
            async for line in response.content:
                if line.startswith(b"data: {"):
                    values = json.loads(line[6:])["choices"][0]["logprobs"]["token_logprobs"]
                    received += len(values)
                    tally["NaN"] += sum(value is None or not math.isfinite(value) for value in values)
                    if stop_at is not None and received > stop_at:
                        response.close()
                        break
        tally["cancelled" if stop_at is not None else "completed" if received == length else "errors"] += 1
    except TimeoutError:
        tally["cancelled" if fate > 0.9 else "errors"] += 1
    except (aiohttp.ClientError, LookupError, TypeError) as error:
        print(f"a request failed: {error!r}", file=sys.stderr)
        tally["errors"] += 1
    tally["prompt tokens"] += len(prompt)
    tally["generated tokens"] += received


async def traffic(url: str, seconds: float, dice: random.Random, tally: Counter[str]) -> None:
    """The clients come and go in waves, so that the server sees every batch size."""
    start = time.monotonic()

    async def client(number: int) -> None:
        while (elapsed := time.monotonic() - start) < seconds and not tally["errors"]:
            if number < CLIENTS ** abs(elapsed / 10 % 2 - 1) + 0.5:
                await request(session, url, dice, tally)
            else:
                await asyncio.sleep(0.1)

    # The server closes a connection after five idle seconds, which would race with its reuse.
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(force_close=True)) as session:
        await asyncio.gather(*map(client, range(CLIENTS)))


def metric(server: Server, name: str) -> float:
    found = re.search(rf"^vllm:{name}{{.*}} (\S+)$", server.get("/metrics"), re.MULTILINE)
    if found is None:
        raise SystemExit(f"the server has no metric {name}")
    return float(found[1])


def holdings(server: Server) -> dict[str, Any]:
    """At rest. A cancelled request that the server has not let go of is an error."""
    deadline = time.monotonic() + 30
    while metric(server, "num_requests_running") or metric(server, "num_requests_waiting"):
        if time.monotonic() > deadline:
            raise SystemExit("requests are still running after their clients have gone")
        time.sleep(0.1)
    return server.post("/collective_rpc", {"method": "soak_holdings"})["results"][0]


def soak(server: Server, seconds: float) -> list[str]:
    """Returns what went wrong."""
    dice, tally, held = random.Random(0), Counter({"errors": 0, "NaN": 0}), [holdings(server)]
    for share in 0.25, 0.75:
        asyncio.run(traffic(server.url, share * seconds, dice, tally))
        held.append(holdings(server))
    tally["NaN"] += int(metric(server, "corrupted_requests_total"))
    tally["errors"] += len(re.findall(r"\bERROR\b", server.output().partition("startup complete")[2]))
    fired = fired_in(server) - {"soak_probe"}
    print(f"fired: {', '.join(sorted(fired))}\n" + ", ".join(f"{n} {what}" for what, n in tally.items()))
    for key in held[0]:
        shown = (each[key] if key == "variants" else f"{each[key] / 2**20:.1f} MiB" for each in held)
        print("{}: {} when ready, {} after a quarter, {} at the end".format(key, *shown))
    problems = [f"{tally[what]} {what}" for what in ("errors", "NaN") if tally[what]]
    problems += [f"no request was {what}" for what in ("completed", "cancelled") if not tally[what]]
    problems += [
        f"{key} memory grew" for key, share in GROWTH.items() if held[2][key] > held[1][key] * (1 + share)
    ]
    if not fired or not held[0]["variants"]:
        problems.append("none of our kernels ran")
    if held[2]["variants"] != held[0]["variants"]:
        problems.append("a kernel of ours compiled after start-up")
    return problems


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seconds", type=float, default=120)
    parser.add_argument("preset", nargs="?", choices=PRESETS, default="27b-mxfp4-mtp", metavar="PRESET")
    parser.add_argument("arguments", nargs="*")
    chosen = parser.parse_args()
    folder = Path(tempfile.mkdtemp(prefix="radiance-soak-"))
    print(f"{chosen.preset}: the server's output and events go to {folder}", flush=True)
    arguments = *write_preset(chosen.preset, folder / "model"), *CACHE, *chosen.arguments
    with serve(folder / "model", arguments, folder, True, VARIABLES) as server:
        if problems := soak(server, chosen.seconds):
            raise SystemExit("failed: " + "; ".join(problems))
    print("passed")


if __name__ == "__main__":
    main()
