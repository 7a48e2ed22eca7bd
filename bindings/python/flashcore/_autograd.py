"""The gradients of the operators. A call that autograd records always goes through one of them."""

from typing import Any, NoReturn

import torch
from torch import Tensor

from ._options import Options

# The inputs of the forward operator, in its order.
_INPUTS = ("q", "k", "v", *Options._fields)

_WITHOUT_GRADIENT = {
    "bias": "attn_mask (or a model's position bias) needs a gradient, which FlashCore does not "
    "compute: detach it, or use PyTorch's scaled_dot_product_attention",
    "alibi_slopes": "alibi_slopes needs a gradient, which FlashCore does not compute: detach it",
}


def save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    """`inputs` are Q, K, V and the fields of `Options`; `output` is the output and the LSE."""
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*output, *(x if isinstance(x, Tensor) else None for x in inputs))
    ctx.scalars = [None if isinstance(x, Tensor) else x for x in inputs]


def backward(ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> tuple[Tensor | None, ...]:
    for name, refusal in _WITHOUT_GRADIENT.items():
        if ctx.needs_input_grad[_INPUTS.index(name)]:
            raise NotImplementedError(refusal)
    gradients: dict[str, Tensor] = {}
    if dout is not None:
        out, lse, *tensors = ctx.saved_tensors
        q, k, v, *fields = (
            s if t is None else t for t, s in zip(tensors, ctx.scalars, strict=True)
        )
        computed = torch.ops.flashcore.backward.default(q, k, v, out, lse, dout, *fields)
        gradients.update(zip(("q", "k", "v", "sinks"), computed, strict=True))
    wanted = zip(_INPUTS, ctx.needs_input_grad, strict=False)
    return tuple(gradients.get(name) if is_wanted else None for name, is_wanted in wanted)


def second_backward(ctx: Any, *gradients: Tensor) -> NoReturn:
    raise NotImplementedError("FlashCore computes no gradients of its gradients")


def merge_backward(ctx: Any, dout: Tensor, dlse: Tensor) -> NoReturn:
    raise NotImplementedError("merge_attention_states has no backward pass")
