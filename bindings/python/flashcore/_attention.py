"""The forward pass, with every option. Other libraries' signatures are adapters over this."""

from typing import Any, Literal

from torch import Tensor
from typing_extensions import Unpack

from . import _autograd, _dtensor, _native, _operators, _transforms
from ._devices import opened
from ._dropout import seeded
from ._fp8 import out_dtype
from ._options import Append, Options, converted
from ._routing import REFUSALS, is_watched, require_buffer, require_inputs, require_new_rows

Rotary = tuple[Tensor, Tensor, Literal["halves", "interleaved"]]


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    out: Tensor | None = None,
    return_lse: bool = False,
    append: tuple[Tensor, Tensor] | None = None,
    rotary: Rotary | None = None,
    **options: Unpack[Options],
) -> Any:
    """`softmax(scale * q @ k.T) @ v`, exactly, with memory that grows linearly.

    A score is scaled, then capped, then ALiBi and the bias are added, then the masks apply. Query
    `i` has position `p = i + seq_k - seq_q`. One that sees no key gives zeros and an LSE of -inf.
    No tensor is read on the host, so a captured call follows changes to lengths and tables.

    Args:
        q: (batch, seq_q, heads, dim), float16 or bfloat16, on a GPU. It may be float8_e4m3fn if
            `k` and `v` are.
        k: (batch, seq_k, kv_heads, dim), where `kv_heads` divides `heads`. Of the type of `q`, or
            float8_e4m3fn, which has no backward pass.
        v: (batch, seq_k, kv_heads, dim_v). For latent attention (MLA), pass `k[..., :dim_v]`.
        out: Receives the output, and is returned. It shares no memory with an input.
        return_lse: Return `(out, lse)`, with a float32 (batch, heads, seq_q) log-sum-exp.
        append: New keys and values, (batch, new, kv_heads, dim). They are written into `k` and `v`
            from row `seqused_k` on, and are attended to. For an FP8 cache, 16-bit rows are divided
            by their descale and rounded, and saturate.
        rotary: `(cos, sin, "halves" or "interleaved")`, each table (positions, rotary_dim / 2).
            Rotates `q` and the appended keys by their rows; without `causal`, a window or chunks,
            every query counts as being at row `seqused_k`.

    Keyword Args:
        scale: What each `q·k` is multiplied by; by default `dim ** -0.5`.
        causal: Keep the keys up to `p`.
        alignment: With "top_left", `p = i`, as in PyTorch. The default is "bottom_right".
        window: `(left, right)`: keep the keys from `p - left` to `p + right`. A side that is `None`
            or negative is unbounded.
        attention_chunk: Keep the keys `j` with `j // attention_chunk == p // attention_chunk`.
        softcap: A score becomes `softcap * tanh(score / softcap)`.
        heads_first: `q`, `k`, `v`, `append` and the output are (batch, heads, seq, dim).
        dropout: How likely each weight is to be dropped; below 1.
        dropout_state: int64 (2,): the seed and the offset. By default PyTorch's generator draws it.
        deterministic: Give the gradient of `q` the same bits on every run, as all else has anyway.
        alibi_slopes: float32, (heads,) or (batch, heads); key `j` loses `slope * |p - j|`.
        sinks: float32 (heads,): a logit that joins each softmax and has no value.
        mask: bool, broadcast to (batch, heads, seq_q, seq_k); keeps the keys where it is true.
        block_mask: From `make_block_mask`. It hides keys as `mask` does, and is read faster.
        tree_mask: bool, (n, n) or (batch, n, n). Where `[i, j]` is false, query `i` does not see
            the key at the position of query `j`. Other keys and queries are not affected.
        bias: float32 or the type of `q`, shaped as a mask is; added to the scores. Its gradient
            is summed over the dims of size 1, so do not expand it.
        qv: Shaped as the output: a score is `scale * (q·k + qv·v)`, with a `dim` of at most 64 and
            a default scale of `(dim + dim_v) ** -0.5`. It needs Hopper, and has no backward pass.
        key_indices: (batch, seq_q, count) or (total_q, count): up to 4,096 keys that each query
            sees, counted within its sequence. One that is out of range, such as -1, is none. It
            needs Hopper, and has no backward pass.
        cu_seqlens_q: (batch + 1,): where each sequence starts in a packed `q`, which is then
            (total_q, heads, dim). The LSE is (heads, total_q).
        cu_seqlens_k: The same for `k` and `v`.
        max_seqlen_q: The most queries in a sequence. It guides the choice of kernel. A mask or
            bias that is shorter is refused; without this, it may cut the sequences unnoticed.
        max_seqlen_k: The same for keys.
        seqused_q: (batch,): how many queries of each sequence are in use. The other rows of the
            results are zeros; in a given `out`, they may keep their values instead.
        seqused_k: (batch,): how many keys of each sequence are in use, left padding included.
        block_table: (batch, pages for each sequence). `k` and `v` are then (pages, page_size,
            kv_heads, dim), with any page size.
        cache_batch_idx: (batch,): each sequence's entry in `k` and `v`, or its row of the table.
        left_padding: (batch,): how many of each sequence's first keys to skip.
        cu_seqlens_k_new: (batch + 1,): packs `append`, which is then (total_new, kv_heads, dim).
        rotary_seqlens: (batch,): takes the place of `seqused_k` in the positions of `rotary`.
        q_descale: What the stored queries are multiplied by, as `k_descale` is for keys.
        k_descale: float32, broadcast to (batch, kv_heads): what FP8 keys are multiplied by.
        v_descale: The same for values.
        out_dtype: The type of the output if `q` is FP8: float16, or by default bfloat16.
        quantize: Round 16-bit `q`, `k` and `v` to FP8, with scales that fit each sequence and KV
            head, and multiply in FP8. It costs accuracy, needs Hopper, and has no backward pass.
        splits: Parts to split the keys into, up to 256. By default the lengths decide.
        sm_margin: How many SMs both passes leave free, as for communication; needs Hopper.
        kernel: The name of a kernel to run, and not the one that looks fastest.
        backward_kernel: The same for the backward pass.

    Returns:
        (batch, seq_q, heads, dim_v), or that and the LSE.
    """
    new_rows = None if append is None and rotary is None else _new_rows(append, rotary)
    return attend(q, k, v, options, return_lse, new_rows, out)


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    options: Options,
    return_lse: bool = False,
    append: Append | None = None,
    out: Tensor | None = None,
) -> Any:
    """`attention`, for callers that have the options in a dict already."""
    if "dropout" in options and options["dropout"] and options.get("dropout_state") is None:
        options = seeded(q, k, v, options)
    if not is_watched():
        try:
            result, lse, needs_gradient = _native.forward(
                opened, True, q, k, v, options, append, out, return_lse
            )
        except REFUSALS:
            pass
        else:
            if needs_gradient:
                return _autograd.record_attention(result, lse, return_lse, q, k, v, options)
            return (result, lse) if return_lse else result
    result, lse = _call_operator(q, k, v, options, append, out)
    return (result, lse) if return_lse else result


