"""The modules that make a model's logits."""

from typing import Any

from radiance_hooks import binding
from radiance_hooks.binding import compat
from radiance_hooks.toolkit.wrapping import has_forward_hooks


class Head:
    """`ends` are the embeddings, the output head and its logits processor.

    `matrix` and `processor` are None unless the model has exactly one of them.
    """

    def __init__(self, model: Any) -> None:
        modules = list(model.modules())
        self.ends = [module for module in modules if hasattr(module, "org_vocab_size")]
        processors = [module for module in self.ends if not hasattr(module, "quant_method")]
        matrices = {module.lm_head for module in modules if hasattr(module, "lm_head")}
        self.matrix: Any = matrices.pop() if len(matrices) == 1 else None
        self.processor: Any = processors[0] if len(processors) == 1 else None
        self._calls = [(module, "compute_logits") for module in modules if hasattr(module, "compute_logits")]
        self._calls += [
            (module, name) for module in processors for name in ("forward", "_get_logits", "_apply_head")
        ]
        self._has_known_methods = all(
            compat.is_from_vllm_or_us(module.quant_method) for module in self.ends if module not in processors
        )

    def is_plain(self) -> bool:
        """Whether only code that we have reviewed makes the logits. Other code may arrive at any time."""
        return (
            self._has_known_methods
            and not has_forward_hooks(self.ends)
            and all(
                binding.is_reviewed(getattr(module, name, None), "plain_heads")
                for module, name in self._calls
            )
        )
