"""Our gauges on vLLM's /metrics. They are plain ones, which also work where several API servers share that page."""

import asyncio

from prometheus_client import Gauge

from radiance_hooks import __version__
from radiance_hooks.engine import board, summary
from radiance_hooks.engine.applier import Engine
from radiance_hooks.engine.overview import Outcome
from radiance_hooks.hooks.lifecycle import driver, ready

PERIOD = 2.0  # seconds between two looks at what the other processes have posted


def _gauge(name: str, meaning: str, *labels: str) -> Gauge:
    return Gauge(f"radiance_{name}", meaning, labels, multiprocess_mode="mostrecent")


_BUILD = _gauge("build_info", "The versions of radiance_hooks and vLLM.", "version", "vllm")
_STATE = _gauge("hook_state", "1 for the state that a hook is in.", "hook", "rank", "state")
_RACES = _gauge("race_speed_up", "vLLM's time over ours in a race at load.", "hook", "race", "rank", "runs")
_FIGURES = {
    name: _gauge(name, meaning, "rank")
    for name, meaning in {
        "draft_head_agreement": "The share of checked drafts whose candidates held the full head's top token.",
        "draft_list_coverage": "The share of generated tokens that the drafter's vocabulary list holds.",
        "draft_lookup_drafted_tokens": "Drafts copied from the context that the target has verified.",
        "draft_lookup_accepted_tokens": "Drafts copied from the context that the target has accepted.",
        "expert_imbalance": "The busiest expert's tokens over the mean, in the most uneven layer.",
    }.items()
}


class Exporter:
    def __init__(self, engine: Engine, replicas: list[list[driver.Answer]]) -> None:
        self._engine, self._answers = engine, [answer for answers in replicas for answer in answers]
        # vLLM makes each replica of a dense model independent, so the first cannot tell that it is one.
        self._has_replicas = any(answer.get("replica") is not None for answer in self._answers)
        self._posted: dict[int, board.Figures] = {}
        self._lit: set[tuple[str, str, str]] = set()
        _BUILD.labels(__version__, engine.version_of("vllm") or "").set(1)
        for answer in self._answers:
            for name, result in answer.get("races", {}).items():
                _RACES.labels(result["hook"], name, self._rank(answer), result["runs"]).set(
                    result["speed_up"]
                )

    def keep_refreshing(self) -> None:
        self.refresh()
        asyncio.get_running_loop().call_later(PERIOD, self.keep_refreshing)

    def refresh(self) -> None:
        lit = self._states(summary.outcomes(self._engine), "api", {"api"})
        for at, answer in enumerate(self._answers):
            if answer.get("board") and (figures := board.read(answer["board"])) is not None:
                self._posted[at] = figures
            posted, rank = self._posted.get(at, {}), self._rank(answer)
            later = {name: Outcome(*outcome) for name, outcome in posted.get("outcomes", {}).items()}
            roles = {role for role, key in (("worker", "is_worker"), ("engine", "is_driver")) if answer[key]}
            lit |= self._states(ready.outcomes(answer) | later, rank, roles)
            for name, value in posted.get("metrics", {}).items():
                _FIGURES[name].labels(rank).set(value)
        for labels in lit ^ self._lit:  # a series that several processes share cannot be removed
            _STATE.labels(*labels).set(labels in lit)
        self._lit = lit

    def _states(self, outcomes: dict[str, Outcome], rank: str, roles: set[str]) -> set[tuple[str, str, str]]:
        """Of the hooks that are meant for this process, and of any that failed in it."""
        hooks, lit = self._engine.config.hooks, set()
        for name, outcome in outcomes.items():
            if outcome.failures:
                lit.add((name, rank, "failed"))
            is_meant = name in hooks and hooks[name].process in (*roles, "any")
            if is_meant and (outcome.state == "fired" or not outcome.failures):
                lit.add((name, rank, outcome.state))
        return lit

    def _rank(self, answer: driver.Answer) -> str:
        rank = str(answer.get("origin", {}).get("rank", "engine"))
        return f"{answer.get('replica') or 0}/{rank}" if self._has_replicas else rank
