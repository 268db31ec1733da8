"""The CSF kernels against published vectors and their torch twin."""

import hashlib
import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from radiance_kernels import csf_decode, reference
from radiance_kernels.loading.csf import csf32_decode_batch, csf_decode_batch

DATA = Path(__file__).parents[1] / "data"
EXPECTED = json.loads((DATA / "synthetic_csf.expected.json").read_text())
VECTORS = load_file(DATA / "synthetic_csf.safetensors")


def parts(case, device):
    return [VECTORS[f"{case}.weight_scale.nvfp4_csf_{p}"].clone().to(device) for p in ("fixed", "exceptions")]


def words(*values, device):
    return torch.tensor(values, dtype=torch.uint32).to(device)


@pytest.mark.parametrize("decode", [csf_decode, reference.csf_decode], ids=["kernel", "twin"])
@pytest.mark.parametrize("case", [case for case, facts in EXPECTED.items() if facts["encoding"] == "csf"])
def test_vectors(device, decode, case):
    out = decode(*parts(case, device))
    assert out.dtype == torch.float8_e4m3fn and list(out.shape) == EXPECTED[case]["decoded_shape"]
    digest = hashlib.sha256(out.view(torch.uint8).cpu().numpy().tobytes()).hexdigest()
    assert digest == EXPECTED[case]["decoded_sha256"]


def test_a_column_slice_equals_its_dense_copy_and_is_not_modified(device):
    fixed, exceptions = parts("all_bytes", device)
    wide = torch.full((len(fixed), fixed.shape[1] + 7), 255, dtype=torch.uint8, device=device)
    wide[:, 3:-4] = fixed
    out = csf_decode(wide[:, 3:-4], exceptions)
    assert torch.equal(out.view(torch.uint8), csf_decode(fixed, exceptions).view(torch.uint8))
    assert torch.equal(wide[:, 3:-4], fixed)


@pytest.mark.parametrize("decode", [csf_decode, reference.csf_decode], ids=["kernel", "twin"])
def test_bad_input(device, decode):
    fixed, exceptions = parts("tiny", device)
    for arguments, message in [
        ((fixed.int(), exceptions), "fixed must be uint8"),
        ((fixed[:, :40], exceptions), "fixed must be uint8"),
        ((fixed, exceptions.view(torch.int32)), "exceptions must be uint32"),
        ((torch.full_like(fixed, 241), exceptions), "over 240"),
        ((fixed, words(6, 3, device=device)), "must increase"),
        ((fixed, words(3, 3, device=device)), "must increase"),
        ((fixed, words(64, device=device)), "below 64"),
    ]:
        with pytest.raises(ValueError, match=message):
            decode(*arguments)


def test_a_batch_never_writes_outside_its_output(device):
    fixed = torch.zeros(2, 1, 48, dtype=torch.uint8, device=device)
    patches = torch.tensor([-1 << 8 | 1, 127 << 8 | 2, 1 << 48 | 3], device=device)
    assert csf_decode_batch(fixed, patches, 4).flatten().tolist() == [0] * 127 + [2]


def test_fakes_and_schemas(device):
    fixed, exceptions = parts("tiny", device)
    patches = torch.tensor([5 << 8 | 9], device=device)
    for op, arguments in [
        (csf_decode, (fixed, exceptions)),
        (csf_decode_batch, (fixed[None], patches, 4)),
        (csf32_decode_batch, (fixed[:, :32].clone(), fixed, patches)),
    ]:
        torch.library.opcheck(op, arguments, test_utils=["test_schema", "test_faketensor"])
