"""Conversations for `bench --trace`: the files, the generated ones, and the model of a drafter on them."""

import functools
import json
import lzma
import random
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from radiance_hooks import text

ACCURACY, ON_A_COPY = 0.78, 0.975  # the modelled drafter's chances of being right
_COPY = 8  # tokens that match earlier ones


class Turn(NamedTuple):
    generated: bool
    tokens: list[int]


class Answer(NamedTuple):
    """Places in the tokens of all conversations, laid end to end."""

    conversation: int
    first: int
    end: int


class Trace(NamedTuple):
    name: str
    tokens: list[int]
    answers: list[Answer]  # those that are timed

    @property
    def longest(self) -> int:
        return max(answer.end - answer.conversation for answer in self.answers)


def load(source: str, vocabulary: int, encode: Callable[[str], list[int]], budget: int) -> Trace:
    """`source` is a name in `GENERATED`, or a file with a conversation on each line. Bad input is a `ValueError`."""
    if source in GENERATED:
        dice = random.Random(0)
        conversations = [GENERATED[source](dice, lambda count: dice.choices(range(3, vocabulary), k=count))]
    else:
        conversations = _read(source, vocabulary, encode)
    return Trace(Path(source).name, *_laid_out(conversations, budget))


def _read(source: str, vocabulary: int, encode: Callable[[str], list[int]]) -> list[list[Turn]]:
    try:
        path = Path(source).expanduser()
        with text.reader(lzma.open(path) if path.suffix == ".xz" else path.open("rb")) as file:
            lines = list(file)
    except (OSError, EOFError, lzma.LZMAError, UnicodeError) as error:
        raise ValueError(f"it cannot be read as UTF-8 text: {error}") from None
    conversations = []
    for number, line in enumerate(lines, 1):
        try:
            conversations += [_turns(json.loads(line), vocabulary, encode)] if line.strip() else []
        except ValueError as error:
            raise ValueError(f"line {number}: {error}") from None
    return conversations


def _turns(value: Any, vocabulary: int, encode: Callable[[str], list[int]]) -> list[Turn]:
    turns, listed = [], value.get("messages") if isinstance(value, dict) else value
    for each in listed if isinstance(listed, list) else [None]:
        match each:
            case {"generated": bool(generated), "tokens": list(tokens)}:
                if wrong := [t for t in tokens if type(t) is not int or not 0 <= t < vocabulary]:
                    raise ValueError(f"{wrong[0]!r} is not one of the model's {vocabulary} tokens")
                turns.append(Turn(generated, tokens))
            case {"role": str(role), **rest}:
                parts = (rest.get(key) for key in ("reasoning", "reasoning_content", "content", "tool_calls"))
                turns.append(Turn(role == "assistant", encode("\n".join(filter(None, map(_text, parts))))))
            case _:
                raise ValueError(
                    'expected a list of {"generated": ..., "tokens": [...]}, or {"messages": [...]}'
                )
    return turns


def _text(value: Any) -> str:
    """Of a message's content, which may come in parts, or of its tool calls."""
    if isinstance(value, list):
        return "\n".join(map(_text, value))
    if isinstance(value, dict):
        return _text([value[key] for key in ("text", "function", "name", "arguments") if key in value])
    return value if isinstance(value, str) else ""


def _laid_out(conversations: list[list[Turn]], budget: int) -> tuple[list[int], list[Answer]]:
    """All tokens, and evenly spaced answers with about `budget` tokens between them."""
    tokens: list[int] = []
    answers = []
    for turns in conversations:
        start = len(tokens)
        for turn in turns:
            if turn.generated and len(turn.tokens) > 1 and len(tokens) > start:
                answers.append(Answer(start, len(tokens), len(tokens) + len(turn.tokens)))
            tokens += turn.tokens
    if not answers:
        raise ValueError("it has no generated turn of two tokens or more behind a prompt")
    spacing = max(1, round(sum(answer.end - answer.first for answer in answers) / budget))
    return tokens, answers[min(spacing, len(answers)) // 2 :: spacing]


def modelled_drafts(tokens: list[int], answers: list[Answer], window: int) -> list[int]:
    """What a drafter that sees `window` tokens proposes for each place."""
    dice, drafts = random.Random(0), list(tokens)
    for start, end in {answer.conversation: answer.end for answer in answers}.items():
        last_seen: dict[tuple[int, ...], int] = {}
        for at in range(start, end):
            run = tuple(tokens[max(start, at - _COPY) : at + 1])
            is_copy, last_seen[run] = run in last_seen and at - last_seen[run] <= window, at
            if dice.random() >= (ON_A_COPY if is_copy else ACCURACY):
                drafts[at] = abs(tokens[at] - 1)
    return drafts


Words = Callable[[int], list[int]]


def _edited(dice: random.Random, words: Words, tokens: list[int], every: int) -> list[int]:
    edited = list(tokens)
    for at in dice.sample(range(len(tokens)), len(tokens) // every):
        edited[at : at + 3] = words(dice.randint(1, 8))
    return edited


def _agent(dice: random.Random, words: Words) -> list[Turn]:
    """It reads files, and answers with new text around a passage that it quotes and then changes."""
    turns = [Turn(False, words(2000))]
    for _ in range(12):
        file, first = words(dice.randint(300, 1500)), dice.randrange(150)
        quoted = file[first : first + dice.randint(20, 120)]
        answer = words(dice.randint(40, 200)) + quoted + words(6) + _edited(dice, words, quoted, 30)
        turns += Turn(False, file), Turn(True, answer)
    return turns


def _one_answer(dice: random.Random, words: Words, rewrites: bool) -> list[Turn]:
    file = words(3000)
    return [Turn(False, file), Turn(True, _edited(dice, words, file, 400) if rewrites else words(1000))]


GENERATED: dict[str, Callable[[random.Random, Words], list[Turn]]] = {
    "agent": _agent,
    "rewrite": functools.partial(_one_answer, rewrites=True),
    "fresh": functools.partial(_one_answer, rewrites=False),
}
