"""Tries the ways to change weights on real vLLM workers: `ways.py CASES.json`, in the manner of load_cases.py.

A case with `loaded` but no `ways` starts on the new checkpoint, and leaves what the others must arrive at.
"""

import hashlib
import importlib
import sys
from pathlib import Path
from unittest.mock import patch

import torch
from hooks.decisions import load_cases
from safetensors.torch import load_file
from vllm.config import set_current_vllm_config
from vllm.model_executor.layers.linear import LinearBase
from vllm.v1.core.sched.output import SchedulerOutput

import radiance_hooks
from radiance_hooks.binding import compat
from radiance_hooks.linears import describe


def results_of(worker):
    """A digest of what each part computes that a hook may hold weights for. It needs no KV cache."""
    model, config, results = worker.get_model(), worker.vllm_config, []

    def tokens(width=config.model_config.get_hidden_size()):  # noqa: B008
        return torch.randn(2, width, generator=torch.Generator().manual_seed(0)).bfloat16()

    with set_current_vllm_config(config), compat.forward_context(config):
        for layer in model.model.layers:
            results += [layer.mlp(tokens()[:1]), layer.mlp(tokens())]
            if (gdn := getattr(layer, "linear_attn", None)) is not None:
                merged = getattr(gdn, "radiance_merged", None)
                both = merged and merged.project(gdn, tokens(), None)
                results += both or [gdn.in_proj_qkvz(tokens())[0], gdn.in_proj_ba(tokens())[0]]
                results.append(gdn.out_proj(tokens(describe(gdn.out_proj).depth))[0])
        results += [model.compute_logits(tokens()), model.model.norm.weight]
    if (head := getattr(compat.drafter_of(worker.model_runner), "radiance_head", None)) is not None:
        with patch.object(worker.model_runner, "execute_model", return_value=None):  # it needs a KV cache
            worker.execute_model(SchedulerOutput.make_empty())
        results += [head.coarse.codes, head.coarse.scales.nan_to_num()]  # NaN marks the padding
    assert all(result.float().isfinite().all() for result in results)
    return [hashlib.sha256(result.float().numpy().tobytes()).hexdigest()[:8] for result in results]


def layers_of(worker):
    """What each linear runs on."""
    linears = (it for it in worker.get_model().named_modules() if isinstance(it[1], LinearBase))
    return {name: [describe(layer).format, describe(layer).gemm is not None] for name, layer in linears}


def saved_file(worker, case):
    worker.save_sharded_state(case["scratch"])
    [file] = Path(case["scratch"]).iterdir()
    return hashlib.sha256(file.read_bytes()).hexdigest()


def tensors_in(folder):
    return [item for item in load_file(Path(folder, "model.safetensors")).items() if "mtp" not in item[0]]


def through_one_buffer(weights):
    """As a trainer sends them: each tensor is overwritten once the next has been asked for."""
    for name, tensor in weights:
        yield name, (buffer := tensor.clone())
        buffer.untyped_storage().fill_(0)


class Ways:
    """Each method is to give the worker the new weights."""

    def __init__(self, worker, case):
        self.worker, self.model, self.case = worker, worker.get_model(), case
        self.checkpoint, self.loaded = tensors_in(case["new"]), torch.load(case["loaded"])

    def reload_from_a_folder(self):
        self.worker.reload_weights(weights_path=self.case["new"])

    def reload_from_an_iterator(self):
        self.worker.reload_weights(iter(self.checkpoint))

    def reload_in_kernel_format(self):
        self.worker.reload_weights(through_one_buffer(self.loaded.items()), is_checkpoint_format=False)

    def reload_after_losing_the_weights(self):
        """As after a level 2 sleep, which the CPU worker does not have."""
        self.worker.reset_weights()
        self.reload_from_a_folder()

    def weight_transfer(self):
        self.worker.init_weight_transfer_engine({})
        self.worker.start_weight_update()
        for bucket in self.checkpoint[:9], self.checkpoint[9:]:
            self.worker.update_weights({"weights": through_one_buffer(bucket)})
        self.worker.finish_weight_update()

    def load_weights(self):
        self.model.load_weights(through_one_buffer(self.checkpoint))

    def load_state_dict(self):
        self.model.load_state_dict(self.loaded, strict=False)

    def write_into_state_dict(self):
        state = self.model.state_dict()
        for name, tensor in self.loaded.items():
            state[name].copy_(tensor)

    def write_into_data(self):
        for name, parameter in self.model.named_parameters():
            parameter.data.copy_(self.loaded[name])

    def replace_data(self):
        for name, parameter in self.model.named_parameters():
            parameter.data = self.loaded[name].clone()

    def one_plain_tensor(self):
        """Refusals are for repacked weights only, so all three of these must work in any model."""
        self.reload_from_a_folder()
        name, norm = "model.norm.weight", self.model.model.norm.weight
        for write in (
            lambda new: self.model.load_weights(through_one_buffer(new)),
            lambda new: self.worker.reload_weights(through_one_buffer(new), is_checkpoint_format=False),
            lambda new: self.model.load_state_dict(dict(new), strict=False),
        ):
            norm.data.fill_(7)
            write([(name, self.loaded[name])])
            assert torch.equal(norm, self.loaded[name])

    def save_sharded_state(self):
        """An earlier save must leave no trace in this one."""
        saved_file(self.worker, self.case)
        self.reload_from_a_folder()
        self.case["saved"] = saved_file(self.worker, self.case)

    def tensorize(self):
        self.worker.save_tensorized_model(None)

    def reload_odd_from_a_folder(self):
        self.worker.reload_weights(weights_path=self.case["odd"])

    def reload_odd_from_a_list(self):
        self.worker.reload_weights(tensors_in(self.case["odd"]))

    def reload_odd_from_an_iterator(self):
        self.worker.reload_weights(iter(tensors_in(self.case["odd"])))


def try_way(ways, name):
    worker = ways.worker
    worker.reload_weights(weights_path=ways.case["old"])
    before = worker.compute_weight_checksums()
    try:
        getattr(ways, name)()
    except radiance_hooks.HookError as error:
        is_unchanged = worker.compute_weight_checksums() == before
        return {
            "refusal": str(error),
            "unchanged": is_unchanged,
            "results": is_unchanged or results_of(worker),
        }
    return {"results": results_of(worker)}


@torch.no_grad()
def job(parser, case, stem):
    if "imports" in case:
        importlib.import_module(case["imports"])
    worker = load_cases.start(parser, case, stem)
    found = {"layers": layers_of(worker)}
    if "ways" in case:
        worker.update_config({"load_config": {"load_format": "auto"}})
        ways = Ways(worker, case)
        found |= {"ways": {name: try_way(ways, name) for name in case["ways"]}, "saved": case.get("saved")}
    elif "loaded" in case:
        torch.save(
            {name: it.data.clone() for name, it in worker.get_model().named_parameters()}, case["loaded"]
        )
        found["results"] = results_of(worker)
    return found | {"fired": [name for name, status in radiance_hooks.status().items() if status.calls]}


if __name__ == "__main__":
    load_cases.main(Path(sys.argv[1]), job)
