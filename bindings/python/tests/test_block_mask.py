"""`make_block_mask`, and `block_mask` as an option of `attention`."""

import pytest
import torch

import flashcore
from flashcore import _hooks
from oracle import (
    DEVICE,
    assert_attention,
    assert_gradients,
    either_way,
    gradients,
    integers,
    needs_gpu,
    normal,
    qkv,
    unfused,
)

SEQ_Q, SEQ_K = 140, 270


def inputs(batch=1):
    return qkv(batch, SEQ_Q, SEQ_K, heads=2, kv_heads=1)


def sparse(*leading):
    """Full, partial and empty tiles, a ragged edge, and a query that sees nothing."""
    mask = torch.rand(*leading, SEQ_Q, SEQ_K, device=DEVICE) < 0.5
    mask[..., :128, :128], mask[..., :128, 128:256], mask[..., 130, :] = True, False, False
    return mask


@either_way
def test_both_passes_with_other_options():
    tensors, mask, padding = inputs(), sparse(2), torch.arange(SEQ_K, device=DEVICE) % 7 > 0
    options = {"block_mask": flashcore.make_block_mask(mask), "mask": padding, "causal": True}
    dout = normal(*tensors[0].shape)
    with _hooks.recording_kernels() as kernels:
        actual = gradients(lambda *x: flashcore.attention(*x, **options), tensors, dout)
    assert [name.count("listed") for name in kernels] == [1, 1]
    exact = lambda *x: unfused(*x, causal=True, visible=mask & padding)[0]  # noqa: E731
    assert_gradients(actual, exact, tensors, dout)


def test_a_backward_pass_by_hand_and_a_mask_that_is_a_snapshot():
    tensors, mask = inputs(batch=2), sparse(2, 1)
    edited = mask.clone()
    block_mask = flashcore.make_block_mask(edited.expand(2, 2, -1, -1))
    edited.fill_(True)
    assert block_mask.shape == (2, 1, SEQ_Q, SEQ_K)
    out, lse = flashcore.attention(*tensors, block_mask=block_mask, return_lse=True)
    assert_attention(out, *tensors, lse, visible=mask)
    dout = normal(*out.shape)
    actual = flashcore.attention_backward(*tensors, out, lse, dout, block_mask=block_mask)
    assert_gradients(actual, lambda *x: unfused(*x, visible=mask)[0], tensors, dout)


def test_memory_follows_the_partial_tiles():
    causal = torch.ones(1024, 1024, dtype=torch.bool, device=DEVICE).tril()
    storage, _ = flashcore.make_block_mask(causal)
    assert 8 * 2048 <= storage.untyped_storage().nbytes() <= 9 * 4096


@pytest.mark.parametrize("is_built_inside", [False, True])
def test_compiled_whole_and_on_another_mask(is_built_inside):
    tensors, dout = inputs(), normal(1, SEQ_Q, 2, 64)

    @torch.compile(fullgraph=True, backend="inductor" if DEVICE == "cuda" else "aot_eager")
    def attend(q, k, v, mask):
        block_mask = flashcore.make_block_mask(mask) if is_built_inside else mask
        return flashcore.attention(q, k, v, block_mask=block_mask)

    for mask in (sparse(), ~sparse()):
        given = mask if is_built_inside else flashcore.make_block_mask(mask)
        actual = gradients(lambda *x, given=given: attend(*x, given), tensors, dout)
        assert_gradients(actual, lambda *x, m=mask: unfused(*x, visible=m)[0], tensors, dout)


def test_under_vmap():
    (q, k, v), mask = inputs(batch=2), sparse()
    block_mask = flashcore.make_block_mask(mask)
    attend = torch.vmap(lambda *x: flashcore.attention(*x, block_mask=block_mask))
    assert_attention(attend(q[:, None], k[:, None], v[:, None])[:, 0], q, k, v, visible=mask)
    with pytest.raises(NotImplementedError, match="cannot be mapped over masks"):
        torch.vmap(flashcore.make_block_mask)(sparse(2))


@needs_gpu
def test_a_graph_that_builds_its_mask_follows_the_tensor():
    tensors, mask = inputs(), sparse()

    def step():
        return flashcore.attention(*tensors, block_mask=flashcore.make_block_mask(mask))

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = step()
    for _ in range(2):
        mask.logical_not_()
        graph.replay()
        assert_attention(out, *tensors, visible=mask)


@pytest.mark.parametrize(("shape", "side"), [((1, 20), "q"), ((20, 1), "k"), ((14, 20), "q")])
def test_a_mask_that_would_cut_packed_sequences_is_refused(shape, side):
    x, starts = normal(30, 1, 16), integers([0, 10, 30])
    block_mask = flashcore.make_block_mask(torch.ones(shape, dtype=torch.bool, device=DEVICE))
    with pytest.raises(ValueError, match=f"30 are packed into 2 sequences.*max_seqlen_{side}"):
        flashcore.attention(
            x, x, x, cu_seqlens_q=starts, cu_seqlens_k=starts, block_mask=block_mask
        )


def test_packed_sequences_count_from_their_start_and_may_leave_rows_unused():
    x, starts, mask = normal(90, 1, 16), integers([0, 10, 30]), sparse()[-20:, -20:]
    packing = {"cu_seqlens_q": starts, "cu_seqlens_k": starts, "max_seqlen_q": 20}
    block_mask = flashcore.make_block_mask(mask)
    out = flashcore.attention(x, x, x, block_mask=block_mask, max_seqlen_k=20, **packing)
    assert_attention(out[None, 10:30], *[x[None, 10:30]] * 3, visible=mask)


@either_way
def test_refusals():
    tensors, mask = inputs(), sparse()
    for wrong in (mask, (mask, mask), "causal"):
        with pytest.raises(TypeError, match="block_mask must come from make_block_mask"):
            flashcore.attention(*tensors, block_mask=wrong)
    for misfit in (mask[1:], mask[:, 1:], sparse(3), sparse(2, 1)):
        with pytest.raises(ValueError, match="block_mask"):
            flashcore.attention(*tensors, block_mask=flashcore.make_block_mask(misfit))
    with pytest.raises(TypeError, match=r"\.bool\(\)"):
        flashcore.make_block_mask(mask.int())
    with pytest.raises(ValueError, match="seq_q, seq_k"):
        flashcore.make_block_mask(mask[0])
    with pytest.raises(TypeError, match="from make_block_mask already"):
        flashcore.make_block_mask(flashcore.make_block_mask(mask))
    with pytest.raises(TypeError, match="not list"):
        flashcore.make_block_mask([[True]])
