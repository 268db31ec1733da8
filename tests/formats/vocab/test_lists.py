"""Reading vocabulary lists, as people and other tools write them."""

import io
from pathlib import Path

import pytest
import torch

from radiance_hooks.formats.vocab import list_file
from radiance_hooks.formats.vocab.list_file import VocabError

SPECIAL = {50, 51}
VERSION_1 = Path(__file__).parent / "data" / "list-v1.txt"


def saved(value, **options):
    file = io.BytesIO()
    torch.save(value, file, **options)
    return file.getvalue()


def load(folder, content, tokenizer, count=0):
    (folder / "list").write_bytes(content)
    return list_file.load(str(folder / "list"), count, 64, tokenizer)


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
    ],
    ids=["bare", "windows", "old-mac-latin-1", "utf-16", "json", "pt-list", "pt-tensor", "pt-legacy"],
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
