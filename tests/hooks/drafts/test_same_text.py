"""With drafts and ReplaySSM, the target scores a text as stock does without them."""

import functools
import json
import statistics
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import pytest

from radiance_hooks.testing import cpu_environment, private_environment
from radiance_hooks.testing.server import model_classes

pytestmark = pytest.mark.server
SCRIPT = Path(__file__).with_name("one_text.py")
HOOKS = "gdn_decode", "lean_step", "prefill_graphs", "fused_sampler", "fused_quant", "bf16_gemm", "draft_head"
LOOKUP = "RADIANCE_HOOK_DRAFT_LOOKUP"
MEAN_GAP, LARGEST_GAP = 0.1, 0.3  # in any one row. The last bit of a BF16 logit moves a whole row by 0.06.
SMALL = {
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
}


class Case(NamedTuple):
    drafter: str | None
    drafts: int
    sites: str  # hooks and their sites, which must all have fired
    replays: bool = True
    caches: bool = True
    speculative: dict = {}  # noqa: RUF012
    variables: dict = {}  # noqa: RUF012
    match_unit: int | None = None


DFLASH = "bf16_gemm:drafter fused_quant:add_rms fused_quant:silu "
DFLASH2 = DFLASH + "fused_quant:conv draft_head:candidates "
REPLAYED = "gdn_decode:drafts_replayssm prefill_graphs:gdn "
CASES = {
    "dflash2": Case("dflash2", 7, DFLASH2 + REPLAYED),
    "plain": Case(None, 0, "gdn_decode:plain_replayssm prefill_graphs:gdn"),
    "fifteen drafts": Case(
        "dflash",
        15,
        DFLASH + "draft_head:top_tokens gdn_decode:many_drafts",
        variables={"RADIANCE_HOOK_PREFILL_GRAPHS": "0"},
    ),
    "fifteen on the ordinary cache": Case(
        "dflash", 15, DFLASH + "gdn_decode:drafts prefill_graphs:gdn", replays=False
    ),
    "mtp without prefix caching": Case("mtp", 3, REPLAYED + "bf16_gemm:drafter", caches=False),
    "fp8 drafter": Case(
        "dflash2",
        7,
        DFLASH2 + "draft_head:fp8_linears",
        variables={"RADIANCE_HOOK_DRAFT_HEAD__FP8_LINEARS": "1"},
    ),
}
COPYING = Case("mtp", 3, REPLAYED + "draft_lookup:wide", variables={LOOKUP: "1"})


