"""The CSF codecs and the stream decoder, on the CPU path and with Triton."""

import hashlib
import json
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from radiance_hooks.formats.checkpoint import shards
from radiance_hooks.formats.checkpoint.csf import CODEC_OF_PART, CODECS, MARK, batch
from radiance_hooks.formats.checkpoint.csf.stream import ScaleDecoder
from radiance_hooks.formats.checkpoint.errors import CheckpointError
from radiance_hooks.formats.checkpoint.source import Source
from radiance_hooks.testing.fp4local import csf_parts, random_scales, through_one_buffer

DATA = Path(__file__).parents[2] / "data"
EXPECTED = json.loads((DATA / "synthetic_csf.expected.json").read_text())
VECTORS = load_file(DATA / "synthetic_csf.safetensors")
SHAPES = {
    "csf": [(16, 2), (48, 6), (32, 12), (64, 40)],
    "csf_32x2_v1": [(32, 1), (96, 6), (128, 3), (288, 67)],
    "mxfp4_csf": [(16, 1), (32, 8), (48, 13)],
}


@pytest.fixture(params=["numpy", "triton"])
def decode(request):
    device = torch.device(request.getfixturevalue("device")) if request.param == "triton" else None

    def run(weights, source=None):
        items = list(ScaleDecoder(source or Source("memory"), lambda: device)(weights))
        assert len(dict(items)) == len(items), "a tensor was yielded twice"
        return dict(items)

    return run


def raw(tensor):
    return tensor.view(torch.uint8).cpu().numpy()


def layer(name, encoding, matrix):
    weight = torch.zeros(len(matrix), matrix.shape[1] * CODECS[encoding].weight_bytes, dtype=torch.uint8)
    return {f"{name}.weight": weight} | csf_parts(f"{name}.weight_scale", matrix, encoding)


def mixed_model():
    rng, matrices, tensors = np.random.default_rng(0), {}, {}
    for encoding, shapes in SHAPES.items():
        for shape in shapes * 3:
            name = f"layers.{len(matrices)}"
            matrices[f"{name}.weight_scale"] = matrix = random_scales(rng, *shape, outliers=0.05)
            tensors |= layer(name, encoding, matrix)
    return matrices, tensors


def on_disk(folder, *shards, **options):
    files = [str(folder / f"shard{index}.safetensors") for index in range(len(shards))]
    for file, shard in zip(files, shards, strict=True):
        save_file(shard, file)
    return [item for file in files for item in load_file(file).items()], Source(str(folder), files, **options)


def test_vectors(decode):
    scales = decode(VECTORS.items())
    assert len(scales) == len(EXPECTED)
    for case, facts in EXPECTED.items():
        scale = scales[f"{case}.weight_scale"]
        assert scale.dtype == torch.float8_e4m3fn and list(scale.shape) == facts["decoded_shape"]
        assert hashlib.sha256(raw(scale).tobytes()).hexdigest() == facts["decoded_sha256"]


def test_the_encoders_regenerate_the_vectors():
    for name, scale in ScaleDecoder(Source("memory"))(VECTORS.items()):
        for part, tensor in csf_parts(name, raw(scale), EXPECTED[name.split(".")[0]]["encoding"]).items():
            assert tensor.dtype == VECTORS[part].dtype
            assert np.array_equal(tensor.numpy(), VECTORS[part].numpy())


def test_mxfp4_worked_example(decode):
    matrix = np.full((16, 10), 127, np.uint8)
    matrix[0] = [120, 121, 121, 120, 200, 120, 120, 120, 121, 120]
    matrix[1] = 255
    tensors = layer("a", "mxfp4_csf", matrix)
    fixed = [120, 254] + [126] * 14 + [0b00000110, 0b01] + [0xFF, 0b11] * 15
    assert tensors["a.weight_scale.mxfp4_csf_fixed"].tolist() == [fixed]
    assert tensors["a.weight_scale.mxfp4_csf_exceptions"].tolist() == [200 << 24 | 4]
    scale = decode(tensors.items())["a.weight_scale"]
    assert scale.dtype == torch.uint8 and scale.tolist() == matrix.tolist()


