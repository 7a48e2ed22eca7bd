"""Every derivative is whole or refused: through the LSE, under transforms, and when recomputed."""

import math
from functools import partial

import pytest
import torch
from torch.autograd import forward_ad

from flashcore import attention, attention_backward, flash_attn_func, merge_attention_states
from oracle import DEVICE, assert_gradients, gradients, integers, normal, qkv, unfused

same = partial(torch.testing.assert_close, atol=0, rtol=0)


def joined_by_hand(outs, lses):
    share = (lses[0] - lses[1]).sigmoid().mT[..., None]
    return (share * outs[0] + (1 - share) * outs[1]).half(), None


def parts(q, k, v, count):
    chunks = zip(k.tensor_split(count, 1), v.tensor_split(count, 1), strict=True)
    return zip(*(attention(q, *kv, return_lse=True) for kv in chunks), strict=True)


@pytest.mark.parametrize(
    ("join", "count"),
    [(joined_by_hand, 2), (merge_attention_states, 2), (merge_attention_states, 9)],
)
def test_joined_parts_have_the_gradients_of_the_whole(join, count):
    inputs, dout = qkv(batch=1, heads=2), normal(1, 19, 2, 64)
    actual = gradients(lambda *x: join(*parts(*x, count))[0], inputs, dout)
    assert_gradients(actual, lambda *x: unfused(*x)[0], inputs, dout)


@pytest.mark.parametrize("merged", [False, True])
def test_a_loss_of_the_lse_alone(merged):
    (q, k, v), dlse = qkv(), normal(2, 4, 19)

    def lse(q, k):
        if merged:
            return merge_attention_states(*parts(q, k, v, 2))[1]
        return flash_attn_func(q, k, v, return_attn_probs=True)[1]

    actual = gradients(lse, (q, k), dlse.float())
    assert_gradients(actual, lambda q, k: unfused(q, k, k)[1], (q, k), dlse)


def test_the_lse_of_sinks():
    (q, k, v), sinks, dlse = qkv(), normal(4).float() + 3, normal(2, 4, 19).float()
    out, lse = attention(q, k, v, sinks=sinks, return_lse=True)
    *_, dsinks = attention_backward(q, k, v, out, lse, 0 * out, dlse=dlse, sinks=sinks)
    expected = (dlse * (sinks[:, None] - lse).exp()).sum((0, 2))
    torch.testing.assert_close(dsinks, expected, atol=1e-4, rtol=1e-4)


def test_rows_that_see_no_key_pass_on_no_gradient():
    inputs, dout = qkv(seq_k=11), normal(2, 19, 4, 64)

    def merged(q, k, v):
        out, lse = attention(q, k, v, causal=True, return_lse=True)
        nothing = torch.full_like(out, math.nan), torch.full_like(lse, -math.inf)
        out, merged_lse = merge_attention_states([nothing[0], out], [nothing[1], lse])
        # The gradient of `logaddexp` is NaN where both are -inf.
        return out + 0 * torch.logaddexp(lse, merged_lse).exp().mT[..., None].half()

    expected = gradients(partial(attention, causal=True), inputs, dout)
    same(gradients(merged, inputs, dout), expected)


def test_merging_shares_a_gradient_out_however_low_the_scores():
    outs, lses, dout = (
        normal(2, 3, 2, 8),
        torch.full((2, 2, 3), -1e9, device=DEVICE),
        normal(3, 2, 8),
    )
    (douts,) = gradients(lambda outs: merge_attention_states(outs, lses)[0], [outs], dout)
    same(douts, dout.expand_as(outs) / 2)


def loss(q, k, v, **options):
    out, lse = attention(q, k, v, return_lse=True, **options)
    merged, _ = merge_attention_states([out, 2 * out], [lse, 2 * lse])
    return merged.float().square().sum()


def by_autograd(function, *inputs):
    return gradients(function, inputs, None)


@pytest.mark.parametrize(
    "wrap", [lambda f: f, torch.func.functionalize, partial(torch.compile, backend="aot_eager")]
)
def test_func_grad(wrap):
    inputs = qkv(batch=1, seq_q=5)
    same(wrap(torch.func.grad(loss, (0, 1, 2)))(*inputs), by_autograd(loss, *inputs))


def test_func_vjp_outlives_its_transform():
    inputs, dout = qkv(batch=1), normal(1, 19, 4, 64)
    same(torch.func.vjp(attention, *inputs)[1](dout), gradients(attention, inputs, dout))


