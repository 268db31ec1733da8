"""A device that cannot run the FP8 kernels gets a reason."""

from types import SimpleNamespace

import pytest
import torch

from radiance_kernels import unsupported_reason


def pretend(monkeypatch, hip, **properties):
    card = SimpleNamespace(name="Card", **properties)
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: card)


def test_the_test_device_is_supported(device):
    assert unsupported_reason(device) is None


@pytest.mark.parametrize(("major", "minor"), [(8, 9), (9, 0), (12, 0)])
def test_nvidia_cards_with_fp8(monkeypatch, major, minor):
    pretend(monkeypatch, None, major=major, minor=minor)
    assert unsupported_reason("cuda:0") is None


def test_nvidia_card_without_fp8(monkeypatch):
    pretend(monkeypatch, None, major=8, minor=6)
    assert "(sm_86) has no FP8" in unsupported_reason("cuda:0")
    assert unsupported_reason("cuda:0", fp8=False) is None
    pretend(monkeypatch, None, major=7, minor=5)
    assert "(sm_75) is too old" in unsupported_reason("cuda:0", fp8=False)


@pytest.mark.parametrize("arch", ["gfx1201", "gfx950:sramecc+:xnack-"])
def test_amd_cards_with_fp8(monkeypatch, arch):
    pretend(monkeypatch, "7.0", gcnArchName=arch)
    assert unsupported_reason("cuda") is None


@pytest.mark.parametrize(("arch", "reason"), [("gfx942:sramecc+:xnack-", "e4m3fnuz"), ("gfx1100", "no FP8")])
def test_amd_cards_without_our_fp8(monkeypatch, arch, reason):
    pretend(monkeypatch, "7.0", gcnArchName=arch)
    assert reason in unsupported_reason("cuda")


def test_no_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert "no GPU" in unsupported_reason("cuda")


def test_other_device_types():
    assert "'xpu'" in unsupported_reason("xpu")
