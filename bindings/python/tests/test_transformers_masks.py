"""The masks that models get: element for element transformers' own, and open to edits."""

import copy
import random

import pytest
import torch

import flashcore
from flashcore import _hooks
from oracle import DEVICE, assert_attention, needs_gpu, qkv
from tiny_models import assert_as_eager, batch, models, transformers

masking = pytest.importorskip("transformers.masking_utils")


def create(name, implementation, queries, kept=None, cache=None, **others):
    flashcore.register_transformers()
    config = transformers.LlamaConfig(
        sliding_window=3, attention_chunk_size=4, attn_implementation=implementation
    )
    embeddings = torch.empty(2, queries, 0, dtype=torch.float16, device=DEVICE)
    if "bidirectional" in name:
        return getattr(masking, name)(config, embeddings, kept, **others)
    return getattr(masking, name)(config, embeddings, kept, cache, **others)


def random_request(draw, name):
    """The arguments of a mask: a cache of some kind, padding, and packing or an overlay."""
    queries, past, request = draw.choice([1, 2, 9]), 0, {}
    if "causal" in name and (kind := draw.choice(["", "dynamic", "static"])):
        window = {"sliding_window": 3} if "sliding" in name else {}
        config = transformers.LlamaConfig(num_hidden_layers=1, **window)
        cache = transformers.DynamicCache(config=config)
        request["cache"] = transformers.StaticCache(config, 20) if kind == "static" else cache
        past = draw.choice([1, 5])
        request["cache"].update(*torch.zeros(2, 2, 1, past, 8, device=DEVICE), 0)
    if hidden := draw.choice([None, None, [], [0], [-1], [0, -1], [(past + queries) // 2]]):
        request["kept"] = torch.ones(2, past + queries, dtype=torch.bool, device=DEVICE)
        request["kept"][1, hidden] = False
    overlay = draw.choice(["", "packed", "packed", "or", "and", "blocks"])
    if overlay in ("packed", "blocks") and "causal" in name:
        request["position_ids"] = (torch.arange(queries, device=DEVICE) % 6).expand(2, -1)
    if overlay == "blocks" and "causal" in name and "chunked" not in name:
        request["block_sequence_ids"] = (torch.arange(past + queries, device=DEVICE) // 2).expand(
            2, -1
        )
    if overlay in ("or", "and"):
        request[f"{overlay}_mask_function"] = lambda batch, head, query, key: key % 2 == 0
    return queries, request


@pytest.mark.parametrize(
    "name",
    [
        "create_causal_mask",
        "create_sliding_window_causal_mask",
        "create_chunked_causal_mask",
        "create_bidirectional_mask",
        "create_bidirectional_sliding_window_mask",
    ],
)
def test_a_mask_and_the_attention_under_it_are_eagers(name):
    draw = random.Random(name)
    for _ in range(30):
        queries, request = random_request(draw, name)
        additive = create(name, "eager", queries, **request)
        mask = create(name, "rust_attention", queries, **request)
        if additive is None:
            assert mask is None
            continue
        visible = additive == 0
        inputs = [t.transpose(1, 2) for t in qkv(2, queries, visible.shape[3], 1, 1)]
        out = transformers.AttentionInterface()["rust_attention"](None, *inputs, mask)[0]
        q, k, v = (tensor.float() for tensor in inputs)
        weights = (q @ k.mT / 8).masked_fill(~visible, -torch.inf).softmax(3).nan_to_num()
        torch.testing.assert_close(out.float(), (weights @ v).transpose(1, 2), atol=4e-3, rtol=0)
        assert visible.all() if mask is None else torch.equal(mask, visible), request


@needs_gpu
@pytest.mark.parametrize("reason", ["image spans", "padding"])
def test_a_long_mask_skips_what_it_hides_unasked(reason):
    position = torch.arange(2100, device=DEVICE).expand(2, -1)
    request = {"kept": position % 1000 < 700}
    if reason == "image spans":
        request = {"block_sequence_ids": (position // 256).where(position % 768 >= 512, -1)}
    q, k, v = qkv(2, 2100, 2100, heads=8, kv_heads=4)
    mask = create("create_causal_mask", "rust_attention", 2100, **request)
    attend = transformers.AttentionInterface()["rust_attention"]
    with _hooks.recording_kernels() as kernels:
        out = attend(None, *(x.transpose(1, 2) for x in (q, k, v)), mask)[0]
    assert "listed" in kernels[0]
    visible = create("create_causal_mask", "eager", 2100, **request) == 0
    assert_attention(out, q, k, v, visible=visible)


def by_assignment(mask):
    mask[..., :4] = True


def through_a_view(mask):
    mask[:, 0].narrow(2, 0, 4).fill_(True)


def through_data(mask):
    mask.data[..., :4] = True


def by_an_operator(mask):
    mask |= torch.arange(11, device=DEVICE) < 4


def as_an_output(mask):
    torch.logical_or(mask.clone(), torch.arange(11, device=DEVICE) < 4, out=mask)


@pytest.mark.parametrize(
    ("edit", "way"),
    [
        *((edit, "plain") for edit in (through_a_view, through_data, by_an_operator, as_an_output)),
        *((by_assignment, way) for way in ("plain", "inference", "compiled")),
    ],
)
def test_a_mask_edited_in_place(edit, way):
    tokens, trio = batch(padding=0)[0]["input_ids"], models("llama", num_hidden_layers=1)
    embeddings = torch.empty(2, 11, 0, dtype=torch.float16, device=DEVICE)
    visible = torch.ones(2, 1, 11, 11, dtype=torch.bool, device=DEVICE).tril()
    by_assignment(visible)

    def edited(model):
        mask = masking.create_causal_mask(
            model.config, embeddings, None, None, allow_is_causal_skip=False
        )
        edit(mask)
        return model(tokens, mask).logits

    def logits(model):
        if model is not trio[2]:
            return model(tokens, torch.where(visible, 0, -1e4).to(model.dtype)).logits
        if way == "compiled":
            return torch.compile(edited, fullgraph=True, backend="aot_eager")(model)
        with torch.inference_mode(way == "inference"):
            return edited(model)

    assert_as_eager(logits, *trio)


def test_a_mask_is_not_changed_by_what_it_was_made_from():
    kept = batch(padding=4)[1]
    cache = transformers.StaticCache(transformers.LlamaConfig(num_hidden_layers=1), 20)
    cache.update(*torch.zeros(2, 2, 1, 10, 8, device=DEVICE), 0)
    expected = create("create_causal_mask", "sdpa", 1, kept, cache)
    mask = create("create_causal_mask", "rust_attention", 1, kept, cache)
    kept.fill_(True)
    cache.reset()
    assert torch.equal(mask, expected)


def test_a_mask_is_copied_and_moved_as_any_tensor_is():
    def make(implementation="rust_attention"):
        return create("create_causal_mask", implementation, 11, kept)

    kept = batch(padding=4)[1]
    assert torch.equal(copy.deepcopy(make()), make("sdpa"))
    assert make().tolist() == make("sdpa").tolist()
    assert torch.equal(make().to(torch.int8), make("sdpa").to(torch.int8))
    assert torch.equal(make().to("cpu"), make("sdpa").cpu())
    assert (~make().to("meta")).device.type == "meta"
