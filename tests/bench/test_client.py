"""The HTTP clients, against a scripted server on loopback. test_engines.py has the real ones."""

import asyncio
import json
import time

import pytest
from aiohttp import test_utils, web

from radiance_hooks.bench.client import stream_all
from radiance_hooks.bench.job import BenchError
from radiance_hooks.bench.measurer import figures


def event(**fields):
    return f"data: {json.dumps({'id': 'chatcmpl-' + '0' * 32, 'model': 'model', **fields})}\n\n".encode()


ROLE = event(choices=[{"delta": {"role": "assistant", "content": ""}}])
WORD = event(choices=[{"index": 0, "delta": {"content": " word"}, "logprobs": None, "finish_reason": None}])


def ending(tokens):
    return event(choices=[], usage={"completion_tokens": tokens}) + b"data: [DONE]\n\n"


def stream(pieces, clients, chats, tokens):
    """The server sends the pieces that are bytes, and waits for the seconds that the others give."""

    async def answer(request):
        response = web.StreamResponse()
        await response.prepare(request)
        for piece in pieces:
            await (response.write(piece) if isinstance(piece, bytes) else asyncio.sleep(piece))
        return response

    async def run():
        application = web.Application()
        application.router.add_post("/v1/chat/completions", answer)
        async with test_utils.TestServer(application, host="127.0.0.1") as server:
            url = f"http://127.0.0.1:{server.port}"
            return await stream_all(url, clients, [{"max_completion_tokens": tokens}] * chats)

    return asyncio.run(run())


def test_only_events_with_tokens_are_timed():
    timelines = stream([ROLE, 0.05, WORD, 0.02, WORD, ending(2)], clients=2, chats=5, tokens=2)
    assert list(map(len, timelines)) == [3] * 5
    assert all(first - sent >= 0.05 for sent, first, _ in timelines)


def test_the_figures_of_a_load():
    assert figures([[0, 0.1, 0.2, 0.3], [0.1, 0.4, 0.5]], tokens=5) == pytest.approx((100, 200, 100))


def test_one_core_reads_thirty_clients_at_500_tokens_a_second():
    """The scripted server's work counts too."""
    began = time.thread_time()
    timelines = stream([ROLE, *[WORD, 0] * 500, ending(500)], clients=8, chats=8, tokens=500)
    assert (time.thread_time() - began) / sum(map(len, timelines)) < 1 / (30 * 500)


@pytest.mark.parametrize(
    ("pieces", "message"),
    [
        ([ROLE, WORD, ending(1)], "gave 1 of 2 tokens"),
        ([ROLE, WORD], "gave 0 of 2 tokens"),
        ([ROLE, event(error={"message": "the engine died"})], "the engine died"),
    ],
)
def test_a_short_answer_gives_no_figure(pieces, message):
    with pytest.raises(BenchError, match=message):
        stream(pieces, clients=1, chats=1, tokens=2)
