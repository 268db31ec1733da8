"""The variables that switch on the hooks of a decode step, which are off by default on the CPU platform."""

HOOKS = (
    "FP8_GEMM",
    "GDN_DECODE",
    "GDN_MERGE",
    "MOE_BLOCK",
    "W4A16",
    "LEAN_STEP",
    "FUSED_SAMPLER",
    "DRAFT_HEAD",
)
ON = {f"RADIANCE_HOOK_{hook}": "1" for hook in HOOKS}
