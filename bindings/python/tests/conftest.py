"""The tests run on the GPU where there is one, and otherwise on CPU tensors in the simulator."""

from contextlib import ExitStack, nullcontext
from unittest import mock

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from flashcore import _hooks


@pytest.fixture(scope="session", autouse=True)
def _somewhere_to_run():
    if torch.cuda.is_available():
        yield
    else:
        torch.set_num_threads(1)
        with _hooks.simulating():
            yield


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["direct", "operator"])
def _either_way(request):
    with nullcontext() if request.param == "direct" else FlopCounterMode(display=False):
        yield


@pytest.fixture
def _the_simulator_counts_as_a_gpu():
    """Only transformers' checks for a GPU are changed. It must find the distribution by itself."""
    pytest.importorskip("transformers")
    from transformers.generation.continuous_batching import cache, initialization
    from transformers.modeling_flash_attention_utils import FLASH_ATTENTION_COMPATIBILITY_MATRIX
    from transformers.utils import import_utils

    def forget():
        import_utils.is_flash_attn_2_available.cache_clear()
        import_utils.is_flash_attn_3_available.cache_clear()

    with ExitStack() as stack:
        if not torch.cuda.is_available():
            stack.callback(forget)
            stack.enter_context(mock.patch.object(import_utils, "is_torch_cuda_available"))
            # Each release has one of the first two. Without psutil, the third finds no memory.
            for module, name, result in (
                (initialization, "ensure_decode_fast_path_is_available", None),
                (initialization, "ensure_block_table_is_available", None),
                (cache, "get_device_and_memory_breakdown", ("cpu", 2**32, 0, 0)),
            ):
                if hasattr(module, name):
                    stack.enter_context(mock.patch.object(module, name, return_value=result))
            for needs in FLASH_ATTENTION_COMPATIBILITY_MATRIX.values():
                stack.enter_context(mock.patch.dict(needs, supported_devices=[(lambda: 1, "")]))
            forget()
        yield
