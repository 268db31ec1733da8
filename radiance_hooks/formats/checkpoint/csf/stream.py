"""Replace the CSF parts in a weight stream with the scales they encode."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from operator import attrgetter

import numpy as np
import torch

from radiance_hooks.formats.checkpoint.csf import CODEC_OF_PART, WEIGHT_LEAVES, weight_names
from radiance_hooks.formats.checkpoint.csf.batch import Batch
from radiance_hooks.formats.checkpoint.csf.codec import Array, Codec, PartError, Shape
from radiance_hooks.formats.checkpoint.source import Source, Stream, Weights
from radiance_hooks.formats.checkpoint.tensors import TORCH_DTYPES, dtype_name

MAX_BATCHES = 8  # shapes that may wait at once
SCALE_LEAVES = ("weight_scale", "scale")
Ready = Iterable[tuple[str, torch.Tensor]]

# part -> its codec, its place among that codec's parts, the place of the exceptions, and its dtype
_PARTS = {
    part: (codec, list(codec.parts).index(part), len(codec.parts) - 1, TORCH_DTYPES[codec.parts[part]])
    for part, codec in CODEC_OF_PART.items()
}
_shape = attrgetter("shape")
_NOTED = frozenset(WEIGHT_LEAVES + SCALE_LEAVES)


class ScaleDecoder:
    """Decodes one stream. Other tensors pass at once and untouched; scales follow when their batch is full.

    Matrices that the consumer decodes itself, those in an encoding in `native`, are checked and passed on
    as parts. `device` is asked for at the first part: where Triton decodes, or None for the CPU path.
    """

    def __init__(
        self,
        source: Source,
        device: Callable[[], torch.device | None] = lambda: None,
        native: Collection[str] = (),
    ) -> None:
        self.source, self.device, self.native = source, device, native
        self.decoded: Counter[str] = Counter()  # matrices by encoding
        self.passed: Counter[str] = Counter()
        self._shapes: dict[str, Shape] = {}  # of the weights and plain scales seen
        self._open: dict[str, tuple[Codec, dict[int, Array]]] = {}
        self._late: list[tuple[str, Codec, list[Array]]] = []  # whole, but waiting for a weight's shape
        self._whole: dict[str, tuple[Codec, Shape] | None] = {}  # None while late
        self._batches: dict[tuple[object, ...], Batch] = {}

    def __call__(self, weights: Weights) -> Stream:
        shapes = self._shapes
        for item in weights:
            name, tensor = item
            scale, _, leaf = name.rpartition(".")
            if leaf in _PARTS:
                if ready := self._take(scale, leaf, tensor):
                    yield from ready
                continue
            if leaf in _NOTED:
                shapes[name] = tensor.shape
            yield item
        yield from self._finish()

    def _take(self, scale: str, part: str, tensor: torch.Tensor) -> Ready:
        codec, place, last, dtype = _PARTS[part]
        if tensor.dtype is not dtype:
            problem = f"its dtype is {dtype_name(tensor)}, not {codec.parts[part]}"
            raise self.source.error(f"{scale}.{part}", problem)
        array = (tensor if tensor.is_cpu else tensor.cpu()).numpy()
        if place == last and array.ndim != 1:
            raise self.source.error(f"{scale}.{part}", f"its shape is {list(array.shape)}, not [n]")
        owner, held = self._open.setdefault(scale, (codec, {}))
        if owner is not codec:
            raise self.source.error(f"{scale}.{part}", f"{scale} also has {owner.name} parts")
        if place in held or scale in self._whole:
            raise self.source.error(f"{scale}.{part}", "it is repeated")
        complete = len(held) == last
        # The loader may overwrite its buffer. Only a dense part that completes its matrix is not kept.
        held[place] = array if complete and place != last else array.copy()
        if not complete:
            return ()
        del self._open[scale]
        return self._place(scale, codec, list(map(held.__getitem__, range(last + 1))))

    def _place(self, scale: str, codec: Codec, parts: list[Array], wait: bool = True) -> Ready:
        shapes = tuple(map(_shape, parts[:-1]))
        weight = None
        if codec.needs_weight(shapes):
            weight = self._weight(scale, read_ahead=True)
            if weight is None and wait:
                self._whole[scale] = None
                self._late.append((scale, codec, [part.copy() for part in parts]))
                return ()
        ready = []
        batch = self._batches.get(key := (codec, weight, shapes))
        if batch is None:
            shape = self._geometry(scale, codec, shapes, weight)
            if codec.name in self.native and weight is None:
                return self._pass_on(scale, codec, parts, shape)
            if len(self._batches) == MAX_BATCHES:
                ready = self._drain(self._batches.pop(next(iter(self._batches))))
            batch = self._batches[key] = Batch(codec, shapes, shape, self.source, self.device())
        self._whole[scale] = batch.kind
        return ready + self._drain(batch) if batch.add(scale, parts) else ready

    def _drain(self, batch: Batch) -> list[tuple[str, torch.Tensor]]:
        scales = batch.drain()
        self.decoded[batch.codec.name] += len(scales)
        return scales

    def _pass_on(self, scale: str, codec: Codec, parts: list[Array], shape: Shape) -> Ready:
        dense = [np.ascontiguousarray(part).reshape(1, -1) for part in parts[:-1]]
        try:
            codec.patches(dense, parts[-1], np.array([len(parts[-1])]), shape)
        except PartError as error:
            raise self.source.error(f"{scale}.{error.part}", str(error)) from None
        self._whole[scale] = codec, shape
        self.passed[codec.name] += 1
        return [(f"{scale}.{name}", torch.from_numpy(p)) for name, p in zip(codec.parts, parts, strict=True)]

    def _geometry(self, scale: str, codec: Codec, shapes: Sequence[Shape], weight: Shape | None) -> Shape:
        try:
            return codec.geometry(shapes, weight)
        except PartError as error:
            raise self.source.error(f"{scale}.{error.part}", str(error)) from None

    def _weight(self, scale: str, read_ahead: bool = False) -> Shape | None:
        names = weight_names(scale)
        for name in names:
            if name in self._shapes:
                return self._shapes[name]
        catalog = self.source.catalog if read_ahead else {}
        return next((catalog[name].shape for name in names if name in catalog), None)

    def _finish(self) -> Stream:
        for scale, (codec, held) in self._open.items():
            names = [f"{scale}.{part}" for part in codec.parts]
            for place, name in enumerate(names):
                if place not in held and not self.source.filtered(name):
                    raise self.source.error(names[min(held)], f"its partner {name} is missing")
        for scale, codec, parts in self._late:
            yield from self._place(scale, codec, parts, wait=False)
        for scale, kind in self._whole.items():
            if kind is None or not self._shapes:
                continue
            codec, shape = kind
            if scale in self._shapes:
                raise self.source.error(scale, f"it is repeated: it is also stored as {codec.name} parts")
            try:
                if (weight := self._weight(scale)) is not None:
                    codec.check_weight(shape, weight)
            except PartError as error:
                raise self.source.error(f"{scale}.{error.part}", str(error)) from None
        for batch in self._batches.values():
            yield from self._drain(batch)
