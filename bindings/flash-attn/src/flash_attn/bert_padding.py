"""Converts between padded batches, (batch, seq, ...), and varlen batches, (total, ...)."""

import torch
from torch import Tensor


def index_first_axis(input: Tensor, indices: Tensor) -> Tensor:
    """The rows of `input` that `indices` name."""
    return input.index_select(0, indices)


def index_first_axis_residual(input: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    """Those rows, and all of `input`."""
    return index_first_axis(input, indices), input


def index_put_first_axis(values: Tensor, indices: Tensor, first_axis_dim: int) -> Tensor:
    """`first_axis_dim` rows of zeros, but for `values` in the rows that `indices` name."""
    return values.new_zeros((first_axis_dim, *values.shape[1:])).index_put_((indices,), values)


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """Packs the tokens that a mask keeps. It waits for the GPU, to count them.

    Args:
        hidden_states: (batch, seq, ...).
        attention_mask: (batch, seq): 1 or true for each token in use.
        unused_mask: The same for other tokens, which get a row but do not count as used.

    Returns:
        The packed tokens, their indices in `batch * seq`, `cu_seqlens`, `max_seqlen` and `seqused`.
    """
    used = attention_mask.bool()
    kept = used if unused_mask is None else used | unused_mask.bool()
    return *_pack(hidden_states, kept, kept.sum(-1)), used.sum(-1, dtype=torch.int32)


def unpad_input_for_concatenated_sequences(
    hidden_states: Tensor, attention_mask_in_length: Tensor
) -> tuple[Tensor, Tensor, Tensor, int]:
    """`unpad_input` for rows that each hold several sequences, and then padding.

    Each row of `attention_mask_in_length`, (batch, seq), lists their lengths, and then zeros.
    """
    lengths = attention_mask_in_length
    kept = torch.arange(lengths.shape[-1], device=lengths.device) < lengths.sum(-1, keepdim=True)
    return _pack(hidden_states, kept, lengths[lengths != 0])


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    """Undoes `unpad_input`, with zeros as padding."""
    rows = index_put_first_axis(hidden_states, indices, batch * seqlen)
    return rows.view(batch, seqlen, *rows.shape[1:])


def _pack(padded: Tensor, kept: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor, Tensor, int]:
    indices = kept.flatten().nonzero().flatten()
    from_zero = torch.nn.functional.pad(lengths, (1, 0))
    packed = index_first_axis(padded.flatten(0, 1), indices)
    return packed, indices, from_zero.cumsum(0, dtype=torch.int32), int(from_zero.max())
