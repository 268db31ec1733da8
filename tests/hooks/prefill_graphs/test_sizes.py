"""Which graphs `prefill_graphs` adds."""

import itertools
from types import SimpleNamespace

import pytest
import torch
from vllm.config import CacheConfig, CompilationConfig

from radiance_hooks.hooks.prefill_graphs import sizes as sizing
from radiance_hooks.hooks.prefill_graphs.sizes import GpuTime, further_sizes
from radiance_hooks.toolkit import graphs

DENSE_9B, MOE_35B = GpuTime(0, 27e-6), GpuTime(13e-3, 10e-6)


@pytest.mark.parametrize("gpu_time", [DENSE_9B, MOE_35B])
@pytest.mark.parametrize("launch_time", [0.02, 0.04, 0.07, 0.12])
def test_no_padded_step_outlasts_its_launch_without_a_graph(gpu_time, launch_time):
    sizes = further_sizes(gpu_time, launch_time, 512, 8192)
    assert sizes == sorted(set(sizes)) and sizes[0] > 512 and sizes[-1] <= 8192
    assert gpu_time(sizes[-1]) <= launch_time
    assert sizes[-1] == 8192 or gpu_time(sizes[-1] * 17 // 16) > launch_time


@pytest.mark.parametrize("gpu_time", [DENSE_9B, MOE_35B])
@pytest.mark.parametrize("launch_time", [0.02, 0.04, 0.07, 0.12])
def test_padding_stays_small_if_the_launch_was_timed_a_fifth_too_long(gpu_time, launch_time):
    sizes = further_sizes(gpu_time, 1.2 * launch_time, 512, 8192)
    assert len(sizes) <= 24
    for smaller, size in itertools.pairwise([512, *sizes]):
        assert gpu_time(size) <= launch_time or size <= smaller * 17 / 16


def test_a_model_that_keeps_the_gpu_busy_gets_no_graph():
    assert further_sizes(DENSE_9B, 0.014, 512, 8192) == []


def test_the_largest_step_gets_a_graph_of_its_own_size():
    assert further_sizes(MOE_35B, 0.12, 512, 1100) == [640, 768, 896, 1024, 1100]


@pytest.mark.parametrize(
    "setting",
    [
        {},
        {"cudagraph_capture_sizes": [1, 8]},
        {"max_cudagraph_capture_size": 64},
        {"prefill_cudagraph_capture_token_sizes": [8]},
        {"max_prefill_cudagraph_capture_tokens": 2048},
    ],
    ids=str,
)
def test_the_users_sizes_are_told_from_the_defaults(setting):
    config = CompilationConfig(**setting)
    graphs.note_choice(config)
    config.max_cudagraph_capture_size = 512
    graphs.note_choice(config)
    assert graphs.sizes_are_chosen(config) == bool(setting)


@pytest.mark.parametrize(
    ("cache", "estimate", "is_budgeted"),
    [
        ({"enable_extensible_kv_cache": True}, "0", True),
        ({"enable_extensible_kv_cache": False}, "1", True),
        ({"enable_extensible_kv_cache": False}, "0", False),
        ({"kv_cache_memory_bytes": 2**30}, "1", False),
        ({"num_gpu_blocks_override": 100}, "1", False),
    ],
    ids=str,
)
def test_graphs_that_vllm_does_not_budget_need_free_memory(monkeypatch, cache, estimate, is_budgeted):
    monkeypatch.setenv("VLLM_MEMORY_PROFILER_ESTIMATE_CUDAGRAPHS", estimate)
    config = SimpleNamespace(cache_config=CacheConfig(**cache))
    for free, expected in (4, is_budgeted), (9, True):
        monkeypatch.setattr(torch.accelerator, "get_memory_info", lambda free=free: (free, 80))
        assert sizing.has_room(config) == expected
