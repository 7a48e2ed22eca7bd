"""The gradients of the operators. A call that autograd records always goes through one of them."""

from typing import Any, NoReturn

from torch import Tensor


def save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    """`inputs` are Q, K, V and the fields of `Options`; `output` is the output and the LSE."""
    ctx.mark_non_differentiable(output[1])


def backward(ctx: Any, dout: Tensor, dlse: Tensor | None) -> NoReturn:
    raise NotImplementedError(
        "FlashCore has no backward pass: train with PyTorch's scaled_dot_product_attention"
    )


def merge_backward(ctx: Any, dout: Tensor, dlse: Tensor) -> NoReturn:
    raise NotImplementedError("merge_attention_states has no backward pass")
