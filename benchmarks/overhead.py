"""What the engine costs: at start-up, while vLLM is imported, and per call. It needs no GPU.

    python benchmarks/overhead.py [--imports N]

Run it on an idle machine. The two arms of each figure alternate, and the figure is the median of their
differences.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from pathlib import Path
from typing import Any

import radiance_hooks
from radiance_hooks import boot
from radiance_hooks.testing import private_environment

IMPORTS = "import vllm, vllm.models.qwen3_5.nvidia.model, vllm.models.qwen3_5.nvidia.mtp"
ENGINE = "import radiance_hooks.engine.runtime"
# Whole imports vary by more than the engine costs, so the time inside its two entry points is taken too.
# The libraries that stock vLLM imports as well are loaded first.
INSIDE = f"""
import time
start = time.perf_counter()
import {{shared}}
before = time.perf_counter()
from radiance_hooks.engine import runtime
engine, spent = runtime.start(), [time.perf_counter() - before]

def timed(name, real=engine.module_ran):
    before = time.perf_counter()
    real(name)
    spent.append(time.perf_counter() - before)

engine.module_ran = timed
{IMPORTS}
print(sum(spent), time.perf_counter() - start)
"""


class Target:
    def method(self, x: int) -> int:
        return x


def passing(wrapped: Any, instance: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return wrapped(*args, **kwargs)


def python(source: str, hooks: bool) -> tuple[float, str]:
    environment = private_environment() | ({"PYTHONPATH": boot.shim_folder()} if hooks else {})
    start = time.perf_counter()
    done = subprocess.run([sys.executable, "-c", source], env=environment, capture_output=True, check=True)
    return time.perf_counter() - start, done.stdout.decode()


def compare(label: str, source: str, pairs: int) -> None:
    python(source, True)  # fills the bytecode caches
    times = [(python(source, False)[0], python(source, True)[0]) for _ in range(pairs)]
    stock = 1e3 * statistics.median(off for off, _ in times)
    low, added, high = statistics.quantiles([1e3 * (on - off) for off, on in times])
    print(
        f"{label}: {stock:.1f} ms, plus {added:.2f} ms ({added / stock:.2%}); quartiles {low:.2f}, {high:.2f} ms"
    )


def loaded_by(source: str) -> set[str]:
    return set(
        python(f"{source}; import sys; print(); print(*sys.modules)", False)[1].splitlines()[-1].split()
    )


def per_call() -> None:
    def nanoseconds() -> float:
        return (
            min(timeit.repeat("target.method(1)", globals={"target": Target()}, number=10**5, repeat=20))
            * 1e4
        )

    plain = nanoseconds()
    with tempfile.TemporaryDirectory() as folder:
        config = Path(folder, "hooks.toml")
        config.write_text(
            '[[hooks.timed.patch]]\ntarget = "__main__:Target.method"\nwrap = "__main__:passing"'
        )
        os.environ["RADIANCE_LOG_LEVEL"] = "error"
        radiance_hooks.install(config)
        wrapped = nanoseconds()
        if radiance_hooks.status()["timed"].state != "fired":
            sys.exit("the pass-through wrapper did not fire")
        radiance_hooks.uninstall()
    print(f"a method call: {plain:.0f} ns, plus {wrapped - plain:.0f} ns through a pass-through wrapper")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--imports", type=int, default=10, help="pairs of vLLM imports")
    pairs = parser.parse_args().imports
    per_call()
    compare("python -c pass", "pass", 300)
    compare("import vLLM and the model modules", IMPORTS, pairs)
    timed = INSIDE.format(shared=", ".join(loaded_by(ENGINE) & loaded_by(IMPORTS)))
    runs = [tuple(map(float, python(timed, True)[1].split()[-2:])) for _ in range(5)]
    inside, whole = (statistics.median(column) for column in zip(*runs, strict=True))
    print(f"of which inside the engine: {1e3 * inside:.0f} ms of {1e3 * whole:.0f} ({inside / whole:.2%})")


if __name__ == "__main__":
    main()
