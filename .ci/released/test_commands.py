"""Command lines written against commit 64559b3. Do not edit them to make a change pass."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from formula import assert_close, attention, ints, normal
from safetensors.torch import load_file, save_file

HERE = Path(__file__).parent
HEAD = "format command card simulated arch sm_count driver cuda flashcore commit"
SMALL = "--device sim --heads 2 --seq 32"


def report(finished, fields):
    parsed = json.loads(finished.stdout)
    assert parsed["format"] == 1
    assert set(f"{HEAD} {fields}".split()) <= set(parsed)
    return parsed


@pytest.fixture
def run(shell):
    def run(flags, **tensors):
        save_file({name: x.detach().contiguous() for name, x in tensors.items()}, "in.safetensors")
        shell(f"flashcore run in.safetensors --device sim {flags}")
        return load_file("out.safetensors")

    return run


def test_run_with_modifiers_and_gradients(run):
    q, k, v, dout = normal(1, 5, 2, 16), normal(1, 9, 1, 16), normal(1, 9, 1, 8), normal(1, 5, 2, 8)
    slopes, sinks, bias = torch.rand(2), torch.randn(2), torch.randn(1, 1, 5, 9)
    mask = (torch.arange(9) != 2).view(1, 1, 1, 9)
    inputs = [x.requires_grad_() for x in (q, k, v, sinks)]
    scores = "--align top-left --scale 0.3 --window-left 2 --window-right 1 --softcap 2"
    modifiers = {"alibi_slopes": slopes, "sinks": sinks, "mask": mask, "bias": bias}
    got = run(f"-o out.safetensors --deterministic {scores}", q=q, k=k, v=v, dout=dout, **modifiers)
    out, lse = attention(q, k, v, 0.3, (2, 1), True, 2, slopes, bias + mask.log(), sinks)
    expected = [out, lse, *torch.autograd.grad(out, inputs, dout.double())]
    for name, value in zip(["out", "lse", "dq", "dk", "dv", "dsinks"], expected, strict=True):
        assert_close(got[name], value)


def test_run_on_each_layout(run):
    q, k, v = normal(1, 5, 2, 16), normal(1, 16, 1, 16), normal(1, 16, 1, 16)
    expected, _ = attention(q, k[:, :9], v[:, :9], window=(99, 0))
    flags = "--output out.safetensors --causal --align bottom-right"
    used = {"seqused_k": ints(9)}
    paged = run(f"{flags} --layout bshd --arch sm_80", q=q, k=k, v=v, block_table=ints([0]), **used)
    assert_close(paged["out"], expected)
    starts = {"cu_seqlens_q": ints(0, 5), "cu_seqlens_k": ints(0, 9)}
    assert_close(run(flags, q=q[0], k=k[0, :9], v=v[0, :9], **starts)["out"], expected[0])
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    flags += " --layout bhsd"
    out = run(f"{flags} --kernel hopper_f16_d64_128x128_s2_e32", q=q, k=k, v=v, **used)["out"]
    assert_close(out.transpose(1, 2), expected)
    dropped = [run(f"{flags} --dropout 0.5 --seed {n}", q=q, k=k, v=v)["out"] for n in (1, 1, 2)]
    assert torch.equal(dropped[0], dropped[1])
    assert not torch.equal(dropped[0], dropped[2])


@pytest.mark.parametrize(
    "flags",
    [
        "--device sim -b 1,2 --heads 2 --kv-heads 1 -s 32 --seq-q 4 -d 32 --dim-v 16 --layout bhsd",
        f"{SMALL} --batch 1 --dim 64 --dtype f16,bf16 --rounds 3 --replay-ms 5 --arch sm_89",
        f"{SMALL} --causal --align top-left --scale 0.2 --window-left 8 --window-right 0",
        f"{SMALL} --softcap 5 --dropout 0.1 --alibi --sinks --mask full --bias heads --f32-bias",
        f"{SMALL} --mask keys --bias queries --arch sm_86",
        f"{SMALL} --mask shared --arch sm_90a",
        f"{SMALL} --seq-q 1 --page-size 0,16 --splits 0,2 --append --rotary",
        f"{SMALL} --kernel auto,ampere_f16_d64",
        f"{SMALL} --backward --deterministic",
        f"{SMALL} --ladder",
        f"{SMALL} --sweep",
        "--device sim --heads 1 --lengths 3,20",
    ],
)
def test_bench(shell, flags):
    results = report(shell(f"flashcore bench --json {flags}"), "rounds replay_ms")["results"]
    is_ladder = flags.endswith(("--ladder", "--sweep"))
    fields = {"rung", "gain"} if is_ladder else {"dispatched", "splits", "counters"}
    fields |= {"workload", "kernel", "max_error", "resources"}
    assert results
    assert all(result["correct"] and fields <= set(result) for result in results)


def test_check(shell):
    line = "flashcore check --device sim faults/diagonal --skip sm_80 --seed 1 --timeout 60"
    checked = report(shell(f"{line} --quick --json"), "seconds groups kernels stopped_at not_run")
    assert checked["total"]["passed"] > 0
    assert checked["failures"] == []
    listed = shell("flashcore check --device sim --list --full --random 4").stdout
    groups = (
        "kernels shapes dims scales views windows modifiers packed caches append splits "
        "out-of-range faults dropout gradients random random-gradients"
    )
    assert [group for group in groups.split() if f"{group}/" not in listed] == []
    assert "ampere" in shell("flashcore check --device sim --list --kernel ampere_f16").stdout


@pytest.mark.parametrize(
    "line",
    [
        "check --compare-sim faults/diagonal",
        "profile hopper --strict --json --out o --ncu ncu --max-error 1e-3 --latency 30/24/20 "
        "--occupancy 20/25/30 --eligible-warps 2/3/4 --issue-slots=-/60/70 "
        "--tensor-activity=-/65/70 -- --seq 64",
        "tune --shipped --table t.json --python python3 --ncu ncu",
        "tune --audit",
    ],
)
def test_what_needs_a_gpu_gets_as_far_as_asking_for_one(shell, line):
    assert "GPU" in shell(f"flashcore --device sim {line}", code=2).stderr


def test_tune(shell):
    shutil.copy(HERE / "every-key.toml", "evo.toml")
    tuned = shell("flashcore tune --device sim --json --only block_m=128,num_warps=8")
    assert report(tuned, "top_k baselines commit_sha timestamp")["candidates"][0]["failure"] is None
    shell("flashcore tune --device sim --out logs --restart")
    assert {path.name for path in Path("logs").iterdir()} >= {
        "evo_sim_log.csv",
        "evo_sim_best.json",
    }
    assert "needs Rust" in shell("flashcore tune --prebuild built", code=2).stderr


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("flashcore", "--version --device auto gpu sim"),
        ("flashcore bench", "--suite small grid decode packed --no-causal"),
        ("cargo xtask", "bench test build-ptx inspect profile tune bundle lint-kernels"),
        ("cargo xtask test", "--no-python"),
        ("cargo xtask build-ptx", "--list --check --no-ship --out --variant --variants-from"),
        ("cargo xtask inspect", "--ptx --sass --diff --json --check --arch --no-sim --kernels"),
        (
            "cargo xtask bundle",
            "--out --kernels --candidates --without --keep-ptx tests criterion python",
        ),
    ],
)
def test_what_is_too_slow_to_run_is_still_offered(shell, command, words):
    offered = re.findall(r"[\w-]+", shell(f"{command} --help").stdout)
    assert set(words.split()) <= set(offered)
