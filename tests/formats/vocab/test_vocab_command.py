"""`radiance-hooks vocab build` and `vocab check`."""

import gzip
import json
import random
import shutil
import tracemalloc

import pytest
from typer.testing import CliRunner

from radiance_hooks.cli.main import app
from radiance_hooks.formats.vocab import corpus, list_file


@pytest.fixture
def vocab(tokenizer, tmp_path, monkeypatch):
    """Runs the command in a folder with the given files. Returns its JSON, or its message if it is to fail."""
    monkeypatch.chdir(tmp_path)

    def run(command, files=(), code=0):
        for name, content in dict(files).items():
            (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        verb, *arguments = command.split()
        result = CliRunner().invoke(
            app, ["vocab", verb, "--json", "--tokenizer", str(tokenizer.folder), *arguments]
        )
        assert result.exit_code == code, result.output
        return result.stderr if code else json.loads(result.stdout)

    return run


def ids_in(path):
    return [token for _, token in list_file.read(path).entries]


def jsonl(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


def test_build_ranks_by_count_and_reports_held_out_coverage(vocab, tmp_path):
    words = random.Random(0).choices(["w30", "w20", "w40", "w10"], [50, 30, 15, 5], k=40_000)
    text = "".join(" ".join(words[at : at + 10]) + "\n" for at in range(0, len(words), 10))
    report = vocab("build a.txt -o lists/out.txt --size 4", {"a.txt": text})
    assert ids_in(tmp_path / "lists/out.txt") == [50, 51, 30, 20]
    assert report["tokens"] == 40_000 and 1000 < report["held_out_tokens"] < 8000
    assert report["held_out"] == [{"size": 4, "coverage": pytest.approx(0.8, abs=0.03)}]
    checked = vocab("check lists/out.txt b.txt c.txt", {"b.txt": "w30 w20 w1 <think>", "c.txt": "w2"})
    assert [row["coverage"] for row in checked["files"]] == [0.75, 0] and checked["coverage"] == 0.6
    assert "below --least" in vocab("check lists/out.txt b.txt --least 0.8", code=1)


def test_held_out_text_does_not_help_its_own_coverage(vocab, tmp_path):
    """Each record has a word of its own, many times over: only a list that has seen it can cover it."""
    records = [{"text": f"w{at} " * at} for at in range(25, 50)]
    report = vocab("build a.jsonl -o out --size 27", {"a.jsonl": jsonl(*records, *records)})
    assert report["held_out_tokens"] > 0 and report["held_out"] == [{"size": 27, "coverage": 0}]
    assert set(ids_in(tmp_path / "out")) == set(range(25, 52))


CHATS = jsonl(
    {"messages": [{"role": "user", "content": "w1"}, {"role": "assistant", "content": [{"text": "w2"}]}]},
    {"conversations": [{"from": "human", "value": "w3"}, {"from": "gpt", "value": "w4"}]},
    {
        "choices": [
            {
                "message": {
                    "content": None,
                    "reasoning": "w5",
                    "tool_calls": [{"function": {"arguments": "w6"}}],
                }
            }
        ]
    },
    {"prompt": "w7", "completion": "w8", "id": "w9"},
)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", CHATS),
        ("a.log", "\ufeff\r\n" + CHATS.replace("\n", "\r\n\r\n")),
        ("a.jsonl.gz", gzip.compress(CHATS.encode("utf-16"), mtime=0)),
    ],
    ids=["plain", "windows", "gzip"],
)
def test_chat_logs_count_what_the_model_wrote(vocab, tmp_path, name, content):
    assert vocab(f"build {name} -o model --size 7", {name: content})["tokens"] == 5
    assert ids_in(tmp_path / "model") == [50, 51, 2, 4, 5, 6, 8]
    assert vocab(f"build {name} -o all --size 10 --all-roles")["tokens"] == 8
    assert ids_in(tmp_path / "all") == [50, 51, *range(1, 9)]


