"""Real vLLM without a GPU: a CPU platform, tiny checkpoints and a server, for tests and the demo."""

import os

PLATFORM_SWITCH = "RADIANCE_CPU_PLATFORM"


def platform_plugin() -> str | None:
    """vLLM's platform entry point. It names the CPU platform only when `RADIANCE_CPU_PLATFORM` asks for it."""
    if os.environ.get(PLATFORM_SWITCH, "").strip().lower() in ("1", "true", "on", "yes"):
        return "radiance_hooks.testing.cpu.platform.InterpreterPlatform"
    return None


def private_environment() -> dict[str, str]:
    """This process's environment with the hooks off, and with vLLM kept to loopback and from reporting usage."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("RADIANCE_")}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # or every start compiles all of vLLM again
    entries = environment.pop("PYTHONPATH", "").split(os.pathsep)
    if entries := [entry for entry in entries if entry and not entry.rstrip("/").endswith("sitecustomize")]:
        environment["PYTHONPATH"] = os.pathsep.join(entries)
    return environment | {
        "VLLM_NO_USAGE_STATS": "1",
        "DO_NOT_TRACK": "1",
        "RAY_USAGE_STATS_ENABLED": "0",
        "HF_HUB_OFFLINE": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
    }


def cpu_environment() -> dict[str, str]:
    """`private_environment`, for a process that is to run vLLM on the CPU platform."""
    return private_environment() | {
        PLATFORM_SWITCH: "1",
        "TRITON_INTERPRET": "1",
        "CUDA_VISIBLE_DEVICES": "",  # empty, it also keeps vLLM from disabling Triton for want of a driver
        "VLLM_TRITON_FORCE_FIRST_CONFIG": "1",  # autotuning needs a card
        "OMP_NUM_THREADS": "1",
    }
