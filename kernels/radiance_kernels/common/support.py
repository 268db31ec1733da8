"""Which devices can run the kernels. Nothing here touches CUDA until it is called."""

import torch
import triton


def interpreting() -> bool:
    """Whether Triton runs kernels in its interpreter instead of compiling them."""
    return bool(triton.knobs.runtime.interpret)


def is_hopper(device: torch.device) -> bool:
    """Whether the Gluon kernels run on `device`. Triton's own switch for Hopper's instructions also serves us."""
    if (
        device.type != "cuda"
        or interpreting()
        or torch.version.hip
        or triton.knobs.getenv_bool("DISABLE_MMA_V3", False)
    ):
        return False
    return torch.cuda.get_device_capability(device) == (9, 0)


def unsupported_reason(device: torch.device | str | int, fp8: bool = True) -> str | None:
    """Why the kernels cannot run on `device`, or None if they can. Asking about a GPU initialises it.

    Without `fp8`, the answer is for those that neither read nor write FP8.
    """
    device = torch.device(device)
    if device.type == "cpu":
        return None if interpreting() else "a CPU runs Triton kernels only under TRITON_INTERPRET=1"
    if device.type != "cuda":
        return f"the kernels need an NVIDIA or AMD GPU, not a device of type {device.type!r}"
    if not torch.cuda.is_available():
        return "torch finds no GPU"
    card = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        arch = card.gcnArchName.partition(":")[0]
        if fp8 and arch.startswith("gfx94"):
            return f"{card.name} ({arch}) uses float8_e4m3fnuz, and the kernels write float8_e4m3fn"
        if fp8 and not arch.startswith(("gfx95", "gfx12")):
            return f"{card.name} ({arch}) has no FP8, which needs gfx950, gfx1200 or later"
    elif card.major < 8:
        return f"{card.name} (sm_{card.major}{card.minor}) is too old: the kernels need sm_80 or later"
    elif fp8 and (card.major, card.minor) < (8, 9):
        return f"{card.name} (sm_{card.major}{card.minor}) has no FP8, which needs sm_89 or later"
    return None


def multiprocessors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 1
