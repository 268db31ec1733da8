"""Real vLLM without a GPU: a CPU platform, tiny checkpoints and a server, for tests and the demo."""

import os

PLATFORM_SWITCH = "RADIANCE_CPU_PLATFORM"


def platform_plugin() -> str | None:
    """vLLM's platform entry point. It names the CPU platform only when `RADIANCE_CPU_PLATFORM` asks for it."""
    if os.environ.get(PLATFORM_SWITCH, "").lower() in ("1", "true", "on", "yes"):
        return "radiance_hooks.testing.cpu.platform.InterpreterPlatform"
    return None
