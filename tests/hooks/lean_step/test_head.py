"""Which output heads a graph may hold. The card's tests show that it does."""

import functools
import json

from radiance_hooks.testing import cpu_environment


def test_anyone_elses_code_around_the_head_keeps_it_out_of_the_graph(run_script):
    found = run_script(__file__, environment=cpu_environment())
    assert found == {"untouched": True} | dict.fromkeys(
        ("instance", "class", "subclass", "processor", "hook"), False
    )


def verdicts():
    from types import SimpleNamespace
    from unittest import mock

    import torch
    from vllm.model_executor.layers.logits_processor import LogitsProcessor
    from vllm.model_executor.models.qwen3 import Qwen3ForCausalLM as Model

    from radiance_hooks.hooks.lean_step.head import HeadGraph

    def empty(kind):
        module = object.__new__(kind)
        torch.nn.Module.__init__(module)
        return module

    def wrapped(function):
        return functools.wraps(function)(lambda *args: function(*args))

    model = empty(Model)
    model.logits_processor = processor = empty(LogitsProcessor)
    processor.org_vocab_size = 8
    graph = HeadGraph(SimpleNamespace(model=model), None)
    found = {"untouched": graph._head.is_plain()}
    for case, owner, name in (
        ("instance", model, "compute_logits"),
        ("class", Model, "compute_logits"),
        ("processor", LogitsProcessor, "_get_logits"),
    ):
        with mock.patch.object(owner, name, wrapped(getattr(owner, name))):
            found[case] = graph._head.is_plain()
    with processor.register_forward_hook(print):
        found["hook"] = graph._head.is_plain()
    model.__class__ = type("Custom", (Model,), {"compute_logits": lambda self, hidden_states: hidden_states})
    return found | {"subclass": graph._head.is_plain()}


if __name__ == "__main__":
    print("\n" + json.dumps(verdicts()))
