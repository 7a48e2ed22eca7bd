import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from flashcore import scaled_dot_product_attention
from oracle import DEVICE, assert_within_bound, normal


def pytorch(q, k, v, attn_mask, dtype, **options):
    if attn_mask is not None:
        attn_mask = attn_mask.cpu()
        if attn_mask.is_floating_point() and dtype == torch.float64:
            attn_mask = attn_mask.double()
    with sdpa_kernel(SDPBackend.MATH):
        inputs = (t.to("cpu", dtype) for t in (q, k, v))
        return torch.nn.functional.scaled_dot_product_attention(*inputs, attn_mask, **options)


def assert_as_pytorch(out, q, k, v, attn_mask=None, **options):
    exact, rounded = (pytorch(q, k, v, attn_mask, t, **options) for t in (torch.float64, q.dtype))
    assert_within_bound(out, exact, rounded)


def check(*arguments, **options):
    out = scaled_dot_product_attention(*arguments, **options)
    assert_as_pytorch(out, *arguments, **options)
    return out


def inputs(q=(2, 2), k=(2, 2), v=None):
    return normal(*q, 9, 64), normal(*k, 21, 64), normal(*(k if v is None else v), 21, 64)


@pytest.mark.parametrize("options", [{}, {"is_causal": True}, {"scale": 0.05}], ids=str)
def test_options(options):
    check(*inputs(), **options)


@pytest.mark.parametrize(
    "leading",
    [
        ((), ()),
        ((3,), (3,)),
        ((2, 2, 2), (2, 2, 2)),
        ((2, 3), (1, 3)),
        ((2, 3), (2, 1)),
        ((2, 1), (2, 3)),
        ((2, 3), ()),
        ((3,), (2, 1, 3)),
        ((2, 3), (2, 1), (1, 3)),
        ((0, 2, 2), (0, 2, 2)),
    ],
    ids=str,
)
def test_leading_dims_broadcast(leading):
    check(*inputs(*leading))


@pytest.mark.parametrize(
    "leading", [((2, 6), (2, 2)), ((6,), (3,)), ((1, 6), (1, 2), (1, 3))], ids=str
)
def test_grouped_queries(leading):
    check(*inputs(*leading), enable_gqa=True)


@pytest.mark.parametrize("shape", [(9, 21), (2, 1, 1, 21), (2, 9, 21), (2, 2, 9, 1)], ids=str)
@pytest.mark.parametrize("dtype", [torch.bool, torch.float16, torch.float32])
def test_masks_broadcast(shape, dtype):
    noise = normal(*shape, dtype=torch.float32)
    check(*inputs(), noise > -0.5 if dtype == torch.bool else noise.to(dtype))


@pytest.mark.parametrize(
    ("leading", "mask"), [((), ()), ((3,), (3,)), ((2, 2, 1), ()), ((2, 2, 1), (2, 1, 1))], ids=str
)
def test_masks_follow_leading_dims(leading, mask):
    check(*inputs(leading, leading), normal(*mask, 21, 9).mT)


def test_a_mask_applies_together_with_causality():
    q, k, v = inputs()
    mask = normal(9, 21) > -0.5
    out = scaled_dot_product_attention(q, k, v, mask, is_causal=True)
    assert_as_pytorch(out, q, k, v, mask.tril())


def test_a_row_that_is_masked_whole_is_zero():
    mask = torch.ones(9, 21, dtype=torch.bool, device=DEVICE)
    mask[4] = False
    assert (check(*inputs(), mask)[:, :, 4] == 0).all()


def test_a_bias_row_of_the_most_negative_float_gives_the_mean_of_v():
    bias = normal(9, 21, dtype=torch.float32)
    bias[4] = torch.finfo(torch.float32).min
    q, k, v = inputs()
    torch.testing.assert_close(check(q, k, v, bias)[:, :, 4], v.mean(2), atol=1e-3, rtol=0)


def test_causal_bias_objects():
    from torch.nn.attention.bias import causal_lower_right, causal_upper_left

    q, k, v = inputs()
    everything = torch.ones(9, 21, dtype=torch.bool)
    for bias, diagonal in [(causal_upper_left(9, 21), 0), (causal_lower_right(9, 21), 12)]:
        out = scaled_dot_product_attention(q, k, v, bias)
        assert_as_pytorch(out, q, k, v, everything.tril(diagonal))


def test_the_output_is_laid_out_as_the_query():
    q, k, v = inputs()
    assert check(q, k, v).is_contiguous()
    q = normal(2, 9, 2, 64).transpose(1, 2)
    assert check(q, k, v).transpose(1, 2).is_contiguous()


def test_autocast():
    q, k, v = (t.bfloat16() for t in inputs())
    with torch.autocast(DEVICE, torch.bfloat16):
        out = scaled_dot_product_attention(q.float(), k.float(), v)
    assert_as_pytorch(out, q, k, v)
