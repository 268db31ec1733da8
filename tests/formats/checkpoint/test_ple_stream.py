"""NVFP4 table shards become BF16 wherever their scales are, and damaged ones are named."""

import random

import pytest
import torch
from safetensors.torch import load_file, save_file

from radiance_hooks.formats.checkpoint import ple_stream
from radiance_hooks.formats.checkpoint.errors import CheckpointError
from radiance_hooks.formats.checkpoint.ple_stream import TableExpander
from radiance_hooks.formats.checkpoint.source import Source
from radiance_hooks.testing.fp4local import nvfp4_table, through_one_buffer

TABLE = "model.layers.1.ple.ple_embedding.ngram_embedding"


def table(per_shard=False):
    return nvfp4_table(TABLE, [(37, 160), (37, 160), (5, 160)], per_shard)


def one_file_each(folder, tensors):
    files = {name: str(folder / f"{name.removeprefix(TABLE)[1:]}.safetensors") for name in tensors}
    for name, file in files.items():
        save_file({name: tensors[name]}, file)
    items = [item for file in files.values() for item in load_file(file).items()]
    return items, Source(str(folder), list(files.values()))


@pytest.mark.parametrize("triton", [False, True], ids=["numpy", "triton"])
@pytest.mark.parametrize("readable", [True, False], ids=["files", "stream-only"])
@pytest.mark.parametrize("per_shard", [False, True], ids=["global", "per-shard"])
def test_any_order_across_files_from_a_reused_buffer(
    tmp_path, monkeypatch, device, per_shard, readable, triton
):
    monkeypatch.setattr(ple_stream, "GPU_CHUNK" if triton else "CPU_CHUNK", 80 * 16)
    packed, plain = table(per_shard)
    items, source = one_file_each(tmp_path, packed)
    for seed in range(3):
        random.Random(seed).shuffle(items)
        expander = TableExpander(
            source if readable else Source("s3://bucket"), lambda: torch.device(device) if triton else None
        )
        found = list(expander(through_one_buffer(items)))
        assert sorted(name for name, _ in found) == list(plain) and expander.expanded == 3
        for name, shard in found:
            assert torch.equal(shard.cpu().view(torch.int16), plain[name].view(torch.int16))


def test_a_shard_does_not_wait_for_scales_in_a_later_file(tmp_path):
    items, source = one_file_each(tmp_path, table()[0])
    weights = iter(items)
    assert next(TableExpander(source)(weights))[0] == f"{TABLE}.shard_0.weight"
    assert len(list(weights)) == len(items) - 1


def test_other_tables_pass_untouched(tmp_path):
    packed, plain = table()
    fp8 = {name: shard.to(torch.float8_e4m3fn) for name, shard in plain.items()}
    for tensors in plain, fp8 | {f"{TABLE}.weight_scale": torch.ones(1)}, packed:
        items, source = one_file_each(tmp_path, tensors)
        found = list(TableExpander(source, wanted=lambda table: False)(items))
        assert [(name, id(tensor)) for name, tensor in found] == [
            (name, id(tensor)) for name, tensor in items
        ]


@pytest.mark.parametrize(
    ("leaf", "damage", "blamed", "problem"),
    [
        ("weight_scale_2", None, "shard_0.weight", "its global scale is missing"),
        ("shard_1.weight_scale", None, "shard_1.weight", "shard_1.weight_scale is missing"),
        ("shard_2.weight", None, "shard_2.weight_scale", "shard_2.weight is missing"),
        ("shard_1.weight", lambda t: t.view(torch.int8), None, "dtype is I8, not U8"),
        ("shard_1.weight", lambda t: t.bfloat16(), None, "dtype is BF16, not U8"),
        ("shard_1.weight", lambda t: t[:, :-1].clone(), None, "its shape"),
        ("shard_1.weight_scale", lambda t: t.view(torch.uint8), None, "dtype is U8, not F8_E4M3"),
        ("shard_1.weight_scale", lambda t: t[1:].clone(), None, "its shape"),
        ("weight_scale_2", lambda t: t.bfloat16(), None, "dtype is BF16, not F32"),
        ("weight_scale_2", lambda t: t.repeat(2), None, "one number"),
        ("weight_scale_2", lambda t: t * torch.nan, None, "positive and finite"),
        ("shard_1.weight_scale_2", lambda t: torch.ones(1), None, "scales this shard too"),
    ],
)
def test_a_fault_names_its_tensor_and_file(tmp_path, leaf, damage, blamed, problem):
    tensors = table()[0]
    tensor = tensors.pop(f"{TABLE}.{leaf}", None)
    items, source = one_file_each(tmp_path, tensors | ({f"{TABLE}.{leaf}": damage(tensor)} if damage else {}))
    with pytest.raises(CheckpointError, match=problem) as caught:
        list(TableExpander(source)(items))
    assert str(caught.value).startswith(
        f"{TABLE}.{blamed or leaf} in {tmp_path}/{blamed or leaf}.safetensors: "
    )


def test_a_shard_that_is_repeated_missing_or_filtered(tmp_path):
    items, source = one_file_each(tmp_path, table()[0])
    with pytest.raises(CheckpointError, match=r"shard_0\.weight in .*: it is repeated"):
        list(TableExpander(source)(items + items[:1]))
    with pytest.raises(CheckpointError, match=r"shard_1\.weight is missing"):
        list(TableExpander(Source("memory"))(item for item in items if "shard_1" not in item[0]))
    with pytest.raises(CheckpointError, match=r"shard_0\.weight in .*: it is missing from the weight stream"):
        list(TableExpander(source)(items[1:]))
    source.filtered = items[0][0].__eq__
    assert len(list(TableExpander(source)(items[1:]))) == 2
