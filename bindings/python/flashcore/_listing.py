"""The launches that list a mask's tiles, and so make a block mask."""

from collections.abc import Sequence

import torch
from torch import Tensor

from . import _native
from ._devices import opened
from ._options import BlockMask

TILE = 128
EMPTY_TILE, FULL_TILE = -1, -2

# Upper bounds, in int32: the bits of a partial tile with its place in the lists, and the padding.
_TILE_WORDS, _OTHER_WORDS = 1040, 1024


def of_dense(mask: Tensor) -> BlockMask:
    """Waits for the device. Neither the batch nor the heads of `mask` are expanded."""
    return in_storage(_compact(mask, None), mask.shape)


def of_tiles(tiles: Tensor, bits: Tensor, seq_q: int, seq_k: int) -> BlockMask:
    """Waits for the device. A tile is empty, full, or an index into the (n, TILE, 4) `bits`."""
    storage = _compact(bits, (tiles.contiguous(), (seq_q, seq_k)))
    return in_storage(storage, (*tiles.shape[:2], seq_q, seq_k))


def in_storage(storage: Tensor, shape: Sequence[int]) -> BlockMask:
    return BlockMask(storage, storage.new_empty((*shape, 0)))


def empty_storage(mask: Tensor) -> Tensor:
    """Room for the case that every tile is partial, which takes no look at the mask."""
    return mask.new_empty(_most_words(mask), dtype=torch.int32)


def storage(mask: Tensor) -> Tensor:
    if unexpanded(mask, dims=2).shape != mask.shape:
        mask = mask.contiguous()
    return _native.list_mask(opened, mask, None, None, _most_words(mask))


def unexpanded(tensor: Tensor, dims: int) -> Tensor:
    """Without the repetitions that `expand` has made in its first `dims` dims."""
    for dim in range(dims):
        if tensor.stride(dim) == 0 and tensor.shape[dim] > 1:
            tensor = tensor.narrow(dim, 0, 1)
    return tensor


def _most_words(mask: Tensor) -> int:
    batch, heads, seq_q, seq_k = mask.shape
    rows, columns = seq_q // TILE + 1, seq_k // TILE + 1
    return torch.sym_max(batch * heads, 1) * rows * columns * _TILE_WORDS + _OTHER_WORDS  # type: ignore[no-any-return]


def _compact(source: Tensor, tiles: tuple[Tensor, tuple[int, int]] | None) -> Tensor:
    """A first launch only counts the partial tiles, in the first word."""
    partial_tiles = int(_native.list_mask(opened, source, tiles, 0, 0)[0])
    return _native.list_mask(opened, source, tiles, partial_tiles, 0)
