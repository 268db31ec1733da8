"""The requests that bench sends. They are plain data, so a test can send the same ones to a server."""

import random
from typing import NamedTuple

PROMPT_TOKENS = 32  # of a request that is scored, and by default of one whose decode steps are timed
FULL_LENGTH = 4352  # tokens. With a shorter context, every length shrinks in proportion.
# For each request: the tokens that it takes from the common prefix, and those of its own.
_SHARING = ((1700, 5), (0, 770), (1700, 90), (0, 3), (800, 40), (1700, 1), (0, 300), (1600, 700))
SHARING_REQUESTS = len(_SHARING)


class Lengths(NamedTuple):
    prompt: int
    output: int


class Arrival(NamedTuple):
    prompt: list[int]
    output: int
    pause: int  # engine steps until the next request arrives


def random_prompt(dice: random.Random, vocabulary: int, tokens: int) -> list[int]:
    return [dice.randrange(3, vocabulary) for _ in range(tokens)]


def mixed_lengths(clients: int, context: int) -> list[Lengths]:
    """Three requests for each client and at least ten, of about 700 tokens in and 150 out. Each call gives the same."""
    dice, share = random.Random(clients), _share(context)
    drawn = [
        (min(4000, int(dice.lognormvariate(6.2, 0.9)) + 8), dice.randint(50, 250))
        for _ in range(max(round(10 * share), 3 * clients))
    ]
    return [Lengths(max(1, int(prompt * share)), max(2, int(output * share))) for prompt, output in drawn]


def shared_prefixes(vocabulary: int, context: int) -> list[Arrival]:
    """Requests that each arrive while earlier ones decode. Five of the eight start with the same tokens.

    The longest common prefix covers two cache blocks of a Qwen3.5 model, because with drafts vLLM computes the
    last block of a match again.
    """
    dice, share = random.Random(1), _share(context)
    common = random_prompt(dice, vocabulary, max(shared for shared, _ in _SHARING))
    return [
        Arrival(
            common[: int(shared * share)] + random_prompt(dice, vocabulary, max(1, int(own * share))),
            output=max(3, int(40 * share)),
            pause=max(1, int((3 + at % 3) * share)),
        )
        for at, (shared, own) in enumerate(_SHARING)
    ]


def _share(context: int) -> float:
    return min(1, context / FULL_LENGTH)
