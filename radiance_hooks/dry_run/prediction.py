"""What the hooks have decided in a dry run, and what the user could change."""

import collections
import re
from typing import Any

from vllm.model_executor.layers.linear import LinearBase

from radiance_hooks.engine.applier import Engine
from radiance_hooks.engine.ledger import Ledger
from radiance_hooks.engine.schema import Hook
from radiance_hooks.linears import describe
from radiance_hooks.toolkit import weight_stream

_OFFER = re.compile(r"(.*)\. Set (RADIANCE_\w+=1) to switch it on")
_MTP = """--speculative-config '{"method": "mtp", "num_speculative_tokens": 3}'"""


def of(engine: Engine, worker: Any) -> dict[str, Any]:
    hooks = [_of_hook(ledger) for ledger in engine.ledgers.values()]
    config = worker.vllm_config
    text = config.model_config.hf_text_config
    return {
        "vllm": engine.version_of("vllm"),
        "architecture": config.model_config.architecture,
        "weights": _main_format(worker.get_model()),
        "has_experts": bool(config.model_config.is_moe),
        "size": getattr(text, "num_hidden_layers", 1) * config.model_config.get_hidden_size() ** 2,
        "hooks": hooks,
        "advice": _advice(config, hooks),
    }


def _of_hook(ledger: Ledger) -> dict[str, Any]:
    """A hook that has set layers up fires when they first run."""
    status = ledger.status()
    fires = status.state == "fired" or (status.state == "applied" and ledger.layers_changed > 0)
    reason = None if fires else status.reason or "it may fire once the model runs, which `check` cannot see"
    if status.state == "skipped" and ledger.off is None and _reads_weights(ledger.hook):
        reason = "it acts on what the weight files hold, and `check` reads none"
    # A step for the whole model has changed the one layer without a name.
    layers = sum(len([name for name in names if name]) for names in ledger.layers.values())
    return {
        "name": status.name,
        "fires": fires,
        "reason": reason,
        "layers": layers if fires and layers else None,
        "left_out": list(ledger.partial_reasons) if fires else [],
        "failures": ledger.failures,
    }


def _reads_weights(hook: Hook) -> bool:
    return any(reference.startswith(f"{weight_stream.__name__}:") for reference in hook.code)


def _main_format(model: Any) -> str | None:
    """The format that most of the linears' weights are in."""
    weights = collections.Counter[str]()
    for layer in model.modules():
        if isinstance(layer, LinearBase):
            weights[type(describe(layer)).__name__] += layer.input_size * layer.output_size
    return weights.most_common(1)[0][0] if weights else None


def _advice(config: Any, hooks: list[dict[str, Any]]) -> list[dict[str, str]]:
    advice, text = [], config.model_config.hf_text_config
    if config.model_config.enforce_eager:
        advice.append(("Leave out --enforce-eager", "several hooks gain only under CUDA graphs"))
    has_drafter = getattr(text, "mtp_num_hidden_layers", 0) or getattr(text, "num_nextn_predict_layers", 0)
    if has_drafter and config.speculative_config is None:
        advice.append(
            (_MTP, "the config names a layer for multi-token prediction, which draft_head works on")
        )
    for hook in hooks:
        reasons = *(hook["reason"] or "").split("; "), *hook["left_out"]
        if offer := next(filter(None, map(_OFFER.match, reasons)), None):
            effect = (
                f"extends {hook['name']} to more layers" if hook["fires"] else f"switches {hook['name']} on"
            )
            advice.append((offer[2], f"it {effect}. That is not the default, because {offer[1]}"))
    return [{"flag": flag, "why": why} for flag, why in advice]
