"""Runs a race for the first of all layers that are alike, or recalls how it ended."""

import contextlib
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch

import radiance_hooks
from radiance_hooks import KernelError, LoadContext
from radiance_hooks.binding import names
from radiance_hooks.engine import ledger, runtime, switches
from radiance_hooks.engine.errors import describe
from radiance_hooks.race import results, store, timing
from radiance_hooks.race.store import Lap, Record
from radiance_hooks.race.timing import Call, Timing
from radiance_kernels.common.support import is_hopper
from radiance_kernels.gemm.plans import TABLES_CARD, Plan

_CLEAR_WIN = 1.02  # stock's time over ours
# Whole layers have shown our Hopper kernels to gain from their neighbours, which a race of one kernel misses.
_CLEAR_LOSS = 0.95
_NOISE = 0.1  # of the median, between the quartiles
_BETTER_PLAN = 1.01


class Entrant(NamedTuple):
    call: Call
    plan: Plan | None = None  # None for the proposed one
    expand: bool = False


class Heat(NamedTuple):
    """One bucket of token counts. Only `radiance-hooks tune` tries the `others`, whose calls return a tensor."""

    tokens: int
    stock: Call | None
    proposed: Call
    others: Iterable[Entrant] = ()


Heats = Callable[[], AbstractContextManager[Iterable[Heat]]]


class Outcome(NamedTuple):
    laps: Sequence[Lap]
    margin: float  # the least speed-up at which ours runs

    def speed_up(self, most_tokens: float = math.inf) -> float:
        """The geometric mean over the buckets that steps of up to so many tokens reach."""
        count = 1 + sum(lap.tokens < most_tokens for lap in self.laps[:-1])
        return math.prod(lap.stock_us / lap.ours_us for lap in self.laps[:count]) ** (1 / count)

    def wins(self, lap: Lap) -> bool:
        return lap.stock_us >= self.margin * lap.ours_us

    def wins_throughout(self, largest_decode_step: int) -> bool:
        """For a layout that vLLM cannot read. On Hopper, whole prefills have shown slower buckets to cost little."""
        worst = min(lap.stock_us / lap.ours_us for lap in self.laps)
        return self.speed_up(largest_decode_step) >= self.margin and (self.margin < 1 or worst >= _CLEAR_LOSS)


_outcomes: dict[Hashable, Outcome | str | None] = {}


def race(hook: str, name: str, variant: Hashable, heats: Heats, context: LoadContext) -> Outcome | None:
    """None if nothing is timed or stored. `variant` has whatever else the times depend on, as text and numbers.

    Raises `KernelError` if the race breaks down.
    """
    key = hook, name, variant, str(context.model_config.dtype)
    if key not in _outcomes:
        try:
            _outcomes[key] = _outcome(key, heats, context)
        except Exception as error:
            _outcomes[key] = reason = f"the race of {name} has failed: {describe(error)}"
            if is_hopper(_device()) and _mode() == "auto":
                radiance_hooks.skipped(hook, f"{reason}. The shipped tables decide", partly=True)
                _outcomes[key] = None
    if isinstance(outcome := _outcomes[key], str):
        raise KernelError(outcome)
    return outcome


def why_not_ours(
    hook: str, name: str, outcome: Outcome | None, wins: Callable[[Outcome], bool]
) -> str | None:
    """The verdict on a race. On an NVIDIA card, a user who has switched the hook on overrules it."""
    is_overruled = radiance_hooks.enabled(hook) != "auto"
    offer = switches.offer(hook)
    if outcome is None:
        if is_overruled or is_hopper(_device()):
            return None
        return f"its kernels have not been timed on this card, which `radiance-hooks tune` does{offer}"
    is_amd = names.current_platform.is_rocm()
    is_ours = wins(outcome) or (is_overruled and not is_amd)
    results[name] = {
        "hook": hook,
        "speed_up": round(outcome.speed_up(64), 2),
        "runs": "ours" if is_ours else "vLLM's",
    }
    return None if is_ours else "vLLM's own kernel is as fast or faster on this card" + offer * (not is_amd)


def failures() -> list[str]:
    return [outcome for outcome in _outcomes.values() if isinstance(outcome, str)]


def is_timed_by_default() -> bool:
    """On the card of the shipped tables, those stand for the race."""
    return _device().type == "cuda" and not (store.card_name() == TABLES_CARD and is_hopper(_device()))


def _mode() -> str:
    return runtime.engine.config.race if runtime.engine else "off"


def _outcome(key: tuple[Any, ...], heats: Heats, context: LoadContext) -> Outcome | None:
    mode = _mode()
    stored = None if mode in ("off", "tune") else store.read(key)
    if stored is None and not _may_time(mode, context.model_config):
        return None
    record = store.first_of_all_ranks(key, stored or run(key[1], heats, searches=mode == "tune"))
    if mode == "tune" and not record.is_steady:
        raise ArithmeticError("its times vary too much to be stored. Keep other work off the card")
    if record.is_steady and record != stored:
        with contextlib.suppress(*[OSError] * (mode != "tune")):
            store.write(key, record)
    return Outcome(record.laps, _CLEAR_LOSS if is_hopper(_device()) else _CLEAR_WIN)


def _may_time(mode: str, model_config: Any) -> bool:
    """In sleep mode the weights load into a memory pool of vLLM's, inside which no graph can have its own."""
    is_wanted = is_timed_by_default() if mode == "auto" else mode != "off"
    return is_wanted and not (
        model_config.enable_sleep_mode or getattr(model_config, "enable_cumem_allocator", False)
    )


def run(name: str, heats: Heats, searches: bool) -> Record:
    from tqdm import tqdm

    stopwatch = timing.Stopwatch(_device()) if _device().type == "cuda" else timing.on_the_host
    laps, is_steady = [], True

    def timed(call: Call, tokens: int) -> Timing:
        nonlocal is_steady
        for _ in range(3):
            if (found := stopwatch(call, tokens)).spread <= _NOISE * found.us + 0.5:
                return found
        is_steady = False
        return found

    with ledger.rehearsal(), torch.no_grad(), heats() as each:
        for heat in tqdm(list(each), name, unit="bucket", disable=not searches or _is_other_rank()):
            stock = timed(heat.stock, heat.tokens).us if heat.stock else 0.0
            best = Lap(heat.tokens, timed(heat.proposed, heat.tokens).us, stock)
            for entrant in heat.others if searches else ():
                if _agrees(entrant.call, heat.proposed):
                    lap = Lap(heat.tokens, timed(entrant.call, heat.tokens).us, stock, *entrant[1:])
                    best = lap if lap.ours_us * _BETTER_PLAN < best.ours_us else best
            laps.append(best)
    return Record(laps, is_steady)


def _agrees(call: Any, proposed: Any) -> bool:
    """A plan that asks for more than the card has, or that gives another result, only drops out."""
    from triton.errors import TritonError

    try:
        actual, expected = call().float(), proposed().float()
    except TritonError:
        return False
    return bool((actual - expected).norm() <= 0.05 * expected.norm())


def _is_other_rank() -> bool:
    return torch.distributed.is_initialized() and torch.distributed.get_rank() > 0


def _device() -> torch.device:
    on_a_card = names.current_platform.is_cuda_alike()
    return torch.device("cuda", torch.cuda.current_device()) if on_a_card else torch.device("cpu")
