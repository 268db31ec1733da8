"""Checkpoints: safetensors shards, CSF scales and PLE tables, and how they are checked and converted."""
