"""The cards that a dry run can stand in for."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Card:
    name: str
    capability: tuple[int, int]
    processors: int
    gibibytes: int
    shared_kibibytes: int  # the most that one block may use
    amd_architecture: str = ""


CARDS = {
    "a100": Card("NVIDIA A100-SXM4-80GB", (8, 0), 108, 80, 163),
    "a10": Card("NVIDIA A10", (8, 6), 72, 24, 99),
    "rtx3090": Card("NVIDIA GeForce RTX 3090", (8, 6), 82, 24, 99),
    "l4": Card("NVIDIA L4", (8, 9), 58, 24, 99),
    "l40s": Card("NVIDIA L40S", (8, 9), 142, 48, 99),
    "rtx4090": Card("NVIDIA GeForce RTX 4090", (8, 9), 128, 24, 99),
    "h100": Card("NVIDIA H100 80GB HBM3", (9, 0), 132, 80, 227),
    "h200": Card("NVIDIA H200", (9, 0), 132, 140, 227),
    "b200": Card("NVIDIA B200", (10, 0), 148, 180, 227),
    "rtx5090": Card("NVIDIA GeForce RTX 5090", (12, 0), 170, 32, 99),
    "rtxpro6000": Card("NVIDIA RTX PRO 6000 Blackwell", (12, 0), 188, 96, 99),
    "mi300x": Card("AMD Instinct MI300X", (9, 4), 304, 192, 64, "gfx942"),
    "mi355x": Card("AMD Instinct MI355X", (9, 5), 256, 288, 160, "gfx950"),
    "r9700": Card("AMD Radeon AI PRO R9700", (12, 0), 64, 32, 64, "gfx1201"),
}


def present() -> Card | None:
    """This machine's first card."""
    import torch

    if not torch.cuda.is_available():
        return None
    found = torch.cuda.get_device_properties(0)
    return Card(
        found.name,
        (found.major, found.minor),
        found.multi_processor_count,
        round(found.total_memory / 2**30),
        getattr(found, "shared_memory_per_block_optin", found.shared_memory_per_block) // 1024,
        found.gcnArchName.partition(":")[0] if torch.version.hip else "",
    )
