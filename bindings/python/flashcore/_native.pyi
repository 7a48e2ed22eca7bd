from collections.abc import Mapping, Sequence

from torch import Tensor

from ._options import Append, Options

__version__: str

class LayoutError(ValueError): ...

def option_names() -> list[str]: ...
def public_name(option: str) -> str: ...
def needs_no_broadcast(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool, /) -> bool: ...
def has_aligned_rows(tensor: Tensor) -> bool: ...

class Device:
    @staticmethod
    def gpu(index: int) -> Device: ...
    @staticmethod
    def simulator(arch: str) -> Device: ...
    def with_arch(self, arch: str) -> Device: ...
    def with_kernels(self, folder: str) -> Device: ...
    def with_tuning(self, table: str) -> Device: ...
    def forcing(self, kernel: str | None, backward_kernel: str | None) -> Device: ...
    def with_log(self, names: list[str]) -> Device: ...
    def kernel_names(self) -> list[str]: ...
    def backward_kernel_names(self) -> list[str]: ...
    def all_kernel_names(self) -> list[str]: ...
    def load(self, name: str) -> None: ...

def forward(
    devices: Mapping[int, Device],
    is_direct: bool,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    keywords: Options,
    append: Append | None,
    out: Tensor | None,
    return_lse: bool,
    /,
) -> tuple[Tensor, Tensor | None, bool]: ...
def backward(
    devices: Mapping[int, Device],
    is_direct: bool,
    inputs: tuple[Tensor, ...],
    dlse: Tensor | None,
    keywords: Options,
    buffers: Sequence[Tensor | None],
    bias_gradient: bool,
    /,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor | None]: ...
def list_mask(
    devices: Mapping[int, Device],
    source: Tensor,
    tiles: tuple[Tensor, tuple[int, int]] | None,
    partial_tiles: int | None,
    least_words: int,
) -> Tensor: ...
def merge(
    devices: Mapping[int, Device],
    outs: Sequence[Tensor],
    lses: Sequence[Tensor],
    out: Tensor,
    lse: Tensor,
) -> None: ...
def write_cache(
    devices: Mapping[int, Device],
    is_direct: bool,
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slots: Tensor,
    descales: tuple[Tensor | None, Tensor | None],
    /,
) -> None: ...
