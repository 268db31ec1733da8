"""The sites that `fused_quant` and `attn_quant` report for a Qwen model in which all of them qualify."""

EVERY_SITE = {"add_rms", "silu", "gdn", "gate"}
