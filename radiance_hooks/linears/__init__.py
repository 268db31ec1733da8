"""What a loaded linear is, worked out in one place. Each weight format has a module, and a row in `FORMATS`."""

from typing import Any

from radiance_hooks.binding import compat
from radiance_hooks.linears.base import Linear
from radiance_hooks.linears.block_fp8 import BlockFp8
from radiance_hooks.linears.fp8 import Fp8
from radiance_hooks.linears.int4 import Int4
from radiance_hooks.linears.mxfp4 import Mxfp4
from radiance_hooks.linears.nvfp4 import Nvfp4
from radiance_hooks.linears.packed_bf16 import PackedBf16
from radiance_hooks.linears.plain import Plain

FORMATS: tuple[type[Linear], ...] = (Plain, Fp8, BlockFp8, Mxfp4, Int4, Nvfp4, PackedBf16)


def describe(layer: Any) -> Linear:
    """The view of a vLLM linear. It holds no state, so ask again after a hook has changed the layer."""
    kernel = compat.kernel_of(layer)
    return next(filter(None, (kind.of(layer, kernel) for kind in FORMATS)), None) or Linear(layer)
