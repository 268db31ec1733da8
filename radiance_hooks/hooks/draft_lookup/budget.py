"""How many requests a server may have, so that the lookup stays within the memory that a default may take."""

from typing import Any

from radiance_hooks.binding import names

_SHARE = 0.02  # of the card
_STATE_BYTES = 7  # that a draft adds to ReplaySSM's state, for each channel of a gated delta net layer


def why_too_costly(arguments: Any, speculative: Any, verified: int) -> str | None:
    """Of a server that verifies this many drafts. vLLM has not yet filled in the defaults of `arguments`."""
    tokens, requests = arguments.get_batch_defaults(1)
    doubled = 1 + (arguments.performance_mode == "throughput")
    wanted = arguments.max_num_seqs or doubled * max(requests.values())
    each = _bytes_for_a_request(speculative, verified)
    most = int(_SHARE * names.current_platform.get_device_total_memory() / each)
    if wanted > most:
        return f"it takes {each / 1e6:.0f} MB for each request, which is too much with --max-num-seqs above {most}"
    most = (arguments.max_num_batched_tokens or doubled * min(tokens.values())) // (verified + 1)
    if speculative.method == "dflash" and verified > speculative.num_speculative_tokens and wanted > most:
        return f"DFlash would serve only {most} requests at once, which is less than --max-num-seqs"
    return None


def _bytes_for_a_request(speculative: Any, verified: int) -> float:
    """Its tokens, and for each further draft a row of logits and room in the recurrent states."""
    model, ranks = speculative.target_model_config, speculative.target_parallel_config.tensor_parallel_size
    text, further = model.hf_text_config, verified - speculative.num_speculative_tokens
    for_a_draft = 2 * model.get_vocab_size()
    if further and (layers := (getattr(text, "layer_types", None) or []).count("linear_attention")):
        channels = 2 * text.linear_num_key_heads * text.linear_key_head_dim
        channels += text.linear_num_value_heads * text.linear_value_head_dim
        for_a_draft += _STATE_BYTES * layers * channels / ranks
    return 4 * model.max_model_len + further * for_a_draft
