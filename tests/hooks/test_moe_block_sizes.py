"""Up to how many tokens `moe_block` takes a step."""

from types import SimpleNamespace

import pytest
import torch

import radiance_hooks
from radiance_hooks.hooks.moe_block.sizes import largest_step
from radiance_kernels.moe import Experts


def largest(monkeypatch, option, count, top_k, hidden, width):
    monkeypatch.setattr(radiance_hooks, "options", lambda hook: {"most_tokens": option})
    shapes = (count, 2 * width, hidden), (count, hidden, width)
    routed = Experts(*(torch.empty(shape, dtype=torch.float8_e4m3fn, device="meta") for shape in shapes))
    return largest_step(SimpleNamespace(routed=routed, router=SimpleNamespace(top_k=top_k)))


@pytest.mark.parametrize(
    ("shape", "tokens"),
    [
        pytest.param((256, 8, 2048, 512), 32, id="35b"),
        pytest.param((256, 8, 3072, 1024), 19, id="122b"),
        pytest.param((512, 10, 4096, 1024), 9, id="397b"),
        pytest.param((512, 10, 4096, 128), 32, id="397b-tp8"),
        pytest.param((8, 2, 8192, 16384), 1, id="huge"),
    ],
)
def test_wider_experts_get_smaller_steps(monkeypatch, shape, tokens):
    assert largest(monkeypatch, 0, *shape) == tokens


def test_the_option_overrules_the_size(monkeypatch):
    assert largest(monkeypatch, 64, 512, 10, 4096, 1024) == 64
    with pytest.raises(radiance_hooks.ConfigError, match="most_tokens must be from 0 to 64, not 65"):
        largest(monkeypatch, 65, 512, 10, 4096, 1024)
