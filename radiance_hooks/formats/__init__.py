"""File formats: checkpoints, vocabulary lists and expert statistics. Nothing here imports vLLM."""
