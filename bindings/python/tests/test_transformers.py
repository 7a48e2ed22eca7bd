"""Whole models against transformers' eager attention."""

import pytest
import torch

from flashcore import _hooks
from oracle import DEVICE, assert_within_bound, needs_gpu
from tiny_models import assert_as_eager, batch, models, recording_calls, transformers


@pytest.mark.parametrize("padding", [0, 4])
@pytest.mark.parametrize("kind", ["llama", "gemma2", "gpt_oss", "bert"])
def test_hidden_states(kind, padding):
    inputs, kept = batch(padding)
    trio = models(kind, transformers.AutoModel)
    assert_as_eager(lambda model: model(**inputs).last_hidden_state[kept], *trio)


def test_position_bias_and_cross_attention():
    inputs, _ = batch(padding=4)
    inputs["decoder_input_ids"] = inputs["input_ids"][:, 5:]
    assert_as_eager(lambda model: model(**inputs)[0], *models("t5", transformers.AutoModel))


def generated_logits(model, inputs, tokens, **options):
    result = model.generate(
        **inputs,
        **options,
        max_new_tokens=tokens,
        # Every model then continues the same text, even where two logits nearly tie.
        prefix_allowed_tokens_fn=lambda _, tokens: [len(tokens)],
        output_logits=True,
        return_dict_in_generate=True,
    )
    return torch.stack(result.logits)


@pytest.mark.parametrize("padding", [0, 4])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_generate(kind, cache, padding):
    inputs, _ = batch(padding)

    def logits(model):
        return generated_logits(model, inputs, 3, cache_implementation=cache, disable_compile=True)

    assert_as_eager(logits, *models(kind))


@needs_gpu
def test_generate_compiles_its_steps_into_a_cuda_graph():
    inputs, _ = batch(padding=4)
    trio = models("llama", num_hidden_layers=1)
    torch.compiler.reset()

    def logits(model):
        return generated_logits(
            model, inputs, 6, cache_implementation="static", disable_compile=model is not trio[2]
        )

    assert_as_eager(logits, *trio)


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_several_tokens_after_a_filled_cache(kind):
    tokens = batch(padding=0)[0]["input_ids"]

    def logits(model):
        cache = transformers.StaticCache(model.config, max_cache_len=16)
        model(tokens[:, :6], past_key_values=cache)
        return model(tokens[:, 6:], past_key_values=cache).logits

    assert_as_eager(logits, *models(kind))


def assert_trains_as_eager(run, trio):
    """Returns our gradients, by the weights' names."""

    def weight_gradients(model):
        run(model).float().square().mean().backward()
        return {name: weight.grad.cpu() for name, weight in model.named_parameters()}

    exact, rounded, ours = map(weight_gradients, trio)
    for name in exact:
        assert_within_bound(ours[name], exact[name], rounded[name], times=3, floor=2e-4)
    return ours


@pytest.mark.parametrize("kind", ["llama", "gpt_oss"])
def test_the_gradient_of_every_weight(kind):
    inputs, kept = batch(padding=4)
    assert_trains_as_eager(lambda model: model(**inputs).logits[kept], models(kind))


@pytest.mark.parametrize("side", ["left", "right"])
def test_t5_learns_its_position_bias(side):
    inputs, _ = batch(padding=4)
    inputs = {name: x if side == "left" else x.flip(1) for name, x in inputs.items()}
    inputs["decoder_input_ids"] = inputs["input_ids"][:, 2:]
    trio = models("t5", transformers.AutoModelForSeq2SeqLM, num_layers=2)
    with recording_calls() as calls:
        ours = assert_trains_as_eager(lambda model: 4 * model(**inputs).logits, trio)
    assert [len(call["bias"]) for call in calls] == [1] * 6
    tables = [gradient for name, gradient in ours.items() if "relative_attention_bias" in name]
    assert [table.abs().max() > 0.01 for table in tables] == [True, True]


