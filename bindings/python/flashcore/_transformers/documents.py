"""Documents packed end to end in the rows of a batch, and attention on the varlen kernels."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn.functional import pad
from transformers.utils import is_tracing

from .. import attention, attention_backward


class Documents(NamedTuple):
    """Keys that a cache held before the first query belong to the first document of their row."""

    starts: Tensor
    """Bool (batch, queries): where a document starts. Each row starts one."""
    bounds: Tensor
    """`cu_seqlens` of the flattened queries, with the last repeated to a length that is known."""
    sizes: Tensor | None
    """On the CPU: the number of documents, and the longest. A CUDA graph cannot fetch them."""

    @staticmethod
    def starting_at(restarts: Tensor) -> "Documents | None":
        """From a bool for each query but a row's first. `None` if no row is known to be packed."""
        may_wait = not is_tracing(restarts)
        if may_wait and not restarts.any():
            return None
        starts = pad(restarts, (1, 0), value=True)
        total = starts.numel()
        tokens = torch.arange(total + 1, dtype=torch.int32, device=starts.device)
        bounds = tokens.where(pad(starts.flatten(), (0, 1)), total).sort().values
        if not (may_wait or is_dynamo_compiling()):
            return Documents(starts, bounds, None)
        return Documents(starts, bounds, torch.stack([starts.sum(), bounds.diff().max()]).cpu())

    @staticmethod
    def of_positions(positions: Tensor, kept: Tensor | None) -> "Documents | None":
        """A document starts wherever a row's lowest position returns, outside the padding."""
        if kept is not None:
            positions = positions.where(kept, positions.max() + 1)
        restarts = positions == positions.amin(1, keepdim=True)
        if kept is not None:
            restarts = restarts & (kept.cumsum(1) > 1)
        return Documents.starting_at(restarts[:, 1:])

    @staticmethod
    def of_lengths(cu_seqlens: Tensor, batch: int, queries: int) -> "Documents | None":
        numbers = number_tokens(cu_seqlens, batch, queries)
        return Documents.starting_at(numbers[:, 1:] != numbers[:, :-1])

    def dense(self, keys: int, first_key: int | Tensor) -> Tensor:
        """Bool (batch, 1, queries, keys): whether the two are of one document."""
        numbers = self.starts.cumsum(1)
        queries = numbers.shape[1]
        own_query = torch.arange(keys, device=numbers.device) - first_key
        return numbers[:, None, :, None] == numbers[:, None, None, own_query.clamp(0, queries - 1)]

    def to(self, device: torch.device) -> "Documents":
        return self._replace(starts=self.starts.to(device), bounds=self.bounds.to(device))

    def fits(self, q: Tensor) -> bool:
        """Whether `attend` can serve these queries."""
        return self.sizes is not None and len(self.starts) == len(q)

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, first_key: int | Tensor, **keywords: Any
    ) -> Tensor:
        """Dense tensors in and out. The first query stands at `first_key`."""
        batch, queries = q.shape[:2]
        key_bounds, used = self.bounds, None
        if isinstance(first_key, Tensor) or k.shape[1] != queries:
            row, column = self.bounds // queries, self.bounds % queries
            cached = torch.where(column == 0, first_key, 0)
            key_bounds = (row * k.shape[1] + column + first_key - cached).int()
            used = (self.bounds.diff() + cached[:-1]).int()
        q, k, v = q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1)
        layout = (self.bounds, key_bounds, used, self.sizes)
        if is_dynamo_compiling():
            state = torch.randint(2**62, (2,), device=q.device) if keywords["dropout"] else None
            scores = (keywords[name] for name in _SCORES)
            out = torch.ops.flashcore.documents(q, k, v, *layout, state, *scores)[0]
        else:
            out = attention(q, k, v, **_varlen(*layout), **keywords)
        return out.unflatten(0, (batch, queries))  # type: ignore[no-any-return]