def _call_operator(
    q: Tensor, k: Tensor, v: Tensor, options: Options, append: Append | None, out: Tensor | None
) -> tuple[Tensor, Tensor]:
    keywords = converted(options)
    require_inputs(q, k, v, options)
    if out is not None:
        require_buffer("out", out, q, (*q.shape[:-1], v.shape[-1]), out_dtype(q, options))
    if _dtensor.is_dtensor(q):
        result, lse = _dtensor.attention(attend, (q, k, v), options, append)
    elif append is None:
        result, lse = _operators.attention(q, k, v, **keywords)
    else:
        require_new_rows(append, options)
        operator = _operators.append_and_attend
        result, lse = _transforms.call_writer(operator, q, k, v, *append, **keywords)
    return result if out is None else out.copy_(result), lse


def _new_rows(append: tuple[Tensor, Tensor] | None, rotary: Rotary | None) -> Append:
    if append is None:
        raise ValueError("rotary needs append, the new keys and values")
    if len(append) != 2:
        raise ValueError(f"append must be (k_new, v_new), but it has {len(append)} parts")
    if rotary is None:
        return Append(append[0], append[1])
    if len(rotary) != 3 or rotary[2] not in ("halves", "interleaved"):
        raise ValueError('rotary must be (cos, sin, "halves") or (cos, sin, "interleaved")')
    return Append(append[0], append[1], rotary[0], rotary[1], rotary[2] == "interleaved")
