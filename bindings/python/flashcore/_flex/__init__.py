"""FlexAttention's signature.

The other modules here need PyTorch's compiler, which is slow to import. So the first call with one
of PyTorch's masks imports them.
"""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from torch import Tensor

from .._attention import attend
from .._options import BlockMask, Options
from .._routing import HEADS_FIRST, require_rank
from .._sdpa import autocast

if TYPE_CHECKING:
    from torch.nn.attention import flex_attention as flex


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Tensor] | None = None,
    block_mask: "flex.BlockMask | BlockMask | None" = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Mapping[str, Any] | None = None,
    *,
    return_aux: Any = None,
) -> Any:
    """A replacement for `torch.nn.attention.flex_attention.flex_attention`, with no compiler.

    A query that sees no key gives zeros and an LSE of -inf.

    Args:
        query: (batch, heads, seq_q, dim) on a GPU; float16 or bfloat16, or under autocast.
        key: (batch or 1, kv_heads, seq_k, dim).
        value: (batch or 1, kv_heads, seq_k, dim_v).
        score_mod: Is refused. `attention` has a softcap, ALiBi, a bias and sinks built in.
        block_mask: PyTorch's `BlockMask`, of any block size. It is converted on its first use, and
            again whenever its lists or anything that its `mask_mod` reads have changed. What
            `make_block_mask` returns is taken as it is.
        scale: What each `q·k` is multiplied by; by default `dim ** -0.5`.
        enable_gqa: Let `kv_heads` be any divisor of `heads`.
        return_lse: Return `(out, lse)`, with a float32 (batch, heads, seq_q) log-sum-exp.
        kernel_options: Are refused, since they are for PyTorch's own kernels.
        return_aux: An `AuxRequest`; return `(out, AuxOutput)`. `max_scores` is refused.

    Returns:
        (batch, heads, seq_q, dim_v), alone or with what was asked for.
    """
    _refuse_unsupported(score_mod, kernel_options, return_aux)
    if return_lse and return_aux is not None:
        raise ValueError("give return_lse or return_aux, not both")
    inputs = _with_one_batch(query, key, value, enable_gqa)
    options: Options = {"heads_first": True, "scale": scale}
    if block_mask is None or isinstance(block_mask, BlockMask):
        out, lse = attend(*inputs, options | {"block_mask": block_mask}, True)
    else:
        from .reuse import attend_through

        out, lse = attend_through(block_mask, inputs, options)
    if return_aux is None:
        return (out, lse) if return_lse else out
    from torch.nn.attention.flex_attention import AuxOutput

    return out, AuxOutput(lse=lse if return_aux.lse else None)


def _refuse_unsupported(score_mod: object, kernel_options: object, return_aux: Any) -> None:
    if score_mod is not None:
        raise NotImplementedError(
            "score_mod is not supported. flashcore.attention has softcap, alibi_slopes, sinks and "
            "a bias, which may be learned; a function that only hides keys can be a mask_mod"
        )
    if kernel_options:
        raise NotImplementedError(
            f"kernel_options {kernel_options} are for PyTorch's own kernels: leave them out"
        )
    if return_aux is not None and return_aux.max_scores:
        raise NotImplementedError("return_aux asks for max_scores, which FlashCore does not keep")


def _with_one_batch(
    query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool
) -> tuple[Tensor, Tensor, Tensor]:
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        require_rank(name, tensor, HEADS_FIRST)
    (batch, heads), (kv_batch, kv_heads) = query.shape[:2], key.shape[:2]
    if heads != kv_heads and not enable_gqa:
        raise ValueError(f"query has {heads} heads and key {kv_heads}: that needs enable_gqa=True")
    query, key, value = autocast(query, key, value)
    if kv_batch == value.shape[0] == 1 != batch:
        key, value = key.expand(batch, -1, -1, -1), value.expand(batch, -1, -1, -1)
    return query, key, value
