"""The stopwatch on a card."""

import pytest
import torch

from radiance_hooks.race.timing import Stopwatch


@pytest.mark.gpu
def test_it_runs_the_call_from_a_graph_and_keeps_no_memory():
    count, calls = torch.zeros(1, device="cuda"), []
    before = torch.cuda.memory_allocated()
    stopwatch = Stopwatch(count.device)
    assert stopwatch(lambda: calls.append(count.add_(1).shape), 1).us > 0
    del stopwatch
    assert count.item() > 10 * len(calls) and torch.cuda.memory_allocated() == before
