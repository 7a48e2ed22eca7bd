"""Documents packed in a row give what each gives alone."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from flashcore import _hooks
from oracle import DEVICE, assert_within_bound, integers, needs_gpu
from tiny_models import assert_as_eager, models, recording_calls, transformers


def packed(rows, given):
    """The inputs for rows of documents of these lengths."""
    lengths = [length for row in rows for length in row]
    positions = torch.cat([torch.arange(length) for length in lengths]).view(len(rows), -1)
    inputs = {"input_ids": torch.randint(2, 64, positions.shape, device=DEVICE)}
    if "positions" in given:
        inputs["position_ids"] = positions.to(DEVICE)
    if "lengths" in given:
        inputs["cu_seq_lens_q"] = inputs["cu_seq_lens_k"] = integers([0, *lengths]).cumsum(0).int()
        inputs["max_length_q"] = inputs["max_length_k"] = max(lengths)
    return inputs, lengths


def alone(model, inputs, lengths):
    documents = inputs["input_ids"].flatten().split(lengths)
    return torch.cat([model(document[None])[0][0] for document in documents])


def assert_apart(trio, inputs, lengths, run=None, reads_a_mask=False):
    def results(model):
        if model is not trio[2]:
            return alone(model, inputs, lengths)
        with recording_calls() as calls:
            result = (run or model)(**inputs)[0].flatten(0, 1)
        assert reads_a_mask or all("cu_seqlens_q" in call and "mask" not in call for call in calls)
        return result

    assert_as_eager(results, *trio)


@pytest.mark.parametrize("given", [["positions"], ["lengths"], ["positions", "lengths"]], ids=str)
@pytest.mark.parametrize("use_cache", [False, True])
@pytest.mark.parametrize(
    ("kind", "rows"),
    [("mistral", [[3, 5]]), ("llama", [[1, 1, 6], [8]]), ("gemma2", [[7, 2], [3, 6]])],
)
def test_any_window_and_cache_setting(kind, rows, use_cache, given):
    inputs, lengths = packed(rows, given)
    assert_apart(models(kind), inputs | {"use_cache": use_cache}, lengths)


@pytest.mark.parametrize("given", [["positions"], ["positions", "lengths"]], ids=str)
def test_an_encoder(given):
    assert_apart(models("bert", transformers.AutoModel), *packed([[3, 5]], given))


@pytest.mark.parametrize("given", [["positions"], ["lengths"]], ids=str)
def test_a_static_cache_and_a_mask_that_hides_nothing(given):
    inputs, lengths = packed([[3, 5], [6, 2]], given)
    trio = models("llama")
    inputs["past_key_values"] = transformers.StaticCache(trio[2].config, max_cache_len=16)
    assert_apart(trio, inputs | {"attention_mask": torch.ones_like(inputs["input_ids"])}, lengths)


@pytest.mark.parametrize("compiled", [False, True])
def test_the_first_document_goes_on_from_a_cache(compiled):
    inputs, lengths = packed([[5, 4], [7, 2]], ["positions"])
    trio = models("llama", num_hidden_layers=1)
    cache = transformers.StaticCache(trio[2].config, max_cache_len=16)
    rest = torch.compile(trio[2], fullgraph=True, backend="aot_eager") if compiled else trio[2]

    def in_two_parts(input_ids, position_ids):
        first = trio[2](input_ids[:, :3], past_key_values=cache)
        second = rest(input_ids[:, 3:], position_ids=position_ids[:, 3:], past_key_values=cache)
        return [torch.cat([first.logits, second.logits], 1)]

    torch.compiler.reset()
    assert_apart(trio, inputs, lengths, in_two_parts, reads_a_mask=True)


@pytest.mark.parametrize("given", [["positions"], ["lengths"]], ids=str)
@pytest.mark.parametrize(
    ("hidden", "reads_a_mask"), [([6, 7], False), ([0, 1], False), ([5], True)]
)
def test_padding_beside_the_documents(hidden, reads_a_mask, given):
    inputs, lengths = packed([[3, 5], [2, 4, 2]], given)
    kept = torch.ones(2, 8, dtype=torch.bool, device=DEVICE)
    kept[1, hidden] = False
    trio = models("llama")

    def logits(model):
        if model is not trio[2]:
            return alone(model, inputs, lengths)[kept.flatten()]
        return model(**inputs, attention_mask=kept).logits[kept]

    with recording_calls() as calls:
        assert_as_eager(logits, *trio)
    assert all(("mask" in call) == reads_a_mask for call in calls)


def test_tokens_past_the_last_length_form_a_document():
    inputs, lengths = packed([[3, 5]], ["lengths"])
    inputs["cu_seq_lens_q"], inputs["cu_seq_lens_k"] = integers([0, 3]), integers([0, 3])
    assert_apart(models("llama"), inputs, lengths)


@pytest.mark.parametrize(
    ("kind", "given", "use_cache"),
    [("llama", "positions", True), ("gpt_oss", "positions", False), ("mistral", "lengths", True)],
)
def test_one_compiled_graph_serves_any_number_of_documents(kind, given, use_cache):
    trio = models(kind, num_hidden_layers=1)
    torch.compiler.reset()
    backend = "inductor" if DEVICE == "cuda" else "aot_eager"
    compiled = torch.compile(trio[2], fullgraph=True, backend=backend)
    for number, rows in enumerate([[[3, 9]], [[2, 9, 1]], [[12]]]):
        inputs, lengths = packed(rows, [given])

        def weight_gradients(model, inputs=inputs, lengths=lengths):
            model.zero_grad()
            if model is trio[2]:
                logits = compiled(**inputs, use_cache=use_cache).logits
            else:
                logits = alone(model, inputs, lengths)
            logits.float().square().mean().backward()
            return [weight.grad.cpu() for weight in model.parameters()]

        with (
            torch._dynamo.config.patch(error_on_recompile=number > 0),
            _hooks.recording_kernels() as kernels,
        ):
            for exact, rounded, ours in zip(*map(weight_gradients, trio), strict=True):
                assert_within_bound(ours, exact, rounded, times=3, floor=2e-4)
        assert kernels
        assert not any("general" in name for name in kernels)
        if given == "lengths":
            break


def test_no_dense_mask_is_ever_made():
    class Largest(TorchDispatchMode):
        elements = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor) and result.dtype == torch.bool:
                self.elements = max(self.elements, result.untyped_storage().nbytes())
            return result

    model = models("mistral", num_hidden_layers=1)[2]
    with torch.no_grad(), Largest() as largest:
        model(**packed([[40, 24]], ["positions"])[0], use_cache=False)
    assert 0 < largest.elements <= 65


def test_positions_that_change_in_place_under_one_mask():
    trio = models("llama")
    embeddings = torch.empty(1, 8, 0, dtype=torch.float16, device=DEVICE)
    mask = transformers.masking_utils.create_causal_mask(trio[2].config, embeddings, None, None)
    buffer = torch.empty(1, 8, dtype=torch.long, device=DEVICE)
    for rows in ([[3, 5]], [[6, 2]]):
        inputs, lengths = packed(rows, ["positions"])
        inputs.update(position_ids=buffer.copy_(inputs["position_ids"]), attention_mask=mask)
        assert_apart(trio, inputs, lengths)


@needs_gpu
@pytest.mark.parametrize("given", [["positions"], ["positions", "lengths"]], ids=str)
def test_a_cuda_graph_follows_the_documents(given):
    trio = models("llama")
    buffers = packed([[3, 5]], given)[0]
    graph = torch.cuda.CUDAGraph()
    with torch.no_grad():
        trio[2](**buffers, use_cache=False)
        with torch.cuda.graph(graph):
            output = trio[2](**buffers, use_cache=False)

    def replay(**inputs):
        for name, value in inputs.items():
            if isinstance(value, torch.Tensor):
                buffers[name].copy_(value)
        graph.replay()
        trio[2](inputs["input_ids"])  # `assert_as_eager` looks for a launch.
        return output

    assert_apart(trio, *packed([[6, 2]], given), replay, reads_a_mask=True)


@needs_gpu
def test_the_compilers_cuda_graphs_follow_the_documents():
    trio = models("llama", num_hidden_layers=1)
    torch.compiler.reset()
    compiled = torch.compile(trio[2], fullgraph=True, mode="reduce-overhead")
    for rows in ([[3, 9]], [[12]], [[2, 9, 1]], [[4, 4, 2, 2]], [[6, 6]]):
        inputs, lengths = packed(rows, ["positions"])

        def logits(model, inputs=inputs, lengths=lengths):
            if model is trio[2]:
                return compiled(**inputs, use_cache=False).logits[0]
            return alone(model, inputs, lengths)

        assert_as_eager(logits, *trio)
