"""Flags of vLLM's that would make this server faster. The verdict and `check` pass them on, and no hook sets one."""

flags: dict[str, str] = {}  # each with its reason
