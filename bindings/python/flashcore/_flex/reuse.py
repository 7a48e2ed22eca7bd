"""Converts a `BlockMask` once, and uses the result for as long as it is right.

PyTorch calls `mask_mod` on every launch, so it follows any change to what that reads. Here each
call compares the operations of `mask_mod`, and the bytes of its tensors and of the lists, with
those that were converted. Version counters would miss `.data`, inference mode and custom kernels.
"""

from collections.abc import Callable
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch.nn.attention import flex_attention as flex

from .._attention import attend
from .._listing import TILE, unexpanded
from .._options import Options
from .._routing import is_capturing, is_watched
from . import blocks, conversion
from .blocks import Shape
from .recording import Recording

Inputs = tuple[Tensor, Tensor, Tensor]
Results = tuple[Tensor, Tensor]

_CHANGED_SINCE_CAPTURE = (
    "flashcore.flex_attention: the block_mask, or a tensor that its mask_mod reads, has changed "
    "since this CUDA graph was captured"
)

# A PyTorch that cannot tell may have hooks.
_saved_tensor_hooks = getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", bool)


class _Converted:
    @conversion.unobserved()
    def __init__(self, mask: flex.BlockMask, shape: Shape) -> None:
        device = mask.kv_indices.device
        self._recording = Recording(mask.mask_mod, device)
        self._form = _form(mask)
        self._on_host, self._on_gpu = _bytes(mask, self._recording.captured)
        self.block_mask = conversion.converted(mask, shape, self._recording)
        if device.type == "cuda":
            # The next call may come on another stream.
            torch.cuda.current_stream(device).synchronize()

    def is_current(self, mask: flex.BlockMask) -> Tensor | bool:
        """A tensor, if only the GPU can tell."""
        captured = self._recording.captured_by(mask.mask_mod)
        if captured is None or _form(mask) != self._form:
            return False
        on_host, on_gpu = _bytes(mask, captured)
        if on_host is not None and self._on_host is not None and not on_host.equal(self._on_host):
            return False
        return on_gpu is None or self._on_gpu is None or on_gpu.eq(self._on_gpu).all()


_conversions = WeakKeyDictionary[flex.BlockMask, dict[Shape, _Converted]]()
# A CUDA graph may be replayed after its conversion has been replaced.
_in_graphs = WeakKeyDictionary[flex.BlockMask, set[_Converted]]()


def attend_through(mask: flex.BlockMask, inputs: Inputs, options: Options) -> Results:
    blocks.require_flex_mask("block_mask", mask)
    query, key, _ = inputs
    shape = query.shape[0], query.shape[1], query.shape[2], key.shape[2]
    blocks.require_fit(mask, shape, query.device)
    if 0 in shape:
        return _attend(inputs, options)
    if torch.compiler.is_dynamo_compiling():
        can_wait = shape[2] > TILE and _may_break_the_graph()
    elif is_capturing(query):
        return _attend_in_graph(mask, shape, inputs, options)
    else:
        has_values = type(query) is Tensor or isinstance(query, torch.nn.Parameter)
        can_wait = has_values and not (query.is_meta or conversion.is_transformed())
    if can_wait:
        return _attend_eagerly(mask, shape, inputs, options)  # type: ignore[no-any-return]
    return _attend(inputs, options | {"mask": conversion.dense(mask, shape)})


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _attend_eagerly(
    mask: flex.BlockMask, shape: Shape, inputs: Inputs, options: Options
) -> Results:
    """The launch goes ahead of the comparison's answer, so that the GPU has work meanwhile."""
    conversions = _conversions.setdefault(mask, {})
    known, must_be_sure = conversions.get(shape), _may_be_checkpointed()
    with conversion.unobserved():
        is_current = known is not None and known.is_current(mask)
        is_current = bool(is_current) if must_be_sure else is_current
    if known is not None and is_current is not False:
        answer = _on_its_way(is_current)
        results = _attend(inputs, options | {"block_mask": known.block_mask})
        if answer():
            return results
    known = conversions[shape] = _Converted(mask, shape)
    return _attend(inputs, options | {"block_mask": known.block_mask})


def _attend_in_graph(
    mask: flex.BlockMask, shape: Shape, inputs: Inputs, options: Options
) -> Results:
    """A graph cannot convert anew. So a decode step, whose mask moves on, evaluates all of it."""
    known = _conversions.get(mask, {}).get(shape) if shape[2] > TILE else None
    if known is None or not isinstance(is_current := known.is_current(mask), Tensor):
        return _attend(inputs, options | {"mask": conversion.dense(mask, shape)})
    torch._assert_async(is_current, _CHANGED_SINCE_CAPTURE)
    _in_graphs.setdefault(mask, set()).add(known)
    return _attend(inputs, options | {"block_mask": known.block_mask})


def _attend(inputs: Inputs, options: Options) -> Results:
    results: Results = attend(*inputs, options, True)
    return results


def _on_its_way(flag: Tensor | bool) -> Callable[[], bool]:
    """Starts copying a flag to the host. The function waits for that, and not for later work."""
    if not isinstance(flag, Tensor):
        return lambda: flag
    copy = flag.to("cpu", non_blocking=True)
    copied = torch.cuda.current_stream(flag.device).record_event()

    def wait() -> bool:
        copied.synchronize()
        return bool(copy)

    return wait


def _tensors_of(mask: flex.BlockMask) -> list[Tensor]:
    return [tensor for _, *tensors in blocks.lists(mask) for tensor in tensors]


def _form(mask: flex.BlockMask) -> object:
    return tuple(mask.BLOCK_SIZE), [(x.shape, x.stride(), x.dtype) for x in _tensors_of(mask)]


def _bytes(mask: flex.BlockMask, captured: list[Tensor]) -> tuple[Tensor | None, Tensor | None]:
    """Copies of the elements that decide the mask: those on the host, and those on the GPU."""
    on_host: list[Tensor] = []
    on_gpu: list[Tensor] = []
    for tensor in (*_tensors_of(mask), *captured):
        if not tensor.is_contiguous():
            tensor = unexpanded(tensor, tensor.ndim).contiguous()
        elements = tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)
        (on_gpu if tensor.is_cuda else on_host).append(elements)
    return _joined(on_host), _joined(on_gpu)


def _joined(parts: list[Tensor]) -> Tensor | None:
    """In the widest words that hold them, which are the quickest to compare."""
    if not parts:
        return None
    joined = torch.cat(parts)
    words = (word for word in (torch.int64, torch.int32) if len(joined) % word.itemsize == 0)
    return joined.view(next(words, torch.uint8))


def _may_be_checkpointed() -> bool:
    """A checkpoint notes each launch, and its second run would lack one that was made in vain."""
    return bool(is_watched() or _saved_tensor_hooks(True))


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _may_break_the_graph() -> bool:
    return not InstructionTranslator.current_tx().one_graph
