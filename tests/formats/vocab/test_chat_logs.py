"""Chat logs as servers, proxies and data sets write them. Upper-case words are the model's."""

import bz2
import gzip
import json
import tracemalloc

import pytest

from radiance_hooks.formats.vocab.corpus import Corpus
from radiance_hooks.formats.vocab.errors import VocabError


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


TURNS = [turn("user", "question"), turn("assistant", "ANSWER")]
CHAT, RESPONSE = {"messages": TURNS}, {"choices": [{"message": TURNS[1]}]}
LINE = json.dumps(CHAT) + "\n"


@pytest.fixture
def read(tmp_path):
    """The words that are counted, and the notes."""

    def words(content, name="log.jsonl", all_roles=False):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        corpus = Corpus(all_roles)
        return sorted(" ".join(corpus.passages(tmp_path / name)).split()), " ".join(corpus.notes())

    return words


RECORDS = {
    "strings in a proxy's log": {"request": json.dumps(CHAT), "response": json.dumps(RESPONSE)},
    "turns as a string": {"messages": json.dumps(TURNS, indent=1)},
    "plain request": {"request": "question", "response": "ANSWER"},
    "request with a text": {"request": {"text": "question"}, "response": {"text": "ANSWER"}},
    "batch": {"body": {"messages": TURNS[:1]}, "response": {"status_code": 200, "body": RESPONSE}},
    "message and reply": {"conversation": "c-12", "message": "question", "bot_reply": "ANSWER"},
    "Alpaca": {"instruction": "question", "output": "ANSWER", "text": "question ANSWER"},
    "Alpaca's history": {"history": [["question", "ANSWER"]], "output": None},
    "bare turns": TURNS,
    "a pipeline's echo": {"prompt": "question", "generated_text": "question ANSWER"},
    "capitals": {"Messages": [{"Role": "User", "Content": "question"}, {"Role": "AI ", "Content": "ANSWER"}]},
    "LangChain": {
        "messages": [{"type": "human", "content": "question"}, {"type": "ai", "content": "ANSWER"}]
    },
    "LangChain's store": [
        {"type": "HumanMessage", "data": {"content": "question"}},
        {"type": "AIMessage", "data": {"content": "ANSWER"}},
    ],
    "speakers": {"turns": [{"sender": "human", "text": "question"}, {"speaker": "bot", "text": "ANSWER"}]},
    "flags": [{"is_user": True, "text": "question"}, {"is_user": False, "text": "ANSWER"}],
    "pairs": {"conversation": [{"human": "question", "assistant": "ANSWER"}]},
    "Gemini": {
        "contents": [{"role": "user", "parts": [{"text": "question"}]}],
        "candidates": [{"content": {"role": "model", "parts": [{"text": "ANSWER"}]}}],
    },
    "vLLM offline": {"prompt": "question", "outputs": [{"text": "ANSWER"}]},
    "wrapped": {"data": [CHAT]},
}


@pytest.mark.parametrize("kind", RECORDS)
def test_only_the_models_turn_counts(read, kind):
    assert read(f"{json.dumps(RECORDS[kind])}\n" * 2) == (["ANSWER"] * 2, "")
    assert read(json.dumps([RECORDS[kind]] * 2, indent=2), "log.json") == (["ANSWER"] * 2, "")
    assert set(read(json.dumps(RECORDS[kind]), all_roles=True)[0]) == {"question", "ANSWER"}