@pytest.mark.parametrize("seed", [0, 1])
def test_any_order_from_a_reused_buffer(decode, seed, monkeypatch):
    monkeypatch.setattr(batch, "MAX_MATRICES", 2)  # batches fill, refill and are evicted
    matrices, tensors = mixed_model()
    items = list(tensors.items())
    random.Random(seed).shuffle(items)
    found = decode(through_one_buffer(items))
    assert {name for name in found if not name.endswith(".weight")} == set(matrices)
    for name, matrix in matrices.items():
        assert np.array_equal(raw(found[name]), matrix), name


def test_flat_parts_take_their_shape_from_a_weight_that_the_loader_skips(decode, tmp_path):
    matrix = random_scales(np.random.default_rng(0), 32, 6)
    tensors = layer("a", "csf", matrix) | layer("b", "mxfp4_csf", matrix)
    tensors = {name: tensor.flatten() if "fixed" in name else tensor for name, tensor in tensors.items()}
    items, source = on_disk(tmp_path, tensors, prefix="model.")
    found = decode((("model." + name, tensor) for name, tensor in items if "csf" in name), source)
    assert [raw(found[f"model.{name}.weight_scale"]).tolist() for name in "ab"] == [matrix.tolist()] * 2


def test_other_tensors_pass_at_once_and_are_not_copied(tmp_path):
    tensors = {"a.weight": torch.ones(2, 8), "a.weight_scale": torch.ones(2), "bias": torch.ones(1)}
    weights = iter(tensors.items())
    stream = ScaleDecoder(Source("memory"), lambda: pytest.fail("asked for a device"))(weights)
    assert next(stream)[1] is tensors["a.weight"]
    assert [name for name, _ in weights] == ["a.weight_scale", "bias"]
    assert not on_disk(tmp_path, tensors)[1].may_hold(MARK)
    assert all(MARK in part for part in CODEC_OF_PART)


def test_native_encodings_are_checked_and_passed_on_unless_flat():
    matrix = random_scales(np.random.default_rng(0), 32, 6)
    tensors = layer("a", "csf", matrix) | layer("b", "csf", matrix) | layer("c", "csf_32x2_v1", matrix)
    tensors["b.weight_scale.nvfp4_csf_fixed"] = tensors["b.weight_scale.nvfp4_csf_fixed"].flatten()
    decoder = ScaleDecoder(Source("memory"), native={"csf"})
    found = dict(decoder(tensors.items()))
    assert decoder.passed == {"csf": 1} and decoder.decoded == {"csf": 1, "csf_32x2_v1": 1}
    assert all(np.array_equal(found[name], tensors[name]) for name in tensors if name.startswith("a."))
    tensors["a.weight_scale.nvfp4_csf_fixed"][0, 0] = 241
    with pytest.raises(CheckpointError, match=r"a\.weight_scale\.nvfp4_csf_fixed in memory: row 0 has base"):
        list(ScaleDecoder(Source("memory"), native={"csf"})(tensors.items()))


def put(index, value):
    def change(tensor):
        array = tensor.numpy().copy()
        array.reshape(-1)[index] = value
        return torch.from_numpy(array)

    return change


def swapped(tensor):
    return torch.from_numpy(tensor.numpy()[::-1].copy())


FAULTS = [
    ("nvfp4_csf_fixed", put(3, 241), "row 3 has base 241"),
    ("nvfp4_csf_fixed", lambda t: t.view(torch.int8), "dtype is I8, not U8"),
    ("nvfp4_csf_fixed", lambda t: t[:, :-8].clone(), "its shape"),
    ("nvfp4_csf_fixed", lambda t: t[:, :16].clone(), "its shape"),
    ("nvfp4_csf_fixed", lambda t: t[:0].clone(), "its shape"),
    ("nvfp4_csf_fixed", lambda t: t[None], "its shape"),
    ("nvfp4_csf_fixed", lambda t: t.flatten()[16:].clone(), "does not fit its weight"),
    ("nvfp4_csf_fixed", lambda t: t.repeat(2, 1), "does not fit its weight"),
    ("nvfp4_csf_exceptions", lambda t: t.view(torch.int32), "dtype is I32, not U32"),
    ("nvfp4_csf_exceptions", lambda t: t[None], "its shape"),
    ("nvfp4_csf_exceptions", swapped, "must increase"),
    ("nvfp4_csf_exceptions", put(slice(2), 5), "5 follows 5"),
    ("nvfp4_csf_exceptions", put(-1, 32 * 6), "position 192 is out of range"),
    ("mxfp4_csf_fixed", put(0, 255), "base over 254"),
    ("mxfp4_csf_fixed", put(16, 0x40), "beyond the 6 columns"),
    ("mxfp4_csf_fixed", lambda t: t.repeat(1, 2), "does not fit its weight"),
    ("mxfp4_csf_exceptions", swapped, "must increase"),
    ("csf32_bases", put(31, 250), "row 31 has base 250"),
    ("csf32_bases", lambda t: t[:16].clone(), "its shape"),
    ("csf32_codes", lambda t: t[:-1].clone(), "its shape"),
    ("csf32_page_bases", put(0, 2), "disagrees"),
    ("csf32_offsets", put(0, 1), "count up from 0"),
    ("csf32_offsets", put(1, 60), "count up from 0"),
    ("csf32_offsets", lambda t: t[:-1].clone(), "its shape"),
    ("csf32_exceptions", lambda t: t[:-1].clone(), "records"),
    ("csf32_exceptions", put(0, 64), "out of range"),
    ("csf32_exceptions", put(slice(2), 5), "must increase"),
]


