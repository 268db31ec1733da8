"""Rewrites the reference in docs/hooks.md from hooks.toml: `python scripts/hooks_page.py`."""

import json
import re
import sys
import tomllib
from collections.abc import Iterable, Sequence
from pathlib import Path

sys.path.insert(0, str(Path(__file__).absolute().parent.parent))  # this checkout, whichever is installed

from radiance_hooks.engine import config, versions
from radiance_hooks.engine.schema import Hook
from radiance_hooks.engine.versions import SUPPORTED

PAGE = config.BUNDLED.parent / "docs" / "hooks.md"
BEGIN = "<!-- From hooks.toml. To change it, edit that file and run: python scripts/hooks_page.py -->\n"
END = "<!-- End of the generated part. -->\n"
_DEFAULTS = {True: "on", False: "off", "auto": "auto"}

Comments = dict[str, str]  # by dotted key, such as "hooks.draft_head.options.bits"


def refreshed(page: str) -> str:
    """`page` with the bundled hooks between its markers."""
    before, _, rest = page.partition(BEGIN)
    _, end, after = rest.partition(END)
    if not end:
        raise SystemExit(f"{PAGE} needs these two lines, in this order:\n{BEGIN}{END}")
    hooks = [hook for hook in config.load({}).hooks.values() if hook.defined_in == str(config.BUNDLED)]
    return f"{before}{BEGIN}\n{reference(hooks, comments_in(config.BUNDLED.read_text()))}\n{END}{after}"


def reference(hooks: Sequence[Hook], comments: Comments) -> str:
    rows = [
        (f"`{hook.name}`", _DEFAULTS[hook.enabled], _releases(hook), hook.summary, _names(hook.after))
        for hook in hooks
    ]
    options = [
        (
            f"`{hook.name}`",
            f"`{name}`",
            f"`{json.dumps(value)}`",
            comments.get(f"hooks.{hook.name}.options.{name}", ""),
        )
        for hook in hooks
        for name, value in hook.options.items()
    ]
    aliases = [
        (f"`{variable}`", f"`{hook.name}`", _effect(keys))
        for hook in hooks
        for variable, keys in hook.aliases.items()
    ]
    parts = (
        "In the order in which they are applied:\n",
        _table(("Hook", "Default", "vLLM", "What it does", "After"), rows),
        "## Options\n",
        _table(("Hook", "Option", "Default", "Note"), options),
        "## Aliases\n",
        _table(("Variable", "Hook", "Effect"), aliases),
    )
    return "\n".join(parts)


def comments_in(toml: str) -> Comments:
    """The comment that ends each `key = value` line. That of an inline table goes to each of its keys."""
    found: Comments = {}
    table = ""
    for line in toml.splitlines():
        if header := re.match(r"\[+([\w.-]+)\]", line):
            table = header[1]
            continue
        for mark in re.finditer("#", line):
            try:
                values = tomllib.loads(line[: mark.start()])
            except tomllib.TOMLDecodeError:  # the mark is inside a string, or the value has more lines
                continue
            for key, value in values.items():
                keys = [f"{key}.{inner}" for inner in value] if isinstance(value, dict) else [key]
                found |= {f"{table}.{name}": line[mark.end() :].strip() for name in keys}
            break
    return found


def _releases(hook: Hook) -> str:
    if not hook.requires:
        return "any"
    on_vllm = [text for text in hook.requires if re.match(r"vllm\s*[<>=!~]", text)]
    met = [release for release in SUPPORTED if not versions.unmet(on_vllm, {"vllm": release}.get)]
    shown = [release.removesuffix(".0") for release in met]
    if len(met) > 2 and SUPPORTED.index(met[-1]) - SUPPORTED.index(met[0]) == len(met) - 1:
        shown = [f"{shown[0]} to {shown[-1]}"]
    return ", ".join([*shown, *(f"with `{text}`" for text in hook.requires if text not in on_vllm)])


def _effect(keys: Sequence[str]) -> str:
    options = [key for key in keys if key != "enabled"]
    if not options:
        return "switches it on or off"
    return f"sets {_names(options)}" + ", and switches it on" * ("enabled" in keys)


def _names(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def line(cells: Sequence[str]) -> str:
        return "|" + "".join(f" {cell} |" if cell else " |" for cell in cells) + "\n"

    escaped = ([cell.replace("|", r"\|") for cell in row] for row in rows)
    return line(headings) + "|---" * len(headings) + "|\n" + "".join(map(line, escaped))


if __name__ == "__main__":
    PAGE.write_text(refreshed(PAGE.read_text()))
