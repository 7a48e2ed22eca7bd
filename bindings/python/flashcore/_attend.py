"""The one way from the public signatures to a launch: directly, or through an operator.

PyTorch's dispatcher costs more than a small launch, so it is used only when something watches.
"""

from torch import Tensor, is_grad_enabled, randint
from torch._C import _is_tracing, _len_torch_dispatch_stack
from torch.compiler import is_dynamo_compiling

from . import _launch, _operators
from ._devices import device_and_stream
from ._options import Append, Options


def attend_plainly(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None,
    causal: bool,
    like_pytorch: bool,
    may_group_heads: bool,
) -> Tensor | None:
    """A short cut for a dense batch with no other options. `None` means that it needs `attend`."""
    if _is_watched(q, k, v):
        return None
    device, stream = device_and_stream(q)
    return device.plain_forward(stream, q, k, v, scale, causal, like_pytorch, may_group_heads)


def attend(
    q: Tensor, k: Tensor, v: Tensor, options: Options, append: Append | None = None
) -> Tensor:
    """The output alone, which spares a direct launch the LSE."""
    if options.dropout_p:
        options = _seeded(options, q)
    if _is_watched(q, k, v) or _needs_gradient(options, append):
        return _call_operator(q, k, v, options, append)[0]
    return _launch.forward(q, k, v, None, options, append)


def attend_with_lse(
    q: Tensor, k: Tensor, v: Tensor, options: Options, append: Append | None = None
) -> tuple[Tensor, Tensor]:
    if options.dropout_p:
        options = _seeded(options, q)
    if _is_watched(q, k, v) or _needs_gradient(options, append):
        return _call_operator(q, k, v, options, append)
    lse = _launch.empty_lse(q, options)
    return _launch.forward(q, k, v, lse, options, append), lse


def require_rank(name: str, tensor: Tensor, rank: int, layout: str) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, not {type(tensor).__name__}")
    if tensor.ndim != rank:
        raise ValueError(f"{name} must be {layout}, but its shape is {tuple(tensor.shape)}")


def _seeded(options: Options, q: Tensor) -> Options:
    """Draws dropout's seed on the device, by an ordinary random operation. PyTorch then sees to it
    that a graph's replay draws anew, and that a checkpoint's second pass draws the same."""
    return options._replace(dropout_state=randint(2**62, (2,), device=q.device))


def _is_watched(q: Tensor, k: Tensor, v: Tensor) -> bool:
    """Whether a compiler, a tracer, a tensor subclass or autograd needs to see the call."""
    if is_dynamo_compiling() or _len_torch_dispatch_stack() or _is_tracing():
        return True
    if not (type(q) is type(k) is type(v) is Tensor):
        return True
    return is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad)


def _needs_gradient(options: Options, append: Append | None) -> bool:
    if append is None and options.bias is options.sinks is options.alibi_slopes is None:
        return False
    return is_grad_enabled() and _any_requires_grad(*options, *(append or ()))


def _any_requires_grad(*values: object) -> bool:
    return any(isinstance(value, Tensor) and value.requires_grad for value in values)


def _call_operator(
    q: Tensor, k: Tensor, v: Tensor, options: Options, append: Append | None
) -> tuple[Tensor, Tensor]:
    if append is None:
        out, lse = _operators.forward(q, k, v, *options)
    elif is_grad_enabled() and _any_requires_grad(q, k, v, *options, *append):
        raise NotImplementedError("appending to a cache has no backward pass: use torch.no_grad()")
    else:
        out, lse = _operators.append_and_forward(q, k, v, *options, *append)
    return out, lse