@pytest.mark.parametrize(("part", "damage", "problem"), FAULTS)
def test_a_fault_names_its_tensor_and_file(tmp_path, part, damage, problem):
    matrix = random_scales(np.random.default_rng(0), 32, 6, outliers=0.2)
    tensors = {k: v for name in "abc" for k, v in layer(name, CODEC_OF_PART[part].name, matrix).items()}
    name = f"b.weight_scale.{part}"
    items, source = on_disk(tmp_path, {name: damage(tensors.pop(name))}, tensors)
    with pytest.raises(CheckpointError, match=problem) as caught:
        list(ScaleDecoder(source)(items))
    assert str(caught.value).startswith(f"{name} in {tmp_path}/shard0.safetensors: ")


@pytest.mark.parametrize("part", CODEC_OF_PART)
def test_a_missing_or_repeated_part(tmp_path, part):
    tensors = layer("a", CODEC_OF_PART[part].name, random_scales(np.random.default_rng(0), 32, 6))
    name = f"a.weight_scale.{part}"
    items, source = on_disk(tmp_path, tensors, {name: tensors[name]})
    for order in items, items[::-1]:
        with pytest.raises(CheckpointError, match=rf"{name} in \S*shard0.* and \S*shard1.*: it is repeated"):
            list(ScaleDecoder(source)(order))
    half = [item for item in items if item[0] != name]
    with pytest.raises(CheckpointError, match=f"shard0.safetensors: its partner {name} is missing"):
        list(ScaleDecoder(source)(half))
    source.filtered = name.__eq__
    assert list(dict(ScaleDecoder(source)(half))) == ["a.weight"]


def test_parts_that_conflict_or_lack_their_weight():
    matrix = random_scales(np.random.default_rng(0), 32, 6)
    csf, blocks, mxfp4 = (list(layer("a", encoding, matrix).items()) for encoding in CODECS)
    for items, problem in [
        (csf[:2] + blocks, "also has csf parts"),
        (csf + blocks, "it is repeated"),
        ([*csf, ("a.weight_scale", torch.ones(32, 6))], "also stored as csf parts"),
        (mxfp4[1:], "the weight beside it is missing"),
    ]:
        with pytest.raises(CheckpointError, match=problem):
            list(ScaleDecoder(Source("memory"))(items))


@pytest.mark.gpu
def test_full_batches_and_parts_that_arrive_on_the_card():
    rng = np.random.default_rng(0)
    matrices = [random_scales(rng, 640, 160) for _ in range(7)]
    parts = [csf_parts("", matrix, "csf") for matrix in matrices]
    items = [(f"{i}{n}", t.cuda() if i % 2 else t) for i in range(2000) for n, t in parts[i % 7].items()]
    found = dict(ScaleDecoder(Source("memory"), lambda: torch.device("cuda"))(items))
    assert all(
        found[str(i)].is_cuda and np.array_equal(raw(found[str(i)]), matrices[i % 7]) for i in range(2000)
    )


@pytest.mark.parametrize("before_the_seam", range(4))
def test_a_name_is_found_across_the_pieces_of_a_header(tmp_path, before_the_seam):
    header = b" " * (shards.HEADER_PIECE - before_the_seam) + b"csf "
    (file := tmp_path / "model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + b"data")
    assert shards.header_mentions(file, b"csf")
    assert not shards.header_mentions(file, b"data")
