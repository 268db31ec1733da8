"""Holds an engine to one fixed text, and notes the target's own log-probabilities along the way.

Greedy paths part at the first near tie, and would leave little to compare. The drafter runs as usual, and its
drafts are then replaced, so that each count of them is accepted in turn.

usage: one_text.py JOB, where JOB is JSON with the arguments of `LLM` under "llm". It prints JSON.
"""

import collections
import json
import os
import random
import sys

os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
TEXT = random.Random(0).choices(range(3, 250), k=4096)


class Held:
    def __init__(self, runner, wrong_every):
        import torch

        self.wrong_every = wrong_every

        self.runner, self.text = runner, torch.tensor(TEXT, device=runner.device)
        self.logits = torch.zeros(64, runner.vocab_size, device=runner.device)
        self.rows, self.drafts, self.turn = [], [], 0
        self.wrap(runner, "sample", self.sample)
        self.wrap(runner.model_state, "compute_sample_logits", self.force)
        if runner.speculator:
            self.wrap(
                getattr(runner.speculator, "radiance_lookup", runner.speculator), "propose", self.propose
            )

    @staticmethod
    def wrap(owner, name, around):
        inner = getattr(owner, name)
        setattr(owner, name, lambda *args, **kwargs: around(inner, *args, **kwargs))

    def force(self, inner, hidden_states):
        """A graph may hold this."""
        logits, batch = inner(hidden_states), self.batch
        self.logits[: len(logits)] = logits
        following = self.text[batch.positions[batch.logits_indices] + 1]
        return logits.zero_().scatter_(1, following[:, None], 9.0)

    def sample(self, inner, hidden_states, batch, grammar):
        self.batch = batch
        result = inner(hidden_states, batch, grammar)
        parts = batch.cu_num_logits, result[1], batch.positions[batch.logits_indices], self.logits
        self.rows.append((list(batch.req_ids), *(part.clone() for part in parts)))
        return result

    def propose(self, inner, batch, *args, **kwargs):
        import torch

        own = inner(batch, *args, **kwargs)
        done = self.runner.req_states.num_computed_tokens.gpu[batch.idx_mapping]
        self.drafts.append((done, own.clone()))
        draft, request = (torch.arange(size, device=own.device) for size in own.shape[::-1])
        self.turn += 1
        is_wrong = draft == (self.turn + 3 * request[:, None]) % (len(draft) + 1)
        is_wrong &= self.turn % self.wrong_every == 0
        return self.text[done[:, None] + 1 + draft] + is_wrong

    def results(self):
        scores, accepted = [], collections.Counter()
        for requests, starts, sampled, positions, logits in self.rows:
            for request, start, count in zip(requests, starts.tolist(), sampled.tolist(), strict=False):
                accepted[count - 1] += 1
                rows = range(start, start + count)
                scores += [(request, int(positions[at]), logits[at].log_softmax(0).tolist()) for at in rows]
        drafts = [pair for done, own in self.drafts for pair in zip(done.tolist(), own.tolist(), strict=True)]
        widths = {tuple(starts.diff().tolist()) for _, starts, *_ in self.rows}
        return {
            "widths": list(widths),
            "scores": scores,
            "accepted": sorted(set(accepted) - {-1}),
            "drafts": drafts,
        }


def traffic(llm, steps, pace, to_the_end):
    """Requests cross the ends of blocks, start from blocks that drafts have filled, and are cancelled and preempted."""
    from vllm import SamplingParams

    engine, results = llm.llm_engine, {}
    block = (
        engine.vllm_config.cache_config.mamba_block_size
        if engine.vllm_config.cache_config.enable_prefix_caching
        else 32
    )

    def add(name, prompt, tokens, salt="shared"):
        settings = SamplingParams(max_tokens=tokens, ignore_eos=True, temperature=0)
        engine.add_request(name, {"prompt_token_ids": TEXT[:prompt], "cache_salt": salt}, settings)

    def step(count):
        for _ in range(count):
            results.update({result.request_id: result for result in engine.step()})

    def finish():
        while engine.has_unfinished_requests():
            step(1)

    add("first", block - 2 * pace, (steps + 14) * pace)
    step(steps)
    add("cancelled", 3, 30 * pace, "own")
    step(3)
    engine.abort_request(["cancelled"])
    add("cached", block + 18, 4 * pace)
    step(2)
    add("preempted", block - 5 * pace, 9 * pace, "other")
    step(1)
    scheduler, taken = engine.engine_core.engine_core.scheduler, []
    pool = scheduler.kv_cache_manager.block_pool
    while scheduler.running and not any(request.num_preemptions for request in scheduler.requests.values()):
        taken += pool.get_new_blocks(pool.get_num_free_blocks())  # as if other requests had filled the cache
        step(1)
    pool.free_blocks(taken)
    finish()
    if to_the_end:
        add("last", engine.model_config.max_model_len - 8 * pace - 1, 8 * pace, "other")
        finish()
    if engine.vllm_config.cache_config.prefix_match_unit:
        add("earlier turn", block + 70, 2 * pace, "chat")
        finish()
        add("next turn", block + 100, 4 * pace, "chat")
        finish()
    for result in results.values():
        tokens = [*result.prompt_token_ids, *result.outputs[0].token_ids]
        assert tokens == TEXT[: len(tokens)]
    counters = {metric.name: metric.value for metric in llm.get_metrics() if hasattr(metric, "value")}
    return {
        "block": block,
        "hits": {name: result.num_cached_tokens for name, result in results.items()},
        "preemptions": counters["vllm:num_preemptions"],
    }


def read_at_once(llm):
    """The log-probabilities after each token, from one prefill."""
    from vllm import SamplingParams

    prompt = {"prompt_token_ids": TEXT[: llm.llm_engine.model_config.max_model_len - 1]}
    [result] = llm.generate(prompt, SamplingParams(max_tokens=1, prompt_logprobs=20))
    return [{token: it.logprob for token, it in row.items()} for row in result.prompt_logprobs[1:]]


def main(job):
    import radiance_hooks

    if job["hooks"]:
        radiance_hooks.install()
    from hooks.lean_step import like_a_card
    from vllm import LLM
    from vllm.model_executor.models import registry

    from radiance_hooks.hooks.draft_lookup import widths

    if job.get("repeats"):  # with a change now and then
        TEXT[:] = [TEXT[at % 37] if at % 89 else token for at, token in enumerate(TEXT)]
        widths.Widths._cost = lambda *step: 1
    on_cpu = os.environ.get("RADIANCE_CPU_PLATFORM")
    if on_cpu:  # each look at a model class would import vLLM once more
        registry._run_in_subprocess = lambda look: look()
        like_a_card.before_start()
    llm = LLM(**job["llm"], disable_log_stats=False)
    runner = llm.llm_engine.engine_core.engine_core.model_executor.driver_worker.model_runner
    if "steps" in job:
        held = Held(runner, 7 if job.get("repeats") else 1)
        found = traffic(llm, job["steps"], 1 + runner.num_speculative_steps // 2, job.get("repeats"))
        found |= held.results()
    else:
        found = read_at_once(llm)
    print("\n" + json.dumps(found), flush=True)
    os._exit(0)  # vLLM logs while it shuts down, and the result must be the last line


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
