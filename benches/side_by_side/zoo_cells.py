"""The attention layers of real models, as people call them, each against PyTorch's default.

A model gives the heads and the head dim. Where it does not fix the batch and the lengths, they are
drawn with its name as the seed. Every second model of a field is held out of all tuning.
"""

import math
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from .cells import Cell, Contender
from .problem import Problem

HALVES = ("tuning half", "held-out half")


@dataclass(frozen=True)
class Layer:
    model: str
    heads: int
    dim: int
    tokens: int
    """The length that the model fixes, or else the longest that is drawn."""
    kv_heads: int | None = None
    text_tokens: int | None = None
    """The keys of its cross-attention."""
    has_bias: bool = False

    def dense(self, batch: int, seq: int) -> Problem:
        problem = Problem(batch, seq, self.heads, self.kv_heads or self.heads, self.dim)
        return replace(problem, dtype="bf16", modifier="bias" if self.has_bias else None)

    def packed(self, lengths: list[int]) -> Problem:
        return replace(self.dense(1, sum(lengths)), packed_lengths=(*lengths,))


class Draw(random.Random):
    def between(self, least: int, most: int) -> int:
        """Each doubling is equally likely."""
        return round(least * math.pow(most / least, self.random()))

    def lengths(self, count: int, most: int) -> list[int]:
        return [self.between(16, most) for _ in range(count)]


Uses = dict[str, Problem]


