"""Checks a call on every rank, and hands it to a method."""

from itertools import pairwise
from typing import Any, cast

import torch
from torch import Tensor
from typing_extensions import Unpack

from .._attention import attend
from .._devices import is_hopper
from .._dtensor import is_dtensor
from .._fp8 import refuse_fp8
from .._options import Options, converted, without_gradient
from .._routing import DENSE, HEADS_FIRST, PACKED, require_rank
from ._group import Group, Ranks
from ._layout import Method, require_share
from ._ring import Ring, ring_attention
from ._schedule import UNBOUNDED, Schedule
from ._ulysses import ulysses

TRANSFER_SMS = 4

# The ring hands these to its blocks.
PASSED_ON = (
    "scale",
    "softcap",
    "deterministic",
    "splits",
    "kernel",
    "backward_kernel",
    "sm_margin",
)
DOCUMENTS = ("cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k")
IN_RING = (*PASSED_ON, *DOCUMENTS, "causal", "alignment", "window", "heads_first", "sinks")
SUPPORTED = {"ring": IN_RING, "ulysses": (*IN_RING, "alibi_slopes")}


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    group: Group = None,
    method: Method = "ring",
    return_lse: bool = False,
    **options: Unpack[Options],
) -> Any:
    """This rank's share of `flashcore.attention` over the whole sequence.

    Every rank of the group makes the call, and its backward pass, with the same shapes and options.
    If the ranks differ, or one's arguments are wrong, all of them raise.

    Args:
        q: This rank's share, as `shard` makes it for the same method; likewise `k` and `v`.
        group: The ranks that share the sequence; by default all.
        method: "ring" passes K and V around. "ulysses" trades tokens for heads, so the number of
            ranks must divide the number of query heads.
        return_lse: Return `(out, lse)`, both for this rank's queries.
        options: Those of `flashcore.attention`, for the whole sequence, which is also what
            `cu_seqlens_q` counts in. Dropout, `mask`, `bias` and those of KV caches are refused,
            and so is ALiBi in the ring. The ranks' gradients of `sinks` sum to the whole.
            On Hopper, the ring's `sm_margin` is 4 unless given.
    """
    run = torch.compiler.disable(_run) if torch.compiler.is_compiling() else _run
    return run(q, k, v, Ranks(group), method, return_lse, options)


def _run(
    q: Tensor, k: Tensor, v: Tensor, ranks: Ranks, method: Method, return_lse: bool, given: Options
) -> Any:
    with ranks.agreeing() as facts:
        options = _normalised(given)
        heads_first = options.pop("heads_first", False)
        is_packed = "cu_seqlens_q" in options and getattr(q, "ndim", None) == len(PACKED)
        layout = HEADS_FIRST if heads_first else PACKED if is_packed else DENSE
        facts.update({"the function": "attention", "method": method, "layout": layout})
        facts.update(_described({"q": q, "k": k, "v": v}, options), return_lse=bool(return_lse))
        q, k, v = (_dense(*named, layout) for named in (("q", q), ("k", k), ("v", v)))
        _validate(q, k, v, ranks.count, method, options)
    if method == "ring" and q.numel() and k.numel():
        ring = plan_ring(ranks, q, k, options)
        out, lse = ring_attention(ring, q, k, v, options.get("sinks"))
    elif method == "ring":
        out, lse = attend(q, k, v, _without(DOCUMENTS, options), return_lse=True)
    else:
        out, lse = ulysses(ranks, q, k, v, options, return_lse)
    out = out.transpose(1, 2) if heads_first else out.squeeze(0) if is_packed else out
    return (out, lse.squeeze(0) if is_packed else lse) if return_lse else out


def plan_ring(ranks: Ranks, q: Tensor, k: Tensor, options: Options) -> Ring:
    left, right = _reach(options)
    starts = options.get("cu_seqlens_q")
    bounds = None if starts is None else tuple(starts.tolist())
    schedule = Schedule(ranks.count, q.shape[1], k.shape[1], left, right, bounds)
    passed_on = {name: value for name, value in options.items() if name in PASSED_ON}
    margin = passed_on.pop("sm_margin", TRANSFER_SMS if _runs_on_hopper(q, options) else 0)
    return Ring(ranks, schedule.steps(ranks.own), cast(Options, passed_on), cast(int, margin))


def _runs_on_hopper(q: Tensor, options: Options) -> bool:
    """Only those kernels stay on their SMs. The others' CTAs make way for a transfer by ending."""
    named = [name for name in (options.get("kernel"), options.get("backward_kernel")) if name]
    return is_hopper(q.get_device()) and all(name.startswith("hopper") for name in named)


