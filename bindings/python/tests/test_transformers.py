"""Small models in fp16 against the same weights in float32 with transformers' eager attention."""

import copy

import pytest
import torch

import flashcore
from flashcore._transformers import attention, make_mask
from oracle import DEVICE, assert_within_bound, integers, qkv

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
ONE_EXPERT = {"num_local_experts": 1, "num_experts_per_tok": 1, "experts_implementation": "eager"}
CONFIGS = {
    "llama": DECODER,
    "gemma2": DECODER | {"sliding_window": 4, "attn_logit_softcapping": 1.0},
    "gpt_oss": DECODER | {"sliding_window": 4} | ONE_EXPERT,
    "bert": SIZES,
    "t5": {
        "vocab_size": 64,
        "d_model": 64,
        "d_kv": 32,
        "d_ff": 64,
        "num_layers": 1,
        "num_heads": 2,
    },
}


def models(kind, auto=transformers.AutoModelForCausalLM):
    """In float32 and fp16 with eager attention, and in fp16 with ours."""
    flashcore.register_transformers()
    config = transformers.AutoConfig.for_model(kind, **CONFIGS[kind])

    def build(implementation):
        model = auto.from_config(copy.deepcopy(config), attn_implementation=implementation)
        return model.to(DEVICE).half().eval()

    rounded, ours = build("eager"), build("rust_attention")
    ours.load_state_dict(rounded.state_dict())
    return copy.deepcopy(rounded).float(), rounded, ours


def assert_as_eager(run, exact, rounded, ours):
    with torch.no_grad(), flashcore._hooks.recording_kernels() as kernels:
        expected = run(exact)
        bound = 3 * (run(rounded) - expected).abs().max()
        assert (run(ours) - expected).abs().max() <= bound
    assert kernels


def batch(padding):
    tokens = torch.randint(2, 64, (2, 11), device=DEVICE)
    kept = torch.arange(11, device=DEVICE) >= integers([[0], [padding]])
    return {"input_ids": tokens * kept, "attention_mask": kept.long()}, kept


@pytest.mark.parametrize("padding", [0, 4])
@pytest.mark.parametrize("kind", ["llama", "gemma2", "gpt_oss", "bert"])
def test_hidden_states(kind, padding):
    inputs, kept = batch(padding)
    trio = models(kind, transformers.AutoModel)
    assert_as_eager(lambda model: model(**inputs).last_hidden_state[kept], *trio)


@pytest.mark.parametrize(
    ("hidden", "reads_the_mask"), [([0, 1, 2], False), ([9, 10], True), ([0, 5], True)]
)
def test_only_left_padding_spares_the_kernel_the_mask(hidden, reads_the_mask):
    inputs, kept = batch(padding=0)
    kept[1, hidden] = False
    inputs["attention_mask"] = kept.long()
    trio = models("llama", transformers.AutoModel)
    with flashcore._hooks.recording_kernels() as kernels, torch.no_grad():
        trio[2](**inputs)
    assert any("general" in name for name in kernels) == reads_the_mask
    assert_as_eager(lambda model: model(**inputs).last_hidden_state[kept], *trio)


@pytest.mark.parametrize("dropout", [0.0, 0.3])
@pytest.mark.parametrize("mask_batch", [1, 2])
def test_a_mask_gives_the_same_without_its_band(mask_batch, dropout):
    kept = batch(padding=4)[1][-mask_batch:]
    mask = make_mask(
        batch_size=mask_batch, q_length=11, kv_length=11, attention_mask=kept, device=DEVICE
    )
    assert mask.flashcore_band.left_padding is not None
    inputs = [tensor.transpose(1, 2) for tensor in qkv(batch=2, seq_q=11, seq_k=11)]

    def output(mask):
        torch.manual_seed(1)
        return attention(None, *inputs, mask, dropout)[0]

    torch.testing.assert_close(output(mask), output(mask.detach()), atol=2e-3, rtol=2e-3)


def test_position_bias_and_cross_attention():
    inputs, _ = batch(padding=4)
    inputs["decoder_input_ids"] = inputs["input_ids"][:, 5:]
    assert_as_eager(lambda model: model(**inputs)[0], *models("t5", transformers.AutoModel))


@pytest.mark.parametrize("padding", [0, 4])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_generate(kind, cache, padding):
    inputs, _ = batch(padding)

    def logits(model):
        result = model.generate(
            **inputs,
            max_new_tokens=3,
            cache_implementation=cache,
            disable_compile=True,
            # Every model then continues the same text, even where two logits nearly tie.
            prefix_allowed_tokens_fn=lambda _, tokens: [len(tokens)],
            output_logits=True,
            return_dict_in_generate=True,
        )
        return torch.stack(result.logits)

    assert_as_eager(logits, *models(kind))


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_several_tokens_after_a_filled_cache(kind):
    tokens = batch(padding=0)[0]["input_ids"]

    def logits(model):
        cache = transformers.StaticCache(model.config, max_cache_len=16)
        model(tokens[:, :6], past_key_values=cache)
        return model(tokens[:, 6:], past_key_values=cache).logits

    assert_as_eager(logits, *models(kind))


def test_packed_sequences():
    tokens = batch(padding=0)[0]["input_ids"][:1]
    positions = torch.cat([torch.arange(4), torch.arange(7)])[None].to(DEVICE)
    starts = integers([0, 4, 11])
    lengths = {
        "cu_seq_lens_q": starts,
        "cu_seq_lens_k": starts,
        "max_length_q": 7,
        "max_length_k": 7,
    }
    exact, rounded, ours = models("llama")

    def by_positions(model):
        return model(tokens, position_ids=positions, use_cache=False).logits

    def by_lengths(model):
        if model is not ours:
            return by_positions(model)
        return model(tokens, position_ids=positions, use_cache=True, **lengths).logits

    assert_as_eager(by_positions, exact, rounded, ours)
    assert_as_eager(by_lengths, exact, rounded, ours)


@pytest.mark.parametrize("kind", ["llama", "gpt_oss"])
def test_the_gradient_of_every_weight(kind):
    inputs, kept = batch(padding=4)

    def weight_gradients(model):
        model(**inputs).logits[kept].float().square().mean().backward()
        return [weight.grad.cpu() for weight in model.parameters()]

    for exact, rounded, ours in zip(*map(weight_gradients, models(kind)), strict=True):
        assert_within_bound(ours, exact, rounded, times=3, floor=2e-4)
