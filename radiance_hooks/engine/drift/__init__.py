"""Checks the hooks against the source of a vLLM release, for `doctor` and for untested releases."""
