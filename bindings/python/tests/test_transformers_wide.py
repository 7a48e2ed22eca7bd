"""Models with wide heads or chosen keys, against transformers' eager attention."""

import torch

from flashcore import _hooks
from oracle import assert_within_bound
from test_transformers import generated_logits
from tiny_models import DECODER, SIZES, assert_as_eager, batch, models

GEMMA_4 = DECODER | {
    "layer_types": ["sliding_attention", "full_attention"],
    "sliding_window": 4,
    "global_head_dim": 512,
    "vocab_size_per_layer_input": 64,
    "hidden_size_per_layer_input": 32,
}
DEEPSEEK_V32 = SIZES | {
    "num_key_value_heads": 2,
    "q_lora_rank": 32,
    "kv_lora_rank": 32,
    "first_k_dense_replace": 2,
    "index_topk": 5,
    "index_n_heads": 8,
}


def test_gemma_4_trains():
    inputs, kept = batch(padding=4)

    def weight_gradients(model):
        # Gemma 4 leaves the scale to this norm. At its initial 1, fp16 blurs every gradient.
        for layer in model.model.layers:
            torch.nn.init.constant_(layer.self_attn.q_norm.weight, 0.0625)
        model.train()(**inputs).logits[kept].float().square().mean().backward()
        return [weight.grad.cpu() for weight in model.parameters()]

    with _hooks.recording_kernels() as kernels:
        gradients = list(map(weight_gradients, models("gemma4_text", **GEMMA_4)))
    assert any(name.startswith("wide_backward") for name in kernels)
    for exact, rounded, ours in zip(*gradients, strict=True):
        assert_within_bound(ours, exact, rounded, times=3, floor=2e-4)


def test_deepseek_v32_generates():
    inputs, _ = batch(padding=0)
    trio = models("deepseek_v32", **DEEPSEEK_V32)
    assert_as_eager(lambda model: generated_logits(model, inputs, 3), *trio)
