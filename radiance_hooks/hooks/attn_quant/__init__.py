"""`attn_quant`: attention's output is gated and quantised for `o_proj` in one kernel."""

HOOK = "attn_quant"
