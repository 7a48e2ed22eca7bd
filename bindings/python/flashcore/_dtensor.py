"""The local functions on `DTensor`s that are sharded over the batch or the heads.

Each rank makes an ordinary call on its shards. `torch.distributed.tensor` is slow to import, so
only a call that has been given a `DTensor` does it.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._fp8 import DESCALES
from ._options import PUBLIC_NAMES, Append, Options


class Axes(NamedTuple):
    """Where a tensor has these, if it does. They count from the end, as in broadcasting."""

    batch: int | None = None
    heads: int | None = None


LSE = Axes(-3, -2)
OF_OPTIONS = {
    "dropout_state": Axes(),
    "alibi_slopes": Axes(-2, -1),
    "sinks": Axes(heads=-1),
    "mask": Axes(-4, -3),
    "bias": Axes(-4, -3),
    "seqused_q": Axes(-1),
    "seqused_k": Axes(-1),
    "rotary_seqlens": Axes(-1),
    "left_padding": Axes(-1),
    "key_indices": Axes(-3),
}
"""Any other tensor is the same for every head, and cannot be cut along the batch."""


def is_dtensor(x: object) -> bool:
    return isinstance(x, Tensor) and hasattr(x, "placements")


def with_heads_for(ranks: int, kv: Tensor, axis: int) -> Tensor:
    """Keys or values, with each head repeated until the ranks divide their number."""
    copies = ranks // math.gcd(ranks, kv.shape[axis])
    if copies == 1:
        return kv
    axis %= kv.ndim
    shape = (*kv.shape[: axis + 1], copies, *kv.shape[axis + 1 :])
    return kv.unsqueeze(axis + 1).expand(shape).flatten(axis, axis + 1)


def attention(
    attend: Callable[..., Any], inputs: Sequence[Any], options: Options, append: Append | None
) -> tuple[Tensor, Tensor]:
    q, k, v = inputs
    sharding = Sharding("q", q, options)
    if append is not None:
        sharding.require_alike(k=k, v=v)
        rows = (sharding.local(x, sharding.rows) for x in append[:2])
        tables = (sharding.local(x, Axes()) for x in append[2:4])
        append = Append._make((*rows, *tables, append.rotary_interleaved))
    local = sharding.local(q, sharding.rows), sharding.local_kv("k", k), sharding.local_kv("v", v)
    out, lse = attend(*local, sharding.local_options(options), True, append)
    return sharding.whole(out, sharding.rows), sharding.whole(lse, LSE)


def gradients(
    differentiate: Callable[..., Any],
    inputs: Sequence[Any],
    dlse: Tensor | None,
    options: Options,
    bias_gradient: bool,
) -> tuple[Any, ...]:
    q, k, v, out, lse, dout = inputs
    sharding = Sharding("q", q, options)
    sharding.require_alike(k=k, v=v)
    *local, dout = (sharding.local(x, sharding.rows) for x in (q, k, v, out, dout))
    lse, dlse = (sharding.local(x, LSE) for x in (lse, dlse))
    *dqkv, dsinks, dbias = differentiate(
        (*local, lse, dout), dlse, sharding.local_options(options), bias_gradient=bias_gradient
    )
    if dbias is not None:
        dbias = sharding.whole(dbias, _cut_of(options.get("bias"), OF_OPTIONS["bias"]))
    dsinks = None if dsinks is None else sharding.whole(dsinks, OF_OPTIONS["sinks"])
    return *(sharding.whole(x, sharding.rows) for x in dqkv), dsinks, dbias


def merged(
    merge: Callable[..., Any], outs: Sequence[Tensor], lses: Sequence[Tensor]
) -> tuple[Tensor, Tensor]:
    sharding = Sharding("outs", outs[0], {})
    out, lse = merge(
        [sharding.local(x, sharding.rows) for x in outs], [sharding.local(x, LSE) for x in lses]
    )
    return sharding.whole(out, sharding.rows), sharding.whole(lse, LSE)


def _cut_of(x: Any, axes: Axes) -> Axes:
    """Those of `axes` along which `x` is not broadcast."""
    return Axes(*(at if at and -at <= x.ndim and x.shape[at] != 1 else None for at in axes))


class Sharding:
    """How the queries are cut, which decides how everything else must be."""

    def __init__(self, name: str, q: Any, options: Options) -> None:
        from torch.distributed.tensor import Shard

        self.mesh, self.placements = q.device_mesh, q.placements
        self.rows = Axes(-4 if q.ndim == 4 else None, -3 if options.get("heads_first") else -2)
        # For each dim of the mesh, the field of `Axes` that it cuts.
        self.cuts: list[str | None] = []
        self.ways = dict.fromkeys(Axes._fields, 1)
        names = {axis: field for field, axis in self.rows._asdict().items()}
        for dim, placement in enumerate(q.placements):
            cut = names.get(placement.dim % q.ndim - q.ndim) if type(placement) is Shard else None
            if cut is not None:
                self.ways[cut] *= self.mesh.size(dim)
            elif not placement.is_replicate():
                raise NotImplementedError(
                    f"{name} is placed as {q.placements}: shard it over the batch or the heads, "
                    "or use flashcore.distributed for a sharded sequence"
                )
            self.cuts.append(cut)
        for axis, cut in names.items():
            if axis is not None:
                self._require_even(name, q.shape[axis], cut)

    def require_alike(self, **tensors: Any) -> None:
        for name, x in tensors.items():
            if not is_dtensor(x) or x.placements != self.placements:
                raise ValueError(f"{name} must be a DTensor placed as q is, {self.placements}")
            self._require_even(name, x.shape[self.rows.heads], "heads")

    def local(self, x: Any, axes: Axes) -> Any:
        """This rank's part of `x`. A plain tensor is taken to be the same on every rank."""
        from torch.distributed.tensor import DTensor, Partial, Replicate

        if not isinstance(x, Tensor):
            return x
        whole: Any = x if is_dtensor(x) else DTensor.from_local(x, self.mesh, run_check=False)
        if whole.device_mesh != self.mesh:
            raise ValueError(f"the tensors are on two meshes, {self.mesh} and {whole.device_mesh}")
        cut = _cut_of(x, axes)
        placed = whole.redistribute(self.mesh, self._placed(cut, x.ndim, Replicate()))
        return placed.to_local(grad_placements=self._placed(cut, x.ndim, Partial()))

    def local_kv(self, name: str, x: Any) -> Any:
        if not is_dtensor(x):
            raise TypeError(f"q is a DTensor, so {name} must be one too")
        assert self.rows.heads is not None
        if any(placement.is_shard(x.ndim + self.rows.heads) for placement in x.placements):
            self._require_even(name, x.shape[self.rows.heads], "heads")
        return self.local(with_heads_for(self.ways["heads"], x, self.rows.heads), self.rows)

    def local_options(self, options: Options) -> Any:
        local: dict[str, Any] = {}
        axes = OF_OPTIONS | {"qv": self.rows}
        for name, value in options.items():
            if name in (*DESCALES, "block_mask") and value is not None:
                raise NotImplementedError(f"{name} cannot go with a DTensor: pass local shards")
            if isinstance(value, Tensor) and name not in axes and self.ways["batch"] > 1:
                raise NotImplementedError(f"{PUBLIC_NAMES[name]} cannot go with a sharded batch")
            local[name] = self.local(value, axes.get(name, Axes()))
        if local.get("dropout_state") is not None:
            # Every shard counts its heads and sequences from 0, so one seed would repeat a mask.
            state, number = local["dropout_state"], 0
            for dim, cut in enumerate(self.cuts):
                if cut is not None:
                    number = number * self.mesh.size(dim) + self.mesh.get_local_rank(dim)
            local["dropout_state"] = torch.cat([state[:1] + number, state[1:]])
        return local

    def whole(self, x: Tensor, axes: Axes) -> Tensor:
        """The `DTensor` whose shard is `x`. Over a cut that `x` lacks, it is one term of a sum."""
        from torch.distributed.tensor import DTensor, Partial

        placements = self._placed(axes, x.ndim, Partial())
        return DTensor.from_local(x, self.mesh, placements, run_check=False)

    def _placed(self, axes: Axes, ndim: int, otherwise: Any) -> list[Any]:
        from torch.distributed.tensor import Replicate, Shard

        def placement(axis: int | None) -> Any:
            return otherwise if axis is None else Shard(ndim + axis)

        return [Replicate() if cut is None else placement(getattr(axes, cut)) for cut in self.cuts]

    def _require_even(self, name: str, size: int, cut: str) -> None:
        if size % self.ways[cut]:
            raise ValueError(f"{self.ways[cut]} ranks do not divide the {cut} of {name}, {size}")
