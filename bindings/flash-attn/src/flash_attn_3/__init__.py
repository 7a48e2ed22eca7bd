"""FlashAttention-3's package, in which its one module has a second name."""

import sys

import flash_attn_interface

__all__ = ["flash_attn_interface"]
__version__ = "3.0.0"

sys.modules[f"{__name__}.flash_attn_interface"] = flash_attn_interface
