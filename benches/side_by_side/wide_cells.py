"""Head dims above 256, and latent attention (MLA) on all keys or on chosen ones, in bf16."""

from collections.abc import Iterator
from dataclasses import replace

from .cells import OURS, Cell, Contender, Metric
from .problem import Problem

# (batch, seq, heads, KV heads, dim, causal)
_WIDE = [
    (1, 6000, 32, 32, 512, True),
    (2, 4096, 8, 8, 512, False),
    (2, 9216, 1, 1, 512, False),
    (1, 4096, 32, 4, 512, True),
    (1, 12000, 8, 1, 512, True),
    (2, 5000, 8, 8, 320, True),
]

# (batch, query tokens, heads, keys, what bounds it)
_DECODES: list[tuple[int, int, int, int, Metric]] = [
    (96, 1, 16, 6144, "terabytes_per_s"),
    (4, 1, 32, 65536, "terabytes_per_s"),
    (96, 1, 128, 6144, "tflops"),
    (64, 2, 128, 8192, "tflops"),
]


def wide() -> Iterator[Cell]:
    for panel, training in {"forward": False, "both passes": True}.items():
        for batch, seq, heads, kv_heads, dim, causal in _WIDE:
            problem = Problem(batch, seq, heads, kv_heads, dim, causal, "bf16", training=training)
            masking = "causal" if causal else "full"
            label = f"{batch}×{seq}, {heads}/{kv_heads} heads, dim {dim}, {masking}"
            pytorch = Contender("pytorch", problem, "pytorch")
            yield Cell(panel, label, problem, baseline=pytorch, shows_memory=training)


def _latent(seq: int, heads: int, dim: int = 576) -> Problem:
    return Problem(1, seq, heads, 1, dim, dtype="bf16", dim_v=512, latent=True)


def latent() -> Iterator[Cell]:
    for batch, queries, heads, keys, metric in _DECODES:
        problem = replace(
            _latent(batch * keys, heads),
            causal=True,
            page_rows=64,
            packed_lengths=(keys,) * batch,
            query_lengths=(queries,) * batch,
        )
        panel = "decode, few heads" if metric == "terabytes_per_s" else "decode, many heads"
        label = f"{batch} of {queries}, {heads} heads, {keys} keys"
        yield Cell(panel, label, problem, metric, beside=(Contender("qv", problem, "qv", OURS),))
    for dim in (576, 512):
        problem = replace(_latent(8192, 128, dim), chosen_keys=2048)
        yield Cell("prefill, 2048 chosen keys", f"1×8192, 128 heads, dim {dim}", problem)
