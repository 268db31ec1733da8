"""Finder, config, patching and events. Imports no vLLM and no torch."""
