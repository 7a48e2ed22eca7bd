"""The ring's benchmark at a small size, which also runs the ring for eight ranks."""

import pytest

from side_by_side import ring


@pytest.mark.parametrize("backward", [False, True])
def test_eight_ranks_give_the_single_calls_result(device, monkeypatch, backward):
    monkeypatch.setattr(ring, "SIZES", ring.SIZES | {"heads": 2, "kv_heads": 1, "dim": 64})
    monkeypatch.setattr(ring, "queue", lambda call: (call()[0], lambda: 2.0))
    row = ring.measure(32, backward, 1, device)
    assert row["passed"]
    assert (row["sum_over_single"], row["slowest_over_fastest"]) == (8, 1)
