"""Norms, SiLU-mul and gates that also quantise their result for the next linear.

Activations are bf16 or fp16, and a weight may also be fp32. The last stride must be 1, and other strides and the
width are free. Inputs are never modified. A wrong dtype raises `TypeError`, and a wrong shape, stride, device or
option raises `ValueError`.

Arithmetic is fp32. `round` rounds to the dtype of the input, at the places where vLLM's unfused kernels do:

    add_rms   s = x + residual; new_residual = round(s); y = round(s * rsqrt(mean(s * s) + eps) * (offset + weight))
    silu_mul  y = round(round(silu(gate)) * up)
    gdn_norm  y = round(x * rsqrt(mean(x * x) + eps) * weight * activation(z)), with the mean over each head
    gate_mul  y = round(x * sigmoid(gate))
    grouped_conv  y[t] = round(sum over i of (base[i] + delta[t, i]) * x[t - i]), within t's block

A `y` beyond the range of fp16 is quantised without rounding, so it stays finite as in vLLM's fused kernels.

For each row or group, `scale = max(max(abs(y)), floor) / 448` in fp32. `q = y / scale` is a contiguous
`float8_e4m3fn` [M, K], rounded to nearest even. A row of NaN gives NaN codes and does not affect other rows.

    group_size  scale                             floor    matches vLLM's
    None        [M, 1]                            1 / 512  scaled_fp8_quant, per token
    128         [M, K / 128] with strides (1, M)  1e-10    per_token_group_quant_fp8, with column-major scales

With groups, `round_from=N` rounds the scales up to powers of two in calls with at least N tokens, as vLLM's
`use_ue8m0=True` does. Scales agree with vLLM's to fp32 rounding, except in the rare row or group whose largest `y`
rounds to the neighbouring 16-bit value. NVFP4 codes and scales equal those of vLLM's `ref_nvfp4_quant`.

Each producer takes the fields of `output.Output` as keyword arguments. `scale=` gives FP8 with that one scale,
`plain=True` leaves `y` in 16 bits, and `gate_mul_quant` also writes NVFP4 with `global_scale=`.

They wrap ops of the same names in `torch.ops.radiance_kernels`. They work in CUDA graphs, and under
`torch.compile(fullgraph=True)` with a dynamic token count.

Nothing is autotuned. After a call with each count in `TOKEN_BUCKETS`, no other token count compiles anything. Width,
dtype, options, head stride and 16-byte alignment select a variant too, so warm up with the model's own layouts.
"""
