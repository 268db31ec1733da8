"""Loads a model with random weights, so that its races run: `python -m ... RESULT MODEL [ARGUMENT ...]`."""

import json
import sys
from pathlib import Path
from typing import Any

from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.usage.usage_lib import UsageContext
from vllm.v1.executor import Executor

from radiance_hooks import serve_arguments
from radiance_hooks.bench.presets import EXTENSION, LOAD_FORMAT


def _report(worker: Any) -> dict[str, Any]:
    from radiance_hooks import race
    from radiance_hooks.race import contest, store

    return {"races": race.results, "failures": contest.failures(), "store": str(store.folder())}


def load(model: str, arguments: list[str]) -> dict[str, Any]:
    fixed = {"load_format": LOAD_FORMAT, "worker_extension_cls": EXTENSION, "enable_sleep_mode": False}
    given = serve_arguments.parse(model, arguments, **serve_arguments.ENGINE_ALONE, **fixed)
    settings = AsyncEngineArgs.from_cli_args(given)
    settings.compilation_config.cudagraph_mm_encoder = False  # vLLM refuses it without the vision tower
    config = settings.create_engine_config(UsageContext.OPENAI_API_SERVER)
    executor = Executor.get_class(config)(config)
    try:
        return executor.collective_rpc(_report)[0]
    finally:
        executor.shutdown()


if __name__ == "__main__":
    try:
        found = load(sys.argv[2], sys.argv[3:])
    except Exception as error:
        found = {"error": f"{type(error).__name__}: {error}"}
    Path(sys.argv[1]).write_text(json.dumps(found))
