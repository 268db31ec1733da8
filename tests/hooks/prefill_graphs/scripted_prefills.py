"""Scores prompts of given lengths in this process, by a fixed script, so that every run sees the same batches.

usage: scripted_prefills.py JOB, where JOB is JSON with the arguments of `LLM` under "llm". It prints JSON.
"""

import json
import os
import random
import sys
from unittest import mock

os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"


class Script:
    """Each request may only repeat its last token, so that all runs score the same contexts."""

    def __init__(self, llm):
        self.engine, self.random, self.results = llm.llm_engine, random.Random(0), {}
        self.block = self.engine.vllm_config.cache_config.block_size
        self.runner = self.engine.engine_core.engine_core.model_executor.driver_worker.model_runner

    def words(self, count):
        return [self.random.randrange(3, 250) for _ in range(count)]

    def add(self, name, prompt, tokens=2):
        from vllm import SamplingParams

        settings = SamplingParams(
            max_tokens=tokens, ignore_eos=True, logprobs=20, allowed_token_ids=prompt[-1:]
        )
        self.engine.add_request(name, {"prompt_token_ids": prompt}, settings)
        self.results[name] = None

    def finish(self):
        while any(
            not (result and result.finished) for name, result in self.results.items() if name != "bystander"
        ):
            self.results |= {result.request_id: result for result in self.engine.step()}

    def scores(self):
        found, self.results = self.results, {}
        self.engine.abort_request(list(found))
        return {
            name: {
                "cached": result.num_cached_tokens,
                "tokens": list(result.outputs[0].token_ids),
                "rows": [
                    {token: it.logprob for token, it in row.items()} for row in result.outputs[0].logprobs
                ],
            }
            for name, result in found.items()
        }

    def prompts(self, place, lengths):
        for length in lengths:
            self.add(f"{length} {place}", self.words(length))
            self.finish()

    def run(self, job):
        self.prompts("alone", job["alone"])
        self.add("bystander", self.words(4), tokens=self.engine.model_config.max_model_len - 4)
        self.prompts("beside", job["beside"])
        for length in job["burst"]:
            self.add(f"{length} at once", self.words(length))
        self.finish()
        # The first leaves a checkpoint in the middle of its step. The others start from that.
        common = self.words(self.block + self.engine.vllm_config.num_hash_lookahead_tokens)
        for own in job["after_prefix"]:
            self.add(f"{own} after the prefix", common + self.words(own))
            self.finish()
        if job.get("uneven_checkpoint"):  # vLLM makes none on the CPU platform
            self.uneven_checkpoint()
        return self.scores()

    def uneven_checkpoint(self):
        """The scheduler may give one group no checkpoint. The others must still get theirs."""
        state, thinned = self.runner.model_state, []
        common = self.words(self.block + self.engine.vllm_config.num_hash_lookahead_tokens)

        def without_last_group(batch, *args, prepare=state.prepare_attn, **kwargs):
            if by_group := batch.mamba_prefill_checkpoints:
                assert len(by_group) > 1
                thinned.append(batch)
                batch.mamba_prefill_checkpoints = dict(sorted(by_group.items())[:-1])
            return prepare(batch, *args, **kwargs)

        with mock.patch.object(state, "prepare_attn", without_last_group):
            self.add("uneven checkpoint", common + self.words(2), tokens=1)
            self.finish()
        assert thinned
        self.add("after the uneven checkpoint", common + self.words(1), tokens=1)
        self.finish()

    def control(self):
        self.add("bystander", self.words(9), tokens=20)
        self.prompts("beside", [3, 4])
        return self.scores()


def fix_drafts(speculator):
    """The seeds accept drafts, whatever they are. A near tie in the drafter would give two runs other contexts."""
    import torch

    propose = speculator.propose

    def fixed(*args, **kwargs):
        drafts = propose(*args, **kwargs)
        return drafts.copy_(7 + torch.arange(drafts.shape[1], device=drafts.device))

    speculator.propose = fixed


def forget_every_state():
    from radiance_kernels.gdn import Schedule

    write = Schedule.write
    Schedule.write = lambda self, batch, accepted: write(
        self, batch._replace(fresh=batch.lengths > 0), accepted
    )


def rehearse_capture(runner):
    """A CPU captures nothing. This runs the rest: vLLM's dummy steps, our timing, and the largest graph's warm-up."""
    import torch
    from vllm.config import CUDAGraphMode
    from vllm.v1.worker.gpu import cudagraph_utils

    from radiance_hooks.hooks.prefill_graphs import captures, sizes

    manager, config = runner.cudagraph_manager, runner.compilation_config
    manager.cudagraph_mode, manager.use_breakable_cg = CUDAGraphMode.PIECEWISE, True
    manager.init_breakable_cg_runner = lambda model: None
    config.prefill_cudagraph_capture_token_sizes = [2]
    manager._init_candidates()
    sizes._TIMED_TOKENS, sizes.has_room = 2, lambda config: True
    torch.accelerator.synchronize = lambda: None

    def capture(manager, prepare, title):
        captures.FurtherGraphs(sizes.GpuTime(0, 0), most=8).add_to(manager, prepare)
        prepare(manager._capture_descs[CUDAGraphMode.PIECEWISE][0])(CUDAGraphMode.NONE)
        manager._graphs_captured = True

    cudagraph_utils.CudaGraphManager.capture = capture
    parts = runner.model, runner.model_state, runner.input_buffers, None, runner.block_tables
    with torch.inference_mode():
        manager.capture(*parts, runner.attn_groups, runner.kv_cache_config)
    padded = [manager.dispatch(1, tokens, None, 0).num_tokens for tokens in (2, 3, 8, 9)]
    return {"padded": padded, "in the config": config.prefill_cudagraph_capture_token_sizes}


def main(job):
    import radiance_hooks

    if job["hooks"]:
        radiance_hooks.install()
    from vllm import LLM
    from vllm.model_executor.models import registry

    if os.environ.get("RADIANCE_CPU_PLATFORM"):  # each look at a model class would import vLLM once more
        registry._run_in_subprocess = lambda look: look()
    script = Script(LLM(**job["llm"]))
    runner = script.runner
    if runner.speculator:
        fix_drafts(runner.speculator)
    found = {"scores": script.run(job), "block": script.block, "breaks": {}}
    if breakable := runner.cudagraph_manager.breakable_cg_runner:
        found["breaks"] = {
            key.num_tokens: entry.capture.num_eager_breaks for key, entry in breakable.entries.items()
        }
    if job["hooks"]:
        forget_every_state()
    found["control"] = script.control()
    if job["hooks"] and not breakable:
        found["rehearsal"] = rehearse_capture(runner)
    print("\n" + json.dumps(found), flush=True)
    os._exit(0)  # vLLM logs while it shuts down, and the result must be the last line


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
