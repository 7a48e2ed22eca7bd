"""The tuning table that the environment names."""

import json

import pytest
import torch

import flashcore
from flashcore import _devices, _hooks
from flashcore._native import Device


@pytest.mark.parametrize("bad", [{"blok_m": 128}, {"block_m": "128"}])
def test_a_bad_entry_gets_a_warning_and_the_others_apply(bad, tmp_path, monkeypatch):
    shape = {"batch": 1, "heads": 1, "kv_heads": 1, "seq_q": 32, "seq_k": 32}
    shape |= {"dim": 64, "dim_v": 64, "causal": False}
    entry = {"arch": "sm_90a", "sm_count": 132, "shape": shape, "family": "hopper"}
    entries = [entry | {"parameters": parameters} for parameters in (bad, {"dim_qk": 128})]
    table = tmp_path / "table.json"
    table.write_text(json.dumps({"format": 1, "entries": entries}))
    monkeypatch.setenv("FLASHCORE_TUNING", str(table))
    with pytest.warns(UserWarning, match=f"table.json: entry 1 .*`{next(iter(bad))}`"):
        device = _devices.tuned(Device.simulator("sm_90a"))

    monkeypatch.setitem(_devices.opened, _devices.CPU, device)
    q = torch.zeros(1, 32, 1, 64, dtype=torch.float16)
    with _hooks.recording_kernels() as names:
        flashcore.flash_attn_func(q, q, q)
    assert "_d128_" in names[0]
