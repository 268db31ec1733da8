"""Reads the arguments of `vllm serve` for the commands that start only its engine: `check`, `tune` and `bench`."""

import argparse
from collections.abc import Sequence
from typing import NoReturn

from vllm.entrypoints.cli.serve import make_arg_parser
from vllm.reasoning import ReasoningParserManager
from vllm.utils.argparse_utils import FlexibleArgumentParser

# A folder may hold only config.json, and so no tokenizer and no processor for images.
_WITHOUT_FILES = {
    "skip_tokenizer_init": True,
    "language_model_only": True,
    "enable_mm_embeds": False,
    "mm_processor_device": "cpu",
}
# These would connect to other servers, listen for them, or take shared memory. No hook decides by them.
_WITHOUT_CONNECTIONS = dict.fromkeys(
    ("kv_transfer_config", "ec_transfer_config", "kv_events_config", "kv_offloading_size")
)
ENGINE_ALONE = _WITHOUT_FILES | _WITHOUT_CONNECTIONS


class _Parser(FlexibleArgumentParser):
    def exit(self, status: int = 0, message: str | None = None) -> NoReturn:
        raise ValueError("`vllm serve --help=all` describes vLLM's arguments")

    def error(self, message: str) -> NoReturn:
        raise ValueError(message)


def parse(model: str, arguments: Sequence[str], **fixed: object) -> argparse.Namespace:
    """`fixed` overrules the arguments. Those that only the HTTP server reads have no effect.

    Raises a ValueError for arguments that vLLM cannot read.
    """
    parser = make_arg_parser(_Parser())
    try:
        given = parser.parse_args(["--model", model, *arguments])
    except IndexError:  # vLLM looks past the end for the value of a dotted flag
        raise ValueError(f"argument {arguments[-1]}: expected one argument") from None
    except Exception as error:  # a bad file for --config raises errors of many kinds
        raise ValueError(str(error)) from None
    if given.model_tag is not None:
        raise ValueError(f"unrecognized arguments: {given.model_tag}")
    vars(given).update(fixed, model=model)
    if given.skip_tokenizer_init:
        _leave_out_reasoning(given)
    return given


def _leave_out_reasoning(given: argparse.Namespace) -> None:
    """vLLM would ask the tokenizer for the tokens that start and end reasoning. Only requests need them."""
    if given.reasoning_parser and not given.reasoning_parser_plugin:
        try:
            ReasoningParserManager.get_reasoning_parser(given.reasoning_parser)
        except KeyError as error:
            raise ValueError(error.args[0]) from None
    given.reasoning_parser, given.reasoning_config = "", None