def _decoder(layer: Layer, draw: Draw) -> Uses:
    def decoding(batch: int, keys: int) -> Problem:
        return replace(layer.dense(batch, keys), decode=True)

    def causal(problem: Problem, training: bool = False) -> Problem:
        return replace(problem, causal=True, training=training)

    few, many, longest = draw.between(1, 8), 2 ** draw.randint(6, 10), layer.tokens
    return {
        "prefill": causal(layer.dense(draw.between(1, 4), draw.between(64, longest))),
        "packed prefill": causal(layer.packed(draw.lengths(draw.between(4, 64), longest // 4))),
        "decode": decoding(few, draw.between(256, longest)),
        "batched decode": decoding(many, draw.between(32, 32768 // many)),
        "padded decode": replace(decoding(8 * few, draw.between(64, 1024)), modifier="padding"),
        "static cache": replace(decoding(few, draw.between(64, 1024)), cache_slots=4 * longest),
        "training": causal(layer.dense(few, 2 ** draw.randint(9, 11)), training=True),
    }


def _encoder(layer: Layer, draw: Draw) -> Uses:
    def padded() -> Problem:
        dense = layer.dense(2 ** draw.randint(3, 7), draw.between(48, layer.tokens))
        return replace(dense, modifier="padding")

    def packed() -> Problem:
        return layer.packed(draw.lengths(2 ** draw.randint(5, 8), layer.tokens))

    return {
        "one input": layer.dense(1, draw.between(32, layer.tokens)),
        "padded": padded(),
        "packed": packed(),
        "padded training": replace(padded(), training=True),
        "packed training": replace(packed(), training=True),
    }


def _fixed_length(layer: Layer, draw: Draw) -> Uses:
    def of_about(tokens: int) -> Problem:
        return layer.dense(max(1, tokens // layer.tokens), layer.tokens)

    batch = of_about(2 ** draw.randint(14, 16))
    uses = {"a few inputs": of_about(2 ** draw.randint(9, 12))}
    if layer.tokens <= 8192:
        uses |= {"a batch": batch, "training": replace(of_about(8192), training=True)}
    if layer.tokens <= 64 and not layer.has_bias:
        uses["packed"] = layer.packed([layer.tokens] * 256)
    if layer.text_tokens:
        uses["cross-attention"] = replace(layer.dense(2, layer.text_tokens), queries=layer.tokens)
    return uses


def _transcriber(layer: Layer, draw: Draw) -> Uses:
    """Its decoder attends to the encoder's output, and to a few words of its own."""
    beams, words = 5 * draw.between(1, 32), draw.between(16, 224)
    return _fixed_length(layer, draw) | {
        "cross-attention decode": replace(layer.dense(beams, layer.tokens), decode=True),
        "decode": replace(layer.dense(beams, words), decode=True),
    }


_FIELDS: list[tuple[Callable[[Layer, Draw], Uses], list[Layer]]] = [
    (
        _decoder,
        [
            Layer("Llama 3 8B", 32, 128, 8192, kv_heads=8),
            Layer("Qwen2.5 7B", 28, 128, 8192, kv_heads=4),
            Layer("GPT-2", 12, 64, 1024),
            Layer("OPT 1.3B", 32, 64, 2048),
            Layer("Qwen2.5 0.5B", 14, 64, 8192, kv_heads=2),
            Layer("Llama 3.2 1B", 32, 64, 8192, kv_heads=8),
            Layer("Gemma 2 9B", 16, 256, 8192, kv_heads=8),
            Layer("Gemma 3 1B", 4, 256, 8192, kv_heads=1),
            Layer("Phi-2", 32, 80, 2048),
            Layer("Phi-3 mini", 32, 96, 4096),
            Layer("Falcon 7B", 71, 64, 2048, kv_heads=1),
            Layer("Llama 3 70B on 8 GPUs", 8, 128, 8192, kv_heads=1),
            Layer("Llama 2 7B", 32, 128, 4096),
            Layer("SmolLM2 135M", 9, 64, 8192, kv_heads=3),
        ],
    ),
    (
        _encoder,
        [
            Layer("BERT base", 12, 64, 512),
            Layer("MiniLM", 12, 32, 256),
            Layer("ESM-2 8M", 20, 16, 1024),
            Layer("ESM-2 650M", 20, 64, 1024),
            Layer("ESM-2 150M", 20, 32, 1024),
            Layer("ESM-2 35M", 20, 24, 1024),
            Layer("wav2vec 2.0 large", 16, 64, 1000),
            Layer("HuBERT X-Large", 16, 80, 1000),
        ],
    ),
    (
        _fixed_length,
        [
            Layer("ViT-B/16", 12, 64, 197),
            Layer("CLIP ViT-L/14", 16, 64, 257),
            Layer("SigLIP so400m", 16, 72, 729),
            Layer("ViT-H/14", 16, 80, 257),
            Layer("Qwen2.5-VL windows", 16, 80, 64),
            Layer("CLIP ViT-B/32", 12, 64, 50),
            Layer("Swin-T windows", 6, 32, 49, has_bias=True),
            Layer("Swin-B 384 windows", 16, 32, 144, has_bias=True),
            Layer("AlphaFold triangles", 4, 32, 384, has_bias=True),
            Layer("AlphaFold MSA rows", 8, 32, 256, has_bias=True),
            Layer("Stable Diffusion 1.5 level 1", 8, 40, 4096, text_tokens=77),
            Layer("Stable Diffusion 1.5 level 2", 8, 80, 1024, text_tokens=77),
            Layer("Stable Diffusion 1.5 level 3", 8, 160, 256, text_tokens=77),
            Layer("SDXL level 3", 20, 64, 1024, text_tokens=77),
            Layer("FLUX.1", 24, 128, 4608),
            Layer("Stable Diffusion 3 medium", 24, 64, 4429),
            Layer("DiT-XL/2", 16, 72, 256),
            Layer("PixArt-Sigma", 16, 72, 4096, text_tokens=300),
            Layer("CogVideoX 2B", 30, 64, 17776),
            Layer("Wan2.1 1.3B", 12, 128, 32760, text_tokens=512),
        ],
    ),
    (_transcriber, [Layer("Whisper large", 20, 64, 1500), Layer("Whisper small", 12, 64, 1500)]),
]


def _shape(problem: Problem) -> str:
    tokens = f"{problem.batch}×{problem.seq}"
    if lengths := problem.packed_lengths:
        tokens = f"{len(lengths)} of up to {max(lengths)}"
    return f"{tokens}, {problem.heads}/{problem.kv_heads} heads, dim {problem.dim}"


def cells() -> Iterator[Cell]:
    for parity, half in enumerate(HALVES):
        for uses_of, layers in _FIELDS:
            for layer in layers[parity::2]:
                for use, problem in uses_of(layer, Draw(layer.model)).items():
                    label = f"{layer.model}, {use}, {_shape(problem)}"
                    yield Cell(half, label, problem, "us", Contender("pytorch", problem, "pytorch"))
