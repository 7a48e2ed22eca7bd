"""The vLLM plug-in, through vLLM's own layer, metadata builder and cache views.

`bindings/python/check-libraries` installs vLLM and runs this. No server or model runner is started.
"""

import importlib.metadata
import re
from itertools import accumulate, pairwise
from pathlib import Path
from unittest import mock

import pytest
import torch

pytest.importorskip("vllm")

import transformers
from vllm import platforms, plugins
from vllm.config import (
    AttentionConfig,
    CacheConfig,
    DeviceConfig,
    ModelConfig,
    VllmConfig,
    set_current_vllm_config,
)
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention import Attention
from vllm.platforms.interface import DeviceCapability
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1 import kv_cache_interface as caches
from vllm.v1.attention.backend import AttentionType, CommonAttentionMetadata
from vllm.v1.attention.backends.registry import AttentionBackendEnum
from vllm.v1.kv_cache_layout import KVCacheLayout

from oracle import DEVICE, assert_within_bound, integers, normal, unfused

NAME = "layers.0.attention"
HEADS, KV_HEADS, DIM, PAGE, PAGES, SCALE = 4, 2, 64, 16, 9, 0.2
# Each request's new tokens. The second step has a decode, a prompt's later chunk and a new prompt.
STEPS = [(21, 14, 0), (1, 19, 5)]
GRAPH_PADDING = 3


@pytest.fixture(scope="module")
def backend():
    """What vLLM finds by the entry point that pyproject.toml declares."""
    project = (Path(__file__).parents[3] / "pyproject.toml").read_text()
    entry = re.search(r'entry-points\."(vllm.*)"\]\n(\w+) = "(.*)"', project)
    point = importlib.metadata.EntryPoint(group=entry[1], name=entry[2], value=entry[3])
    installed = importlib.metadata.EntryPoints([point])
    with (
        mock.patch.object(importlib.metadata, "entry_points", installed.select),
        mock.patch.object(plugins, "plugins_loaded", False),
    ):
        plugins.load_general_plugins()
    return AttentionBackendEnum.CUSTOM.get_class()


