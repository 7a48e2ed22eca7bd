"""transformers' own flash attention, on the distribution flashcore-flash-attn."""

import copy
import os

import pytest
import torch

from flashcore import _hooks
from oracle import DEVICE
from tiny_models import assert_as_eager, batch, models, transformers

pytest.importorskip("flash_attn")

PRETRAINED = os.environ.get("FLASHCORE_PRETRAINED")

pytestmark = pytest.mark.usefixtures("_the_simulator_counts_as_a_gpu")


@pytest.mark.parametrize(("kind", "version"), [("llama", 2), ("gemma2", 2), ("mistral", 3)])
def test_a_padded_batch(kind, version):
    exact, rounded, ours = models(kind)
    ours.set_attn_implementation(f"flash_attention_{version}")
    inputs, kept = batch(padding=3)
    assert_as_eager(lambda model: model(**inputs).logits[kept], exact, rounded, ours)


def test_a_vision_tower_makes_one_call_in_each_layer():
    from transformers.models.qwen2_5_vl import modeling_qwen2_5_vl as qwen

    sizes = {"hidden_size": 64, "intermediate_size": 64, "out_hidden_size": 64, "num_heads": 2}
    layers = {"depth": 2, "fullatt_block_indexes": [1], "patch_size": 2, "window_size": 8}
    config = transformers.Qwen2_5_VLVisionConfig(**sizes, **layers, initializer_range=0.2)
    tower = qwen.Qwen2_5_VisionTransformerPretrainedModel
    rounded = tower._from_config(config, attn_implementation="eager").to(DEVICE).half()
    exact, ours = copy.deepcopy(rounded).float(), copy.deepcopy(rounded)
    ours.set_attn_implementation("flash_attention_2")
    patches = torch.randn(64, 24, device=DEVICE).half()
    grids = torch.tensor([[1, 8, 6], [1, 4, 4]], device=DEVICE)

    def run(model):
        return model(patches.to(model.dtype), grids).pooler_output

    assert_as_eager(run, exact, rounded, ours)
    with torch.no_grad(), _hooks.recording_kernels() as kernels:
        run(ours)
    assert len(kernels) == 2


def generate_batch(model, implementation, prompts, new_tokens):
    model.set_attn_implementation(implementation)
    greedy = transformers.GenerationConfig(max_new_tokens=new_tokens, eos_token_id=-1)
    # So few tokens in a step that prompts are cut into chunks, and share steps with decodes.
    batching = transformers.ContinuousBatchingConfig(
        block_size=16, num_blocks=16, max_batch_tokens=16
    )
    if "sdpa" in implementation:
        batching.max_blocks_per_request, batching.auto_switch_to_flash = 0, False
    results = model.generate_batch(prompts, greedy, batching)
    return [result.generated_tokens for result in results.values()]


def assert_the_tokens_of_sdpa(model, prompts, new_tokens):
    """A request may part from `sdpa` only where rounding could have picked either token."""
    with _hooks.recording_kernels() as kernels:
        expected = generate_batch(model, "paged|sdpa", prompts, new_tokens)
        assert not kernels
        actual = generate_batch(model, "flash_attention_2", prompts, new_tokens)
    assert len(kernels) >= new_tokens * model.config.num_hidden_layers
    assert [len(tokens) for tokens in actual] == [new_tokens] * len(prompts)
    model.set_attn_implementation("sdpa")
    for prompt, ours, theirs in zip(prompts, actual, expected, strict=True):
        if ours != theirs:
            at = next(n for n, token in enumerate(ours) if token != theirs[n])
            tokens = torch.tensor([prompt + ours[:at]], device=DEVICE)
            exact, rounded = (
                m(tokens).logits[0, -1] for m in (copy.deepcopy(model).float(), model)
            )
            assert (exact[ours[at]] - exact[theirs[at]]).abs() <= 2 * (rounded - exact).abs().max()
    return actual, expected


def test_continuous_batching():
    prompts = [torch.randint(2, 64, (length,)).tolist() for length in (3, 21, 14)]
    assert_the_tokens_of_sdpa(models("llama")[1], prompts, 4)


@pytest.mark.skipif(not PRETRAINED, reason="FLASHCORE_PRETRAINED names no model")
def test_continuous_batching_of_a_pretrained_model():
    tokenizer = transformers.AutoTokenizer.from_pretrained(PRETRAINED)
    model = transformers.AutoModelForCausalLM.from_pretrained(PRETRAINED, dtype="float16")
    texts = [
        "The capital of France is",
        "She planted three rows of beans in May, and by the end of June the rabbits had eaten",
        "One, two, three, four,",
    ]
    results = assert_the_tokens_of_sdpa(model.to(DEVICE), tokenizer(texts).input_ids, 8)
    for text, ours, theirs in zip(texts, *map(tokenizer.batch_decode, results), strict=True):
        print(f"\n{text}\n  flash_attention_2: {ours!r}\n  sdpa:              {theirs!r}")