class Engines:
    def __init__(self, folder, run_script, device):
        from radiance_hooks.testing.checkpoints import WIDE_HEADS, write_checkpoint

        self.folder, self.run_script, self.on_card = folder, run_script, device == "cuda"
        self.model = write_checkpoint(folder / "model", **WIDE_HEADS if self.on_card else SMALL)
        length = 1280 if self.on_card else 512
        self.llm = {"model": str(self.model), "max_model_len": length, "max_num_batched_tokens": length}
        self.llm |= {"max_num_seqs": 4, "gpu_memory_utilization": 0.02, "enforce_eager": not self.on_card}
        self.llm |= {"prefix_cache_retention_interval": None}  # by default, only a prompt's states are kept
        self.llm |= {"kv_cache_memory_bytes": (256 if self.on_card else 8) << 20}
        self.llm |= (
            {}
            if self.on_card
            else {"model_class_overrides": json.loads(model_classes("nvidia")[1]), "block_size": 128}
        )

    def _run(self, job, variables):
        environment = private_environment() if self.on_card else cpu_environment()
        return self.run_script(SCRIPT, json.dumps(job), environment=environment | variables)

    @functools.cache  # noqa: B019
    def expected(self, repeats=False):
        """With a float32 head, so that the rounding of stock's own logits does not count as our error."""
        longer = dict.fromkeys(("max_model_len", "max_num_batched_tokens"), self.llm["max_model_len"] + 2)
        exact = {"hf_overrides": {"head_dtype": "float32"}}
        return self._run({"llm": self.llm | longer | exact, "hooks": False, "repeats": repeats}, {})

    def run(self, name, case, hooks=True):
        from radiance_hooks.testing.drafters import write_drafter

        llm = self.llm | {"use_replayssm": case.replays, "enable_prefix_caching": case.caches}
        llm["prefix_match_unit"] = case.match_unit
        folder = self.folder / f"{name} {hooks}".replace(" ", "_")
        if case.drafter == "mtp":
            llm["speculative_config"] = {"method": "mtp", "num_speculative_tokens": case.drafts}
        elif case.drafter:
            window = {"sliding_window": 48} if case.drafter == "dflash2" else {}
            llm["speculative_config"] = (
                write_drafter(folder, self.model, case.drafter, **window) | case.speculative
            )
        folder.mkdir(exist_ok=True)
        log = folder / "events.jsonl"
        log.touch()
        variables = {f"RADIANCE_HOOK_{hook.upper()}": "1" for hook in HOOKS}
        variables |= {"RADIANCE_LOG": str(log), "RADIANCE_STRICT": "1"} | case.variables
        steps = 60 if self.on_card else max(case.drafts + 3, 24 // (1 + case.drafts // 2))
        job = {"llm": llm, "hooks": hooks, "steps": steps, "repeats": LOOKUP in variables}
        found = self._run(job, variables if hooks else {})
        events = list(map(json.loads, log.read_text().splitlines()))
        assert not [e for e in events if e["level"] in ("warning", "error") and e["event"] != "hook.summary"]
        advice = [event.get("advice", {}) for event in events if event["event"] == "hooks.ready"]
        assert not hooks or list(advice[0]) == ["--use-replayssm"] * (not case.replays)
        return found | {
            "sites": {f"{e['hook']}:{e.get('site')}" for e in events if e["event"] == "hook.fired"}
        }

    def beside(self, other, *arguments):
        with ThreadPoolExecutor(1) as pool:
            second = pool.submit(other)
            return self.run(*arguments), second.result()


@pytest.fixture(scope="module")
def engines(tmp_path_factory, run_script, device):
    return Engines(tmp_path_factory.mktemp("drafts"), run_script, device)


def wrong_rows(scores, expected, shift=0):
    """Those that differ from stock's, or whose best token is not stock's nor nearly tied with it."""
    wrong = []
    for request, position, row in scores:
        known = {int(token): score for token, score in expected[position - shift].items()}
        gaps = [abs(row[token] - score) for token, score in known.items()]
        lead = max(known.values()) - known.get(row.index(max(row)), -99)
        if statistics.mean(gaps) > MEAN_GAP or max(gaps) > LARGEST_GAP or lead > LARGEST_GAP:
            wrong.append((request, position, statistics.mean(gaps), max(gaps)))
    return wrong


def assert_same_text(found, expected, case):
    assert not wrong_rows(found["scores"], expected)
    assert len(wrong_rows(found["scores"], expected, shift=1)) == len(found["scores"]) > 40
    assert {*case.sites.split(), "lean_step:quiet", "bf16_gemm:head"} <= found["sites"]
    assert not case.caches or (found["hits"]["cached"] and found["preemptions"])


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.matrix] * (name != "dflash2")) for name in CASES]
)
def test_every_count_of_accepted_drafts(engines, name):
    case = CASES[name]
    found, expected = engines.beside(engines.expected, name, case)
    assert_same_text(found, expected, case)
    assert found["accepted"] == list(range(case.drafts + 1))
    if engines.on_card and case.drafts:
        assert {"lean_step:counts_graph", "lean_step:update_graph", "lean_step:draft_graph"} < found["sites"]


@pytest.mark.parametrize(
    "case",
    [
        COPYING,
        pytest.param(
            Case(
                "dflash2",
                7,
                DFLASH2 + "draft_lookup:wide",
                False,
                variables={LOOKUP: "1", f"{LOOKUP}__MOST_DRAFTS": "15"},
            ),
            marks=pytest.mark.matrix,
        ),
    ],
    ids=["mtp", "dflash2 on the ordinary cache"],
)
def test_copies_widen_some_steps_and_some_requests(engines, case):
    found, expected = engines.beside(
        functools.partial(engines.expected, True), f"lookup {case.drafter}", case
    )
    assert_same_text(found, expected, case)
    narrow, widths = case.drafts + 1, set(map(frozenset, found["widths"]))
    assert {frozenset([narrow]), frozenset([16]), frozenset([narrow, 16])} <= widths
    assert max(found["accepted"]) == 15 and set(found["accepted"]) & set(range(narrow, 15))


@pytest.mark.matrix
@pytest.mark.parametrize("case", [CASES["plain"], COPYING], ids=["plain", "copying"])
def test_a_prefix_that_ends_inside_a_cache_block(engines, case):
    stock = functools.partial(engines.expected, LOOKUP in case.variables)
    found, expected = engines.beside(stock, f"unit {case.drafter}", case._replace(match_unit=16))
    assert_same_text(found, expected, case)
    assert found["hits"]["next turn"] % found["block"]


@pytest.mark.matrix
def test_the_drafter_proposes_what_stocks_does(engines):
    """A near tie in one slot changes DFlash2's choices in the later ones, so only the first is compared."""
    case = CASES["dflash2"]
    ours, stock = engines.beside(functools.partial(engines.run, "drafts", case, False), "drafts", case)
    pairs = list(zip(ours["drafts"], stock["drafts"], strict=True))
    assert all(a[0] == b[0] for a, b in pairs) and len({a[1][0] for a, _ in pairs}) > 5
    assert statistics.mean(a[1][0] == b[1][0] for a, b in pairs) > 0.85


@pytest.mark.gpu
def test_adaptive_verification(engines):
    """vLLM needs CUDA graphs to learn what a step costs."""
    case = Case(
        "dflash2", 7, DFLASH2 + "fused_sampler:verify", speculative={"enable_adaptive_verification": True}
    )
    assert_same_text(*engines.beside(engines.expected, "adaptive", case), case)
