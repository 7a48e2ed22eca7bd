"""The random tensors of a problem."""

import math
from dataclasses import dataclass

import torch

from . import mask_mods
from .problem import Problem

DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}

# Decoding goes round enough caches to fill L2 this many times, so that it reads from memory.
L2_MULTIPLE = 4
MOST_CACHES = 64

DESCALE = 2.0**-6
"""What every e4m3 input is multiplied by. Its largest number then stands for 7."""


@dataclass(frozen=True)
class Pages:
    """The keys and the values in shuffled pages, and the table that puts the pages in order.

    With no table, each sequence has one long page.
    """

    k: torch.Tensor
    v: torch.Tensor
    table: torch.Tensor | None


@dataclass(frozen=True)
class Inputs:
    """The arguments of one call. `attn_mask` broadcasts to (batch, heads, seq_q, seq_k)."""

    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    attn_mask: torch.Tensor | None = None
    dout: torch.Tensor | None = None
    pages: Pages | None = None
    slopes: torch.Tensor | None = None
    key_indices: torch.Tensor | None = None


def make_inputs(problem: Problem, device: torch.device, l2_bytes: int) -> list[Inputs]:
    """The inputs that successive calls go round: several caches when decoding, or else one set."""
    caches = math.ceil(L2_MULTIPLE * l2_bytes / problem.cache_bytes) if problem.reads_cache else 1
    generator = torch.Generator(device).manual_seed(0)
    return [_draw(problem, generator) for _ in range(min(caches, MOST_CACHES))]


def _draw(problem: Problem, generator: torch.Generator) -> Inputs:
    batch, seq, device = problem.batch, problem.seq, generator.device

    def normal(*shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=generator, device=device, dtype=DTYPES[problem.dtype])

    def uniform(*shape: int) -> torch.Tensor:
        return torch.rand(shape, generator=generator, device=device)

    q = normal(batch, problem.seq_q, problem.heads, problem.dim) * (problem.spread or 1)
    k, v = (normal(batch, seq, problem.kv_heads, dim) for dim in (problem.dim, problem.value_dim))
    attn_mask = mask_mods.dense(problem.pattern, seq, device) if problem.pattern else None
    match problem.modifier:
        case "bias":
            attn_mask = normal(1, problem.heads, problem.seq_q, seq)
        case "mask":
            attn_mask = uniform(batch, 1, problem.seq_q, seq) < 0.9
        case "padding":
            attn_mask = torch.arange(seq, device=device) < seq * (1 + uniform(batch, 1, 1, 1)) / 2
    dout = normal(*q.shape[:3], problem.value_dim) if problem.training else None
    pages = _in_pages(problem, k, v, problem.page_rows) if problem.page_rows else None
    if problem.cache_slots:
        pages = Pages(
            _at_start_of(problem.cache_slots, k), _at_start_of(problem.cache_slots, v), None
        )
    steps = torch.arange(1, problem.heads + 1, device=device)
    slopes = torch.exp2(-8 * steps / problem.heads) if problem.alibi else None
    if problem.fp8 in ("cache", "all"):
        q, k, v = to_e4m3(q) if problem.fp8 == "all" else q, to_e4m3(k), to_e4m3(v)
        pages = pages and Pages(to_e4m3(pages.k), to_e4m3(pages.v), pages.table)
    if problem.latent:
        v = k[..., : problem.value_dim]
        pages = pages and Pages(pages.k, pages.k[..., : problem.value_dim], pages.table)
    chosen = None
    if problem.chosen_keys:
        chosen = uniform(batch, problem.seq_q, seq).topk(problem.chosen_keys).indices.int()
    return Inputs(q, k, v, attn_mask, dout, pages, slopes, key_indices=chosen)


def _at_start_of(slots: int, rows: torch.Tensor) -> torch.Tensor:
    cache = rows.new_empty(len(rows), slots, *rows.shape[2:])
    cache[:, : rows.shape[1]] = rows
    return cache


def to_e4m3(tensor: torch.Tensor) -> torch.Tensor:
    return (tensor / DESCALE).clamp_(-448, 448).to(torch.float8_e4m3fn)


def _in_pages(problem: Problem, k: torch.Tensor, v: torch.Tensor, page_rows: int) -> Pages:
    lengths = torch.tensor(problem.lengths_k * problem.batch, device=k.device)[:, None]
    rows = torch.arange(math.ceil(max(problem.lengths_k) / page_rows) * page_rows, device=k.device)
    is_key = rows < lengths
    is_page = is_key[:, ::page_rows]
    count = int(is_page.sum())
    order = torch.randperm(count, generator=torch.Generator().manual_seed(0))
    table = torch.zeros_like(is_page, dtype=torch.long).masked_scatter(is_page, order.to(k.device))
    slots = (table[:, rows // page_rows] * page_rows + rows % page_rows)[is_key]

    def scattered(cache: torch.Tensor) -> torch.Tensor:
        pages = cache.new_zeros(count, page_rows, *cache.shape[2:])
        pages.flatten(0, 1)[slots] = cache.flatten(0, 1)
        return pages

    return Pages(scattered(k), scattered(v), table.int().contiguous())