@pytest.mark.parametrize(
    ("record", "words"),
    [
        (
            {
                "conversations": [
                    {"from": "function_call", "value": "A"},
                    {"from": "observation", "value": "b"},
                ]
            },
            "A",
        ),
        (turn("assistant", "A", function_call={"name": "f", "arguments": "B"}), "A B"),
        (turn("assistant", None, tool_calls=[{"arguments": {"A": 1.5}, "output": "b"}]), '{"A": 1.5}'),
        (turn("assistant", "A", reasoning="B", reasoning_content="B"), "A B"),
        (
            turn("assistant", [{"thinking": "A"}, {"type": "tool_use", "input": {"B": 1}}]),
            'A {"B": 1}',
        ),
        (turn("assistant", [{"text": "A"}, {"type": "web_search_tool_result", "content": "b"}]), "A"),
        (
            {
                "input": [turn("user", "a"), {"type": "function_call_output", "output": "b"}],
                "output": [
                    {"type": "reasoning", "summary": [{"text": "A"}]},
                    {"type": "function_call", "arguments": "B"},
                    turn("assistant", [{"type": "output_text", "text": "C"}]),
                ],
                "output_text": "C",
            },
            "A B C",
        ),
        ({"request": {"messages": [turn("assistant", "EARLIER")]}, "response": RESPONSE}, "EARLIER ANSWER"),
        ({"response": '{"A": 1}'}, '{"A": 1}'),
        (turn("assistant", '{"role":"user"}'), '{"role":"user"}'),
        ({"choices": [{"text": "A"}, {"text": "A"}]}, "A A"),
        ({"text": "A", "author": "Ann", "type": "news", "function": "main", "response": 200}, "A"),
    ],
)
def test_reasoning_and_calls_count_once_and_tools_answers_never(read, record, words):
    for indent in None, 1:
        assert read(json.dumps(record, indent=indent)) == (sorted(words.split()), "")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.json", json.dumps([CHAT] * 2)),
        (
            "a.json.gz",
            gzip.compress(json.dumps([CHAT] * 2, indent=2).replace("\n", "\r\n").encode("utf-16"), mtime=0),
        ),
        ("a.txt", json.dumps([CHAT] * 2, indent=2)),
        ("a", json.dumps([CHAT] * 2)),
        ("a.jsonl", json.dumps(CHAT, indent=2) * 2),
        ("a.json", f"[{LINE},{LINE}]"),
        ("a.JSONL.2026-01-31", f"\ufeff{LINE}" * 2),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 20 else "",
)
def test_a_log_reads_the_same_however_it_is_saved(read, name, content):
    assert read(content, name) == (["ANSWER"] * 2, "")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl.1", 'cut"}]}\n' + LINE, "line 1 is not JSON .*: 'cut"),
        ("a.log.1", 'cut"}]}\n' + LINE, "line 1 is not JSON"),
        ("a.log", f"12:00:01 INFO {LINE}" * 2, "anything that stands before or after a record"),
        ("a.log", f"12:00:01 INFO {LINE}", "anything that stands before or after a record"),
        ("a.txt", f"{CHAT}\n" * 2, "line 1 is not JSON"),
        ("a.json", json.dumps([CHAT], indent=1)[:-9], r"line \d+ is not JSON .*premature EOF"),
        ("a.json", '[\n"\\udc00"]', "line 2 is not JSON .*surrogate"),
        ("a.jsonl", '{"conversations": ["q", "a"]}', "line 1: nothing says who wrote 'q'"),
        ("a.jsonl", '{"messages": [{"who": 1, "text": "q"}]}', "nothing says who wrote 'q'"),
        ("a.jsonl", json.dumps({"messages": str(TURNS)}), "nothing says who wrote"),
        ("a.jsonl", json.dumps({"response": json.dumps(RESPONSE)[:-9]}), "is not whole JSON"),
        ("a.jsonl", json.dumps({"response": f"data: {json.dumps(RESPONSE)}\n\n"}), "is not whole JSON"),
        ("a.jsonl", json.dumps({"text": "<|im_start|>user\nq<|im_end|>"}), "one text holds a whole chat"),
        ("a.jsonl", json.dumps({"text": "### Human: q### Assistant: A"}), "one text holds a whole chat"),
        ("a.txt", "User: q\nAssistant: A\n", "is a transcript"),
        ("a.csv", "role;content\nuser;q\n", "is a table"),
        ("a.jsonl.bz2", bz2.compress(LINE.encode()), "compressed with bzip2"),
        ("a.parquet", b"PAR1\x15\x04", "a Parquet file"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 20 else "",
)
def test_what_is_unclear_is_refused_with_its_cause(read, name, content, message):
    with pytest.raises(VocabError, match=f"{name}.*{message}"):
        read(content, name)


def test_all_roles_takes_what_has_no_role(read):
    assert read('{"conversations": ["q", "a"]}', all_roles=True)[0] == ["a", "q"]
    assert read("User: q\nAI: a", "a.txt", all_roles=True)[0] == ["AI:", "User:", "a", "q"]


def test_a_speaker_outside_a_list_of_turns_is_left_out_or_named(read):
    def log(speaker):
        return json.dumps([{"speaker": speaker, "text": "question"}, {"speaker": "agent", "text": "ANSWER"}])

    assert read(log("Customer"))[0] == ["ANSWER"]
    assert "such as 'guest', were counted as the model's" in read(log("guest"))[1]


def test_what_is_left_out_or_doubtful_gets_a_note(read):
    assert "1 file(s) are empty, such as" in read("\n")[1]
    words, note = read(json.dumps({"messages": [*TURNS, turn("Narrator", "aside")]}))
    assert words == ["ANSWER"] and "unknown roles were left out (see --all-roles): 'narrator' (1)" in note
    words, note = read(f"Send it\nlike this:\n{LINE}and wait.\n", "manual.md")
    assert "wait." in words and "1 lines of plain text look like chat records" in note


@pytest.mark.parametrize(
    "text", ["[1] A note.\n", "{\n  return 1;\n}\n", "Well, user input varies.\n", "7\n8\n"]
)
def test_plain_text_stays_plain(read, text):
    assert read(text, "a.txt") == (sorted(text.split()), "")


def test_an_array_is_read_a_record_at_a_time(tmp_path, monkeypatch):
    monkeypatch.setattr("radiance_hooks.formats.vocab.corpus.LONGEST_RECORD", 50_000)
    for indent in 2, None:
        (file := tmp_path / "a.json").write_text(json.dumps([{"text": "word " * 200}] * 5000, indent=indent))
        tracemalloc.start()
        length = sum(map(len, Corpus().passages(file)))
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert length == 5_000_000 > 4 * peak
