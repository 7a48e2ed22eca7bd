"""The operators that programs exported with version 0.1 call, with the arguments that they pass."""

import io

import torch

from flashcore import flash_attn_func, flash_attn_with_kvcache
from oracle import gradients, integers, normal, qkv


def fields(seqused_k=None):
    scores = (0.2, True, 9, None, 30.0, None)
    return *scores, 0.0, True, False, False, *[None] * 7, seqused_k, *[None] * 5


SAME = {"softmax_scale": 0.2, "causal": True, "window_size": (9, -1), "softcap": 30.0}


def test_a_saved_program_loads_and_trains():
    class Model(torch.nn.Module):
        def forward(self, q, k, v):
            return torch.ops.flashcore.forward.default(q, k, v, *fields())[0]

    inputs, dout, file = qkv(batch=1), normal(1, 19, 4, 64), io.BytesIO()
    torch.export.save(torch.export.export(Model(), inputs), file)
    program = torch.export.load(io.BytesIO(file.getvalue()))
    assert "flashcore.forward.default" in str(program.graph)
    expected = gradients(lambda *x: flash_attn_func(*x, **SAME, deterministic=True), inputs, dout)
    assert all(map(torch.equal, gradients(program.module(), inputs, dout), expected))

    results = torch.ops.flashcore.forward(*inputs, *fields())
    by_hand = torch.ops.flashcore.backward(*inputs, *results, dout, *fields())
    assert all(map(torch.equal, by_hand, expected))


def test_appending():
    q, *new = qkv(seq_q=2, seq_k=2)
    ours, used = normal(2, 2, 37, 2, 64), integers([3, 20])
    theirs = ours.clone()
    out, _ = torch.ops.flashcore.append_and_forward(q, *ours, *fields(used), *new, None, None, True)
    assert torch.equal(out, flash_attn_with_kvcache(q, *theirs, *new, cache_seqlens=used, **SAME))
    assert torch.equal(ours, theirs)
