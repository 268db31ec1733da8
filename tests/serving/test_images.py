"""A server with its vision tower, which is vLLM's default, with images among text requests."""

import base64
import io
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from radiance_hooks.testing.server import MTP, model_classes

pytestmark = [pytest.mark.server, pytest.mark.matrix]
HOOKS = "fused_quant", "attn_quant", "fp8_gemm", "gdn_decode", "lean_step", "fused_sampler", "draft_head"
IMAGE = "<|vision_start|><|image_pad|><|vision_end|>"
TEMPLATE = (
    "{% for part in messages[0].content %}{{ part.text if part.type == 'text' else '"
    + IMAGE
    + "' }}{% endfor %}"
)


def picture(seed):
    from PIL import Image

    file = io.BytesIO()
    Image.frombytes("RGB", (96, 64), random.Random(seed).randbytes(96 * 64 * 3)).save(file, "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


def chats(server):
    def score(pictures):
        messages = [
            {"role": "user", "content": [{"type": "text", "text": "Look: "}, *map(picture, pictures)]}
        ]
        body = {"model": "tiny", "messages": messages, "max_tokens": 6, "temperature": 0, "ignore_eos": True}
        body |= {"logprobs": True, "top_logprobs": 20, "return_tokens_as_token_ids": True}
        steps = server.post("/v1/chat/completions", body)["choices"][0]["logprobs"]["content"]
        decode = [{each["token"]: each["logprob"] for each in step["top_logprobs"]} for step in steps]
        return {"prompt": [], "decode": decode, "tokens": [step["token"] for step in steps]}

    with ThreadPoolExecutor() as pool:
        return [score([0]), *pool.map(score, ([], [1], [0, 2]))]


@pytest.mark.parametrize("drafts", [(), MTP], ids=["plain", "drafts"])
@pytest.mark.parametrize("gpu", [False, pytest.param(True, marks=pytest.mark.gpu)], ids=["cpu", "card"])
def test_images_among_text_requests_score_as_in_stock(checkpoint, on_and_off, gpu, drafts):
    arguments = "--chat-template", TEMPLATE, "--limit-mm-per-prompt", '{"image": 2, "video": 0}', *drafts
    arguments += () if gpu else ("--enforce-eager", *model_classes("nvidia"))
    switches = {f"RADIANCE_HOOK_{hook.upper()}": "1" for hook in HOOKS}
    on, off = on_and_off(
        checkpoint("qwen_fp8", multimodal=True), *arguments, env=switches, score=chats, gpu=gpu
    )
    assert on.agrees_with(off)
    assert on.scores[0]["decode"][0] != on.scores[2]["decode"][0]  # the picture counts
    assert {record["hook"] for record in on.events("hook.fired")} >= set(HOOKS[: -1 if not drafts else None])
    assert on.events("hook.fired", hook="lean_step", site="steady")
