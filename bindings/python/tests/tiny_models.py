"""Small models in fp16, and the same weights in float32 with transformers' eager attention."""

import contextlib
import copy
from unittest import mock

import pytest
import torch

import flashcore
from flashcore import _hooks
from oracle import DEVICE, integers

transformers = pytest.importorskip("transformers")

SIZES = {
    "vocab_size": 64,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "initializer_range": 0.2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
DECODER = SIZES | {"num_key_value_heads": 1, "head_dim": 32}
ONE_EXPERT = {
    "num_local_experts": 1,
    "num_experts_per_tok": 1,
    "experts_implementation": "batched_mm",
}
CONFIGS = {
    "llama": DECODER,
    "mistral": DECODER | {"sliding_window": 8},
    "gemma2": DECODER | {"sliding_window": 4, "attn_logit_softcapping": 1.0},
    "gpt_oss": DECODER | {"sliding_window": 4} | ONE_EXPERT,
    "gpt2": SIZES,
    "bert": SIZES,
    "t5": {
        "vocab_size": 64,
        "d_model": 64,
        "d_kv": 32,
        "d_ff": 64,
        "num_layers": 1,
        "num_heads": 2,
    },
    "swin": {
        "image_size": 8,
        "patch_size": 1,
        "window_size": 4,
        "embed_dim": 64,
        "depths": [2],
        "num_heads": [2],
        "initializer_range": 0.2,
    },
}


def models(kind, auto=transformers.AutoModelForCausalLM, **changes):
    """In float32 and fp16 with eager attention, and in fp16 with ours."""
    flashcore.register_transformers()
    config = transformers.AutoConfig.for_model(kind, **CONFIGS.get(kind, {}) | changes)

    def build(implementation):
        from_config = getattr(auto, "from_config", None) or auto._from_config
        model = from_config(copy.deepcopy(config), attn_implementation=implementation)
        return model.to(DEVICE).half().eval()

    rounded, ours = build("eager"), build("rust_attention")
    ours.load_state_dict(rounded.state_dict())
    return copy.deepcopy(rounded).float(), rounded, ours


def assert_as_eager(run, exact, rounded, ours):
    with torch.no_grad(), _hooks.recording_kernels() as kernels:
        expected = run(exact)
        bound = 3 * (run(rounded) - expected).abs().max()
        assert (run(ours) - expected).abs().max() <= bound
    assert kernels


def batch(padding):
    tokens = torch.randint(2, 64, (2, 11), device=DEVICE)
    kept = torch.arange(11, device=DEVICE) >= integers([[0], [padding]])
    return {"input_ids": tokens * kept, "attention_mask": kept.long()}, kept


@contextlib.contextmanager
def recording_calls():
    """Gives a list, to which each call of `flashcore.attention` adds the keywords that it set."""
    flashcore.register_transformers()
    calls = []

    def record(q, k, v, **keywords):
        calls.append({name: value for name, value in keywords.items() if value is not None})
        return flashcore.attention(q, k, v, **keywords)

    with (
        mock.patch("flashcore._transformers.layer.attention", record),
        mock.patch("flashcore._transformers.varlen.attention", record),
    ):
        yield calls
