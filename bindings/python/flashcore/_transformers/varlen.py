"""Attention on packed documents whose number a compiled graph does not know.

That number depends on the data, and a shape that did so would break the graph. So `cu_seqlens` has
room for one document a token, and an operator cuts it to length where the compiler does not look.
"""

from typing import Any

import torch
from torch import Tensor

from .. import attention, attention_backward

Layout = tuple[Tensor, Tensor, Tensor | None, Tensor | None]
"""The queries' bounds, the keys', the keys in use, and `Documents.sizes`."""

_SCORES = ("sinks", "scale", "softcap", "dropout", "deterministic", "causal", "window")
_PARAMETERS = (
    "Tensor bounds, Tensor key_bounds, Tensor? used, Tensor sizes, Tensor? dropout_state, "
    "Tensor? sinks, float? scale, float? softcap, float dropout, bool deterministic, bool causal, "
    "SymInt[] window"
)
_TENSORS = 9  # The inputs up to `sinks`.
# A replay would repeat the number of documents. PyTorch has had this tag since 2.8.
_TAGS = [torch.Tag.cudagraph_unsafe] if hasattr(torch.Tag, "cudagraph_unsafe") else []


def attend_varlen(q: Tensor, k: Tensor, v: Tensor, layout: Layout, keywords: dict[str, Any]) -> Any:
    if not torch.compiler.is_dynamo_compiling():
        return attention(q, k, v, **_varlen(*layout), **keywords)
    state = torch.randint(2**62, (2,), device=q.device) if keywords["dropout"] else None
    scores = (keywords[name] for name in _SCORES)
    return torch.ops.flashcore.documents(q, k, v, *layout, state, *scores)[0]


def _varlen(bounds: Tensor, key_bounds: Tensor, used: Tensor | None, sizes: Any) -> dict[str, Any]:
    count, longest = sizes.tolist()
    return {
        "cu_seqlens_q": bounds[: count + 1],
        "cu_seqlens_k": key_bounds[: count + 1],
        "seqused_k": None if used is None else used[:count],
        "max_seqlen_q": longest,
        "max_seqlen_k": longest if used is None else None,
    }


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
