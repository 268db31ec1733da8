"""What vLLM makes of each preset and of bench's defaults, and the traffic that it is sent."""

import dataclasses
import statistics
from types import SimpleNamespace

import pytest

from radiance_hooks.bench import traffic
from radiance_hooks.bench.job import ArgumentError, Job, Stock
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
        return start.start_engine(start.settle(job, ()))

    return of


@pytest.fixture
def settled(monkeypatch, tmp_path):
    """What bench makes of a preset's arguments, for tuned stock on a card of the given capability."""
    from radiance_hooks import tuning
    from radiance_hooks.bench import start

    monkeypatch.setattr(start.current_platform, "device_type", "cpu")

    def of(preset, *arguments, card=90, tuned=True, **fields):
        platform = SimpleNamespace(
            is_cuda=lambda: True,
            is_cuda_alike=lambda: True,
            supports_fp8=lambda: card >= 89,
            is_device_capability_family=lambda family: card // 10 == family // 10,
        )
        monkeypatch.setattr(tuning, "current_platform", platform)
        own = *PRESETS[preset].write(tmp_path, 4), "--skip-tokenizer-init"
        job = Job(str(tmp_path), (*own, *arguments), (1, 32), (128,), 4, 1, stock=Stock.BOTH)
        return start.settle(dataclasses.replace(job, **fields), (), tuned)

    return of


GRAPHS = "--compilation-config.max_prefill_cudagraph_capture_tokens="
HEAD, REPLAY = "--speculative-config.draft_lm_head_quantization=fp8", "--use-replayssm"
MTP = "--spec-method", "mtp", "--spec-tokens"


@pytest.mark.parametrize(
    ("preset", "arguments", "situation", "flags"),
    [
        ("27b-fp8", (), {}, []),
        ("27b-fp8", (), {"clients": (1,)}, [GRAPHS + "4096"]),
        ("27b-fp8", (), {"prefills": (1024,)}, [GRAPHS + "1024"]),
        ("27b-fp8", (), {"prefills": (30000,)}, [GRAPHS + "8192"]),
        ("27b-fp8", (), {"clients": (1,), "card": 100}, []),
        ("27b-fp8", ("--cudagraph-capture-sizes", "1", "8"), {"clients": (1,)}, []),
        ("27b-fp8-mtp", (), {}, [HEAD, REPLAY]),
        ("27b-fp8-mtp", (), {"card": 80}, [REPLAY]),
        ("27b-fp8-mtp", ("--no-use-replayssm",), {}, [HEAD]),
        ("27b-fp8", (*MTP, "8"), {}, [HEAD]),
        ("27b-nvfp4-mtp", (), {}, [REPLAY]),
        ("27b-autoround", (), {}, ["--linear-backend=humming"]),
        ("27b-autoround", (), {"card": 89}, []),
        ("27b-autoround", ("--linear-backend", "auto"), {}, []),
        ("27b-awq", (), {}, []),
        ("27b-mxfp4", (), {}, []),
    ],
)
def test_the_flags_of_tuned_stock(settled, preset, arguments, situation, flags):
    assert settled(preset, *arguments, **situation).flags == flags


def test_only_tuned_stock_gets_the_flags_and_every_arm_the_acceptance(settled):
    tuned, other = (settled("27b-fp8-mtp", clients=(8,), tuned=each) for each in (True, False))
    drafts = {"method": "mtp", "num_speculative_tokens": 3}
    drafts |= {"rejection_sample_method": "synthetic", "synthetic_acceptance_length": 2.8}
    assert tuned.flags == other.flags == [GRAPHS + "4096", HEAD, REPLAY]
    assert other.given.speculative_config == drafts
    assert tuned.given.speculative_config == drafts | {"draft_lm_head_quantization": "fp8"}
    assert (tuned.given.use_replayssm, other.given.use_replayssm) == (True, False)
    graphs = [each.given.compilation_config.max_prefill_cudagraph_capture_tokens for each in (tuned, other)]
    assert graphs == [4096, None]


@pytest.mark.parametrize(
    ("arguments", "acceptance", "tokens"),
    [((), 3.5, 3.5), ((), 0, None), (("--load-format", "auto"), None, None)],
)
def test_the_acceptance_is_fixed_only_for_random_weights(settled, arguments, acceptance, tokens):
    given = settled("27b-fp8-mtp", *arguments, acceptance=acceptance).given
    assert given.speculative_config.get("synthetic_acceptance_length") == tokens


@pytest.mark.parametrize(
    ("preset", "arguments", "fields", "message"),
    [
        ("27b-fp8", (), {"acceptance": 2}, "for random weights with drafts"),
        ("27b-fp8", ("--load-format", "auto"), {"skewed": True}, "--skewed is for random weights"),
        ("27b-fp8-mtp", (), {"acceptance": 4.5}, "3 drafts give at most 4"),
        ("27b-fp8", (), {"context": 262144}, "too few of the model's 262144 tokens"),
        ("27b-fp8", ("--max-model-len", "900"), {"context": 900}, "does not fit --max-model-len"),
    ],
)
def test_what_cannot_be_measured_is_named(settled, preset, arguments, fields, message):
    with pytest.raises(ArgumentError, match=message):
        settled(preset, *arguments, **fields)


def test_a_long_context_leaves_room_to_decode_while_the_other_prompts_are_read(settled):
    found = settled("27b-fp8", "--max-num-batched-tokens", "8192", context=100_000)
    assert 100_000 + 31 * 100_000 / 8192 < found.demand.decoded < found.given.max_model_len < 102_000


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


def test_skewed_tokens_choose_fewer_experts():
    import torch

    from radiance_hooks.bench import random_weights

    torch.manual_seed(0)
    model, router = torch.nn.ModuleDict({"embed_tokens": torch.nn.Embedding(400, 512)}), torch.randn(512, 256)

    def experts_of_eight_tokens():
        chosen = (model.embed_tokens.weight @ router).topk(8).indices.view(-1, 64)
        return sum(len(each.unique()) for each in chosen) / len(chosen)

    assert experts_of_eight_tokens() > 52
    random_weights.skew(model)
    assert 25 < experts_of_eight_tokens() < 40
