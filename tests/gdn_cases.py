"""What the tests of the GDN decode steps share."""

import itertools
import re

import torch

from radiance_kernels import gdn


def step(device, lengths, most=None, keys=2, values=4, dim=16, dtype=torch.bfloat16, state=torch.float32):
    """Laid out as in vLLM: one projection holds the inputs, and one page both caches. `None` is padding."""
    generator = torch.Generator(device).manual_seed(len(lengths))

    def normal(*shape):
        return torch.randn(shape, device=device, generator=generator)

    channels, width = (2 * keys + values) * dim, most or 1
    counts = torch.tensor([(0 if most else 1) if length is None else length for length in lengths])
    tokens, pages = int(counts.sum()), len(lengths) * width + 2
    qkv, _, b, a = (
        normal(tokens, channels + 32 + 2 * values).to(dtype).split([channels, 32, values, values], 1)
    )
    parameters = gdn.Parameters(
        (normal(channels, 4) / 2).to(dtype), normal(values) - 1, normal(values).to(dtype)
    )
    history = normal(pages, width + 5, channels).to(dtype)[:, : width + 2].transpose(1, 2)
    cache = gdn.Cache(history, normal(pages, values + 1, dim, dim).to(state)[:, 1:])
    order = 1 + torch.randperm(pages - 1, device=device, generator=generator).int()
    slots = torch.nn.functional.pad(order[1:].view(-1, width), (0, 2))[:, :width]
    slots[[length is None for length in lengths]] = 0
    requests = gdn.Requests(slots)
    if most:
        starts = torch.nn.functional.pad(counts.cumsum(0), (1, 0)).int().to(device)
        requests = gdn.Requests(slots, starts, (torch.arange(len(lengths), device=device) % most + 1).int())
    return [qkv.new_full((tokens, values, dim), float("nan")), qkv, b, a, parameters, cache, requests]


def order_in(ptx):
    """The kernel's waits, releases and accesses to global memory, up to its first write."""
    words = {"griddepcontrol.wait": "wait", "griddepcontrol.launch": "release", "ld.global": "read"}
    before, write, _ = ptx.partition("st.global")
    found = [words[instruction] for instruction in re.findall("|".join(words), before)]
    return " ".join([word for word, _ in itertools.groupby(found)] + ["write"] * bool(write))
