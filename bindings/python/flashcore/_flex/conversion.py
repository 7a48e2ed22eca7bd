"""From FlexAttention's `BlockMask` to FlashCore's, or to a tensor."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active, _is_tracing, _len_torch_dispatch_stack
from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.nn.attention import flex_attention as flex
from torch.nn.functional import pad
from torch.utils._python_dispatch import _disable_current_modes

from .._listing import EMPTY_TILE, FULL_TILE, TILE, of_tiles, unexpanded
from .._options import BlockMask
from .._routing import is_capturing
from . import blocks
from .blocks import Shape
from .recording import MaskMod, Recording

TILES_AT_ONCE = 1024
"""An int64 for each of their scores takes 128 MiB."""


def is_transformed() -> bool:
    """Under these, the tensors of a conversion would be wrappers or constants of a trace."""
    return (
        _are_functorch_transforms_active()
        or torch.compiler.is_compiling()
        or _is_tracing()
        or (_len_torch_dispatch_stack() > 0 and get_proxy_mode() is not None)
    )


@contextmanager
def unobserved() -> Iterator[None]:
    """A checkpoint expects the same operations in both its runs, but only the first converts."""
    with (
        torch.no_grad(),
        _disable_current_modes() if _len_torch_dispatch_stack() else nullcontext(),
    ):
        yield


@torch.compiler.disable  # type: ignore[untyped-decorator]
def snapshot(mask: flex.BlockMask, batch: int | None, heads: int | None) -> BlockMask | Tensor:
    """A bool tensor, under a transform or a trace."""
    blocks.require_flex_mask("a mask that is no tensor", mask)
    if is_capturing(mask.kv_indices):
        raise NotImplementedError(
            "make_block_mask waits for the GPU to convert PyTorch's BlockMask: call it before the "
            "CUDA graph is captured"
        )
    device, (own_batch, own_heads, _) = mask.kv_indices.device, blocks.listed_shape(mask)
    with unobserved():
        recording = Recording(mask.mask_mod, device)
    for name, given, own, is_read in (
        ("batch", batch, own_batch, recording.reads_batch),
        ("heads", heads, own_heads, recording.reads_head),
    ):
        if is_read and own == 1 and given is None:
            raise ValueError(
                f"the BlockMask broadcasts over the {name}, but its mask_mod reads that index: "
                f"give make_block_mask the size, as {name}="
            )
    planes = own_batch if batch is None else batch, own_heads if heads is None else heads
    shape = (*planes, *mask.seq_lengths)
    blocks.require_fit(mask, shape, device)
    if is_transformed():
        return dense(mask, shape)
    with unobserved():
        return converted(mask, shape, recording)


def converted(mask: flex.BlockMask, shape: Shape, recording: Recording) -> BlockMask:
    """Evaluates `mask_mod` on the partial tiles alone, a few at a time. Waits for the device."""
    batch, heads, seq_q, seq_k = shape
    # The mask may be used for training later.
    with torch.inference_mode(False), torch.no_grad():
        kinds = blocks.kinds_of_blocks(mask, seq_k)
        blocks.require_sound_lists(mask, kinds)
        sizes = batch if recording.reads_batch else -1, heads if recording.reads_head else -1
        is_seen, is_masked = (
            _in_tiles(flags, mask.BLOCK_SIZE, shape).expand(*sizes, -1, -1)
            for flags in (kinds != blocks.EMPTY, kinds != blocks.FULL)
        )
        kinds = kinds.expand(*sizes, -1, -1)
        places = (is_seen & is_masked).nonzero()
        tiles = torch.where(is_seen, FULL_TILE, EMPTY_TILE).int()
        tiles[places.unbind(1)] = torch.arange(len(places), dtype=torch.int32, device=tiles.device)
        bits = tiles.new_empty(len(places), TILE, TILE // 32)
        for start in range(0, len(places), TILES_AT_ONCE):
            some = slice(start, start + TILES_AT_ONCE)
            bits[some] = _packed(_evaluated(mask, kinds, places[some], shape))
        return of_tiles(tiles, bits, seq_q, seq_k)


def dense(mask: flex.BlockMask, shape: Shape) -> Tensor:
    """Evaluates `mask_mod` on every score. Nothing is read on the host."""
    device, (block_q, block_k) = mask.kv_indices.device, mask.BLOCK_SIZE
    batch, heads, queries, keys = (torch.arange(size, device=device) for size in shape)
    kinds = blocks.kinds_of_blocks(mask, shape[3])[:, :, queries // block_q][..., keys // block_k]
    over_heads = torch.vmap(_over_scores(mask.mask_mod), (None, 0, None, None))
    with TransformGetItemToIndex():
        by_mask_mod = torch.vmap(over_heads, (0, None, None, None))(batch, heads, queries, keys)
    return blocks.visible(kinds, unexpanded(by_mask_mod, dims=2))


def _in_tiles(flags: Tensor, block_size: tuple[int, int], shape: Shape) -> Tensor:
    """For each tile, whether any block that overlaps it has its flag set."""
    for dim, block in zip((3, 2), block_size[::-1], strict=True):
        if block == TILE:
            flags = flags.narrow(dim, 0, -(-shape[dim] // TILE))
            continue
        starts = torch.arange(0, shape[dim], TILE, device=flags.device)
        first, last = starts // block, ((starts + TILE).clamp(max=shape[dim]) - 1) // block
        before = pad(flags.movedim(dim, -1).cumsum(-1, dtype=torch.int32), (1, 0))
        flags = (before[..., last + 1] > before[..., first]).movedim(-1, dim)
    return flags


def _evaluated(mask: flex.BlockMask, kinds: Tensor, places: Tensor, shape: Shape) -> Tensor:
    """Bool (tiles, TILE, TILE). Beyond the lengths, it repeats the last query or key."""
    batch, head, row, column = places.unbind(1)
    within = torch.arange(TILE, device=places.device)
    queries = (row[:, None] * TILE + within).clamp(max=shape[2] - 1)
    keys = (column[:, None] * TILE + within).clamp(max=shape[3] - 1)
    rows, columns = queries // mask.BLOCK_SIZE[0], keys // mask.BLOCK_SIZE[1]
    kinds = kinds[batch[:, None, None], head[:, None, None], rows[:, :, None], columns[:, None]]
    with TransformGetItemToIndex():
        by_mask_mod = torch.vmap(_over_scores(mask.mask_mod))(batch, head, queries, keys)
    return blocks.visible(kinds, by_mask_mod)


def _over_scores(mask_mod: MaskMod) -> MaskMod:
    """A `mask_mod` is written for one score; this takes a vector of queries and one of keys."""
    return torch.vmap(torch.vmap(mask_mod, (None, None, None, 0)), (None, None, 0, None))


def _packed(visible: Tensor) -> Tensor:
    """A bit for each bool. The product gathers the low bits of eight bytes in its top byte."""
    eights = visible.contiguous().view(torch.int64)
    return (eights * 0x0102_0408_1020_4080 >> 56).to(torch.uint8).view(torch.int32)
