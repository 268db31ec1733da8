"""CSF: lossless compression of FP4 block scales. A matrix `<name>` is stored as parts `<name>.<part>`."""

from radiance_hooks.formats.checkpoint.csf.blocks import BlockCodec
from radiance_hooks.formats.checkpoint.csf.codec import Codec
from radiance_hooks.formats.checkpoint.csf.slabs import Mxfp4Codec, Nvfp4Codec

CODECS: dict[str, Codec] = {codec.name: codec for codec in (Nvfp4Codec(), BlockCodec(), Mxfp4Codec())}
CODEC_OF_PART = {part: codec for codec in CODECS.values() for part in codec.parts}
MARK = "csf"  # in the name of every part
WEIGHT_LEAVES = ("weight", "weight_packed")


def weight_names(scale: str) -> list[str]:
    """What the packed weight that belongs to a scale may be called."""
    layer, dot, _ = scale.rpartition(".")
    return [layer + dot + leaf for leaf in WEIGHT_LEAVES]
