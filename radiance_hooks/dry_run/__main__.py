"""The dry run's own process: `python -m radiance_hooks.dry_run JOB RESULT`, both JSON files."""

import json
import os
import sys
import traceback
from pathlib import Path
from typing import Any

import radiance_hooks
from radiance_hooks.dry_run import device
from radiance_hooks.dry_run.cards import Card
from radiance_hooks.engine import runtime
from radiance_hooks.engine.errors import describe


def predict(model: str, card: Card, arguments: list[str]) -> dict[str, Any]:
    problem = f"this install of vLLM cannot stand in for one on the {card.name}"
    try:
        radiance_hooks.install()
        device.pretend(card)
        from radiance_hooks.dry_run import engine, prediction

        problem = f"vLLM does not accept the config of {model}" + " with these arguments" * bool(arguments)
        config = engine.configure(model, arguments)
        problem = f"vLLM cannot build {model} for the {card.name} in a dry run"
        worker = engine.start(config)
        assert runtime.engine is not None
        return prediction.of(runtime.engine, worker)
    except Exception as error:
        traceback.print_exc()
        return {"error": f"{problem}: {describe(error)}"}


if __name__ == "__main__":
    job = json.loads(Path(sys.argv[1]).read_text())
    card = Card(**job["card"] | {"capability": tuple(job["card"]["capability"])})
    Path(sys.argv[2]).write_text(json.dumps(predict(job["model"], card, job["arguments"])))
    sys.stdout.flush()
    os._exit(0)  # vLLM's shutdown would ask the card to finish its work
