"""File formats: CSF scales, PLE tables, vocabulary lists and statistics. Nothing here imports vLLM."""
