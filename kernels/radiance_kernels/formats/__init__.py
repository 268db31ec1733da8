"""The weight formats. Each is a `Matrix`, which packs, dequantises and decodes its weights for the GEMMs.

`FORMATS` enrols a format in the kernel tests, the tuner and the benchmark.
"""

from radiance_kernels.formats.block_fp8 import BlockFp8
from radiance_kernels.formats.fp8 import Fp8
from radiance_kernels.formats.mxfp4 import Mxfp4
from radiance_kernels.formats.packed_bf16 import PackedBf16
from radiance_kernels.formats.plain import Plain
from radiance_kernels.formats.w4a16 import Fp4, Int4
from radiance_kernels.gemm.matrix import Matrix

FORMATS: dict[str, type[Matrix]] = {
    kind.NAME: kind for kind in (BlockFp8, Fp8, Mxfp4, Int4, Fp4, PackedBf16, Plain)
}