def number_tokens(cu_seqlens: Tensor, batch: int, length: int) -> Tensor:
    """(batch, length): each token's document, where `cu_seqlens` runs through all the rows."""
    tokens = torch.arange(batch * length, device=cu_seqlens.device).view(batch, length)
    return torch.bucketize(tokens, cu_seqlens.long(), right=True)


def _varlen(bounds: Tensor, key_bounds: Tensor, used: Tensor | None, sizes: Any) -> dict[str, Any]:
    count, longest = sizes.tolist()
    return {
        "cu_seqlens_q": bounds[: count + 1],
        "cu_seqlens_k": key_bounds[: count + 1],
        "seqused_k": None if used is None else used[:count],
        "max_seqlen_q": longest,
        "max_seqlen_k": longest if used is None else None,
    }


# How many documents there are depends on the data, and a shape that does so would break a compiled
# graph. These operators cut `bounds` to length where the compiler does not look.

_SCORES = ("sinks", "scale", "softcap", "dropout", "deterministic", "causal", "window")
_PARAMETERS = (
    "Tensor bounds, Tensor key_bounds, Tensor? used, Tensor sizes, Tensor? dropout_state, "
    "Tensor? sinks, float? scale, float? softcap, float dropout, bool deterministic, bool causal, "
    "SymInt[] window"
)
_TENSORS = 9  # The inputs up to `sinks`.
# A replay would repeat the number of documents. PyTorch has had this tag since 2.8.
_TAGS = [torch.Tag.cudagraph_unsafe] if hasattr(torch.Tag, "cudagraph_unsafe") else []


def _keywords(arguments: tuple[Any, ...]) -> dict[str, Any]:
    scores = dict(zip(("dropout_state", *_SCORES), arguments[4:], strict=True))
    return _varlen(*arguments[:4]) | scores


def _forward(q: Tensor, k: Tensor, v: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    out, lse = attention(q, k, v, return_lse=True, **_keywords(arguments))
    return out.contiguous(), lse


def _fake_forward(q: Tensor, k: Tensor, v: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    tokens, heads, _ = q.shape
    return q.new_empty(tokens, heads, v.shape[2]), q.new_empty(heads, tokens, dtype=torch.float32)


def _fake_backward(q: Tensor, k: Tensor, v: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    dsinks = q.new_empty(q.shape[1], dtype=torch.float32)
    return q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape), dsinks


def _backward(
    q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, dout: Tensor, *arguments: Any
) -> tuple[Tensor, ...]:
    dq, dk, dv, dsinks = _fake_backward(q, k, v)
    keywords = _keywords(arguments)
    if keywords["sinks"] is not None:
        keywords["dsinks"] = dsinks
    attention_backward(q, k, v, out, lse, dout, dq=dq, dk=dk, dv=dv, **keywords)
    return dq, dk, dv, dsinks


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(*output, *inputs[:_TENSORS])
    ctx.scalars = inputs[_TENSORS:]


def _gradients(ctx: Any, dout: Tensor, dlse: Tensor) -> tuple[Any, ...]:
    out, lse, q, k, v, *layout, sinks = ctx.saved_tensors
    dq, dk, dv, dsinks = torch.ops.flashcore.documents_backward(
        q, k, v, out, lse, dout, *layout, sinks, *ctx.scalars
    )
    dsinks = None if sinks is None else dsinks
    return dq, dk, dv, *[None] * len(layout), dsinks, *[None] * len(ctx.scalars)


def _define(name: str, tensors: str, results: int, real: Any, fake: Any) -> None:
    parameters = ", ".join(f"Tensor {tensor}" for tensor in tensors.split())
    schema = f"({parameters}, {_PARAMETERS}) -> ({', '.join(['Tensor'] * results)})"
    torch.library.define(name, schema, tags=[torch.Tag.pt2_compliant_tag, *_TAGS])
    torch.library.impl(name, "default", real)
    torch.library.register_fake(name, fake)


_define("flashcore::documents", "q k v", 2, _forward, _fake_forward)
_define("flashcore::documents_backward", "q k v out lse dout", 4, _backward, _fake_backward)
torch.library.register_autograd("flashcore::documents", _gradients, setup_context=_save)
