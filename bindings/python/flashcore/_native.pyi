from collections.abc import Sequence

from torch import Tensor

from ._options import Append, Options

__version__: str

class LayoutError(ValueError): ...

def has_aligned_rows(tensor: Tensor) -> bool: ...

class Device:
    @staticmethod
    def gpu(index: int) -> Device: ...
    @staticmethod
    def simulator(arch: str) -> Device: ...
    def with_arch(self, arch: str) -> Device: ...
    def with_kernels(self, folder: str) -> Device: ...
    def with_tuning(self, table: str) -> Device: ...
    def with_kernel(self, name: str | None) -> Device: ...
    def with_log(self, names: list[str]) -> Device: ...
    def kernel_names(self) -> list[str]: ...
    def forward(
        self,
        stream: int,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor,
        lse: Tensor | None,
        options: Options,
        append: Append | None,
    ) -> None: ...
    def plain_forward(
        self,
        stream: int,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        scale: float | None,
        causal: bool,
        like_pytorch: bool,
        may_group_heads: bool,
    ) -> Tensor | None: ...
    def backward(
        self,
        stream: int,
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
        gradients: Sequence[Tensor],
        dsinks: Tensor | None,
        options: Options,
    ) -> None: ...
    def merge(
        self, stream: int, outs: Sequence[Tensor], lses: Sequence[Tensor], out: Tensor, lse: Tensor
    ) -> None: ...
