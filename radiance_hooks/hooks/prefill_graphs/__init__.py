"""`prefill_graphs`: CUDA graphs for longer prefills, and graphs that do not break at GDN layers.

`plan` decides for the model, and leaves a `steps.Graphs` on its compilation config, where `seams` finds it. `sizes`
chooses the further graphs, and `captures` hands them to vLLM.
In the smaller graphs, `steps` takes the place of vLLM's GDN metadata and kernels.
"""

HOOK = "prefill_graphs"
