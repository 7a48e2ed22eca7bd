"""Exact attention for NVIDIA GPUs: one full API, and PyTorch's and FlashAttention's signatures."""

from . import _first_operators, _flops, distributed, fa3  # noqa: F401 (two register with PyTorch)
from ._attention import attention
from ._backward import attention_backward
from ._block_mask import make_block_mask
from ._flash_attn import flash_attn_func, flash_attn_varlen_func
from ._flex import flex_attention
from ._kvcache import flash_attn_with_kvcache
from ._merge import merge_attention_states
from ._native import __version__
from ._options import BlockMask
from ._sdpa import scaled_dot_product_attention
from ._stacked import (
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
)
from ._torch import patch_torch
from ._transformers import register_transformers
from ._write_cache import write_cache

__all__ = [
    "BlockMask",
    "__version__",
    "attention",
    "attention_backward",
    "distributed",
    "fa3",
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
    "flex_attention",
    "make_block_mask",
    "merge_attention_states",
    "patch_torch",
    "register_transformers",
    "scaled_dot_product_attention",
    "write_cache",
]
