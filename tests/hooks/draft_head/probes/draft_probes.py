"""What the tests run inside a worker."""

import gc
import os
import sys

import radiance_hooks


def count_heads(wrapped, instance, args, kwargs):
    heads = sum(type(thing).__name__ == "DraftHead" for thing in gc.get_objects())
    radiance_hooks.fired("heads_counted", heads=heads)
    return wrapped(*args, **kwargs)


def break_kernels(how):
    if how == "import":
        sys.modules["radiance_kernels.draft.coarse_pass"] = None
        return
    from vllm.distributed import get_tensor_model_parallel_rank

    import radiance_kernels

    right = radiance_kernels.coarse_scores
    radiance_kernels.coarse_scores = lambda *args: (
        right(*args) * (1 + 0.05 * get_tensor_model_parallel_rank())
    )


if "BROKEN_DRAFT_KERNELS" in os.environ:  # a worker imports its extension before it loads the model
    break_kernels(os.environ["BROKEN_DRAFT_KERNELS"])


class Extension:
    def negate_coarse_copy(self):
        """The coarse pass then ranks the rows upside down, until this is called again."""
        from radiance_hooks.hooks.draft_head.seams import head_of

        head = head_of(self)
        head.coarse.scales.neg_(), head.leading.neg_()

    def head_table(self):
        from radiance_hooks.hooks.draft_head.seams import head_of

        return str(head_of(self).table.dtype)

    def probe_heads(self, tokens=4):
        """For the same hidden states, the drafter's tokens by both of its ways, and the target's logits."""
        import torch
        from vllm.model_executor.layers.linear import LinearBase

        runner = self.model_runner
        drafter = (getattr(runner, "speculator", None) or runner.drafter).model
        target, width = runner.get_model(), self.model_config.get_hidden_size()
        hidden = (
            torch.randn(int(tokens), width, generator=torch.Generator().manual_seed(0))
            .bfloat16()
            .to(self.device)
        )
        linears = {name: layer for name, layer in drafter.named_modules() if isinstance(layer, LinearBase)}
        with torch.inference_mode():
            logits = target.compute_logits(hidden)
            return {
                "top_tokens": drafter.get_top_tokens(hidden).tolist(),
                "argmax": drafter.compute_logits(hidden).argmax(1).tolist(),
                "target": None if logits is None else logits.float().tolist(),
                "fp8": [name for name, layer in linears.items() if layer.weight.dtype == torch.float8_e4m3fn],
                "target_fp8": any(weight.dtype == torch.float8_e4m3fn for weight in target.parameters()),
            }
