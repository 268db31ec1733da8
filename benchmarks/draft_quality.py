"""How often each draft head picks the full head's top token, on a real model's hidden states and head.

    PYTHONPATH=.:kernels python benchmarks/draft_quality.py [--model NAME ...] [--heads LABEL ...] [--tokens 2048]

Without a GPU the kernels' torch twins run in their place. The text is described in `public_text.py`.
"""

import argparse
import contextlib
from types import SimpleNamespace
from typing import Any
from unittest import mock

import public_text
import torch
import transformers
from torch import Tensor
from torch.nn.functional import linear

from radiance_hooks.formats.vocab.counts import Tally
from radiance_hooks.hooks.draft_head import head as heads
from radiance_hooks.hooks.draft_head.head import Coarse, DraftHead, Shard
from radiance_kernels import reference

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# GPT-2's hidden states have a few huge dimensions. A few directions of Pythia's head dominate its logits.
MODELS = (MODEL, "distilbert/distilgpt2", "openai-community/gpt2", "EleutherAI/pythia-160m")
WINDOW = 256  # tokens of context, at most
LIST_SHARE = 32_768 / 248_320  # of the vocabulary: what a 32k list is to Qwen3.5


def hidden_states(model: Any, tokenizer: Any, text: str, tokens: int) -> Tensor:
    """What the head is given, in bf16, for windows spread evenly over the text."""
    windows = -(-tokens // WINDOW)
    starts = [len(text) * (2 * at + 1) // (2 * windows) for at in range(windows)]
    pieces = [
        tokenizer(text[start : start + 16 * WINDOW], verbose=False).input_ids[:WINDOW] for start in starts
    ]
    outputs = [model.base_model(torch.tensor([ids], device=model.device)) for ids in pieces]
    return torch.cat([output.last_hidden_state[0] for output in outputs])[:tokens].bfloat16()


def english_list(tokenizer: Any, texts: list[str], size: int) -> list[int]:
    tally = Tally(tokenizer)
    tally.add(text[start : start + 2048] for text in texts for start in range(0, len(text), 2048))
    return tally.ranking(tally.total)[:size]


def _found(head: DraftHead, hidden: Tensor, top: int) -> Tensor:
    return head.candidates(hidden)[1] if top > 1 else head.top_tokens(hidden)[:, None]


@torch.inference_mode()
def measure(
    name: str, tokens: int, only: tuple[str, ...] = ("",), top: int = 1
) -> dict[str, dict[str, float]]:
    """For each head whose label starts with one of `only`, its agreement on each kind of text and on all.

    With a `top` above 1, that is the share of this many best tokens that are among its candidates.
    """
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device)
    weight, texts = model.get_output_embeddings().weight.bfloat16(), public_text.texts()
    # The first half of each text is measured. The list is built from the second halves.
    states = {
        kind: hidden_states(model, tokenizer, text[: len(text) // 2], tokens) for kind, text in texts.items()
    }
    halves = [texts[kind][len(texts[kind]) // 2 :][:500_000] for kind in ("prose", "code")]
    listed = english_list(tokenizer, halves, round(LIST_SHARE * len(weight)))
    # Sums in fp32, rounded to bf16, as a GPU computes them. Most CPUs are slow at products in bf16.
    # The best tokens are ranked before the rounding: in bf16, a hundred of Pythia's tie for the sixteenth place.
    logits = ((kind, linear(x.float(), weight.float())) for kind, x in states.items())
    expected = {
        kind: row.topk(top).indices if top > 1 else row.bfloat16().argmax(1, True) for kind, row in logits
    }
    results = {}
    with mock.patch.object(heads, "kernels", reference) if device == "cpu" else contextlib.nullcontext():
        for label, ids, coarse in (
            ("2 bits, 256 candidates", None, Coarse(2, 256)),
            ("2 bits, 64 candidates", None, Coarse(2, 64)),
            ("4 bits, 256 candidates", None, Coarse(4, 256)),
            (f"list of {len(listed):,}, from prose and code", listed, None),
            ("that list, 2 bits, 256 candidates", listed, Coarse(2, 256)),
        ):
            if not label.startswith(only):
                continue
            head = DraftHead(Shard(SimpleNamespace(weight=weight), 0, len(weight)), len(weight), ids, coarse)
            found = {
                kind: torch.cat([_found(head, part, top) for part in x.split(256)])
                for kind, x in states.items()
            }
            hits = {kind: (expected[kind][:, :, None] == found[kind][:, None]).any(2) for kind in states}
            hits["all"] = torch.cat(list(hits.values()))
            results[label] = {kind: hit.float().mean().item() for kind, hit in hits.items()}
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--model", nargs="+", default=MODELS, help="folders, or names on the Hugging Face hub"
    )
    parser.add_argument(
        "--heads", nargs="+", default=[""], help="only the heads whose label starts like this"
    )
    parser.add_argument("--tokens", type=int, default=2048, help="positions of each kind of text")
    parser.add_argument("--top", type=int, default=1, help="best tokens to find: 16 for DFlash2")
    arguments = parser.parse_args()
    if min(arguments.tokens, arguments.top) < 1:
        parser.error("--tokens and --top must be 1 or more")
    for model in arguments.model:
        if not (results := measure(model, arguments.tokens, tuple(arguments.heads), arguments.top)):
            parser.error(
                f"no head's label starts with one of {arguments.heads}. One is '2 bits, 256 candidates'"
            )
        kinds = list(next(iter(results.values())))
        print(f"{model}, {arguments.tokens} positions of each kind, torch {torch.__version__}")
        print(f"| Head | {' | '.join(kinds)} |\n|{'---|' * (len(kinds) + 1)}")
        for label, shares in results.items():
            print(f"| {label} | {' | '.join(f'{share:.2%}' for share in shares.values())} |", flush=True)


if __name__ == "__main__":
    main()