@pytest.fixture(scope="module")
def config(backend, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    sizes = {"num_attention_heads": HEADS, "num_key_value_heads": KV_HEADS}
    model = transformers.LlamaConfig(hidden_size=HEADS * DIM, num_hidden_layers=1, **sizes)
    model.architectures = ["LlamaForCausalLM"]
    model.save_pretrained(folder)
    config = VllmConfig(
        ModelConfig(str(folder), dtype="float16", skip_tokenizer_init=True, enforce_eager=True),
        CacheConfig(block_size=PAGE),
        device_config=DeviceConfig(DEVICE),
        attention_config=AttentionConfig(backend="CUSTOM"),
    )
    # On a GPU, vLLM's platform makes this choice, and calls the layer through its operators.
    platform = type(platforms.current_platform)
    chosen = mock.patch.object(
        platform, "get_attn_backend_cls", lambda _, asked, **__: asked.get_path()
    )
    with set_current_vllm_config(config), chosen, torch.no_grad():
        yield config


class Engine:
    """One layer with its cache, which takes steps as vLLM's model runner gives them."""

    def __init__(self, config, cache_dtype="auto", layout=KVCacheLayout.LBNHC, dim=DIM, **options):
        config.compilation_config.static_forward_context.clear()
        cache = CacheConfig(block_size=PAGE, cache_dtype=cache_dtype)
        with set_default_torch_dtype(torch.float16), torch.device(DEVICE):
            self.layer = Attention(
                HEADS, dim, SCALE, KV_HEADS, cache_config=cache, prefix=NAME, **options
            )
        sizes = {"block_size": PAGE, "num_kv_heads": KV_HEADS, "head_size": dim}
        spec = caches.AttentionSpec(**sizes, dtype=self.layer.kv_cache_torch_dtype)
        if self.layer.attn_type == AttentionType.DECODER:
            spec = self.layer.get_kv_cache_config(config).spec
            self.layer.kv_cache = self._second_layers_cache(spec, layout)
        builder = self.layer.attn_backend.get_builder_cls()
        self.builder = builder(spec, [NAME], config, torch.device(DEVICE))
        self.config, self.used = config, [0, 0, 0]
        self.table = torch.randperm(PAGES).view(3, -1).to(DEVICE, torch.int32)

    @staticmethod
    def _second_layers_cache(spec, layout):
        size = 2 * PAGES * spec.page_size_bytes
        strides = caches.compute_layout_strides(spec, PAGES, 2, layout)
        place = caches.KVCacheTensor(size, ["another", NAME], *strides[:2])
        # These bytes are NaN in every type.
        raw = torch.full((size,), -1, dtype=torch.int8, device=DEVICE)
        return caches.create_kv_cache_views(raw, spec, PAGES, layout, place)[1]

    def step(self, new, q, k, v, causal=True):
        """The rows past the requests' are padding for a CUDA graph."""
        slots = [
            int(pages[at // PAGE]) * PAGE + at % PAGE
            for pages, used, count in zip(self.table, self.used, new, strict=True)
            for at in range(used, used + count)
        ]
        self.used = [used + count for used, count in zip(self.used, new, strict=True)]
        starts = integers([0, *accumulate(new)])
        common = CommonAttentionMetadata(
            query_start_loc=starts,
            query_start_loc_cpu=starts.cpu(),
            seq_lens=integers(self.used),
            num_reqs=len(new),
            num_actual_tokens=sum(new),
            max_query_len=max(new),
            max_seq_len=max(self.used),
            block_table_tensor=self.table,
            slot_mapping=integers([*slots, -1]).long(),
            causal=causal,
        )
        metadata = {NAME: self.builder.build(0, common)}
        with set_forward_context(metadata, self.config, slot_mapping={NAME: common.slot_mapping}):
            return self.layer(*(x.flatten(1) for x in (q, k, v))).view(q.shape)


def projected(tokens, dim=DIM):
    """Views of one fused projection, as a model gives them."""
    rows = normal(tokens + GRAPH_PADDING, HEADS + 2 * KV_HEADS, dim)
    return rows.split([HEADS, KV_HEADS, KV_HEADS], 1)


def assert_serves(engine, steps=STEPS, stored=lambda k, v: (k, v), sinks=None, **options):
    def reference(inputs, dtype):
        out, lse = unfused(*(x[None].to("cpu", dtype) for x in inputs), SCALE, **options)
        if sinks is not None:
            out = out * (lse.transpose(1, 2) - sinks.to("cpu", dtype)).sigmoid()[..., None]
        return out[0]

    past = [[] for _ in steps[0]]
    for new in steps:
        q, k, v = projected(sum(new), engine.layer.head_size)
        out = engine.step(new, q, k, v, options["causal"])
        k, v = stored(k, v)
        for own, (start, end) in zip(past, pairwise([0, *accumulate(new)]), strict=True):
            own.append((k[start:end], v[start:end]))
            if start < end:
                inputs = q[start:end], *map(torch.cat, zip(*own, strict=True))
                exact, rounded = (reference(inputs, t) for t in (torch.float64, torch.float16))
                assert_within_bound(out[start:end], exact, rounded)


@pytest.mark.parametrize("layout", KVCacheLayout)
def test_steps_on_each_layout_of_the_cache(config, backend, layout):
    engine = Engine(config, layout=layout)
    assert engine.layer.attn_backend is backend
    assert_serves(engine, causal=True)


@pytest.mark.parametrize("causal", [True, False])
def test_a_window_with_a_softcap(config, causal):
    engine = Engine(config, per_layer_sliding_window=8, logits_soft_cap=2.0)
    assert_serves(engine, causal=causal, window_size=(7, 7), softcap=2.0)


def test_heads_of_512(config):
    assert_serves(Engine(config, dim=512), causal=True)


def test_alibi(config):
    slopes = [0.5, 0.25, 0.125, 0.0625]
    engine = Engine(config, alibi_slopes=slopes)
    assert_serves(engine, causal=True, alibi_slopes=torch.tensor(slopes))


def test_sinks_that_are_loaded_after_the_layer_is_made(config):
    sinks = torch.nn.Parameter(torch.zeros(HEADS, dtype=torch.bfloat16, device=DEVICE))
    engine = Engine(config, sinks=sinks)
    assert_serves(engine, causal=True, sinks=sinks.copy_(normal(HEADS) + 2))


@pytest.mark.parametrize("scales", [(0.5, 0.03125), ([0.5, 0.125], [0.03125, 2.0])])
def test_an_fp8_cache_with_sinks(config, scales):
    sinks = normal(HEADS) + 2
    engine = Engine(config, "fp8", sinks=sinks)
    scales = torch.tensor(scales, device=DEVICE)
    engine.layer._k_scale, engine.layer._v_scale = scales

    def stored(*rows):
        pairs = zip(rows, scales[..., None], strict=True)
        return [(x.float() / s).to(torch.float8_e4m3fn).float() * s for x, s in pairs]

    assert_serves(engine, stored=stored, sinks=sinks, causal=True)


def test_an_encoder(config):
    engine = Engine(config, attn_type=AttentionType.ENCODER_ONLY, per_layer_sliding_window=8)
    assert_serves(engine, [(21, 14, 3)], causal=False, window_size=(7, 7))


def test_the_run_that_measures_memory_has_no_metadata(config):
    engine = Engine(config)
    with set_forward_context(None, config, slot_mapping={}):
        assert not engine.layer(*(x.flatten(1) for x in projected(5))).any()


def test_a_causal_flag_for_each_request_is_refused(config):
    with pytest.raises(NotImplementedError, match="one `causal` for a step"):
        Engine(config).step(STEPS[0], *projected(35), causal=integers([1, 0, 1]))


@pytest.mark.parametrize(
    ("asked", "reason"),
    [
        ({"has_sink": True, "kv_cache_dtype": "fp8", "use_per_head_quant_scales": True}, None),
        ({"head_size": 1024}, "head_size"),
        ({"kv_cache_dtype": "fp8_e5m2"}, "kv_cache_dtype"),
        ({"kv_cache_dtype": "fp8", "head_size": 72}, "multiple of 16"),
        ({"kv_cache_dtype": "fp8", "head_size": 512}, "up to 256"),
        ({"use_mla": True}, "MLA"),
        ({"use_mm_prefix": True}, "multimodal"),
        ({"use_rswa": True}, "R-SWA"),
        ({"use_dcp": True}, "DCP"),
        ({"use_batch_invariant": True}, "batch invariance"),
    ],
)
def test_what_it_tells_vllm_before_the_start(backend, asked, reason):
    usual = {"head_size": 128, "dtype": torch.bfloat16, "kv_cache_dtype": "auto", "block_size": 16}
    flags = ["use_mla", "has_sink", "use_sparse", "use_mm_prefix", "use_per_head_quant_scales"]
    usual |= dict.fromkeys(flags, False) | {"attn_type": AttentionType.DECODER}
    hopper = DeviceCapability(9, 0)
    reasons = backend.validate_configuration(**usual | asked, device_capability=hopper)
    assert [reason in given for given in reasons] == ([True] if reason else [])
