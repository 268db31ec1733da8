"""`prefill_graphs`: CUDA graphs for longer prefills, and graphs that do not break at GDN layers.

`plan` decides for the model, and leaves a `steps.Graphs` on its compilation config, where `seams` finds it. `sizes`
chooses the further graphs, and `captures` hands them to vLLM.
In the smaller graphs, `steps` takes the place of vLLM's GDN metadata and kernels.
"""

import radiance_hooks

HOOK = "prefill_graphs"


def includes_replicas() -> bool:
    """Data-parallel ranks take part only if the user has switched the hook on, and so has given all of them ours."""
    return radiance_hooks.enabled(HOOK) != "auto"
