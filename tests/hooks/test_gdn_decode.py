"""Which steps `gdn_decode` takes. The table of decisions shows which layers it takes."""

from types import SimpleNamespace

import pytest
import torch


@pytest.mark.parametrize(("requests", "ours"), [(0, False), (1, True), (64, True), (65, False)])
def test_large_plain_steps_stay_with_vllm(requests, ours):
    from radiance_hooks.hooks.gdn_decode.site import Decoder

    step = SimpleNamespace(
        num_decodes=requests, num_actual_tokens=requests, non_spec_state_indices_tensor=torch.arange(100)
    )
    assert (Decoder(drafts=False)._requests(step) is not None) == ours
