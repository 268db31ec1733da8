"""The one way in which a linear gets our GEMM: it takes the place of one method on the layer's own kernel object.

vLLM's classes stay as they are, and whatever the layer does around that call still happens.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from radiance_hooks import KernelError, LoadContext, fired
from radiance_hooks.linears.base import Linear
from radiance_hooks.linears.gemm import Gemm
from radiance_hooks.linears.inputs import Input


def attach(linear: Linear, gemm: Gemm | None, hook: str, **fields: Any) -> None:
    """From now on the layer runs `linear.product`. `fields` go into `hook.fired`."""
    linear.kernel.radiance_gemm = gemm
    setattr(linear.kernel, linear.ENTRY, _Entry(linear, hook, fields))


class _Entry:
    def __init__(self, linear: Linear, hook: str, fields: dict[str, Any]) -> None:
        self.view, self.kernel, self.hook, self.fields = type(linear), linear.kernel, hook, fields
        self.stock = getattr(linear.kernel, linear.ENTRY)

    def __call__(self, layer: Any, x: Input, bias: Tensor | None = None, **more: Any) -> Tensor:
        linear = self.view(layer, self.kernel)
        if linear.runs_our_kernel(x):
            fired(self.hook, **self.fields)
        elif isinstance(x, Tensor):  # vLLM's kernel may not take what our producers write
            return self.stock(layer, x, bias, **more)
        return linear.product(x, bias)


class Declined(Exception):
    """The layer's tensors do not suit our layout. The text says why."""


class Repacker:
    """For a format with a layout of our own. It takes the place of the kernel's own repacking.

    A reload calls it again. Captured graphs then hold the first load's kernel, so the first decision stays.
    The layout must therefore take any values: a reload cannot be stopped halfway.
    """

    def __init__(self, kernel: Any, hook: str, context: LoadContext, reason: str | None) -> None:
        self.kernel, self.hook, self.context = kernel, hook, context
        self.stock: Callable[[Any], None] = kernel.process_weights_after_loading
        self._reason, self._has_failed = reason, False  # why the layer stays with vLLM
        self.is_serving = False
        kernel.radiance_repacker = self
        if reason is None:
            kernel.process_weights_after_loading = self

    @property
    def is_wanted(self) -> bool:
        return self._reason is None

    def __call__(self, layer: Any) -> None:
        try:
            if self.is_wanted:
                self.repack(layer)
                self.is_serving = True
                return
        except (Declined, KernelError) as error:
            if self.is_serving:
                raise
            self._reason, self._has_failed = str(error), isinstance(error, KernelError)
        self.stock(layer)

    def repack(self, layer: Any) -> None:
        """Raises `Declined` or `KernelError` before it changes anything."""
        raise NotImplementedError

    def finish(self, linear: Linear) -> str | None:
        """For the post-load step: why the layer stayed with vLLM, if it did."""
        if self._has_failed:
            raise KernelError(self._reason)
        if linear.gemm is not None:  # the loader may have moved the weights since
            linear.gemm.follow(linear.weights)
        return None if self.is_serving else self._reason or "its weights never passed through its kernel"