@pytest.mark.parametrize(
    ("arguments", "content", "message"),
    [
        ("a.jsonl", '{"text": "w1"}\n{"text": "w', "a.jsonl, line 2 is not JSON"),
        ("a.jsonl", '{"other": "w1"}', "found no text to count. 1 records hold no text"),
        ("a.txt", b"caf\xe9", "a.txt is neither UTF-8 nor"),
        ("a.txt", "w1".encode("utf-16-le"), "NUL bytes"),
        ("a.txt", gzip.compress(b"w1 " * 99, mtime=0)[:-9], "cannot read a.txt"),
        ("a.txt", "\n", "found no text"),
        ("a.txt b.txt", "w1", "b.txt does not exist"),
        ("a.txt --size 53", "w1", "--size must be from 2, the special tokens, to 52"),
        ("a.txt --tokenizer a.txt", "w1", "cannot load the tokenizer a.txt"),
        ("a.txt -o a.txt", "w1", "a.txt already exists"),
        ("a.txt -o a.txt/list", "w1", "cannot write a.txt/list"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_named_and_nothing_is_written(vocab, tmp_path, arguments, content, message):
    name = arguments.split()[0]
    assert message in vocab(f"build -o out {arguments}", {name: content}, code=2)
    assert [path.name for path in tmp_path.iterdir()] == [name]
    assert (tmp_path / name).read_bytes() == (content if isinstance(content, bytes) else content.encode())


@pytest.mark.parametrize(
    "config", [{"vocab_size": 51}, {"model_type": "new", "text_config": {"vocab_size": 51}}]
)
@pytest.mark.parametrize("named", ["model", "model/tokenizer.json"])
def test_no_list_names_an_id_that_the_model_lacks(vocab, tokenizer, tmp_path, config, named):
    shutil.copytree(tokenizer.folder, tmp_path / "model")
    files = {"model/config.json": json.dumps(config), "a.txt": "w1 <think> <think>", "beyond": "1\n51\n"}
    assert vocab(f"build a.txt -o out --tokenizer {named}", files)["size"] == 51
    assert list_file.load("out", 0, 51, tokenizer) == set(range(51))
    assert "the id 51 is outside" in vocab(f"check beyond a.txt --tokenizer {named}", code=2)


def test_vocab_size_stands_in_for_the_config(vocab, tmp_path):
    assert "pass --vocab-size" in vocab("check 5 a.txt --least 1", {"a.txt": "w1 w9"}, code=1)
    vocab("build a.txt -o out --vocab-size 50 --size 2")
    assert ids_in(tmp_path / "out") == [1, 9]
    assert vocab("check padding a.txt --vocab-size 64", {"padding": "63\n1\n"})["coverage"] == 0.5
    assert vocab("build a.txt -o padded --vocab-size 64")["size"] == 52


def test_a_full_disk_leaves_no_list_and_the_next_try_works(vocab, tmp_path, room_for):
    (tmp_path / "a.txt").write_text("w1")
    with room_for(100):
        said = vocab("build a.txt -o out", code=2)
    assert "cannot write out: File too large" in said and [*tmp_path.iterdir()] == [tmp_path / "a.txt"]
    assert vocab("build a.txt -o out")["size"] == 52


def test_a_folder_is_read_once_without_its_hidden_files(vocab):
    assert vocab("check 5 . a.txt", {"a.txt": "w1 w9", "b.txt": "w2", ".c": "w3"})["tokens"] == 3


def test_reading_holds_a_line_at_a_time_and_reports_its_progress(tmp_path):
    text, steps = ("word " * 200 + "\n") * 8000 + "long " * 10_000, []
    (tmp_path / "a.txt").write_text(text)
    tracemalloc.start()
    lengths = [len(passage) for passage in corpus.Corpus(advance=steps.append).passages(tmp_path / "a.txt")]
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert sum(lengths) == sum(steps) == len(text) and max(lengths) <= 4 * corpus.PASSAGE
    assert peak < len(text) / 10
