"""Which steps `gdn_decode` takes. The table of decisions shows which layers it takes."""

from types import SimpleNamespace

import pytest
import torch


@pytest.mark.parametrize(
    ("requests", "replays", "ours"),
    [(0, False, False), (1, False, True), (64, False, True), (65, False, False), (65, True, True)],
)
def test_large_plain_steps_stay_with_vllm(requests, replays, ours):
    from radiance_hooks.hooks.gdn_decode.site import Decoder

    step = SimpleNamespace(
        num_decodes=requests, num_actual_tokens=requests, non_spec_state_indices_tensor=torch.arange(100)
    )
    assert (Decoder(drafts=False)._requests(SimpleNamespace(use_replayssm=replays), step) is not None) == ours
