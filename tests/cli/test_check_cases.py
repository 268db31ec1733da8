"""`check` takes what a server takes, on every card, and advises only what works."""

import json
import re

import pytest
from cli.dry_runs import predict_all

from radiance_hooks.bench.presets import PRESETS
from radiance_hooks.dry_run import cards
from radiance_hooks.engine.overview import SUPPORTING

matrix = pytest.mark.matrix

# In the style of Qwen's model cards and vLLM's recipes, each with a hook that must then fire.
RECIPES = {
    "35b-a3b-bf16 --port 8000 --tensor-parallel-size 8 --max-model-len 262144 --reasoning-parser qwen3"
    " --enable-auto-tool-choice --tool-call-parser qwen3_coder": "lean_step",
    "27b-block-fp8 --port 8000 --tensor-parallel-size 2 --max-model-len 262144 --reasoning-parser qwen3"
    """ --speculative-config '{"method":"qwen3_next_mtp","num_speculative_tokens":2}'""": "draft_head",
    "397b-a17b-block-fp8 -dp 8 --enable-expert-parallel --mm-encoder-tp-mode data"
    " --mm-processor-cache-type shm --reasoning-parser qwen3 --enable-prefix-caching": "fp8_gemm",
    "27b-nvfp4 --host 127.0.0.1 --served-model-name qwen --api-key none --trust-remote-code"
    " --quantization modelopt --kv-cache-dtype fp8 --attention-backend flashinfer --language-model-only"
    """ --reasoning-parser qwen3 --default-chat-template-kwargs '{"enable_thinking": false}'"""
    """ --media-io-kwargs '{"video": {"num_frames": -1}}' --limit-mm-per-prompt.video 0""": "w4a16",
    "qwen3-8b-block-fp8 --reasoning-parser deepseek_r1 --enable-auto-tool-choice --tool-call-parser hermes"
    " --max-model-len 32768 --hf-overrides.rope_parameters"
    """ '{"rope_type":"yarn","factor":4.0,"original_max_position_embeddings":32768}'""": "fp8_gemm",
    "27b-fp8 --config serve.yaml --speculative-config.method mtp --speculative_config.num_speculative_tokens=2"
    " --reasoning-config.reasoning_end_str '</think>' -cc.cudagraph_mode=FULL_DECODE_ONLY": "draft_head",
}
SERVE_YAML = "model: another\nport: 8001\nreasoning-parser: qwen3\ntensor-parallel-size: 2\n"
REFUSED = {
    "27b-fp8 --reasoning-parser qwen33": "qwen33",
    "27b-fp8 --config absent.yaml": "absent.yaml",
    "27b-fp8 --config serve.yaml -tp 7": "tensor parallel size (7)",
    "27b-fp8 -cc.mode": "-cc.mode: expected one argument",
}
# These need files, other processes or other cards in a server.
DEMANDING = [
    "27b-fp8 --enable-mm-embeds --enable-prompt-embeds --tokenizer-mode mistral --no-language-model-only",
    "27b-fp8 --mm-processor-device cuda"
    """ --ec-transfer-config '{"ec_connector":"ECExampleConnector","ec_role":"ec_producer"}'""",
    "27b-fp8 --load-format ipc_cache",
    "27b-fp8 --model-share-config {}",
    "27b-fp8 -tp 4 --nnodes 2 --node-rank 1 --master-addr 127.0.0.1 --headless",
    "27b-fp8 -tp 2 --distributed-executor-backend ray --reasoning-parser mine --reasoning-parser-plugin mine.py",
    "35b-a3b-block-fp8 -dp 2 -ep --all2all-backend flashinfer_nvlink_one_sided",
    "35b-a3b-block-fp8 -dp 4 --data-parallel-rank 3 -ep --enable-fault-tolerance --all2all-backend deepep_low_latency",
    "35b-a3b-block-fp8 -dp 4 -ep --enable-eplb --eplb-config.use_async=false --enable-elastic-ep"
    " --data-parallel-backend ray",
]
GLM = {
    "architectures": ["Glm4MoeForCausalLM"],
    "model_type": "glm4_moe",
    "dtype": "bfloat16",
    "num_hidden_layers": 2,
    "num_attention_heads": 32,
    "head_dim": 128,
    "n_routed_experts": 8,
    "num_nextn_predict_layers": 1,
}
NO_KERNEL = re.compile("Failed to find a kernel|Marlin FP4 not available")
MTP = """--speculative-config '{"method": "mtp", "num_speculative_tokens": 3}'"""


