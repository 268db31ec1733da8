"""One arm's HTTP server and its measurements. The clients live in the arm's process, and the server in a child."""

import asyncio
import contextlib
import itertools
import json
import os
import random
import time
from collections.abc import Callable, Iterator
from typing import Any

import aiohttp

from radiance_hooks.bench import traffic
from radiance_hooks.bench.job import SCORED_STEPS, Arm, BenchError, Job
from radiance_hooks.bench.measurer import Measurer, Timeline
from radiance_hooks.bench.process import Child
from radiance_hooks.bench.sampling import GREEDY, Sampling

# Development mode adds the route through which the workers are asked.
_VARIABLES = {"VLLM_ENABLE_V1_MULTIPROCESSING": "1", "VLLM_SERVER_DEV_MODE": "1"}
_LONGEST_SILENCE = 900  # seconds. A first request may have to wait for kernels to compile.
_PLAIN_SHARE = 0.9  # of the vocabulary. The last tokens stand for images and the like, or for nothing.


class Client(Measurer):
    def __init__(self, job: Job, arm: Arm, tell_flags: Callable[[list[str]], None]) -> None:
        self._job, self._dice = job, random.Random(0)
        self._server = Child(f"{__package__}.server", env=os.environ | _VARIABLES)
        self._server.send((job, arm))
        tell_flags(self._server.receive())
        self._url = f"http://127.0.0.1:{self._server.receive()}"
        self._wait_until_ready()
        self._begin()

    def hooks(self) -> list[dict[str, Any]]:
        """Each hook's status in the HTTP server's process, and then in each worker."""
        self._server.send("hooks")
        return [self._server.receive(), *self._ask_workers("hooks")]

    def wake(self) -> None:
        self._run(1, [traffic.Lengths(8, min(self._job.steps + 1, self._most_tokens // 2))], GREEDY)

    def scores(self) -> list[dict[str, Any]]:
        options = {"max_tokens": min(SCORED_STEPS, self._job.steps), "logprobs": 20, "prompt_logprobs": 0}
        options |= {"ignore_eos": True, "return_tokens_as_token_ids": True}
        texts = self._texts(lambda text: self._post("/tokenize", {"prompt": text})["tokens"])
        with self._rejecting_fixed_drafts():
            bodies = (
                {"prompt": text[: traffic.PROMPT_TOKENS], **GREEDY.in_full(), **options} for text in texts
            )
            return [_scores_of(self._post("/v1/completions", body)["choices"][0]) for body in bodies]

    def shared_scores(self) -> list[dict[str, Any]]:
        """Empty, because an HTTP client cannot make a request arrive at a chosen step."""
        return []

    def _run(self, clients: int, lengths: list[traffic.Lengths], sampling: Sampling) -> list[Timeline]:
        waiting = [self._chat(prompt, output, sampling) for prompt, output in reversed(lengths)]
        return asyncio.run(stream_all(self._url, clients, waiting))

    def _chat(self, prompt: int, output: int, sampling: Sampling) -> dict[str, Any]:
        """The template and the round trip through text lengthen the prompt, so the server is to cut it back."""
        tokens = traffic.random_prompt(self._dice, int(self._words * _PLAIN_SHARE), prompt)
        text = self._post("/detokenize", {"tokens": tokens})["prompt"]
        return sampling.in_full() | {
            "messages": [{"role": "user", "content": text}],
            "truncate_prompt_tokens": prompt,
            "max_completion_tokens": output,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }

    def _ask_workers(self, probe: str, *arguments: object) -> list[Any]:
        body = {"method": "bench_probe", "args": [probe, *map(json.dumps, arguments)]}
        return [result["answer"] for result in self._post("/collective_rpc", body)["results"]]

    def _post(self, route: str, body: dict[str, Any]) -> Any:
        async def post() -> Any:
            async with _session(self._url) as session, session.post(route, json=body) as response:
                await _check(response)
                return await response.json()

        return asyncio.run(post())

    def _wait_until_ready(self) -> None:
        async def health() -> None:
            async with _session(self._url, silence=2) as session, session.get("/health") as response:
                await _check(response)

        while (code := self._server.process.poll()) is None:
            with contextlib.suppress(aiohttp.ClientError, TimeoutError):
                return asyncio.run(health())
            time.sleep(0.2)
        raise BenchError(f"its server ended with the code {code}")


async def stream_all(url: str, clients: int, chats: list[dict[str, Any]]) -> list[Timeline]:
    """Each client sends the next of the chats when its last has finished."""

    async def client(session: aiohttp.ClientSession, waiting: Iterator[dict[str, Any]]) -> list[Timeline]:
        return [await _stream(session, chat) for chat in waiting]

    waiting = iter(chats)
    async with _session(url) as session:
        return list(
            itertools.chain(*await asyncio.gather(*(client(session, waiting) for _ in range(clients))))
        )


async def _stream(session: aiohttp.ClientSession, chat: dict[str, Any]) -> Timeline:
    timeline, tokens = [time.perf_counter()], 0
    async with session.post("/v1/chat/completions", json=chat) as response:
        await _check(response)
        async for line in response.content:
            if not line.startswith(b"data: {"):
                continue
            now, event = time.perf_counter(), json.loads(line.removeprefix(b"data: "))
            if "error" in event:
                raise BenchError(f"its server broke off an answer: {event['error']}")
            if not event["choices"]:
                tokens = event["usage"]["completion_tokens"]
            elif not (delta := event["choices"][0]["delta"]).get("role") or delta.get("content"):
                timeline.append(now)  # the event that only names the role holds no token
    if tokens != chat["max_completion_tokens"]:
        raise BenchError(f"its server gave {tokens} of {chat['max_completion_tokens']} tokens")
    return timeline


def _session(url: str, silence: float = _LONGEST_SILENCE) -> aiohttp.ClientSession:
    key = os.environ.get("VLLM_API_KEY")
    return aiohttp.ClientSession(
        url,
        connector=aiohttp.TCPConnector(limit=0),  # by default, a hundred clients at most would be served
        timeout=aiohttp.ClientTimeout(total=None, sock_connect=silence, sock_read=silence),
        headers={"Authorization": f"Bearer {key}"} if key else None,
    )


async def _check(response: aiohttp.ClientResponse) -> None:
    if not response.ok:
        text = (await response.text())[:500]
        raise BenchError(f"its server answered {response.url.path} with {response.status}: {text}")


def _scores_of(choice: dict[str, Any]) -> dict[str, Any]:
    given, generated = choice["prompt_logprobs"][1:], choice["logprobs"]
    return {
        "prompt": [{token: entry["logprob"] for token, entry in position.items()} for position in given],
        "decode": generated["top_logprobs"],
        "tokens": generated["tokens"],
    }
