"""Device code that the GDN kernels share: where a request lies, its short convolution and its gates.

At small batches these kernels mostly wait for memory: for a slot's number, then for the state in that slot. So a
decode step reads both while the projection before it still runs. It has two kernels. The first convolves, and does
once what every program of the second would otherwise repeat.

Under programmatic dependent launch, a kernel may start once the one before it has released it, and its wait
returns when that one has ended. Other kernels, Inductor's among them, read older results before they wait. They
rely on every kernel to wait before it releases, so that only the one just before them can still be running.

- The second kernel always waits before it releases, because any kernel may follow it. Every program of the first
  waits too, so by then all earlier kernels have ended.
- With `EARLY`, the first kernel releases at once. Only the second follows it, which touches nothing but the cache
  and the indices until its own wait.
- Without `EARLY`, both wait before they read or release.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

# These vary between steps. For `slots`, vLLM passes a slice of its block table or, in graphs, a buffer.
INDICES = ["slots", "starts", "accepted", "request_count"]
SIZES = ["slot_stride", "slot_count", "token_count"]

# Larger magnitudes saturate.
LARGEST_HALF = tl.constexpr(65504.0)
LARGEST_MIXED = tl.constexpr(2.0**56)  # keeps the sum of a head's squares, and the state, far within float32
LARGEST_A_LOG = tl.constexpr(88.0)  # an infinite rate times a step of zero would be NaN


class Rows(NamedTuple):
    """A tensor whose first index is a token or a slot, and whose entries each lie in one piece."""

    data: Tensor
    stride: int

    @classmethod
    def of(cls, tensor: Tensor) -> "Rows":
        return cls(tensor, tensor.stride(0))


class History(NamedTuple):
    data: Tensor
    slot_stride: int
    channel_stride: int
    age_stride: int


@triton.jit
def wait_then_release() -> None:
    gdc_wait()
    gdc_launch_dependents()


@triton.jit
def saturate(x: tl.tensor, LARGEST: tl.constexpr) -> tl.tensor:
    return tl.clamp(x, -LARGEST, LARGEST, tl.PropagateNan.ALL)


@triton.jit
def store_finite(pointer: tl.tensor, x: tl.tensor, mask: tl.tensor) -> None:
    if pointer.dtype.element_ty == tl.float16:
        x = saturate(x, LARGEST_HALF)
    tl.store(pointer, x, mask)


@triton.jit
def is_slot(slot: tl.tensor, slot_count: tl.tensor) -> tl.tensor:
    return (slot > 0) & (slot < slot_count)


@triton.jit
def locate(
    request: tl.tensor, starts: tl.tensor, accepted: tl.tensor, token_count: tl.tensor, TOKENS: tl.constexpr
) -> tl.tuple:
    """The request's first token, its token count, and the index of the last step's last accepted token."""
    first, count, last = request, 1, 0
    if starts is not None:
        first = tl.load(starts + request)
        end = tl.minimum(tl.load(starts + request + 1), token_count)
        count = tl.where((first >= 0) & (first < end), tl.minimum(end - first, TOKENS), 0)
    if accepted is not None:
        # A stale count beyond the row would select the next request's slot and history.
        last = tl.minimum(tl.maximum(tl.load(accepted + request), 1), TOKENS) - 1
    return first.to(tl.int64), count, last


@triton.jit
def activate(total: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """The convolution's SiLU, rounded as vLLM rounds it."""
    total = saturate(total, LARGEST_HALF if tl.float16 == DTYPE else LARGEST_MIXED)
    return (total * tl.sigmoid(total)).to(DTYPE)


@triton.jit
def read_window(
    history: History,
    taps: tl.tensor,
    slot: tl.tensor,
    last: tl.tensor,
    channel: tl.tensor,
    live: tl.tensor,
    TAPS: tl.constexpr,
) -> tl.tuple:
    """All that `convolve` needs for these channels beside this step's inputs."""
    own = history.data + slot * history.slot_stride + channel * history.channel_stride
    older: tl.tuple = ()
    weights: tl.tuple = ()
    for age in tl.static_range(TAPS - 1):
        older += (tl.load(own + (last + age) * history.age_stride, live, 0.0),)
    for tap in tl.static_range(TAPS):
        weights += (tl.load(taps + channel * TAPS + tap).to(tl.float32),)
    return own, older, weights


@triton.jit
def read_tokens(
    qkv: Rows, first: tl.tensor, count: tl.tensor, channel: tl.tensor, TOKENS: tl.constexpr
) -> tl.tuple:
    start = qkv.data + first * qkv.stride + channel
    inputs: tl.tuple = ()
    for t in tl.static_range(TOKENS):
        inputs += (tl.load(start + t * qkv.stride, t < count, 0.0),)
    return inputs


@triton.jit
def convolve(
    window: tl.tuple, age_stride: tl.tensor, inputs: tl.tuple, count: tl.tensor, live: tl.tensor
) -> tl.tuple:
    """Each token's channels. The history then has every input that the next step may go on from."""
    own, older, weights = window
    inputs = older + inputs
    tl.debug_barrier()  # the history is read before any thread overwrites it
    mixed: tl.tuple = ()
    for t in tl.static_range(len(inputs) - len(older)):
        total = inputs[t].to(tl.float32) * weights[0]
        for tap in tl.static_range(1, len(weights)):
            total += inputs[t + tap].to(tl.float32) * weights[tap]
        mixed += (activate(total, inputs[t].dtype),)
    for age in tl.static_range(len(inputs) - 1):
        tl.store(own + age * age_stride, inputs[age + 1], live & (age < len(older) - 1 + count))
    return mixed


@triton.jit
def read_rates(parameters: tl.tuple, value: tl.tensor, exists: tl.tensor) -> tl.tuple:
    rate = tl.exp(saturate(tl.load(parameters.a_log + value, exists, 0.0).to(tl.float32), LARGEST_A_LOG))
    return rate, tl.load(parameters.dt_bias + value, exists, 0.0).to(tl.float32)


@triton.jit
def read_gates(
    rates: tl.tuple, b: Rows, a: Rows, token: tl.tensor, value: tl.tensor, exists: tl.tensor
) -> tl.tuple:
    """The logarithm of the state's decay, and the share of the wanted value that a token writes."""
    step = tl.load(a.data + token * a.stride + value, exists, 0.0).to(tl.float32) + rates[1]
    share = tl.sigmoid(tl.load(b.data + token * b.stride + value, exists, 0.0).to(tl.float32))
    step = tl.where(step > 20.0, step, tl.log(1.0 + tl.exp(step)))
    return tl.where(exists, -rates[0] * step, 0.0), tl.where(exists, share, 0.0)
