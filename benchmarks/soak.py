"""A hooked server under concurrent requests of mixed lengths, some of them cancelled. Needs a card.

    python benchmarks/soak.py [--stock] [--layers N] [PRESET] [-- ARGUMENTS OF vllm serve]

It fails on any error, NaN or growth in memory, and if one of our kernels compiles after start-up.
"""

import argparse
import asyncio
import random
import re
import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from preset_server import fired_in, parse_options, serve, starting, write_preset
from soak_traffic import prefill_pairs, traffic

from radiance_hooks.testing.server import Server

# The first quarter of the time fills the allocator's pools. After it, each may grow by this share.
GROWTH = {"allocated": 0.001, "reserved": 0.01, "host": 0.02}
MOMENTS = "when ready", "after a quarter", "after half", "after three quarters", "at the end"
PROBE = "--worker-extension-cls", "radiance_hooks.bench.holdings.Extension"
VARIABLES = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_COMPUTE_NANS_IN_LOGITS": "1"}  # the first for /pause and RPCs
HOOKED = {
    "RADIANCE_STRICT": "1",
    "RADIANCE_HOOK_DRAFT_HEAD__FP8_LINEARS": "1",  # which gives fp8_gemm work in an MXFP4 model
}
WITHOUT_KERNELS = {"lean_step", "prefill_graphs"}  # these hooks can fire without a kernel of ours


@dataclass
class Arm:
    name: str
    server: Server
    tally: Counter[str] = field(default_factory=lambda: Counter({"errors": 0, "NaN": 0}))
    held: list[dict[str, Any]] = field(default_factory=list)  # one for each of MOMENTS

    def note_holdings(self) -> None:
        """Records the idle server's memory. A cancelled request that is still running is an error."""
        deadline = time.monotonic() + 30
        while self.server.metric("num_requests_running") or self.server.metric("num_requests_waiting"):
            if time.monotonic() > deadline:
                raise SystemExit(f"{self.name}: requests are still running after their clients have gone")
            time.sleep(0.1)
        self.held.append(self.server.post("/collective_rpc", {"method": "soak_holdings"})["results"][0])

    def add_server_counts(self) -> None:
        self.tally["NaN"] += int(self.server.metric("corrupted_requests_total"))
        self.tally["cached tokens"] = int(self.server.metric("prefix_cache_hits_total"))
        self.tally["preemptions"] = int(self.server.metric("num_preemptions_total"))
        since_start = self.server.output().partition("startup complete")[2]
        self.tally["errors"] += len(re.findall(r"\bERROR\b", since_start))


def print_table(arms: Sequence[Arm]) -> None:
    rows: dict[str, list[Any]] = {"": [arm.name for arm in arms]}
    rows |= {what: [arm.tally[what] for arm in arms] for one in arms for what in sorted(one.tally)}
    for key in arms[0].held[0]:
        for at, moment in enumerate(MOMENTS):
            values = [arm.held[at][key] for arm in arms]
            rows[f"{key} {moment}"] = (
                values if key == "variants" else [f"{v / 2**20:.1f} MiB" for v in values]
            )
    for label, cells in rows.items():
        print(f"{label:32}" + "".join(f"{cell:>14}" for cell in cells))


def problems_of(hooked: Arm, fired: set[str]) -> list[str]:
    tally, (ready, warm, *_, last) = hooked.tally, hooked.held
    problems = [f"{tally[what]} {what}" for what in ("errors", "NaN") if tally[what]]
    problems += [f"no request was {what}" for what in ("completed", "cancelled") if not tally[what]]
    problems += [f"{key} memory grew" for key, share in GROWTH.items() if last[key] > warm[key] * (1 + share)]
    if not fired:
        problems.append("no hook fired")
    if fired - WITHOUT_KERNELS and not ready["variants"]:
        problems.append("none of our kernels ran")
    if last["variants"] != ready["variants"]:
        problems.append("a kernel of ours compiled after start-up")
    return problems


def soak(arms: Sequence[Arm], seconds: float) -> list[str]:
    """Returns what went wrong. The first arm is the hooked one."""
    dice, (hooked, *others) = random.Random(0), arms
    for arm in arms:
        arm.note_holdings()
        prefill_pairs(arm.server)
    for _ in range(4):
        asyncio.run(traffic({arm.server.url: arm.tally for arm in arms}, seconds / 4, dice))
        for arm in arms:
            arm.note_holdings()
    for arm in arms:
        arm.add_server_counts()
    fired = fired_in(hooked.server)
    print(f"fired: {', '.join(sorted(fired))}")
    print_table(arms)
    # An error ends the traffic for both, so stock's errors leave the hooked server unproven too.
    cut_short = [f"{arm.tally['errors']} errors in {arm.name}" for arm in others if arm.tally["errors"]]
    return problems_of(hooked, fired) + cut_short


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seconds", type=float, default=120)
    parser.add_argument(
        "--stock", action="store_true", help="send the same requests to a stock server beside it"
    )
    chosen = parse_options(parser)
    preset, folder = chosen.preset or "27b-mxfp4-mtp", Path(tempfile.mkdtemp(prefix="radiance-soak-"))
    print(f"{preset}: the servers' output and events go to {folder}", flush=True)
    model = folder / "model"
    arguments = *write_preset(preset, model, chosen.layers), *PROBE, *chosen.arguments
    arms = [Arm("hooks", serve(model, arguments, folder, True, VARIABLES | HOOKED))]
    if chosen.stock:
        arms.append(Arm("stock", serve(model, arguments, folder / "stock", False, VARIABLES)))
    with starting(arm.server for arm in arms):
        for arm in arms:
            arm.server.wait_until_ready()
        if problems := soak(arms, chosen.seconds):
            raise SystemExit("failed: " + "; ".join(problems))
    print("passed")


if __name__ == "__main__":
    main()