def test_swin_learns_its_position_bias_in_plain_and_shifted_windows():
    image = torch.randn(1, 3, 8, 8, device=DEVICE)
    trio = models("swin", transformers.AutoModelForImageClassification)
    with recording_calls() as calls:
        ours = assert_trains_as_eager(lambda model: 4 * model(image.to(model.dtype)).logits, trio)
    assert [len(call["bias"]) for call in calls] == [1, 4]
    tables = [gradient for name, gradient in ours.items() if "position_bias" in name]
    assert [table.abs().max() > 0.01 for table in tables] == [True, True]


@pytest.mark.parametrize(
    ("kind", "hidden", "reads_a_mask"),
    [
        ("llama", [0, 1, 2], False),
        ("llama", [9, 10], False),
        ("llama", [0, 10], True),
        ("llama", [0, 5], True),
        ("bert", [0, 10], False),
        ("bert", [5], True),
    ],
)
def test_padding_at_an_end_spares_the_kernel_a_mask(kind, hidden, reads_a_mask):
    inputs, kept = batch(padding=0)
    kept[1, hidden] = False
    inputs["attention_mask"] = kept.long()
    trio = models(kind, transformers.AutoModel)
    with _hooks.recording_kernels() as kernels, torch.no_grad():
        trio[2](**inputs)
    assert any("general" in name for name in kernels) == reads_a_mask
    sees_a_key = kept.cumsum(1) > 0
    assert_as_eager(lambda model: model(**inputs).last_hidden_state[sees_a_key], *trio)


@pytest.mark.parametrize("way", ["plain", "padded", "own mask", "compiled"])
def test_decoding_reads_only_the_slots_in_use(way):
    inputs, kept = batch(padding=4 if way in ("padded", "compiled") else 0)
    tokens, trio = inputs["input_ids"], models("llama", num_hidden_layers=1)

    def logits(model):
        cache = transformers.StaticCache(model.config, max_cache_len=300)
        model(tokens[:, :8], kept[:, :8], past_key_values=cache)
        is_ours, step, results = model is trio[2], model, []
        if is_ours:
            cache.layers[0].keys[:, :, 11:] = cache.layers[0].values[:, :, 11:] = torch.nan
        if is_ours and way == "compiled":
            step = torch.compile(model, fullgraph=True, backend="aot_eager")
        for end in (9, 10, 11):
            mask = None if way == "plain" else kept[:, :end]
            if is_ours and way == "own mask":
                mask = (torch.arange(300, device=DEVICE) < end).expand(2, 1, 1, 300)
            elif way == "compiled":
                # As `generate` does, outside the compiled step.
                embeddings = torch.empty(2, 1, 0, dtype=model.dtype, device=DEVICE)
                make = transformers.masking_utils.create_causal_mask
                mask = make(model.config, embeddings, mask, cache)
            with torch._dynamo.config.patch(error_on_recompile=True):
                results.append(step(tokens[:, end - 1 : end], mask, past_key_values=cache).logits)
        return torch.cat(results)

    torch.compiler.reset()
    assert_as_eager(logits, *trio)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_repeats_dropout(reentrant):
    inputs, kept = batch(padding=4)
    model = models("gpt2")[2].train()

    def gradient():
        torch.manual_seed(1)
        model.zero_grad()
        with recording_calls() as calls:
            model(**inputs, use_cache=False).logits[kept].float().square().mean().backward()
        assert all(call["dropout"] and call["causal"] for call in calls)
        return model.transformer.wpe.weight.grad

    expected = gradient()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    torch.testing.assert_close(gradient(), expected, atol=2e-3, rtol=2e-3)


def test_an_exported_model():
    inputs, kept = batch(padding=4)
    inputs["use_cache"] = False
    trio = models("llama", num_hidden_layers=1)
    exported = torch.export.export(trio[2], (), inputs, strict=False).module()
    assert_as_eager(lambda model: model(**inputs).logits[kept], *trio[:2], exported)
