"""`hooks.ready`: the driver's verdict, from what it and its workers have answered."""

from typing import Any

from radiance_hooks import __version__
from radiance_hooks.engine.applier import Engine
from radiance_hooks.engine.overview import Outcome, Overview


def outcomes(answer: dict[str, Any]) -> dict[str, Outcome]:
    return {name: Outcome(*outcome) for name, outcome in answer.get("outcomes", {}).items()}


def announce(engine: Engine, answers: list[dict[str, Any]]) -> None:
    overview = Overview.of([outcomes(answer) for answer in answers])
    level = "warning" if overview.failed else "info"
    advice = {flag: why for answer in answers for flag, why in answer.get("advice", {}).items()}
    races = {name: result for answer in answers for name, result in answer.get("races", {}).items()}
    engine.log.emit(
        level,
        "hooks.ready",
        verdict=overview.sentence,
        **{key: value for key, value in (("advice", advice), ("races", races)) if value},
        failed=overview.failed,
        inactive=overview.inactive,
        active=overview.active,
        version=__version__,
        vllm=engine.version_of("vllm"),
        processes=[_briefly(answer, overview) for answer in answers if "origin" in answer],
    )


def _briefly(answer: dict[str, Any], overview: Overview) -> dict[str, Any]:
    """All that `report` needs to rebuild the process's states from the console."""
    states = {name: outcome.state for name, outcome in outcomes(answer).items()}
    if answer["is_worker"]:
        states = {name: state for name, state in states.items() if state != overview.usual_state(name)}
    else:
        states = {name: state for name, state in states.items() if state in ("fired", "failed")}
    return answer["origin"] | {"states": states}
