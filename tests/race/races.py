"""Loads each case on a real worker, and returns what the races have left: `races.py CASES.json`."""

import sys
from pathlib import Path

from hooks.decisions import load_cases

import radiance_hooks


def job(parser, case, stem):
    from radiance_hooks import race
    from radiance_hooks.linears import describe
    from radiance_hooks.race import contest

    runs, run = [], contest.run
    contest.run = lambda name, *given, **named: runs.append(name) or run(name, *given, **named)
    modules = list(load_cases.start(parser, case, stem).get_model().modules())
    gemms = [describe(each).gemm for each in modules if hasattr(each, "output_partition_sizes")]
    return {
        "timed": runs,
        "races": race.results,
        "gemms": [[gemm.takes(1), gemm.takes(64), gemm.ours.choice(1).plan.groups] for gemm in gemms if gemm],
        "blocks": [
            each.radiance_block._most_tokens
            for each in modules
            if hasattr(each, "_forward_impl") and hasattr(each, "radiance_block")
        ],
        "gdn": sum(hasattr(each, "radiance_decoder") for each in modules),
        "experts": sum(hasattr(getattr(each, "quant_method", None), "radiance_experts") for each in modules),
        "reasons": {name: status.reason for name, status in radiance_hooks.status().items()},
    }


if __name__ == "__main__":
    load_cases.main(Path(sys.argv[1]), job)
