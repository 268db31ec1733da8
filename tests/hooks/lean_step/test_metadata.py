"""When `lean_step` keeps and copies vLLM's attention metadata. test_same_tokens.py compares the copies with stock's."""

from types import SimpleNamespace

import pytest
import torch
from vllm.config import CUDAGraphMode
from vllm.v1.attention.backends.gdn_attn import GDNAttentionMetadata, GDNAttentionMetadataBuilder

from radiance_hooks.hooks.lean_step import metadata, steps

GROUP = SimpleNamespace(
    layer_names=["first", "second"], get_metadata_builder=lambda: object.__new__(GDNAttentionMetadataBuilder)
)


def built(**fields):
    decode = GDNAttentionMetadata(0, 0, 1, 1, 0, 0, 1, non_spec_state_indices_tensor=torch.ones(1), **fields)
    return dict.fromkeys(GROUP.layer_names, decode)


def test_metadata_with_a_nested_object_is_built_in_every_step():
    assert metadata.keep(built(), [GROUP], 1) is not None
    assert metadata.keep(built(nums_dict={}), [GROUP], 1) is None


@pytest.mark.parametrize(
    ("mode", "connector", "copied"),
    [("FULL", False, False), ("FULL", True, True), ("PIECEWISE", False, True), ("NONE", False, True)],
)
def test_only_a_replay_that_nothing_watches_goes_without_a_copy(mode, connector, copied):
    kept, by_layer = steps.Steps([GROUP], 0, 0, plain_sampler=True, connector=connector), built()
    requests = SimpleNamespace(
        req_ids=["a"],
        num_tokens=1,
        num_scheduled_tokens=torch.ones(1).numpy(),
        num_draft_tokens_np=None,
        has_prefill=False,
    )
    kept.begin(
        None, SimpleNamespace(scheduled_new_reqs=[]), requests, SimpleNamespace(cg_mode=CUDAGraphMode[mode])
    )
    kept.batch = SimpleNamespace(num_reqs=1)
    handed = kept.attention_metadata(None, kept.batch, lambda: by_layer)
    assert (handed["first"] is not by_layer["first"]) == copied
    assert handed["first"] is handed["second"]
    state_indices = [it["first"].non_spec_state_indices_tensor.data_ptr() for it in (handed, by_layer)]
    assert state_indices[0] == state_indices[1]


def test_nothing_that_a_layer_leaves_reaches_the_next_step():
    kept = metadata.keep(built(), [GROUP], 1)
    by_layer = kept.for_layers()
    assert kept.for_layers() is by_layer  # the drafter gets what the target's layers had
    before, state_indices = by_layer.pop("first"), by_layer["second"].non_spec_state_indices_tensor
    before.cached, before.num_decodes, state_indices.cached = 1, 0, 1
    kept.advance(SimpleNamespace(seq_lens_cpu_upper_bound=torch.ones(1)))
    after = kept.for_layers()["first"]
    assert vars(after) == vars(built()["first"])
    assert not vars(after.non_spec_state_indices_tensor)


def test_flashinfers_decode_metadata_is_kept_unless_the_host_has_planned_it():
    from vllm.v1.attention.backends import flashinfer

    def kept(decode):
        built = flashinfer.FlashInferMetadata(
            None, 1, torch.bfloat16, torch.bfloat16, 1, 1, 0, 0, True, None, decode
        )
        builder = object.__new__(flashinfer.FlashInferMetadataBuilder)
        group = SimpleNamespace(layer_names=["first"], get_metadata_builder=lambda: builder)
        return metadata.keep({"first": built}, [group], 1)

    assert kept(flashinfer.FIDecode(SimpleNamespace())) is None
    lengths = torch.tensor([5])
    held = kept(
        flashinfer.FlashInferTrtllmAPIDecode(flashinfer.FlashInferDecodeKernel.XQA, lengths, lengths, 5)
    )
    held.for_layers()["first"].decode.seq_lens.cached = 1
    held.advance(SimpleNamespace(seq_lens_cpu_upper_bound=lengths + 1))
    after = held.for_layers()["first"].decode
    assert (
        after.max_seq_len == 6
        and after.seq_lens.data_ptr() == lengths.data_ptr()
        and not vars(after.seq_lens)
    )
