"""The backward pass, for autograd and for callers who run it themselves."""

from torch import Tensor
from typing_extensions import Unpack

from . import _dtensor, _native, _operators
from ._devices import opened
from ._fp8 import out_dtype
from ._launch import NO_BUFFERS, BackwardInputs, Buffers
from ._options import Options, converted, require_tensor
from ._routing import REFUSALS, is_watched, require_buffer, require_inputs


def attention_backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    dout: Tensor,
    *,
    dlse: Tensor | None = None,
    dq: Tensor | None = None,
    dk: Tensor | None = None,
    dv: Tensor | None = None,
    dsinks: Tensor | None = None,
    dbias: Tensor | None = None,
    **options: Unpack[Options],
) -> tuple[Tensor, ...]:
    """The gradients of `attention`, from its output and its LSE, without autograd.

    Given the output and the LSE over all the keys, and only some of `k` and `v`, it gives those
    keys' gradients and their share of `dq`, as ring attention needs.

    Args:
        q: As in the forward pass, like `k`, `v` and the other keywords. Those of caches, chunks
            and trees are refused.
        out: What `attention` returned.
        lse: The LSE that it returned.
        dout: The gradient of `out`, with any strides.
        dlse: The float32 gradient of `lse`, if the loss depends on it.
        dq: Is overwritten with the gradient of `q`, and returned; likewise `dk`, `dv` and `dsinks`.
            They share no memory with an input.
        dbias: Asks for the gradient of `bias`, and is overwritten with it. It has the shape and
            the type of `bias`.

    Returns:
        `(dq, dk, dv)`, then `dsinks` if there are sinks, then `dbias` if it is given.
    """
    if options.get("dropout") and options.get("dropout_state") is None:
        raise ValueError("dropout needs the dropout_state that the forward pass was given")
    if dsinks is not None and options.get("sinks") is None:
        raise ValueError("dsinks is given, but there are no sinks")
    if dbias is not None and options.get("bias") is None:
        raise ValueError("dbias is given, but there is no bias")
    inputs, buffers = (q, k, v, out, lse, dout), (dq, dk, dv, dsinks, dbias)
    gradients = differentiate(inputs, dlse, options, buffers, dbias is not None)
    return tuple(gradient for gradient in gradients if gradient is not None)


def differentiate(
    inputs: BackwardInputs,
    dlse: Tensor | None,
    options: Options,
    buffers: Buffers = NO_BUFFERS,
    bias_gradient: bool = False,
) -> tuple[Tensor | None, ...]:
    """The gradients of Q, K, V, the sinks and, with `bias_gradient`, the bias."""
    if not is_watched():
        try:
            return _native.backward(opened, True, inputs, dlse, options, buffers, bias_gradient)
        except REFUSALS:
            pass
    keywords = converted(options)
    q, k, v, out, lse, dout = inputs
    require_inputs(q, k, v, options)
    require_buffer("out", out, q, (*q.shape[:-1], v.shape[-1]), out_dtype(q, options))
    require_buffer("dout", dout, out, out.shape)
    require_tensor("lse", lse)
    if dlse is not None:
        require_buffer("dlse", dlse, lse, lse.shape)
    models = (q, k, v, keywords.get("sinks"), keywords.get("bias") if bias_gradient else None)
    for name, buffer, model in zip(
        ("dq", "dk", "dv", "dsinks", "dbias"), buffers, models, strict=True
    ):
        if buffer is not None and model is not None:
            require_buffer(name, buffer, model, model.shape)
    if _dtensor.is_dtensor(q):
        gradients = _dtensor.gradients(differentiate, inputs, dlse, options, bias_gradient)
    elif bias_gradient:
        gradients = _operators.backward_with_dbias(*inputs, dlse, **keywords)
    else:
        gradients = (*_operators.attention_backward(*inputs, dlse, **keywords), None)
    return tuple(
        None if model is None else gradient if buffer is None else buffer.copy_(gradient)
        for gradient, buffer, model in zip(gradients, buffers, models, strict=True)
    )
