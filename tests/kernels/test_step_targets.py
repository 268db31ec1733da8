"""The MoE block, the GDN step, the sampler and the lookup compile for real cards. The interpreter accepts more."""

import json
import sys

import pytest
from cross_compile import SHARED_BYTES, WITHOUT_FP8, compile_instead_of_launching, inner_loop

PORTABLE = {"score", "group", "grouped_dot", "add_up", "convolve", "remember", "recur"}
PORTABLE |= {"score_tile", "_add_rms_quant", "choose", "seat", "scan", "pick", "settle", "nominate", "elect"}
PORTABLE |= {"search", "copy", "mark_certain", "unmark"}


@pytest.mark.parametrize(
    ("target", "further"),
    [
        ("sm_90", {"gate_up", "down", "resident_gemm", "persistent_gemm", "decoding_gemm"}),
        *(pytest.param(f"sm_{number}", set(), marks=pytest.mark.matrix) for number in (80, 86, 89, 100, 120)),
        pytest.param("gfx1201", set(), marks=pytest.mark.matrix),
    ],
)
@pytest.mark.cross_compile
def test_every_kernel_compiles(run_script, target, further):
    assert set(run_script(__file__, target)) == PORTABLE | further


def compile_all(target):
    import sampling_cases
    import torch

    from radiance_hooks.testing.moe_blocks import random_block
    from radiance_kernels import add_rms_quant, gdn, sampling
    from radiance_kernels.draft.lookup import Contexts, Lookup
    from radiance_kernels.moe import ChosenExperts, plans
    from radiance_kernels.producers.add_rms import Terms

    binaries = compile_instead_of_launching(target)

    def zeros(*shape):
        return torch.zeros(shape, dtype=torch.bfloat16)

    for on_hopper in {False, target == "sm_90"}:
        plans.is_hopper = lambda device, answer=on_hopper: answer
        moe = random_block("cpu", "16-bit" if target in WITHOUT_FP8 else "block")
        for x in (zeros(tokens, 256) for tokens in (1, 2, 17, moe.token_buckets[-1])):
            moe(x, moe.norm_and_score(x, x, x[0], 1e-6)[2], torch.zeros(len(x), dtype=torch.bool))
        x, terms = zeros(2, 256), Terms(zeros(2, 4, 256), zeros(2, 3).int())
        add_rms_quant(
            x,
            x,
            x[0],
            1e-6,
            terms=terms,
            **({"plain": True} if target in WITHOUT_FP8 else {"group_size": 128}),
        )
        if not on_hopper and target not in WITHOUT_FP8:
            random_block("cpu", dtype=torch.float16)(zeros(2, 256).half())
        if target not in WITHOUT_FP8:
            held, x = ChosenExperts(moe.routed, 3, 8, torch.bfloat16), zeros(2, 256).to(torch.float8_e4m3fn)
            held(x, zeros(2, 3), zeros(2, 3), torch.ones(2, 2))
        for kind, dtype in (
            ("int4-zeros", torch.bfloat16),
            ("mxfp4", torch.bfloat16),
            ("nvfp4", torch.float16),
        ):
            chosen = ChosenExperts(random_block("cpu", kind, hidden=2048, dtype=dtype).routed, 3)
            for tokens in 1, chosen.token_buckets[-1]:
                chosen(zeros(tokens, 2048).to(dtype), zeros(tokens, 3), zeros(tokens, 3))
    parameters = gdn.Parameters(zeros(512, 4), torch.zeros(2), zeros(2))
    cache = gdn.Cache(zeros(2, 4, 512).mT, torch.zeros(2, 2, 128, 128))
    slots = gdn.Slots(gdn.Schedule(8, 4, 2, False, torch.device("cpu")))
    gdn.gdn_mixed(zeros(8, 2, 128), zeros(8, 512), zeros(8, 2), zeros(8, 2), parameters, cache, slots)
    case = sampling_cases.Case("cpu", 5000)
    case.sample(zeros(2, 5000), noise=sampling_cases.WORST, processed=True)
    case.verify(zeros(2, 5000), [[1]], noise=sampling_cases.WORST)
    shard = sampling.Shard(sampling.Ids(2560, 5000, 5000), lambda own: torch.cat([own] * 3))
    case.verify(zeros(2, 2560), [[1]], noise=sampling_cases.WORST, shard=shard)
    slots, counts = torch.zeros(2, dtype=torch.int64), torch.zeros(2, dtype=torch.int32)
    contexts = Contexts(zeros(2, 100).int(), counts, counts)
    lookup = Lookup(contexts, 3, 15, 2048, 5000)
    lookup(contexts, slots, zeros(2, 3).long(), counts, counts)
    lookup.mark_certain(zeros(2, 3, 5000), slots)
    lookup.unmark(zeros(2, 3, 5000), slots)
    too_large = [binary.name for binary in binaries if binary.metadata.shared > SHARED_BYTES[target]]
    spilling = [binary.name for binary in set(binaries) if {"LDL", "STL"} & set(inner_loop(binary))]
    assert not too_large and not spilling, (too_large, spilling)
    return [binary.name for binary in binaries]


if __name__ == "__main__":
    print(json.dumps(compile_all(sys.argv[1])))
