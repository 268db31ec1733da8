"""Decode CSF block scales as the weights stream in, and find shards that lie under `tensors/`."""
