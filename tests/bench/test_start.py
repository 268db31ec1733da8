"""What vLLM makes of each preset and of bench's defaults, and the traffic that it is sent."""

import statistics

import pytest

from radiance_hooks.bench import traffic
from radiance_hooks.bench.job import Job
from radiance_hooks.bench.presets import PRESETS


@pytest.fixture
def engine_arguments(monkeypatch, tmp_path):
    """The `EngineArgs` with which bench would start a preset on a GPU."""
    from radiance_hooks.bench import start

    monkeypatch.setattr(start.current_platform, "device_type", "cpu")
    monkeypatch.setattr(start.LLMEngine, "from_engine_args", lambda given, context: given)

    def of(*arguments):
        own = *PRESETS["llama-8b-static-fp8"].write(tmp_path, 4), "--skip-tokenizer-init"
        job = Job(
            str(tmp_path), (*own, "--num-gpu-blocks-override", "9", *arguments), (1, 32), (128,), 4, 1, (8,)
        )
        return start.start_engine(job, ())

    return of


@pytest.mark.parametrize(
    ("arguments", "ceiling"),
    [
        ((), 512),
        (("--max-cudagraph-capture-size", "64"), 64),
        (("--cudagraph-capture-sizes", "1", "8"), None),
        (("--compilation-config", '{"max_prefill_cudagraph_capture_tokens": 4096}'), None),
        (("--max-num-seqs", "32"), None),
    ],
)
def test_few_requests_do_not_lower_the_graph_ceiling_but_the_user_may(engine_arguments, arguments, ceiling):
    given = engine_arguments("--max-model-len", "1024", *arguments)
    assert (given.max_num_seqs, given.max_cudagraph_capture_size) == (32, ceiling)
    assert given.enable_prefix_caching is given.max_num_batched_tokens is None


@pytest.mark.matrix
@pytest.mark.parametrize(("limit", "context"), [(8192, traffic.FULL_LENGTH), (2048, 2048)])
def test_the_context_holds_the_traffic_where_the_model_allows(engine_arguments, limit, context):
    assert (
        engine_arguments("--hf-overrides", f'{{"max_position_embeddings": {limit}}}').max_model_len == context
    )


def test_the_load_has_the_documented_lengths():
    prompts, outputs = zip(*traffic.mixed_lengths(200, traffic.FULL_LENGTH), strict=True)
    assert statistics.mean(prompts) == pytest.approx(700, rel=0.1)
    assert statistics.mean(outputs) == pytest.approx(150, rel=0.1)


@pytest.mark.parametrize("context", [64, 512, 2048, traffic.FULL_LENGTH])
def test_all_traffic_fits_the_context_and_overlaps(context):
    assert max(map(sum, traffic.mixed_lengths(200, context))) < context
    for request in traffic.shared_prefixes(256, context):
        assert len(request.prompt) + request.output < context and request.pause < request.output
