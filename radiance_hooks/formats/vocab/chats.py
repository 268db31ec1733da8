"""Finds what the model wrote in one record of a chat log.

A text counts only if a role or the name of its field says that it is the model's, or if it is all that its
record holds. Where the record does not say, that is an error and never a guess.
"""

import json
import re
from collections import Counter
from collections.abc import Iterator
from enum import Enum, auto
from typing import Any


class UnclearError(ValueError):
    """A record does not say which text is the model's."""


class Author(Enum):
    """Who wrote a value, as far as the fields and roles that enclose it show."""

    RECORD = auto()  # nothing yet: a text that stands alone is taken as it is
    ANSWER = auto()  # a field for answers, which may still hold a whole response as JSON
    MODEL = auto()
    OTHER = auto()  # a user, the system or a tool, though turns of the model may be quoted below
    TURN = auto()  # a list of turns, each of which has to name its speaker


_MODEL_ROLES = {
    "assistant",
    "gpt",
    "model",
    "bot",
    "ai",
    "chatgpt",
    "chatbot",
    "agent",
    "function_call",
    "tool_call",
}
_OTHER_ROLES = {
    "user",
    "human",
    "prompter",
    "customer",
    "client",
    "system",
    "developer",
    "tool",
    "function",
    "observation",
    "ipython",
}
# The `type` of a content part or of an item, in OpenAI's Responses and Anthropic's Messages.
_MODEL_TYPES = {"reasoning", "output_text", "tool_use", "server_tool_use"}
_OTHER_TYPE = re.compile(r"request|prompt|input|input_\w+|\w+_(result|output)")

# Field names, in lower case and without underscores.
ROLE_FIELDS = ("role", "from")
_LOOSE_ROLE_FIELDS = ("speaker", "sender", "author", "type")  # outside chats, these hold other things
_TURNS = ("messages", "conversations", "conversation", "contents", "turns", "dialogue")
_ANSWER = re.compile(
    r"(model|assistant|bot|ai|llm|gpt)?(response|completion|answer|reply|output|generation|generated)s?"
    r"(text|body|content|message)?|(assistant|bot|gpt)(text|message)?|choices|candidates"
)
_REASONING = ("reasoningcontent", "reasoning", "thinking")
_PLAIN = ("body", "message", "content", "parts", "value", "text")
_CALLS = ("toolcalls", "functioncall", "function")
_ARGUMENTS = ("arguments", "args")
GIVEN_FIELDS = (
    "request",
    "requestbody",
    "prompt",
    "instruction",
    "input",
    "question",
    "query",
    "user",
    "human",
)
_WRAPPERS = ("data", "kwargs", "additionalkwargs", "summary")  # only the records inside them count

_ID = re.compile(r"[-\w]+", re.ASCII)
_ENVELOPE = re.compile(
    r"""\s*(data: *\{"|(\[\s*)?\{\s*(?=["']).{0,2000}?"""
    r"""(["'](choices|messages|conversations|candidates)["']\s*:\s*\[\s*[{\]]"""
    r"""|["'](role|from)["']\s*:\s*["'](user|human|system|assistant)["']"""
    r"""|"error"\s*:\s*\{\s*"message"|"object"\s*:\s*"(error|response)"))""",
    re.DOTALL,
)
_TRANSCRIPT = re.compile(
    r"\s*(<s>|<bos>|<\|begin_of_text\|>)?\s*(<\|((im_start|start_header_id)\|>(user|system)|(user|system)\|>)|<start_of_turn>|\[INST\]"
    r"|(#+ *)?(human|user|system|instruction):.*?(\n|#+ *)(assistant|ai|response):|(messages:\s*)?- role:)",
    re.DOTALL | re.IGNORECASE,
)


def is_transcript(text: str) -> bool:
    """Whether `text` begins as a chat does whose turns were written out as one text."""
    return bool(_TRANSCRIPT.match(text))


