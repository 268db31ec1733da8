"""`w4a16`: 4-bit linears and routed experts run on our GEMMs, with 16-bit activations as in stock.

When a layer's weights have arrived, `seams` has `linear` put our kernel class in the place of vLLM's, where `policy`
has no objection. That class repacks the weights, and hands the layer back if they do not fit or `check` fails.
`experts` does the same for routed experts. `plan` reports what became of each layer.
"""

HOOK = "w4a16"
