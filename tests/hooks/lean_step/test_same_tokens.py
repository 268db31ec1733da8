"""`lean_step` against stock, in real engines on the CPU."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from hooks.lean_step import arms

from radiance_hooks.testing import cpu_environment

pytestmark = pytest.mark.server
BLOCK = 32
SMALL_STATE = {"linear_key_head_dim": 16, "linear_value_head_dim": 16}  # so that a block holds few tokens


@pytest.fixture
def on_and_off(tmp_path, run_script):
    def both(model, like_a_card=False, **llm):
        llm = arms.limits(model, BLOCK) | {"enforce_eager": True, "kv_cache_memory_bytes": 4 << 20} | llm
        job = {"llm": llm, "like_a_card": like_a_card}
        environment = cpu_environment()
        with ThreadPoolExecutor(2) as pool:
            logs = tmp_path / "events.jsonl", None
            return list(pool.map(lambda log: arms.run_arm(run_script, environment, job, log), logs))

    return both


@pytest.fixture
def hybrid(tmp_path):
    from radiance_hooks.testing.checkpoints import write_checkpoint

    return lambda **options: write_checkpoint(tmp_path / "model", **SMALL_STATE, **options)


@pytest.mark.parametrize("drafts", [0, pytest.param(2, marks=pytest.mark.matrix)], ids=["plain", "mtp"])
def test_stocks_tokens_and_a_wrong_reuse_is_caught(hybrid, on_and_off, drafts):
    on, off = on_and_off(hybrid(multimodal=not drafts), True, **arms.mtp(drafts) if drafts else {})
    arms.assert_same_tokens_for_less_work(on, off)
    arms.assert_control_is_caught(on, off)
    assert on["async"]
    assert on["counters"]["vllm:prefix_cache_hits"] >= BLOCK
    if drafts:
        assert len(on["seen"]) > 2 * on["calls"]["steps"]  # the drafter's layers run after every replay
        counters = on["counters"]
        accepted = counters["vllm:spec_decode_num_accepted_tokens"]
        assert 0 < accepted < counters["vllm:spec_decode_num_draft_tokens"]


@pytest.mark.matrix
def test_eager_steps_without_prefix_caching(hybrid, on_and_off):
    on, off = on_and_off(hybrid(), enable_prefix_caching=False)
    assert len(on["seen"]) == on["calls"]["steps"]
    arms.assert_same_tokens_for_less_work(on, off)
    arms.assert_control_is_caught(on, off)


@pytest.mark.matrix
def test_a_model_without_gdn_layers(hybrid, on_and_off):
    import transformers

    model = hybrid()  # for its tokenizer
    sizes = {"vocab_size": 257, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}
    transformers.set_seed(0)
    config = transformers.Qwen3Config(**sizes, **heads, initializer_range=0.1)
    transformers.Qwen3ForCausalLM(config).bfloat16().save_pretrained(model)
    on, off = on_and_off(model, True)
    arms.assert_same_tokens_for_less_work(on, off)
    arms.assert_control_is_caught(on, off)
