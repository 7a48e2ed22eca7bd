"""A sample of the sweep over transformers' model types, and the calls that `layers` times."""

import pytest

import flashcore

transformers = pytest.importorskip("transformers")

from side_by_side import layers, masked_layers  # noqa: E402
from side_by_side.model_types.verdict import judge  # noqa: E402


@pytest.fixture(autouse=True)
def _registered():
    flashcore.register_transformers()


@pytest.mark.parametrize(
    ("model_type", "verdict"),
    [
        ("clip", "matches"),
        ("deepseek_v32", "matches"),
        ("modernbert", "matches"),
        ("whisper", "matches"),
        ("gpt_neo", "refused"),
        ("mamba", "unaffected"),
    ],
)
def test_a_sample(model_type, verdict, device):
    record = judge(model_type, device.type)
    assert record["verdict"] == verdict, record


def test_the_sweep_sees_one_padded_key_too_many(monkeypatch, device):
    masks = transformers.AttentionMaskInterface._global_mapping
    make_mask = masks["rust_attention"]

    def leaking(attention_mask, **others):
        if attention_mask is not None:
            attention_mask = attention_mask | attention_mask.roll(1, 1)
        return make_mask(attention_mask=attention_mask, **others)

    monkeypatch.setitem(masks, "rust_attention", leaking)
    assert judge("bert", device.type)["verdict"] == "wrong"


@pytest.mark.parametrize("make_calls", [layers.packed_calls, layers.decode_calls])
def test_timed_layers_agree_with_the_direct_call(make_calls, monkeypatch, device):
    tiny = {"heads": 2, "kv_heads": 1, "dim": 64, "layers": 2, "documents": 2}
    tiny |= {"document_tokens": 8, "slots": 32, "used_slots": 8}
    monkeypatch.setattr(layers, "SIZES", tiny)
    direct, *others = make_calls(device).values()
    expected = direct()
    assert all(layers.agrees(call(), expected) for call in others)
    assert not layers.agrees([-tensor for tensor in expected], expected)


@pytest.mark.parametrize("name", masked_layers.CASES)
def test_timed_layers_under_a_mask_agree_with_sdpa(name, monkeypatch, device):
    monkeypatch.setattr(masked_layers, "IMAGE_TOKENS", 8)
    case = masked_layers.CASES[name]._replace(batch=2, tokens=40, heads=2, kv_heads=1, dim=64)
    flashcore.register_transformers()
    sdpa, ours = masked_layers.layer_calls(case, device).values()
    assert layers.agrees(ours(), sdpa())
