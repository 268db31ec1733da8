import functools
import statistics
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from radiance_hooks.testing.server import Server, logprob_gaps

# FP8 activations turn any last-bit difference into other codes downstream, so two right implementations
# differ by about as much as FP8 differs from BF16. The control shows that a wrong one is far outside this.
MEAN_GAP, LARGEST_GAP = 0.15, 0.6


def scores_agree(ours, theirs):
    gaps = logprob_gaps(ours, theirs)
    print(f"{len(gaps)} log-probabilities: mean gap {statistics.mean(gaps):.3f}, largest {max(gaps):.3f}")
    is_close = statistics.mean(gaps) < MEAN_GAP and max(gaps) < LARGEST_GAP
    assert len(gaps) > 60 or not is_close  # a wrong server shares few of stock's likeliest tokens
    return is_close


@pytest.fixture(scope="session")
def agree():
    return scores_agree


class Run:
    """What a server answered and logged, kept after it has stopped."""

    def __init__(self, server):
        with server:
            if server.first:  # what is to happen before it is scored
                server.first(server)
            self.scores = server.score(server)
            self.cached_tokens = server.metric("prefix_cache_hits_total")
            self.metrics = server.get("/metrics")
        self.events, self.output, self.log_file = server.events, server.output(), server.log_file

    def agrees_with(self, other):
        return scores_agree(self.scores, other.scores)

    def sites(self, rank=0):
        fired = self.events("hook.fired", rank=rank)
        return {record["site"] for record in fired if record["hook"] in ("fused_quant", "attn_quant")}

    def reasons(self, hook):
        return " | ".join(record["reason"] for record in self.events("hook.skipped", hook=hook))


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    from radiance_hooks.testing.checkpoints import write_checkpoint

    @functools.cache
    def write(weights="fp8", **options):
        return write_checkpoint(tmp_path_factory.mktemp("checkpoint"), weights, **options)

    return write


@pytest.fixture(scope="session")
def server(tmp_path_factory, pytestconfig):
    """Makes a Server with the speed hooks on and the probes declared.

    Forking spares each process its import of vLLM. On the CPU stock always forks, and hooked servers do except under
    --matrix. The tests of the demo, the draft head and expert statistics spawn hooked processes in every run.
    """
    hooked_fork = not pytestconfig.getoption("--matrix")

    def make(model, *arguments, hooks=True, env=(), first=None, score=Server.logprobs, **options):
        folder = tmp_path_factory.mktemp("server")
        on = {
            "RADIANCE_HOOK_FUSED_QUANT": "1",
            "RADIANCE_HOOK_ATTN_QUANT": "1",
            "RADIANCE_HOOKS_CONFIG": str(Path(__file__).parent / "probes" / "hooks.toml"),
        }
        env = (on if hooks else {}) | dict(env)
        if not options.get("gpu") and (hooked_fork or not hooks):
            env.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "fork")
        made = Server(model, *arguments, hooks=hooks, env=env, folder=folder, **options)
        made.first, made.score = first, score
        return made

    return make


@pytest.fixture(scope="session")
def run():
    """Runs servers, two at a time."""

    def run_all(*servers):
        with ThreadPoolExecutor(2) as pool:
            return list(pool.map(Run, servers))

    return run_all


@pytest.fixture(scope="session")
def on_and_off(server, run):
    def both(model, *arguments, env=(), **options):
        hooked = server(model, *arguments, env=env, **options)
        return run(hooked, server(model, *arguments, hooks=False, **options))

    return both
