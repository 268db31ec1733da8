import pytest
import torch


@pytest.fixture
def fresh_buffers_hold_nan(monkeypatch):
    """Whatever a kernel reads without having written it then shows."""
    new_empty = torch.Tensor.new_empty

    def poisoned(*args, **kwargs):
        tensor = new_empty(*args, **kwargs)
        return tensor.fill_(
            torch.nan
            if tensor.is_floating_point()
            else 2 ** min(30, 8 * tensor.itemsize - 2)
            if tensor.itemsize > 1
            else 1
        )

    monkeypatch.setattr(torch.Tensor, "new_empty", poisoned)
