"""Steps an engine in this process by a fixed script, so that every run sees the same batches.

usage: scripted_engine.py JOB, where JOB is JSON with the arguments of `LLM` under "llm". It prints JSON.
"""

import collections
import json
import os
import random
import sys

os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"


class Script:
    def __init__(self, llm, drafts):
        self.llm, self.engine = llm, llm.llm_engine
        self.core = self.engine.engine_core.engine_core
        self.block = self.engine.vllm_config.cache_config.block_size
        self.pace = 2 if drafts else 1  # about so many tokens a step
        self.random = random.Random(0)
        self.prompts, self.results = {}, {}

    def words(self, count):
        return [self.random.randrange(3, 250) for _ in range(count)]

    def add(self, name, prompt, steps, **sampling):
        from vllm import SamplingParams

        self.prompts[name] = prompt
        settings = SamplingParams(
            max_tokens=steps * self.pace, ignore_eos=True, seed=len(self.prompts), **sampling
        )
        self.engine.add_request(name, {"prompt_token_ids": prompt}, settings)

    def step(self, count):
        for _ in range(count):
            self.results |= {result.request_id: result for result in self.engine.step()}

    def finish(self):
        while self.engine.has_unfinished_requests():
            self.step(1)
        answers = {}
        for name, result in self.results.items():
            [output] = result.outputs
            scores = [sorted((token, it.logprob) for token, it in at.items()) for at in output.logprobs or ()]
            answers[name] = {"tokens": list(output.token_ids), "logprobs": scores}
        self.results = {}
        return answers

    def mixed(self):
        """Requests arrive, cross the ends of blocks, share a prefix, finish, are cancelled and are preempted."""
        self.add("greedy", self.words(2 * self.block - 5 * self.pace), 22, temperature=0, logprobs=2)
        self.step(5)
        self.add("warm", self.words(3), 7, temperature=0.8)
        self.add("cancelled", self.words(4), 30, temperature=1.2, top_k=20, top_p=0.9)
        self.step(6)
        self.engine.abort_request(["cancelled"])
        self.step(3)
        so_far = self.prompts["greedy"] + list(self.results["greedy"].outputs[0].token_ids)
        penalties = {"repetition_penalty": 1.3, "frequency_penalty": 0.5, "presence_penalty": 0.5}
        self.add("cached", so_far[: 2 * self.block + 2], 5, temperature=0.7, logprobs=2, **penalties)
        self.step(3)
        self.add("preempted", self.words(self.block - 4 * self.pace), 10, temperature=1, logprobs=2)
        self.step(2)
        pool, taken = self.core.scheduler.kv_cache_manager.block_pool, []
        for _ in range(5):  # as if other requests had filled the cache
            taken += pool.get_new_blocks(pool.get_num_free_blocks())
            self.step(1)
        pool.free_blocks(taken)
        return self.finish()

    def sampled(self):
        """No request asks for log-probabilities, so a graph may hold the sampler. Some need vLLM's own for a while."""
        qwen = {"temperature": 1, "top_k": 20, "top_p": 0.95, "presence_penalty": 1.5}
        self.add("qwen", self.words(3), 22, **qwen, logit_bias={7: 3.0})
        self.step(7)
        self.add("greedy beside it", self.words(2), 6, temperature=0, repetition_penalty=1.2)
        self.step(7)
        self.add("restricted", self.words(2), 2, **qwen, allowed_token_ids=list(range(9, 99)), min_p=0.05)
        self.step(3)
        self.add("top-p alone", self.words(2), 2, temperature=0.7, top_p=0.8)
        return self.finish()

    def alone(self):
        """For the control. Without drafts it crosses the end of a block, and with them it needs quiet steps."""
        self.add("alone", self.words(self.block - 6 if self.pace == 1 else 20), 10, temperature=1, logprobs=2)
        return self.finish()

    def counters(self):
        return {metric.name: metric.value for metric in self.llm.get_metrics() if hasattr(metric, "value")}


def count_calls(owner, name, counts, key):
    inner = getattr(owner, name)

    def counted(*args, **kwargs):
        counts[key] += 1
        return inner(*args, **kwargs)

    setattr(owner, name, counted)


def watch(runner):
    """Counts what vLLM itself still does: both arms run the same steps, and a reused part is one call less."""
    from vllm.v1.worker.gpu import attn_utils, model_runner

    counts = collections.Counter()
    count_calls(runner, "gather_batch_req_state", counts, "steps")
    count_calls(model_runner, "InputBatch", counts, "batches")
    count_calls(attn_utils, "CommonAttentionMetadata", counts, "metadata")
    return counts


def spoil(drafts):
    """The control: keep using what is out of date."""
    from radiance_hooks.hooks.lean_step import metadata, steps

    if drafts:
        write = metadata.KeptMetadata.write
        metadata.KeptMetadata.write = lambda kept, *args: kept._accepted.clear() or write(kept, *args)
    else:
        begin = steps.Steps.begin

        def always_quiet(self, *args):
            batch = begin(self, *args)
            self.quiet = self.steady
            return batch

        steps.Steps.begin = always_quiet


def main(job):
    import radiance_hooks

    if job["hooks"]:
        radiance_hooks.install()
    from hooks.lean_step import like_a_card, meddling
    from vllm import LLM
    from vllm.model_executor.models import registry

    if os.environ.get("RADIANCE_CPU_PLATFORM"):  # each look at a model class would import vLLM once more
        registry._run_in_subprocess = lambda look: look()
    if job.get("like_a_card"):
        like_a_card.before_start()
    drafts = "speculative_config" in job["llm"]
    script = Script(LLM(**job["llm"], disable_log_stats=False), drafts)
    runner = script.core.model_executor.driver_worker.model_runner
    if job.get("like_a_card"):
        like_a_card.replay_decode_steps(runner)
    calls, meddler = watch(runner), meddling.Meddler(runner)
    found = {"mixed": script.mixed(), "calls": dict(calls), "counters": script.counters()}
    found["seen"] = meddler.stop()
    found["sampled"] = script.sampled()
    found["async"] = runner.scheduler_config.async_scheduling
    found["graphs"] = len(runner.cudagraph_manager.graphs)
    if job["hooks"]:
        from radiance_hooks.hooks.lean_step import launches

        assert None not in launches.runners_kernels()
        spoil(drafts)
    found["control"] = script.alone()
    print("\n" + json.dumps(found), flush=True)
    os._exit(0)  # vLLM logs while it shuts down, and the result must be the last line


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
