"""flash-attn 2's package, computed by FlashCore."""

from pkgutil import extend_path

from .flash_attn_interface import (
    flash_attn_func,
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
    flash_attn_with_kvcache,
)

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]

# The release whose interface this is. Libraries choose their arguments by it.
__version__ = "2.8.3"

# FlashAttention-4 installs itself as `flash_attn.cute`, perhaps in another folder.
__path__ = extend_path(__path__, __name__)
