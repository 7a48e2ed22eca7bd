"""Tiny models with random weights, and inputs for them, from nothing but a model type's name."""

import copy
import importlib
import inspect
import re
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

BATCH, TOKENS, TARGET_TOKENS = 2, 11, 7
MOST_WEIGHTS = 20_000_000

Sizes = dict[str, int]

# Patterns of configuration fields, and their tiny values. The first match counts.
DEPTH: Sizes = {
    r"(num_|n_)?((hidden|encoder|decoder|transformer)_)?layers?|depth": 2,
    r"(sliding_window(_size)?|attention_chunk_size|local_attention)": 4,
    r"(n|num)_(local_|routed_)?experts|moe_num_experts": 4,
    r"num_experts_per_tok(en)?|n_shared_experts|moe_(top_?)?k|top_k_experts": 2,
    r"n_group|topk_group|first_k_dense_replace": 1,
    r"num_kv_shared_layers|num_nextn_predict_layers": 0,
    r".*(intermediate_size|ffn_dim|ffn_hidden_size)(_mlp)?|d_ff|n_inner|dff": 64,
    r"(.*_)?vocab_size(_per_layer_input)?": 512,
    r"index_topk|prediction_length": 6,
    r"max_source_positions|max_length|block_size|num_queries|num_global_tokens": 24,
}
WIDTH: Sizes = {
    r"(.*_)?hidden_(size|dim)|d_model|n_embd|(embed|emb|model)_dim|embedding_(size|dim)|dim": 64,
    r"(.*_)?(attention|query|key_value|kv)_heads|(num|n)_heads?": 2,
    r"(global_|swa_|v_)?head_dim|d_kv|kv_channels|qk_(rope|nope)_head_dim": 32,
    r"rotary_dim|(q|kv|o)_lora_rank": 16,
    r"(mamba_)?chunk_size|mamba_d_state|(ssm_)?state_size": 16,
    r"mamba_(n|num)_heads": 4,
    r"mamba_(d_head|head_dim)": 32,
    r"mamba_d_ssm": 128,
    r"n_groups|mamba_n_groups": 1,
}
IMAGES: Sizes = {r"(image|img)_size": 64, r"num_frames|frames_per_clip": 2}
TINY = DEPTH | WIDTH | IMAGES
# Fields that get their tiny value even where a configuration leaves them `None`.
FILLED = re.compile(
    ".*key_value_heads|.*window|head_dim|.*experts(_per_tok)?|vocab_size|prediction_length"
)
# What has no default, and is no size.
NEEDED = {"attn_layer_indices": [1], "vocabulary_map": {"<image>": 300}}


def _with_heads_of(dim: int, kv_heads: int) -> Sizes:
    wider = {r"(.*_)?hidden_size|d_model": 2 * dim, r"(global_|v_)?head_dim": dim}
    return wider | {"num_key_value_heads": kv_heads} | TINY


# Each is tried until a model both builds and runs.
RECIPES: list[Sizes] = [
    TINY,
    _with_heads_of(128, kv_heads=2),
    _with_heads_of(64, kv_heads=1),
    {key: size for key, size in TINY.items() if "layers?" not in key},
    DEPTH | IMAGES,
    DEPTH,
    {},
]


def model_types() -> list[str]:
    return sorted(transformers.CONFIG_MAPPING.keys())


def model_class(model_type: str) -> Any:
    """`AutoModel`'s choice, or else the plainest class that takes the configuration."""
    config = transformers.CONFIG_MAPPING[model_type]
    if names := MODEL_MAPPING_NAMES.get(model_type):
        return getattr(transformers, names if isinstance(names, str) else names[0])
    module = importlib.import_module(config.__module__.replace(".configuration_", ".modeling_"))
    classes = [
        cls
        for cls in vars(module).values()
        if getattr(cls, "config_class", None) is config and "forward" in vars(cls)
    ]
    if not classes:
        raise LookupError("no model takes this configuration")
    return min(classes, key=lambda cls: len(cls.__name__))


def shrunk(config: Any, sizes: Sizes) -> Any:
    """Only fields that change are given, so that the class derives the others anew."""
    fields = _given_fields(config)
    depth = getattr(config, "num_hidden_layers", None)
    for name, value in vars(config).items():
        size = next((size for key, size in sizes.items() if re.fullmatch(key, name)), None)
        if isinstance(value, transformers.PreTrainedConfig):
            fields[name] = shrunk(value, sizes)
        elif size is not None and type(value) is int:
            fields[name] = size if name.startswith("mamba") else min(size, value)
        elif size is not None and value is None and FILLED.fullmatch(name):
            fields[name] = size
        elif value is None and name in NEEDED:
            fields[name] = NEEDED[name]
        elif re.search("token_(id|index)$", name) and type(value) is int and value >= 512 and sizes:
            fields[name] = 256 + value % 256
    new_depth = fields.get(config.attribute_map.get("num_hidden_layers", "num_hidden_layers"))
    for name, value in vars(config).items():
        if new_depth and isinstance(value, list | tuple) and len(value) == depth != new_depth:
            # One layer of each kind, with attention's kinds first.
            kinds = sorted(dict.fromkeys(value), key=lambda kind: "attention" not in str(kind))
            if kinds == ["linear_attention"]:
                kinds.append("full_attention")
            fields[name] = [kinds[layer % len(kinds)] for layer in range(new_depth)]
    return type(config)(**fields)


