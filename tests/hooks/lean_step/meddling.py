"""Does to a step's metadata whatever a layer might, and notes everything by which a layer could tell it from new."""

import functools

import torch


class Meddler:
    """Watches each forward pass that runs in Python. A replay stands for a graph, and is left alone."""

    def __init__(self, runner):
        self._seen, self._earlier, self._unwatched = [], {}, runner.cudagraph_manager.graphs.values()
        self._models = [runner.model] + ([runner.speculator.model] if runner.speculator else [])
        for model in self._models:  # a class that vLLM can compile calls no forward hooks
            model.forward = functools.partial(self._forward, model.forward)
        # A builder's own buffers are the same objects in every step of stock too.
        groups = runner.attn_groups + getattr(runner.speculator, "attn_groups", [])
        builders = [builder for some in groups for group in some for builder in group.metadata_builders]
        self._buffers = [name for builder in builders for name in vars(builder) if name.startswith("softmax")]
        self._sample_tokens, self._runner, self._used = runner.sample_tokens, runner, []
        runner.sample_tokens = self._finish_step

    def stop(self):
        for model in self._models:
            del model.forward
        del self._runner.sample_tokens
        return self._seen

    def _forward(self, forward, **inputs):
        self._look(inputs["positions"])
        return forward(**inputs)

    def _look(self, positions):
        from vllm.forward_context import get_forward_context

        by_layer = get_forward_context().attn_metadata
        if any(isinstance(graph, tuple) and graph[0] is by_layer for graph in self._unwatched):
            return
        seen = {"dict": self._mark(by_layer), "type": type(by_layer).__name__}
        seen["positions"] = self._mark(positions)
        for layer, metadata in by_layer.items():
            seen[layer] = [
                self._mark(metadata),
                {name: self._field(name, it) for name, it in vars(metadata).items()},
            ]
            metadata.cached_by_a_layer = len(self._seen)
        self._seen.append(seen)
        self._used.append(by_layer)

    def _field(self, name, value):
        if not isinstance(value, torch.Tensor):
            return value if isinstance(value, int | None) else type(value).__name__
        return [name in self._buffers or self._mark(value), list(value.shape)]

    def _mark(self, value):
        """The same number for the same object. Every object stays alive, so that no address is used twice."""
        return self._earlier.setdefault(id(value), (len(self._earlier), value))[0]

    def _finish_step(self, *args, **kwargs):
        """Nothing reads a step's metadata after the drafter has run, so a layer may have left it in any state."""
        output = self._sample_tokens(*args, **kwargs)
        while self._used:
            by_layer = self._used.pop()
            for metadata in by_layer.values():
                vars(metadata).update(dict.fromkeys(vars(metadata)))
            by_layer.clear()
        return output
