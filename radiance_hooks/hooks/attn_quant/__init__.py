"""`attn_quant`: the output gate of attention also quantises for `o_proj`."""
