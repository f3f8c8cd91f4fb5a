"""What is sent: encode one array into fewer bytes, and decode it."""

from decentjax.compression._block_max import block_max
from decentjax.compression._blockwise import block_top_k, blockwise
from decentjax.compression._codec import Codec, compression_ratio
from decentjax.compression._compressor import (
    Compressor,
    as_real,
    checked_compressor,
    require_contraction,
    round_key,
)
from decentjax.compression._low_rank import (
    as_matrix,
    orthonormal,
    power_sgd,
    product,
    unit_columns,
)
from decentjax.compression._quantize import bfloat16, minmax_uint8, scaled_sign
from decentjax.compression._random import qsgd, random_k
from decentjax.compression._sparse import top_k
from decentjax.compression._tiles import TileTopK, cosine_transform

__all__ = [
    "Compressor",
    "bfloat16",
    "block_max",
    "block_top_k",
    "blockwise",
    "minmax_uint8",
    "power_sgd",
    "qsgd",
    "random_k",
    "scaled_sign",
    "top_k",
]
