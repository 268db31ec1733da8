"""The soak's clients. Each request goes to every server at the same moment."""

import asyncio
import json
import math
import random
import sys
import time
from collections import Counter
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import aiohttp

from radiance_hooks.testing.server import Server

CLIENTS = 48
LONGEST_PROMPT, LONGEST_ANSWER = 4096, 256
PATIENCE = 120  # seconds, after which a request that was to complete counts as an error


class Request(NamedTuple):
    body: dict[str, Any]
    hang_up_at_token: int | None
    hang_up_after_seconds: float | None


def prefill_pairs(server: Server) -> None:
    """Steps with two prompts of each length, the longest first. These need FlashInfer's largest scratch buffers.

    Random traffic reaches such steps late, and the growth of the buffers would look like a leak.
    """
    dice = random.Random(1)
    with ThreadPoolExecutor(1) as pool:
        for length in range(LONGEST_PROMPT + LONGEST_ANSWER, 0, -128):
            prompts = [dice.choices(range(256), k=length) for _ in range(2)]
            server.post("/pause?mode=keep&clear_cache=false")  # so that both wait for the same step
            answer = pool.submit(server.complete, prompts, max_tokens=1, temperature=1)
            time.sleep(0.1)
            server.post("/resume")
            answer.result()


def draw_request(dice: random.Random, may_score: bool) -> Request:
    """Lengths are log-uniform. A third of the requests start with part of one of three shared prompts.

    A fifth disconnect at a random token, and a tenth after a random time.
    """
    shared = dice.randrange(LONGEST_PROMPT * 7 // 8) if dice.random() < 1 / 3 else 0
    prompt = random.Random(dice.randrange(3)).choices(range(256), k=shared)
    prompt += dice.choices(range(256), k=int((LONGEST_PROMPT - shared) ** dice.random()))
    length, fate = int(LONGEST_ANSWER ** dice.random()), dice.random()
    body = {"model": "tiny", "prompt": prompt, "max_tokens": length, "ignore_eos": True, "stream": True}
    body |= {"temperature": dice.choice((0, 0.8)), "return_token_ids": True}
    body |= {"logprobs": 1} if may_score and dice.random() < 0.75 else {}
    return Request(
        body, dice.randrange(length) if fate < 0.2 else None, dice.random() if fate > 0.9 else None
    )


async def send(session: aiohttp.ClientSession, url: str, request: Request, tally: Counter[str]) -> None:
    body, stop_at, timer = request
    received = 0
    try:
        async with (
            asyncio.timeout(PATIENCE if timer is None else timer),
            session.post(f"{url}/v1/completions", json=body) as response,
        ):
            response.raise_for_status()
            async for line in response.content:
                if line.startswith(b"data: {"):
                    choice = json.loads(line[6:])["choices"][0]
                    received += len(choice["token_ids"])
                    values = choice["logprobs"]["token_logprobs"] if "logprobs" in body else ()
                    tally["NaN"] += sum(value is None or not math.isfinite(value) for value in values)
                    if stop_at is not None and received > stop_at:
                        response.close()
                        break
        whole = received == body["max_tokens"]
        tally["cancelled" if stop_at is not None else "completed" if whole else "errors"] += 1
    except TimeoutError:
        tally["errors" if timer is None else "cancelled"] += 1
    except (aiohttp.ClientError, LookupError, TypeError) as error:
        print(f"a request to {url} failed: {error!r}", file=sys.stderr)
        tally["errors"] += 1
    tally["with log-probabilities"] += "logprobs" in body
    tally["prompt tokens"] += len(body["prompt"])
    tally["generated tokens"] += received


async def traffic(tallies: Mapping[str, Counter[str]], seconds: float, dice: random.Random) -> None:
    """`tallies` has one for each server's URL. The clients come and go in waves, so that every batch size occurs.

    One request with log-probabilities changes the whole step's route, so they are asked for only in spells.
    """
    start = time.monotonic()

    async def client(number: int) -> None:
        while (elapsed := time.monotonic() - start) < seconds:
            if any(tally["errors"] for tally in tallies.values()):
                return
            if number < CLIENTS ** abs(elapsed / 10 % 2 - 1) + 0.5:
                request = draw_request(dice, may_score=elapsed % 8 < 3)
                await asyncio.gather(*(send(session, url, request, tally) for url, tally in tallies.items()))
            else:
                await asyncio.sleep(0.1)

    # The server closes a connection after five idle seconds, which would race with its reuse.
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(force_close=True, limit=0)) as session:
        await asyncio.gather(*map(client, range(CLIENTS)))
