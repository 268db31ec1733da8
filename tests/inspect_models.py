"""Fills vLLM's cache of model classes in one process. vLLM would import itself anew for each class.

It prints the classes as JSON.
"""

import json

from vllm.model_executor.models import registry

from radiance_hooks.testing.server import model_classes

FAMILIES = ("Qwen3_5", "Qwen3Next", "Qwen3Moe", "TransformersForCausalLM")

registry._run_in_subprocess = lambda inspect: inspect()
models = [model for name, model in registry.ModelRegistry.models.items() if name.startswith(FAMILIES)]
for vendor in "nvidia", "generic":
    for reference in json.loads(model_classes(vendor)[1]).values():
        models.append(registry._LazyRegisteredModel(*reference.split(":")))
print(json.dumps([model.inspect_model_cls().architecture for model in models]))
