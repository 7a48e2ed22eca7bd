"""Opens files as commit 64559b3 wrote or read them. Do not edit or regenerate those."""

import json
import re
import shutil
from pathlib import Path

import pytest

HERE = Path(__file__).parent


def test_a_tuning_table_has_no_faulty_entry_and_still_chooses_kernels(shell):
    table = json.loads((HERE / "table.json").read_text())
    # The library's own table would make the same choices, so one entry gets an unlikely one.
    first = table["entries"][0]
    first["shape"] |= {"batch": 1, "heads": 1, "kv_heads": 1, "seq_q": 32, "seq_k": 32}
    first["shape"] |= {"dim": 64, "dim_v": 64, "causal": False}
    first["parameters"] = {"dim_qk": 128}
    Path("edited.json").write_text(json.dumps(table))
    bench = "flashcore bench --device sim --heads 1 --seq 32 --json --tuning"
    assert "_d128_" in json.loads(shell(f"{bench} edited.json").stdout)["results"][0]["kernel"]
    warnings = shell(f"{bench} {HERE}/table.json").stderr.splitlines()
    # An entry may name a kernel that no longer ships.
    assert [line for line in warnings if "kernel loaded so far" not in line] == []


@pytest.mark.parametrize(
    ("name", "candidates"), [("evo", 192), ("hopper", 24), ("ampere", 14), ("registers", 48)]
)
def test_a_search_configuration_has_the_same_space(shell, name, candidates):
    listed = json.loads(shell(f"flashcore tune --list --json --config {HERE}/{name}.toml").stdout)
    assert sum(candidate["refusal"] is None for candidate in listed["candidates"]) == candidates


def test_a_search_resumes_from_its_log(shell):
    log = Path(shutil.copy(HERE / "every-key_sim_log.csv", "."))
    rows = log.read_text().splitlines()
    log.write_text("\n".join(rows[:3]) + "\n")
    tuned = shell(f"flashcore tune --device sim --config {HERE}/every-key.toml --out .")
    assert "resuming after the 2 rows" in tuned.stderr
    assert log.read_text().splitlines()[:3] == rows[:3]
    assert len(log.read_text().splitlines()) == len(rows)


def test_the_log_of_another_search_is_kept_whole(shell):
    shutil.copy(HERE / "hopper_log.csv", "every-key_sim_log.csv")
    shell(f"flashcore tune --device sim --config {HERE}/every-key.toml --out .")
    assert Path("every-key_sim_log.1.csv").read_bytes() == (HERE / "hopper_log.csv").read_bytes()


def test_a_folder_of_kernels_is_refused_with_a_command_that_makes_it_run(shell):
    # xtask's own tests read every record. Here one kernel of each pass and family is compiled.
    names = [
        "hopper_f16_d64_128x128_s2_e32",
        "ampere_f16_d64_64x128_b3",
        "hopper_backward_f16_d64_128x128_s4_p64_kreg",
        "ampere_backward_f16_d64_64x128_s2_p32_w4",
    ]
    header, *records = (HERE / "kernels/manifest.jsonl").read_text().splitlines()
    kept = [record for record in records if json.loads(record)["name"] in names]
    folder = Path("my kernels")
    folder.mkdir()
    (folder / "manifest.jsonl").write_text("\n".join([header, *kept]))
    for name in names:
        (folder / f"{name}.ptx").write_text("trap;")

    bench = f"flashcore bench --device sim --heads 1 --seq 32 --json --kernels '{folder}' --kernel"
    refusal = shell(f"{bench} {names[0]}", code=2).stderr
    (command,) = re.findall(r"`(.*?)`", refusal)
    shell(command)
    for name in names:
        (result,) = json.loads(shell(f"{bench} {name}").stdout)["results"]
        assert (result["kernel"], result["correct"]) == (name, True)
