"""The vLLM plug-in. vLLM calls `register` in each of its processes, by the entry point."""

from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend


def register() -> None:
    """Offers FlashCore as the back end CUSTOM, unless another plug-in has taken that.

    A name of our own would not survive pickling: a spawned process reads its configuration before
    it loads plug-ins.
    """
    if not AttentionBackendEnum.CUSTOM.is_overridden():
        register_backend(AttentionBackendEnum.CUSTOM, f"{__name__}.backend.FlashCoreBackend")
