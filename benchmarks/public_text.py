"""Public text that a Debian machine with Python already holds. It is read in place, and none is shipped.

Prose is the licences in /usr/share/common-licenses and Python's language reference, code is Python's standard
library (both by the Python Software Foundation), and the other languages are the messages of GNU and Debian
programs, as their translation teams wrote them.
"""

import gettext
import sysconfig
from pathlib import Path
from pydoc_data.topics import topics

LANGUAGES = ("de", "fr", "ru", "zh_CN", "ja")
_LICENCES = ("Apache-2.0", "Artistic", "CC0-1.0", "GFDL-1.3", "GPL-3", "MPL-2.0")
_PROGRAMS = ("coreutils", "bash", "dpkg", "apt", "tar", "grep", "diffutils", "findutils")


def texts() -> dict[str, str]:
    """The text of each kind: prose, code, and each of `LANGUAGES`."""
    licences = [Path("/usr/share/common-licenses", name).read_text() for name in _LICENCES]
    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    return {
        "prose": "\n".join([*licences, *topics.values()]),
        "code": "\n".join(module.read_text(encoding="utf-8") for module in modules),
    } | {language: _messages(language) for language in LANGUAGES}


def _messages(language: str) -> str:
    found = []
    for program in _PROGRAMS:
        catalogue = gettext.translation(program, "/usr/share/locale", [language], fallback=True)
        found += [text for key, text in getattr(catalogue, "_catalog", {}).items() if key and len(text) > 20]
    if not found:
        raise SystemExit(f"/usr/share/locale holds no {language} messages of {', '.join(_PROGRAMS)}")
    return "\n".join(found)
