"""A replacement whose module imports its own target. That works in either import order."""

from vllm.v1.attention.backend import AttentionCGSupport
from vllm.v1.attention.backends.gdn_attn import GDNAttentionMetadataBuilder


class PortMetadataBuilder(GDNAttentionMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.NEVER


def builder_class() -> type[PortMetadataBuilder]:
    return PortMetadataBuilder
