"""Reading vocabulary lists, as people and other tools write them."""

import gzip
import io
import json
import random
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch

from radiance_hooks.formats.vocab import list_file
from radiance_hooks.formats.vocab.errors import VocabError

SPECIAL = {50, 51}
VERSION_1 = Path(__file__).parent / "data" / "list-v1.txt"


def saved(value, **options):
    file = io.BytesIO()
    torch.save(value, file, **options)
    return file.getvalue()


def npy(values, dtype=None, save=np.save):
    file = io.BytesIO()
    save(file, np.array(values, dtype))
    return file.getvalue()


def lines(values):
    return "".join(f"{value}\n" for value in values).encode()


def load(folder, content, tokenizer, count=0, size=64):
    (folder / "list").write_bytes(content)
    return list_file.load(str(folder / "list"), count, size, tokenizer)


@pytest.mark.parametrize(
    "content",
    [
        b"7\n3\n20",
        b"\xef\xbb\xbf# ids\r\n\r\n7  # a word\r\n\t3\r\n7\r\n20\r\n",
        b"# caf\xe9\r7\r3\r20\r",
        "7\r\n3\r\n20\r\n".encode("utf-16"),
        b"\xef\xbb\xbf [7,\n 3, 20]",
        saved([7, 3, 20]),
        saved(torch.tensor([7, 3, 20])),
        saved(torch.tensor([7, 3, 20], dtype=torch.int32), _use_new_zipfile_serialization=False),
        npy([7, 3, 20], np.int32),
        npy([7, 3, 7, 20], ">u8"),
    ],
    ids=[
        "bare",
        "windows",
        "old-mac-latin-1",
        "utf-16",
        "json",
        "pt-list",
        "pt-tensor",
        "pt-legacy",
        "npy",
        "npy-big",
    ],
)
def test_each_form_gives_the_ids_and_the_special_tokens(tmp_path, tokenizer, content):
    assert load(tmp_path, content, tokenizer) == {7, 3, 20} | SPECIAL
    assert load(tmp_path, content, tokenizer, count=2) == {7, 3} | SPECIAL


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "lists no ids"),
        (b"# nothing\n\n", "lists no ids"),
        (b"[]", "lists no ids"),
        (
            b"1\n\n64\n",
            "line 3: the id 64 is outside the vocabulary, 0 to 63. Was the list built for another",
        ),
        (b"[1, -1]", "entry 2: the id -1 is outside"),
        (b"1\n1,024\n", "line 2: expected one token id, got '1,024'"),
        (b"1\n\x1b[2J\n", r"got '\\x1b\[2J'"),
        (b"[1, 2.5]", "entry 2: expected a token id, got 2.5"),
        (b"[1, 2", "not valid JSON"),
        (b'{"a": 1}', "flat list of token ids, not a dict"),
        (saved(torch.tensor([True, False])), "entry 1: expected a token id, got True"),
        (saved(torch.zeros(2, 2, dtype=torch.int64)), r"entry 1: expected a token id, got \[0, 0\]"),
        (npy([7.0, 3.0]), "entry 1: expected a token id, got 7.0"),
        (npy([7, 3])[:-1], "damaged"),
        (npy([7, None]), "holds more than a tensor or a list"),
        (npy(7), "must hold a flat list of token ids"),
        (npy([7, 3], save=np.savez), "a zip archive, such as an .npz"),
        (gzip.compress(b"7", mtime=0), "compressed with gzip"),
        ("7\n3\n".encode("utf-16-le"), "NUL bytes"),
        (npy([0, 1, 1, 0]), "seems to hold a mask"),
        (lines([5, 0, 2, 0] * 16), "seems to hold a count for each token"),
        (saved(torch.tensor([0, 0, 3, 6])), "d2t offsets and not token ids"),
        (saved(torch.ones(1).long().expand(1 << 40)), "too many for a vocabulary list"),
        (saved([1, 2])[:-30], "damaged"),
        (saved(Path("an object")), "holds more than a tensor or a list"),
        (b"# radiance-hooks vocabulary list, version 2\n1\n", "version 2, and this release reads version 1"),
        (b"# tokenizer: sha256:aa\n1\n# tokenizer: sha256:bb\n2\n", "line 3: .* different tokenizers"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_list_is_refused_with_its_cause(tmp_path, tokenizer, content, message):
    with pytest.raises(VocabError, match=message) as refusal:
        load(tmp_path, content, tokenizer)
    assert str(tmp_path / "list") in str(refusal.value)


def test_offsets_are_decoded_under_their_name_and_refused_without_it(tmp_path):
    ids = sorted({*range(50), *random.Random(0).sample(range(5000), 500)})
    offsets = [token - position for position, token in enumerate(ids)]
    for content in saved(torch.tensor(offsets)), npy(offsets), json.dumps(offsets).encode(), lines(offsets):
        with pytest.raises(VocabError, match=r"d2t offsets and not token ids.* 0 appears 5\d times"):
            load(tmp_path, content, None, size=5000)
    sparse = [token - at for at, token in enumerate(sorted(random.Random(0).sample(range(50_000), 5000)))]
    with pytest.raises(VocabError, match=r"d2t offsets and not token ids.* appears \d times"):
        load(tmp_path, lines(sparse), None, size=50_000)
    mapping = {"d2t": torch.tensor(offsets), "t2d": torch.isin(torch.arange(5000), torch.tensor(ids))}
    for content in saved(mapping), saved(torch.tensor(ids)), lines(sorted(ids + ids[:100] * 6)):
        assert load(tmp_path, content, None, size=5000) == set(ids)


def test_the_limits_bound_the_memory(tmp_path, monkeypatch):
    with pytest.raises(VocabError, match="is over 64 MiB"):
        load(tmp_path, b"1\n" * (33 << 20), None)
    monkeypatch.setattr("radiance_hooks.formats.vocab.arrays.MOST_ENTRIES", 1000)
    for content in lines(range(200_000)), b"[" + b"[]," * 300_000 + b"[]]":
        tracemalloc.start()
        with pytest.raises(VocabError, match="has over 1,000 entries"):
            load(tmp_path, content, None)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert peak < list_file.LARGEST_FILE + 8 * len(content)


def test_a_long_text_list_opens_whole_in_little_memory(tmp_path, tokenizer, monkeypatch):
    monkeypatch.setattr("radiance_hooks.formats.vocab.arrays.MOST_ENTRIES", 1000)
    remarks = b"".join(b"%d # %s\n" % (token % 40, b"seen in a log " * 300) for token in range(5000))
    assert len(remarks) > 16 << 20
    assert load(tmp_path, remarks, tokenizer) == set(range(40)) | SPECIAL
    joined = list_file.render(range(900, 0, -1), tokenizer, "words").encode() + lines(range(900)) * 200
    tracemalloc.start()
    assert load(tmp_path, joined, None, size=1000) == set(range(901))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < list_file.LARGEST_FILE + 2 * len(joined)
    with pytest.raises(VocabError, match="line 180903: the id 1000 is outside"):
        load(tmp_path, joined + b"1000\n", None, size=1000)


def test_read_gives_every_entry_with_its_place(tmp_path):
    (tmp_path / "list").write_text("7\n# a remark\n3\n7")
    assert list_file.read(tmp_path / "list").entries == [("line 1", 7), ("line 3", 3), ("line 4", 7)]


def test_a_count_stands_for_the_first_ids(tmp_path, tokenizer):
    for source, count in (("3", 0), (str(tmp_path / "3"), 0), ("", 3)):
        assert list_file.load(source, count, 64, tokenizer) == {0, 1, 2} | SPECIAL
    for source in ("0", "-1", "65"):
        with pytest.raises(VocabError, match=f"from 1 to the vocabulary's size, 64, not {source}"):
            list_file.load(source, 0, 64, tokenizer)
    with pytest.raises(VocabError, match="cannot read the vocabulary list zh: No such file"):
        list_file.load("zh", 0, 64, tokenizer)


def test_version_1_stays_readable_and_knows_its_tokenizer(tokenizer, word_tokenizer):
    assert list_file.load(str(VERSION_1), 0, 64, tokenizer) == {9, 4} | SPECIAL
    fine_tuned = word_tokenizer(added=("<think>", "<tool>"))
    assert list_file.load(str(VERSION_1), 0, 64, fine_tuned) == {9, 4, 52} | SPECIAL
    with pytest.raises(VocabError, match='built for another tokenizer, "words"'):
        list_file.load(str(VERSION_1), 0, 64, word_tokenizer("x"))


def test_a_tokenizers_name_cannot_add_ids(tmp_path, tokenizer):
    assert load(tmp_path, list_file.render([1], tokenizer, "a\n2\r3").encode(), tokenizer) == {1} | SPECIAL
