"""The gradient of a bias, against PyTorch's autograd through unfused attention."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import flashcore
from flashcore import scaled_dot_product_attention
from oracle import assert_gradients, either_way, gradients, normal, qkv


def unfused(q, k, v, bias):
    return (q @ k.mT * q.shape[-1] ** -0.5 + bias).softmax(-1) @ v


def inputs_with(*bias_shape, leading=(2, 2), dim=32):
    return (*(normal(*leading, rows, dim) for rows in (9, 21, 21)), normal(*bias_shape))


@either_way
@pytest.mark.parametrize("shape", [(1, 2, 9, 21), (2, 1, 1, 21), (21,)])
def test_a_float_attn_mask_gets_a_gradient_of_its_own_shape(shape):
    inputs, dout = inputs_with(*shape), normal(2, 2, 9, 32)
    assert_gradients(gradients(scaled_dot_product_attention, inputs, dout), unfused, inputs, dout)


def test_an_odd_head_dim_and_a_bias_that_two_batch_dims_share():
    inputs, dout = inputs_with(1, 1, 2, 9, 21, leading=(2, 2, 2), dim=12), normal(2, 2, 2, 9, 12)
    with FlopCounterMode(display=False) as counter:
        actual = gradients(scaled_dot_product_attention, inputs, dout)
    assert_gradients(actual, unfused, inputs, dout)
    assert counter.get_total_flops() == 7 * 2 * 8 * 9 * 21 * 12


def test_only_the_bias_needs_a_gradient_and_it_is_float32():
    (*tensors, bias), dout = inputs_with(2, 9, 21), normal(2, 2, 9, 32)

    def attend(bias):
        return scaled_dot_product_attention(*tensors, bias)

    (wide,), (narrow,) = (gradients(attend, [x], dout) for x in (bias.float(), bias))
    assert wide.dtype == torch.float32
    assert torch.equal(wide.half(), narrow)


@either_way
def test_attention_backward_fills_a_strided_buffer_only_when_asked():
    inputs, bias, sinks = qkv(seq_q=5, seq_k=9), normal(1, 4, 5, 9), normal(4).float()
    out, lse = flashcore.attention(*inputs, bias=bias, sinks=sinks, return_lse=True)

    def by_hand(**keywords):
        return flashcore.attention_backward(*inputs, out, lse, -out, sinks=sinks, **keywords)

    buffer = normal(1, 4, 9, 5).mT
    assert len(by_hand(bias=bias)) == 4
    assert by_hand(bias=bias, dbias=buffer)[4] is buffer
    expected = gradients(lambda x: flashcore.attention(*inputs, bias=x, sinks=sinks), [bias], -out)
    assert torch.equal(buffer, *expected)
    with pytest.raises(ValueError, match="there is no bias"):
        by_hand(dbias=buffer)
    with pytest.raises(ValueError, match=r"dbias.* has shape"):
        by_hand(bias=bias, dbias=buffer[0])


def test_compiled_and_under_vmap():
    inputs, dout = inputs_with(1, 2, 9, 21), normal(2, 2, 9, 32)
    expected = gradients(scaled_dot_product_attention, inputs, dout)[3]
    compiled = torch.compile(scaled_dot_product_attention, fullgraph=True, backend="aot_eager")
    assert torch.equal(gradients(compiled, inputs, dout)[3], expected)

    def loss(bias, dout):
        return (scaled_dot_product_attention(*inputs[:3], bias) * dout).sum()

    each = torch.vmap(torch.func.grad(loss), (None, 0))(inputs[3], torch.stack([dout, -dout]))
    assert torch.equal(each, torch.stack([expected, -expected]))


def test_opcheck():
    inputs, options = qkv(batch=1, seq_q=3, seq_k=9), {"bias": normal(9, 3).T}
    out, lse = torch.ops.flashcore.attention(*inputs, **options)
    operator = torch.ops.flashcore.backward_with_dbias
    results = torch.library.opcheck(operator, (*inputs, out, lse, -out, None), options)
    assert set(results.values()) == {"SUCCESS"}
