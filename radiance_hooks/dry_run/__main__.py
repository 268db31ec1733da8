"""The dry run's own process: `python -m radiance_hooks.dry_run JOB RESULT`, both JSON files."""

import json
import os
import sys
from pathlib import Path

from radiance_hooks.dry_run import advice
from radiance_hooks.dry_run.cards import Card
from radiance_hooks.dry_run.runs import Prediction, Runs, failure


def predict(model: str, card: Card, arguments: list[str], advises: bool) -> Prediction:
    try:
        runs = Runs(card)
    except Exception as error:
        return failure(f"this install of vLLM cannot stand in for one on the {card.name}", error)
    return advice.predict(runs, model, arguments, advises)


if __name__ == "__main__":
    job = json.loads(Path(sys.argv[1]).read_text())
    card = Card(**job["card"] | {"capability": tuple(job["card"]["capability"])})
    Path(sys.argv[2]).write_text(json.dumps(predict(**job | {"card": card})))
    sys.stdout.flush()
    os._exit(0)  # vLLM's exit handlers would ask the card to finish its work
