"""vLLM's FlashAttention back end, with its metadata and its cache, on FlashCore's kernels."""

from typing import Any

import torch
from torch import Tensor
from vllm.v1.attention.backend import AttentionCGSupport, AttentionType
from vllm.v1.attention.backends.flash_attn import (
    FlashAttentionBackend,
    FlashAttentionImpl,
    FlashAttentionMetadata,
    FlashAttentionMetadataBuilder,
)

from .._attention import attention
from .._options import Options
from .._write_cache import write_cache

WIDEST_HEAD, WIDEST_FP8_HEAD = 512, 256
_FP8 = ("fp8", "fp8_e4m3")
_WITHOUT_CACHE = (AttentionType.ENCODER, AttentionType.ENCODER_ONLY)


class FlashCoreBackend(FlashAttentionBackend):
    """What vLLM asks before it starts. The answers for FlashAttention depend on its version."""

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type["FlashCoreImpl"]:
        return FlashCoreImpl

    @staticmethod
    def get_builder_cls() -> type["FlashCoreMetadataBuilder"]:
        return FlashCoreMetadataBuilder

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        return head_size % 8 == 0 and head_size <= WIDEST_HEAD

    @classmethod
    def supports_kv_cache_dtype(cls, kv_cache_dtype: str | None) -> bool:
        return kv_cache_dtype in (None, "auto", "float16", "bfloat16", *_FP8)

    @classmethod
    def supports_combination(
        cls, head_size: int, dtype: torch.dtype, kv_cache_dtype: str | None, *_: Any, **__: Any
    ) -> str | None:
        if kv_cache_dtype in _FP8 and (head_size % 16 or head_size > WIDEST_FP8_HEAD):
            return f"an FP8 cache needs heads of a multiple of 16, up to {WIDEST_FP8_HEAD}"
        return None

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_per_head_quant_scales(cls) -> bool:
        return True

    @classmethod
    def supports_mm_prefix(cls) -> bool:
        return False

    @classmethod
    def supports_rswa(cls) -> bool:
        return False

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return False


class FlashCoreMetadataBuilder(FlashAttentionMetadataBuilder):
    # The schedule is made on the GPU, so a graph can replay any mix of prefills and decodes.
    _cudagraph_support = AttentionCGSupport.ALWAYS


class FlashCoreImpl(FlashAttentionImpl):
    can_return_lse_for_decode = False
    supports_dcp = False

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None,
        sliding_window: int | None,
        kv_cache_dtype: str,
        *rest: Any,
        sinks: Tensor | None = None,
        **keywords: Any,
    ) -> None:
        # The base class would refuse sinks and FP8 where FlashAttention lacks them.
        sizes = num_heads, head_size, scale, num_kv_heads
        super().__init__(*sizes, alibi_slopes, sliding_window, "auto", *rest, **keywords)
        self.kv_cache_dtype, self.sinks = kv_cache_dtype, sinks
        # The metadata's builder then makes no schedule for FlashAttention, and compiles nothing.
        self.vllm_flash_attn_version = None
        # Queries stay in 16 bits beside an FP8 cache.
        self.supports_quant_query_input = False

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        if self.attn_type not in _WITHOUT_CACHE:
            # For a CUDA graph, `key` and `value` may be padded past the slots.
            rows = key[: len(slot_mapping)], value[: len(slot_mapping)]
            write_cache(*rows, *self._caches(kv_cache), slot_mapping, **self._descales(layer))

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: FlashAttentionMetadata | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        if output_scale is not None or output_block_scale is not None:
            raise NotImplementedError("FlashCore does not quantise its output")
        if attn_metadata is None:
            # vLLM is measuring its memory.
            return output.zero_()
        step, tokens = attn_metadata, slice(attn_metadata.num_actual_tokens)
        if isinstance(step.causal, Tensor):
            raise NotImplementedError("FlashCore takes one `causal` for a step, not one a request")
        has_cache, (left, right) = self.attn_type not in _WITHOUT_CACHE, self.sliding_window
        options: Options = {
            "scale": self.scale,
            "causal": has_cache and step.causal,
            "window": (left, left if has_cache and not step.causal else right),
            "softcap": self.logits_soft_cap or None,
            "alibi_slopes": self.alibi_slopes,
            "sinks": None if self.sinks is None else self.sinks.float(),
            "cu_seqlens_q": step.query_start_loc,
            "max_seqlen_q": step.max_query_len,
        }
        if has_cache:
            key, value = self._caches(kv_cache)
            options |= {"block_table": step.block_table, "seqused_k": step.seq_lens}
            options |= {"max_seqlen_k": step.max_seq_len}
            options |= self._descales(layer)
        else:
            key, value = key[tokens], value[tokens]
            options |= {"cu_seqlens_k": step.query_start_loc, "max_seqlen_k": step.max_query_len}
        if query.dtype == torch.float8_e4m3fn:
            options |= {"q_descale": layer._q_scale, "out_dtype": output.dtype}
        attention(query[tokens], key, value, out=output[tokens], **options)
        return output

    def _caches(self, kv_cache: Tensor) -> tuple[Tensor, Tensor]:
        """vLLM's cache is (pages, kv_heads, page_size, K and V), and holds FP8 as bytes."""
        if self.kv_cache_dtype in _FP8:
            kv_cache = kv_cache.view(torch.float8_e4m3fn)
        k_cache, v_cache = kv_cache.transpose(1, 2).split(self.head_size, -1)
        return k_cache, v_cache

    def _descales(self, layer: Any) -> Any:
        if self.kv_cache_dtype not in _FP8:
            return {}
        return {"k_descale": layer._k_scale, "v_descale": layer._v_scale}