def firing(found):
    assert "error" not in found, found["error"]
    assert not [failure for hook in found["hooks"] for failure in hook["failures"]]
    return {hook["name"] for hook in found["hooks"] if hook["fires"]} - set(SUPPORTING)


def advised(found):
    assert "error" not in found, found["error"]
    return {advice["flag"]: advice["why"] for advice in found["advice"]}


def errors(found):
    return {line: one["error"] for line, one in found.items() if "error" in one}


def test_whole_command_lines_are_taken_and_mistakes_are_named(project):
    project.write("serve.yaml", SERVE_YAML)
    found = predict_all(project, "h100", [*RECIPES, *REFUSED])
    for line, hook in RECIPES.items():
        assert hook in firing(found[line]), line
    for line, cause in REFUSED.items():
        assert cause in found[line]["error"]


@matrix
def test_arguments_that_reach_beyond_one_worker_are_taken(project):
    found = predict_all(project, "h100", [*DEMANDING, "27b-fp8 --mm-encoder-only"])
    assert errors(found) == {}
    assert all("fused_quant" in firing(found[line]) for line in DEMANDING)
    assert "fp8_gemm" not in firing(found["27b-fp8 --mm-encoder-only"])


def test_nvfp4_on_a_b200_needs_no_compiler_and_is_not_sent_to_slower_kernels(project):
    found = predict_all(project, "b200", ["122b-a10b-nvfp4", "27b-nvfp4"], advises=True)
    for one in found.values():
        assert "lean_step" in firing(one)
        assert "RADIANCE_HOOK_W4A16" not in json.dumps(one) and "RADIANCE_HOOK_PACKED" not in json.dumps(one)
    experts, dense = ({hook["name"]: hook for hook in one["hooks"]}["w4a16"] for one in found.values())
    assert "quantised activations" in experts["reason"] and dense["races"]


@matrix
def test_advice_is_given_only_where_its_trial_works(project):
    project.write("glm/config.json", json.dumps(GLM))
    lines = "27b-fp8", "glm", f"glm {MTP}", "27b-autoround --enforce-eager", "9b-bf16 --enable-lora"
    known, unknown, drafting, eager, lora = predict_all(project, "h100", lines, advises=True).values()
    assert "switches draft_head, draft_lookup on" in advised(known)[MTP]
    assert MTP not in advised(unknown) and "not a drafter that this hook knows" in json.dumps(drafting)
    assert "w4a16" in advised(eager)["Leave out --enforce-eager"]
    assert "RADIANCE_HOOK_W4A16=1" not in advised(eager)
    assert "RADIANCE_HOOK_PACKED_BF16=1" not in advised(lora)


def _one_for_each_architecture():
    return {(card.capability, card.amd_architecture): name for name, card in cards.CARDS.items()}.values()


@matrix
@pytest.mark.parametrize("card", _one_for_each_architecture())
def test_no_preset_needs_a_compiler_or_a_connection(project, card):
    """A preset with drafts differs from its twin only in its arguments."""
    lines = [f"{name} {MTP}" if f"{name}-mtp" in PRESETS else name for name in PRESETS if "mtp" not in name]
    found = predict_all(project, card, lines)
    is_amd = bool(cards.CARDS[card].amd_architecture)
    for line, one in found.items():
        # vLLM itself has no kernel for these on AMD cards, or none without further packages.
        if not (is_amd and "fp4" in line and NO_KERNEL.search(one.get("error", ""))):
            firing(one)