def _normalised(given: Options) -> Options:
    """The options that have an effect, so that two spellings of one call agree."""
    options = converted(given)
    if "forward_kernel" in options:
        options["kernel"] = options.pop("forward_kernel")
    if "window" in options:
        options["window"] = tuple(max(side, UNBOUNDED) for side in options["window"])
    idle = {"window": (UNBOUNDED, UNBOUNDED), "alignment": "bottom_right", "dropout": 0}
    idle |= {"causal": False, "heads_first": False}
    return _without([name for name in idle if options.get(name) == idle[name]], options)


def _without(names: Any, options: Any) -> Options:
    return cast(Options, {name: value for name, value in options.items() if name not in names})


def _reach(options: Options) -> tuple[int, int]:
    left, right = cast(tuple[int, int], options.get("window", (UNBOUNDED, UNBOUNDED)))
    return left, 0 if options.get("causal") else right


def _described(inputs: dict[str, Tensor], options: Options) -> dict[str, object]:
    facts: dict[str, object] = {}
    for name, value in (inputs | dict(options)).items():
        if is_dtensor(value):
            raise TypeError(f"{name} is a DTensor; pass this rank's share, {name}.to_local()")
        if isinstance(value, Tensor):
            facts[name] = (value.dtype, tuple(value.shape)) if name in inputs else value.tolist()
            facts[f"{name}.requires_grad"] = value.requires_grad and torch.is_grad_enabled()
        else:
            facts[name] = value
    return facts


def _dense(name: str, x: Tensor, layout: tuple[str, ...]) -> Tensor:
    require_rank(name, x, layout)
    return x.transpose(1, 2) if layout == HEADS_FIRST else x[None] if layout == PACKED else x


def _validate(
    q: Tensor, k: Tensor, v: Tensor, ranks: int, method: Method, options: Options
) -> None:
    """Refuses now, on every rank, what a kernel's call would refuse later on some."""
    for name, x in (("q", q), ("k", k)):
        require_share(name, x.shape[1], method, ranks)
    refuse_fp8(f'method "{method}" does not support FP8', q=q, k=k, v=v)
    for name in options:
        if name not in SUPPORTED[method]:
            raise NotImplementedError(f'method "{method}" does not support {name}')
    if k.shape[:2] != v.shape[:2]:
        raise ValueError(
            f"k's batch and tokens are {tuple(k.shape[:2])}, but v's are {tuple(v.shape[:2])}"
        )
    slopes = options.get("alibi_slopes")
    if slopes is not None and slopes.requires_grad and torch.is_grad_enabled():
        raise NotImplementedError(without_gradient("alibi_slopes"))
    if any(name in options for name in DOCUMENTS):
        _validate_documents(q, k, ranks, options)
    with torch.no_grad():
        _attend_to_nothing(q, k, v, options)
    if method == "ulysses" and q.shape[2] % ranks:
        raise ValueError(
            f'"ulysses" cannot deal {q.shape[2]} query heads to {ranks} ranks: use "ring"'
        )
    if method == "ring" and q.shape[1] != k.shape[1] and _reach(options) != (UNBOUNDED, UNBOUNDED):
        raise NotImplementedError(
            f'under a causal mask or a window, "ring" needs as many queries as keys, not '
            f'{q.shape[1]} and {k.shape[1]}: use "ulysses"'
        )


def _attend_to_nothing(q: Tensor, k: Tensor, v: Tensor, options: Options) -> None:
    """A call without tokens makes the library's own checks, and launches no kernel."""
    starts = options.get("cu_seqlens_q")
    if starts is None:
        attend(q[:, :0], k[:, :0], v[:, :0], options)
    else:
        empty = torch.zeros_like(starts)
        attend(
            q[0, :0], k[0, :0], v[0, :0], {**options, "cu_seqlens_q": empty, "cu_seqlens_k": empty}
        )


def _validate_documents(q: Tensor, k: Tensor, ranks: int, options: Options) -> None:
    of_q, of_k = options.get("cu_seqlens_q"), options.get("cu_seqlens_k")
    if of_q is None or of_k is None or of_q.ndim != 1 or of_q.tolist() != of_k.tolist():
        raise ValueError("packed documents need cu_seqlens_q and cu_seqlens_k, two equal vectors")
    if of_q.device != q.device or of_k.device != q.device:
        raise ValueError(f"cu_seqlens_q and cu_seqlens_k must be on {q.device}, where q is")
    if q.shape[0] != 1 or q.shape[:2] != k.shape[:2]:
        raise ValueError("packed documents need a batch of 1, with as many queries as keys")
    starts, tokens = of_q.tolist(), q.shape[1] * ranks
    if starts[:1] != [0] or starts[-1] != tokens or any(a > b for a, b in pairwise(starts)):
        raise ValueError(
            f"cu_seqlens_q must rise from 0 to {tokens}, the tokens of all the ranks; "
            "make any padding a document of its own"
        )