class ChatReader:
    """`all_roles` takes every turn. `unknown_roles` counts the turns that were left out for their role."""

    def __init__(self, all_roles: bool) -> None:
        self._all_roles = all_roles
        self.unknown_roles: Counter[str] = Counter()
        self.unknown_speaker: str | None = None  # the first whose text was counted all the same

    def texts(self, record: Any) -> list[str]:
        return list(self._texts(record, Author.TURN if isinstance(record, list) else Author.RECORD))

    def _texts(self, value: Any, author: Author) -> Iterator[str]:
        if isinstance(value, str) and value:
            yield from self._from_string(value, author)
        elif isinstance(value, list):
            for item in value:
                yield from self._texts(item, author)
        elif isinstance(value, dict):
            yield from self._from_fields(
                {key.lower().replace("_", ""): v for key, v in value.items()}, author
            )

    def _from_string(self, text: str, author: Author) -> Iterator[str]:
        if author is not Author.MODEL and (logged := _logged_json(text, author)) is not None:
            yield from self._texts(logged, Author.TURN if isinstance(logged, list) else author)
        elif self._all_roles or author is Author.MODEL:
            yield text
        elif author is Author.TURN:
            raise UnclearError(
                f"nothing says who wrote {text[:40]!r}. Give each turn a role, or pass --all-roles"
            )
        elif author is not Author.OTHER:
            if is_transcript(text):
                raise UnclearError("one text holds a whole chat. Log the turns apart, or pass --all-roles")
            yield text

    def _from_fields(self, fields: dict[str, Any], author: Author) -> Iterator[str]:
        speaker = self._speaker(fields, author)
        if speaker is Author.OTHER and not self._all_roles:
            return
        # Servers log the same text under several names, such as `reasoning` and `reasoning_content`.
        seen: set[str] = set()
        for value, its_author in _parts(fields, speaker or author):
            texts = [text for text in self._texts(value, its_author) if text not in seen]
            seen.update(texts)
            yield from texts

    def _speaker(self, fields: dict[str, Any], author: Author) -> Author | None:
        if isinstance(is_user := fields.get("isuser"), bool):
            return Author.OTHER if is_user else Author.MODEL
        for name in (*ROLE_FIELDS, *_LOOSE_ROLE_FIELDS):
            value = fields.get(name)
            value = value.get("role") if isinstance(value, dict) else value
            if value is None or value == "":
                continue
            role = re.sub(r"(?<=\w)message(chunk)?$", "", str(value).strip().lower())  # LangChain's AIMessage
            if role in _MODEL_ROLES or (name == "type" and role in _MODEL_TYPES):
                return Author.MODEL
            if name == "type":
                if role in _OTHER_ROLES - {"function"} or _OTHER_TYPE.fullmatch(role):
                    return Author.OTHER
            elif role in _OTHER_ROLES:
                return Author.OTHER
            elif name in ROLE_FIELDS or author is Author.TURN:
                if not self._all_roles and (len(self.unknown_roles) < 10 or role[:40] in self.unknown_roles):
                    self.unknown_roles[role[:40]] += 1
                return Author.OTHER
            elif name != "author" and author is Author.RECORD and not self._all_roles:
                self.unknown_speaker = self.unknown_speaker or role[:40]
        return None


def _parts(fields: dict[str, Any], author: Author) -> Iterator[tuple[Any, Author]]:
    """Each field that may hold text, with what is known of its author."""

    def present(names: tuple[str, ...]) -> list[Any]:
        return [fields[name] for name in names if fields.get(name)]

    is_models, is_others = author is Author.MODEL, author is Author.OTHER
    # A single word in place of the turns is the conversation's id.
    turns = [value for value in present(_TURNS) if not isinstance(value, str) or not _ID.fullmatch(value)]
    yield turns, Author.TURN
    if isinstance(history := fields.get("history"), list):  # Alpaca keeps pairs of a question and its answer
        yield (
            [{"user": t[0], "assistant": t[-1]} if t and isinstance(t, list) else t for t in history],
            Author.TURN,
        )

    is_tool_use = str(fields.get("type")).endswith("tool_use")
    arguments = present(_ARGUMENTS + ("input",) * is_tool_use) if is_models or author is Author.ANSWER else []
    yield list(map(_as_generated, arguments)), Author.MODEL
    calls = [call for call in present(_CALLS) if is_models or not isinstance(call, str)]
    yield calls, Author.OTHER if is_others else Author.MODEL
    for reasoning in present(_REASONING):
        yield reasoning, Author.OTHER if is_others else Author.MODEL

    # Transformers' pipelines repeat the prompt at the start of this field.
    if isinstance(generated := fields.get("generatedtext"), str):
        prompt = next((text for text in present(GIVEN_FIELDS) if isinstance(text, str)), "")
        fields = fields | {"generatedtext": generated.removeprefix(prompt)}
    answers = [
        v for name, v in fields.items() if _ANSWER.fullmatch(name) and isinstance(v, str | list | dict)
    ]
    for answer in answers:  # beside a call's arguments, it is the tool's answer
        yield answer, Author.OTHER if is_others or arguments else author if is_models else Author.ANSWER
    # Beside an answer or a list of turns, a field such as `text` holds the prompt, or all of the chat again.
    for text in present(_PLAIN):
        yield text, Author.OTHER if (answers or turns) and not is_models else author
    yield [] if is_tool_use else present(GIVEN_FIELDS), Author.OTHER
    for inner in present(_WRAPPERS):
        yield [x for x in (inner if isinstance(inner, list) else [inner]) if isinstance(x, dict)], author


def _as_generated(arguments: Any) -> str:
    return (
        arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False, default=float)
    )


def _logged_json(text: str, author: Author) -> Any:
    """A request, a response or turns that were logged as a string. None for text, even text that is JSON."""
    if not _ENVELOPE.match(text) and not (author is Author.TURN and text.lstrip().startswith("[")):
        return None
    try:
        return json.loads(text)
    except ValueError:
        if author in (Author.OTHER, Author.TURN):
            return None
        raise UnclearError(f"{text[:40]!r} begins as a logged response does, but is not whole JSON") from None
