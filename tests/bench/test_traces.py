"""The conversations that `bench --trace` reads."""

import json
import lzma

import pytest

from radiance_hooks.bench import traces

TURNS = json.dumps([{"generated": False, "tokens": [1, 2, 3]}, {"generated": True, "tokens": [4, 5]}])


@pytest.fixture
def load(tmp_path):
    def read(data, name="log.jsonl", budget=8000):
        (tmp_path / name).write_bytes(data if isinstance(data, bytes) else data.encode())
        return traces.load(str(tmp_path / name), 256, lambda text: list(text.encode()), budget)

    return read


def test_files_as_people_save_them_give_the_same_trace(load):
    clean = load(f"{TURNS}\n{TURNS}\n")
    assert (clean.tokens, clean.answers, clean.longest) == ([1, 2, 3, 4, 5] * 2, [(0, 3, 5), (5, 8, 10)], 5)
    assert load(f"\ufeff{TURNS}\r\n\r\n{TURNS}") == clean
    assert load(f"{TURNS}\r{TURNS}".encode("utf-16")) == clean
    assert load(lzma.compress(f"{TURNS}\n{TURNS}".encode()), "log.jsonl.xz")[1:] == clean[1:]


def test_a_request_log_keeps_parts_reasoning_and_tool_calls(load):
    call = {"id": "1", "function": {"name": "open", "arguments": "a.py"}}
    messages = [
        {"role": "user", "content": [{"type": "text", "text": "Look"}]},
        {"role": "assistant", "reasoning": "Hm", "content": None, "tool_calls": [call]},
    ]
    trace = load(json.dumps({"model": "any", "messages": messages}))
    assert (bytes(trace.tokens), trace.answers) == (b"LookHm\nopen\na.py", [(0, 4, 16)])


def test_the_budget_takes_answers_from_the_whole_trace(load):
    trace = load("\n".join([TURNS] * 100), budget=20)
    assert [answer.conversation for answer in trace.answers] == list(range(25, 500, 50))


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (f"{TURNS}\n{TURNS[:-5]}", "line 2"),
        (TURNS.replace("5", "256"), "line 1: 256 is not one of the model's 256 tokens"),
        ('{"prompt": "Hello"}', "line 1: expected a list"),
        (TURNS.replace("true", "false"), "no generated turn"),
        ("", "no generated turn"),
        (b"\xe9", "UTF-8"),
    ],
)
def test_a_bad_file_names_its_flaw(load, data, cause):
    with pytest.raises(ValueError, match=cause):
        load(data)


def test_the_modelled_drafter_is_better_only_on_copies_that_it_can_see():
    def accuracy(name, window):
        _, tokens, [answer] = traces.load(name, 100_000, list, 8000)
        drafts = traces.modelled_drafts(tokens, [answer], window)
        return sum(drafts[at] == tokens[at] for at in range(*answer[1:])) / (answer.end - answer.first)

    assert accuracy("rewrite", 10_000) == pytest.approx(traces.ON_A_COPY, abs=0.02)
    assert accuracy("rewrite", 2048) == pytest.approx(traces.ACCURACY, abs=0.03)
    assert accuracy("fresh", 10_000) == pytest.approx(traces.ACCURACY, abs=0.03)
