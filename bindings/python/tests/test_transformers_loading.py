"""A model either matches eager attention or is refused as it loads."""

import pytest
import torch

import flashcore
from oracle import DEVICE, assert_attention, qkv
from tiny_models import DECODER, SIZES, assert_as_eager, batch, models, transformers


def load(kind, implementation="rust_attention", **fields):
    flashcore.register_transformers()
    config = transformers.AutoConfig.for_model(kind, **fields)
    with torch.device("meta"):
        return transformers.AutoModel.from_config(config, attn_implementation=implementation)


@pytest.mark.parametrize(
    ("kind", "name"), [("bloom", "BloomModel"), ("mpnet", "MPNetModel"), ("mpt", "MptModel")]
)
def test_a_model_with_its_own_attention_code_is_refused_by_name(kind, name):
    if hasattr(
        getattr(transformers, name).__init__.__globals__.get("ALL_ATTENTION_FUNCTIONS"), "get"
    ):
        pytest.skip("this release has moved the model to the attention interface")
    with pytest.raises(ValueError, match=f'{name} cannot use .* attn_implementation="eager"'):
        load(kind)
    assert load(kind, "eager").config._attn_implementation == "eager"


def test_loading_from_a_folder_is_refused_too(tmp_path):
    flashcore.register_transformers()
    OwnModel(OwnConfig()).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"OwnModel cannot use .* OwnAttention"):
        OwnModel.from_pretrained(tmp_path, attn_implementation="rust_attention")


class OwnConfig(transformers.PreTrainedConfig):
    model_type = "own"


class OwnAttention(torch.nn.Linear):
    pass


LAYERS = {"eager": OwnAttention}


class OwnModel(transformers.PreTrainedModel):
    """Picks its layer from a table, as Falcon and GPT-J do."""

    config_class = OwnConfig

    def __init__(self, config):
        super().__init__(config)
        self.attention = LAYERS[config._attn_implementation](2, 2)
        self.post_init()


def test_heads_that_are_too_wide_are_refused_at_load_and_at_a_switch():
    fields, message = DECODER | {"head_dim": 640}, 'LlamaModel .* 640 dims.*="sdpa"'
    with pytest.raises(ValueError, match=message):
        load("llama", **fields)
    model = load("llama", "sdpa", **fields)
    with pytest.raises(ValueError, match=message):
        model.set_attn_implementation("rust_attention")
    assert model.config._attn_implementation == "sdpa"


def test_a_side_part_that_is_too_wide_keeps_another_implementation():
    vision = {"hidden_size": 640, "num_attention_heads": 1, "num_hidden_layers": 1}
    with pytest.warns(UserWarning, match='CLIPAttention has heads of 640 dims.* uses "sdpa"'):
        config = load("llava", text_config=dict(DECODER), vision_config=vision).config
    assert config.vision_config._attn_implementation == "sdpa"
    assert config.text_config._attn_implementation == "rust_attention"
    with pytest.raises(ValueError, match="LlavaModel cannot use"):
        load("llava", text_config=DECODER | {"head_dim": 640})


def test_an_encoder_that_calls_itself_causal():
    auto, images = transformers.Phi4MultimodalVisionModel, torch.randn(1, 3, 8, 8, device=DEVICE)
    trio = models("phi4_multimodal_vision", auto, **SIZES, image_size=8, patch_size=2)
    assert_as_eager(lambda model: model(images.to(model.dtype))[0], *trio)


@pytest.mark.parametrize("has_flag", [False, True])
def test_a_layer_of_ones_own_goes_by_its_flag(has_flag):
    flashcore.register_transformers()
    layer = torch.nn.Module()
    if has_flag:
        layer.is_causal = True
    q, k, v = qkv(seq_q=9, seq_k=9)
    attend = transformers.AttentionInterface()["rust_attention"]
    out, _ = attend(layer, *(tensor.transpose(1, 2) for tensor in (q, k, v)), None)
    assert_attention(out, q, k, v, causal=has_flag)


def test_a_pair_of_window_widths_is_left_to_the_mask_as_in_eager_attention():
    flashcore.register_transformers()
    q, k, v = qkv(seq_q=9, seq_k=9)
    attend = transformers.AttentionInterface()["rust_attention"]
    heads_first = (tensor.transpose(1, 2) for tensor in (q, k, v))
    assert_attention(attend(None, *heads_first, None, sliding_window=(3, 1))[0], q, k, v)


def test_an_eager_function_that_takes_more_than_ours_is_refused(monkeypatch):
    def eager(module, query, key, value, attention_mask, scaling, gate=None, **others):
        raise AssertionError

    monkeypatch.setattr("transformers.models.llama.modeling_llama.eager_attention_forward", eager)
    with pytest.raises(ValueError, match="LlamaAttention needs gate"):
        load("llama", **DECODER)


def test_a_model_that_ignores_the_setting_says_so():
    with pytest.warns(UserWarning, match="no effect on XLNetModel"):
        load("xlnet", n_layer=1)


SEQ2SEQ = {
    "vocab_size": 64,
    "d_model": 64,
    "init_std": 0.2,
    **{f"{side}_layers": 1 for side in ("encoder", "decoder")},
    **{f"{side}_attention_heads": 2 for side in ("encoder", "decoder")},
    **{f"{side}_ffn_dim": 64 for side in ("encoder", "decoder")},
}


@pytest.mark.parametrize("padding", [0, 4])
@pytest.mark.parametrize(
    ("kind", "fields"),
    [
        ("nllb-moe", SEQ2SEQ),
        ("pegasus_x", SEQ2SEQ | {"block_size": 4, "num_global_tokens": 2}),
        ("clap_text_model", SIZES | {"initializer_factor": 10.0}),
    ],
)
def test_a_wrong_or_missing_causal_flag_does_not_count(kind, fields, padding):
    inputs, _ = batch(padding)
    if "d_model" in fields:
        inputs["decoder_input_ids"] = torch.randint(2, 64, (2, 6), device=DEVICE)
    auto = transformers.ClapTextModel if "clap" in kind else transformers.AutoModel
    assert_as_eager(lambda model: model(**inputs)[0], *models(kind, auto, **fields))