@pytest.mark.parametrize("masked", [False, True])
def test_vmap_and_gradients_on_either_side_of_it(masked):
    queries, (_, k, v) = normal(2, 3, 5, 4, 64), qkv()
    masks = normal(3, 5, 37) > -1

    def one(q, k, mask):
        return loss(q, k, v, mask=mask if masked else None)

    def looped(queries, k):
        return torch.stack([one(q, k, m) for q, m in zip(queries.unbind(1), masks, strict=True)])

    close = partial(torch.testing.assert_close, atol=4e-3, rtol=4e-3)
    mapped = partial(torch.vmap(one, (1, None, 0)))
    close(mapped(queries, k, masks), looped(queries, k))
    dq, dk = by_autograd(lambda *x: looped(*x).sum(), queries, k)
    close(torch.func.grad(lambda q: mapped(q, k, masks).sum())(queries), dq)
    each_dq, each_dk = torch.vmap(torch.func.grad(one, (0, 1)), (1, None, 0))(queries, k, masks)
    close(each_dq.transpose(0, 1), dq)
    close(each_dk.sum(0), dk, atol=2e-2)


@pytest.mark.parametrize("randomness", ["same", "different"])
def test_dropout_under_vmap_follows_its_randomness(randomness):
    q, k, v = qkv(batch=1)
    mapped = torch.vmap(lambda q: attention(q, k, v, dropout=0.5), randomness=randomness)
    assert torch.equal(*mapped(torch.stack([q, q]))) == (randomness == "same")


@pytest.mark.parametrize("transform", [torch.vmap, torch.func.functionalize])
def test_appending_under_a_transform(transform):
    inputs = (*qkv(batch=1, seq_q=1), normal(1, 1, 2, 64))
    shaped = [t[None].clone() if transform is torch.vmap else t.clone() for t in inputs]

    def step(q, k, v, new):
        return attention(q, k, v, append=(new, -new), seqused_k=integers([3]))

    actual, expected = transform(step)(*shaped), step(*inputs)
    same([t.flatten() for t in (actual, *shaped)], [t.flatten() for t in (expected, *inputs)])


@pytest.mark.parametrize("dual", ["v", "bias", "new", "scale", "part", "dout"])
def test_forward_mode_is_refused(dual):
    q, k, v = qkv(seq_k=19, kv_heads=4)
    out, lse = attention(q, k, v, return_lse=True)
    call = {
        "v": lambda x: x + attention(q, k, x),
        "bias": lambda x: attention(q, k, v, bias=x[0, :, 0, :19]),
        "new": lambda x: attention(q, k, v, append=(x, x), seqused_k=integers([0, 0])),
        "scale": lambda x: attention(q, k, v, scale=x[0, 0, 0, 0]),
        "part": lambda x: merge_attention_states([x], [lse]),
        "dout": lambda x: attention_backward(q, k, v, out, lse, x),
    }[dual]
    with forward_ad.dual_level():
        same(attention(q, k, v), out)
        with pytest.raises(NotImplementedError, match="forward mode"):
            call(forward_ad.make_dual(v.clone(), torch.ones_like(v)))
    with pytest.raises(NotImplementedError, match="forward mode"):
        torch.func.jvp(call, (v.clone(),), (torch.ones_like(v),))


def test_what_would_be_a_partial_derivative_is_refused():
    q, k, v = qkv(batch=1, seq_q=1)
    scale = torch.tensor(0.1, requires_grad=True)
    with pytest.raises(NotImplementedError, match="scale needs a gradient"):
        attention(q, k, v, scale=scale)
    new = normal(1, 1, 2, 64).requires_grad_()
    with pytest.raises(NotImplementedError, match="appending"):
        attention(q, k, v, append=(new, new), seqused_k=integers([3]))
    with pytest.raises(NotImplementedError, match="gradients of its gradients"):
        torch.func.grad(lambda q: torch.func.grad(loss)(q, k, v).sum())(q)
    results = attention(q, k, v, return_lse=True)
    dq, *_ = attention_backward(q, k, v, *results, q.clone().requires_grad_())
    with pytest.raises(NotImplementedError, match="gradients of its gradients"):
        dq.sum().backward()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    ("backend", "budget"),
    [("aot_eager", 0.5), ("aot_eager", 0.0), ("inductor", 0.5), ("inductor", 0.0)],
)
def test_dropout_keeps_its_mask_when_the_compiler_recomputes(backend, budget):
    """With one-hot values, the output is the weights; with a one-hot `dout`, so is dV."""
    torch.compiler.reset()
    one_hot = torch.eye(32, device=DEVICE).half()[None, :, None]
    q, values = torch.zeros_like(one_hot), [one_hot.clone().requires_grad_() for _ in range(2)]

    def twice(*values):
        return [attention(q, q, v, dropout=0.5).mT for v in values]

    with torch._functorch.config.patch(activation_memory_budget=budget):
        outs = torch.compile(twice, fullgraph=True, backend=backend)(*values)
        dvs = torch.autograd.grad(outs, values, [one_hot.mT] * 2)
    for out, dv in zip(outs, dvs, strict=True):
        assert torch.equal(out[0, :, :, 0] > 0, dv[0, :, 0].T > 0)
    assert not torch.equal(*outs)