def _given_fields(config: Any) -> dict[str, Any]:
    """Those in which a part's configuration differs from the defaults of its class."""
    try:
        default = vars(type(config)())
    except Exception:
        default = {}
    return {
        name: value
        for name, value in vars(config).items()
        if name[0] != "_"
        and not isinstance(value, transformers.PreTrainedConfig)
        and value != default.get(name)
    }


def build(cls: Any, config: Any, implementation: str | None) -> Any:
    torch.manual_seed(0)
    return cls._from_config(
        copy.deepcopy(config),
        attn_implementation=implementation,
        experts_implementation="eager",
        dtype=torch.float32,
    ).eval()


def count_weights(cls: Any, config: Any) -> int:
    with torch.device("meta"):
        return sum(weight.numel() for weight in build(cls, config, "eager").parameters())


def randomize(model: Any, seed: int) -> None:
    """A fresh model's attention is near uniform and barely counts, which would hide a wrong mask.
    With these weights scores have a spread of about 1, and no branch is gated shut."""
    torch.manual_seed(seed)
    for weight in model.parameters():
        if not weight.is_floating_point() or not weight.numel():
            continue
        if weight.ndim == 2 or weight.squeeze().ndim > 1:
            inputs = weight.shape[-1] if weight.ndim == 3 and weight.shape[-1] > 31 else 0
            weight.normal_(std=(inputs or weight.numel() // max(len(weight), 1)) ** -0.5)
        elif weight.abs().max() < 0.015:
            weight.uniform_(0.1, 0.4)


def candidate_inputs(model: Any) -> Iterator[dict[str, Any]]:
    """Sets of arguments that the model might take, the fullest first."""
    config, accepted = model.config, inspect.signature(model.forward).parameters
    vision = getattr(config, "vision_config", None) or config
    audio = getattr(config, "audio_config", None) or getattr(config, "encoder_config", config)
    torch.manual_seed(0)

    text: dict[str, Any] = {"input_ids": torch.randint(4, 24, (BATCH, TOKENS))}
    target: dict[str, Any] = {"decoder_input_ids": torch.randint(4, 24, (BATCH, TARGET_TOKENS))}
    side = _field(vision, "image_size", default=64)
    image = (
        _field(vision, "num_channels", default=3),
        *([side] * 2 if type(side) is int else side),
    )
    frames = _field(vision, "num_frames", "frames_per_clip", default=2)
    bins = _field(audio, "num_mel_bins", "feature_size", "input_feat_per_channel", default=80)
    bins = _field(audio, "feature_projection_input_dim", default=bins)
    width = _field(config, "hidden_size", default=64)
    shapes = [
        ("pixel_values", image),
        ("pixel_values", (frames, *image)),
        ("pixel_values_videos", (frames, *image)),
        ("input_values", (4000,)),
        ("input_values", (1, 4000)),
        ("input_features", (48, bins)),
        ("input_features", (bins, 2 * _field(audio, "max_source_positions", default=24))),
        ("past_values", (_field(config, "context_length", default=32), 1)),
        ("inputs_embeds", (TOKENS, width)),
        ("hidden_states", (TOKENS, width)),
    ]
    signals = [{name: torch.randn(BATCH, *shape)} for name, shape in shapes if name in accepted]
    choices = (
        [text | signal for signal in signals[:1] if "inputs_embeds" not in signal] + [text]
        if "input_ids" in accepted
        else []
    )
    if "grid_thw" in accepted:
        patch = 3 * _field(config, "temporal_patch_size", default=1) * config.patch_size**2
        first = next(iter(accepted))
        choices.append({first: torch.randn(32, patch), "grid_thw": torch.tensor([[1, 4, 4]] * 2)})
    for choice in choices + signals:
        yield choice | target if "decoder_input_ids" in accepted else choice


def paddings(model: Any, inputs: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """The inputs unpadded and, if the model takes a mask, with a third of one row hidden."""
    variants = {"unpadded": inputs}
    first = next(iter(inputs.values()))
    if "attention_mask" in inspect.signature(model.forward).parameters and first.ndim < 4:
        kept = torch.ones(first.shape[:2], dtype=torch.long)
        kept[1, : first.shape[1] // 3] = 0
        variants["padded on the right"] = inputs | {"attention_mask": kept.flip(1)}
        variants["padded on the left"] = inputs | {"attention_mask": kept}
    return variants


def _field(config: Any, *names: str, default: Any) -> Any:
    return next((value for name in names if (value := getattr(config, name, None))), default)


def tensors_of(output: Any) -> list[Tensor]:
    """Every float result, however it is nested, but for attention's weights."""
    if isinstance(output, Tensor):
        return [output.float().cpu()] if output.is_floating_point() and output.numel() else []
    if isinstance(output, dict):
        output = [part for name, part in output.items() if not str(name).endswith("attentions")]
    if isinstance(output, list | tuple):
        return [tensor for part in output for tensor in tensors_of(part)]
    return []
