"""A toy package for tests of the import engine. It never stands in for vLLM."""

import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

from radiance_hooks import boot
from radiance_hooks.testing import private_environment

ROOT = Path(__file__).parent.parent

TOY = """
LIMIT = 1

def f(x):
    return x + 1

async def fetch(x):
    return x + 1

class Base:
    def inherited(self, x):
        return x + 1

class Thing(Base):
    def method(self, x):
        return x + 1

    @staticmethod
    def static(x):
        return x + 1

    @classmethod
    def build(cls, x):
        return cls.__name__, x + 1

    @property
    def size(self):
        return 1
"""
MY_HOOKS = """
def add_100(wrapped, instance, args, kwargs):
    return wrapped(*args, **kwargs) + 100

def double(wrapped, instance, args, kwargs):
    return wrapped(*args, **kwargs) * 2

def describe(wrapped, instance, args, kwargs):
    return instance, args, wrapped(*args, **kwargs)

def negate(x):
    return -x

def method(self, x):
    return "new", x

def yes():
    return True

def no():
    return False

def mark(module):
    module.marks = getattr(module, "marks", 0) + 1

SEVEN = 7
"""


def hook(name, *patches, **keys):
    """A hook's table. Each patch is (target, verb, value), and may end with a dict of further keys."""
    text = f"[hooks.{name}]\n" + "".join(f"{key} = {_toml(value)}\n" for key, value in keys.items())
    for target, verb, value, *more in patches:
        fields = {"target": target, verb: value if ":" in value else f"my_hooks:{value}", **dict(*more)}
        text += f"[[hooks.{name}.patch]]\n" + "".join(f"{key} = {_toml(v)}\n" for key, v in fields.items())
    return text


def _toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key} = {_toml(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_toml, value)) + "]"
    return json.dumps(value)


ADD_100 = hook("plus", ("toy.core:f", "wrap", "add_100"))


class Project:
    def __init__(self, folder):
        self.folder, self.log = folder, folder / "events.jsonl"
        self.config = folder / "conf" / "hooks.toml"
        self.write("lib/toy/__init__.py", "")
        self.write("lib/toy/core.py", TOY)
        self.write("conf/my_hooks.py", MY_HOOKS)
        self.configure(ADD_100)

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))
        return path

    def configure(self, *tables):
        self.config.write_text("\n".join(tables))

    def environment(self, shim=True, path=(), **variables):
        entries = [boot.shim_folder()] if shim else [ROOT]
        ours = {
            "PYTHONPATH": os.pathsep.join(map(str, [*entries, self.folder / "lib", *path])),
            "RADIANCE_HOOKS_CONFIG": str(self.config),
            "RADIANCE_LOG": str(self.log),
        }
        inherited = private_environment()
        if variables.get("PYTHONPATH") == inherited.get("PYTHONPATH"):  # it came along with cpu_environment()
            variables.pop("PYTHONPATH", None)
        merged = inherited | ours | variables
        return {name: str(value) for name, value in merged.items() if value is not None}

    def call(self, *command, code=0, input=None, **environment):
        done = subprocess.run(
            list(map(str, command)),
            env=self.environment(**environment),
            cwd=self.folder,
            input=input,
            capture_output=True,
            text=True,
            timeout=900,
        )
        assert done.returncode == code, done.stdout[-3000:] + done.stderr[-6000:]
        return done

    def run(self, source, **options):
        """Run a script. Its own assertions count: it must exit with `code`."""
        return self.call(sys.executable, self.write("main.py", source), **options)

    def cli(self, *arguments, **options):
        return self.call(sys.executable, "-m", "radiance_hooks", *arguments, **options)

    def events(self, event=None, **fields):
        lines = self.log.read_text().splitlines() if self.log.exists() else []
        wanted = fields | ({"event": event} if event else {})
        return [
            r for r in map(json.loads, lines) if all(r.get(key) == value for key, value in wanted.items())
        ]


# The real launcher, as its console script starts it, with nothing to export.
OPENTELEMETRY = (
    sys.executable,
    "-c",
    "from opentelemetry.instrumentation.auto_instrumentation import run; run()",
    *("--traces_exporter", "none", "--metrics_exporter", "none", "--logs_exporter", "none"),
)
RUN = (sys.executable, "-m", "radiance_hooks", "run", "--")
