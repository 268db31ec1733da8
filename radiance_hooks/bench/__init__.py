"""Stock vLLM beside the hooks, on one card: what `radiance-hooks bench` runs.

`session` decides which arms run when, and each is a `process.ArmProcess` around an `engine.Engine`, or
around a `client.Client` with its `server`. `results` holds what they measured, for `table`, `chart` and
`suggestion` to present.
"""
