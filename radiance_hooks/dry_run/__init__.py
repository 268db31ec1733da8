"""Starts vLLM's real engine with the hooks on, without a card or weights, to see what the hooks decide."""
