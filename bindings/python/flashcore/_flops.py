"""The operators' counts for `FlopCounterMode`, by its rule for PyTorch's own attention: every query
meets every key of its sequence or its `key_indices`, whatever the masks hide."""

from itertools import pairwise
from typing import Any

from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from . import _operators
from ._options import Options, from_arguments


@register_flop_formula(_operators.attention.overloadpacket, get_raw=True)
def _forward(q: Tensor, k: Tensor, v: Tensor, *rest: Any, **_: Any) -> int:
    options = from_arguments(rest)
    return 2 * _scores(q, k, options) * _columns(q, v, options)


@register_flop_formula(_operators.append_and_attend.overloadpacket, get_raw=True)
def _append(q: Tensor, k: Tensor, v: Tensor, k_new: Tensor, *rest: Any, **_: Any) -> int:
    options = from_arguments(rest[4:])
    rows, _heads = _rows_and_heads(k_new, options)
    appended = _lengths(options.get("cu_seqlens_k_new"), _batch(q, options), rows, None)
    return 2 * _scores(q, k, options, appended) * _columns(q, v, options)


@register_flop_formula(_operators.attention_backward.overloadpacket, get_raw=True)
@register_flop_formula(_operators.backward_with_dbias.overloadpacket, get_raw=True)
def _backward(q: Tensor, k: Tensor, v: Tensor, *rest: Any, **_: Any) -> int:
    """The scores again, dQ and dK; the weights' gradient and dV."""
    return 2 * _scores(q, k, from_arguments(rest[4:])) * (3 * q.shape[-1] + 2 * v.shape[-1])


def _columns(q: Tensor, v: Tensor, options: Options) -> int:
    """The multiply-adds of one score and its value."""
    return q.shape[-1] + v.shape[-1] * (1 if options.get("qv") is None else 2)


def _scores(q: Tensor, k: Tensor, options: Options, appended: list[int] | None = None) -> int:
    """Lengths that cannot be read, as under a compiler, count as the longest that they can be."""
    (rows, heads), (slots, _) = _rows_and_heads(q, options), _rows_and_heads(k, options)
    if (table := options.get("block_table")) is not None:
        slots *= table.shape[1]
    batch = _batch(q, options)
    queries = _lengths(options.get("cu_seqlens_q"), batch, rows, options.get("max_seqlen_q"))
    keys = _lengths(options.get("cu_seqlens_k"), batch, slots, options.get("max_seqlen_k"))
    queries = _in_use(queries, options.get("seqused_q"), [0] * batch)
    keys = _in_use(keys, options.get("seqused_k"), appended or [0] * batch)
    if (lists := options.get("key_indices")) is not None:
        keys = [lists.shape[-1]] * batch
    return heads * sum(m * n for m, n in zip(queries, keys, strict=True))


def _batch(q: Tensor, options: Options) -> int:
    starts = options.get("cu_seqlens_q")
    return q.shape[0] if starts is None else starts.shape[0] - 1


def _in_use(rooms: list[int], used: Tensor | None, appended: list[int]) -> list[int]:
    counts = _values(used)
    if counts is None:
        return rooms
    sequences = zip(rooms, counts, appended, strict=True)
    return [min(room, max(count + new, 0)) for room, count, new in sequences]


def _rows_and_heads(tensor: Tensor, options: Options) -> tuple[int, int]:
    rows, heads = tensor.shape[-3:-1]
    return (heads, rows) if options.get("heads_first") else (rows, heads)


def _lengths(starts: Tensor | None, batch: int, rows: int, longest: int | None) -> list[int]:
    if starts is None:
        return [rows] * batch
    known = _values(starts)
    if known is None:
        return [rows if longest is None else longest] * batch
    return [end - start for start, end in pairwise(known)]


def _values(tensor: Tensor | None) -> list[int] | None:
    return tensor.tolist() if type(tensor) is Tensor and not tensor.is_meta else None
