//! `flashcore tune` in the simulator, among the shipped kernels and damaged copies of them.

use std::collections::HashMap;
use std::fs;
use std::path::Path;

use flashcore::unstable::Catalog;
use serde_json::json;
use tempfile::TempDir;

use crate::{Finished, flashcore_in};

/// The tile sweep's four kernels with 64 keys, and four that need too much shared memory.
const CONFIG: &str = r#"family = "tiled"
[budget]
generations = 1
first = "grid"
[trial]
timeout_s = 600
[fixed]
vec_width = 8
smem_stage = 2
use_wmma = true
reduce = "warp"
half_scores = true
row_state = "shared"
[space]
block_n = [64, 256]
block_m = [64, 128]
num_warps = [4, 8]
"#;

fn folder_with(config: &str) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("evo.toml"), config).unwrap();
    folder
}

fn tune(folder: &TempDir, arguments: &str) -> Finished {
    flashcore_in(folder.path(), &format!("tune --device sim {arguments}"))
}

fn rows(path: &Path) -> Vec<HashMap<String, String>> {
    csv::Reader::from_path(path).unwrap().deserialize().map(Result::unwrap).collect()
}

fn log_of(folder: &TempDir) -> std::path::PathBuf {
    folder.path().join("evidence/evo_sim_log.csv")
}

fn kernel(tile: &str) -> String {
    format!("tiled_f16_d64_{tile}_v8_s2_u4_mma_half_shared")
}

#[test]
fn without_a_gpu_candidates_are_checked_and_no_time_is_invented() {
    let folder = folder_with(CONFIG);
    let report = tune(&folder, "--json").exits_with(0).json();
    assert_eq!((&report["top_k"], &report["baselines"]), (&json!([]), &json!({})));
    assert!(fs::read_to_string(log_of(&folder)).unwrap().starts_with(
        "commit_sha,generation,variant_id,BLOCK_M,NUM_WARPS,VEC_WIDTH,SMEM_STAGE,USE_WMMA,REDUCE,\
         time_us,sdpa_us,speedup,correct,build_ok,ncu_sm_busy,ncu_dram_util,ncu_tensor_active,\
         timestamp,BLOCK_N,"
    ));
    let rows = rows(&log_of(&folder));
    assert_eq!(rows.len(), 8);
    for row in &rows {
        let fits = row["BLOCK_N"] == "64";
        assert_eq!(row["build_ok"], fits.to_string());
        assert_eq!(row["correct"], if fits { "true" } else { "" });
        assert_eq!(row["failure"].contains("bytes of shared memory"), !fits);
        assert!(
            ["time_us", "sdpa_us", "speedup", "ncu_sm_busy"].iter().all(|c| row[*c].is_empty())
        );
    }
}

#[test]
fn a_cut_log_resumes_and_another_search_moves_it_aside() {
    let folder = folder_with(CONFIG);
    let log = log_of(&folder);
    tune(&folder, "").exits_with(0);
    // A mark shows that the finished rows are kept, and not measured again.
    let marked = fs::read_to_string(&log).unwrap().replace(",simulator,", ",kept,");
    let lines: Vec<_> = marked.lines().collect();
    fs::write(&log, format!("\u{feff}{}\r\n{}", lines[..3].join("\r\n"), &lines[3][..70])).unwrap();
    assert!(tune(&folder, "").exits_with(0).stderr.contains("resuming after the 2 rows"));
    let kept = |path: &Path| rows(path).iter().map(|row| row["card"] == "kept").collect::<Vec<_>>();
    assert_eq!(kept(&log), [true, true, false, false, false, false, false, false]);

    fs::write(folder.path().join("evo.toml"), format!("seed = 5\n{CONFIG}")).unwrap();
    tune(&folder, "").exits_with(0);
    assert!(kept(&log.with_extension("1.csv"))[0] && !kept(&log)[0]);
}

/// Writes a folder of kernels whose PTX starts with, or has replaced, what the edits say.
fn write_damaged(folder: &Path, edits: &[(&str, &str, &str)]) {
    let mut manifest = json!({ "format": 2, "layout": flashcore_kernels::LAYOUT }).to_string();
    for (tile, old, new) in edits {
        let shipped = Catalog::shipped().find(&kernel(tile)).unwrap();
        let ptx = shipped.ptx().unwrap();
        assert!(ptx.contains(old));
        fs::write(folder.join(format!("{}.ptx", shipped.name)), ptx.replace(old, new)).unwrap();
        let entry = json!({
            "name": shipped.name, "variant": shipped.variant,
            "registers": 0, "spill_bytes": 0, "stack_bytes": 0, "sha256": "",
        });
        manifest += &format!("\n{entry}");
    }
    fs::write(folder.join("manifest.jsonl"), manifest).unwrap();
}

#[test]
fn faults_and_wrong_results_are_logged_and_the_search_goes_on() {
    let folder = folder_with(&CONFIG.replace("[64, 256]", "[64]"));
    let edits = [("64x64_w4", "bar.sync 0;", "trap;"), ("64x64_w8", "ex2.approx", "rcp.approx")];
    write_damaged(folder.path(), &edits);
    tune(&folder, "").exits_with(0);
    let rows = rows(&log_of(&folder));
    let correct: Vec<_> = rows.iter().map(|row| &row["correct"]).collect();
    assert_eq!(correct, ["false", "false", "true", "true"]);
    assert!(rows[0]["failure"].contains("trap") && rows[1]["failure"].contains("expected"));
}

#[test]
fn a_hang_costs_its_time_out_and_a_new_worker_goes_on() {
    let config = CONFIG.replace("[64, 256]", "[64]").replace("[64, 128]", "[64]");
    let folder = folder_with(&config.replace("timeout_s = 600", "timeout_s = 4"));
    let counting = "{ .reg .b32 n; AGAIN: add.u32 n, n, 1; bra.uni AGAIN; }";
    write_damaged(folder.path(), &[("64x64_w4", "bar.sync 0;", counting)]);
    tune(&folder, "").exits_with(0);
    let rows = rows(&log_of(&folder));
    assert_eq!([&rows[0]["failure"], &rows[1]["correct"]], ["no result within 4 s", "true"]);
}

#[test]
fn failures_in_a_row_end_the_search_with_an_error_code() {
    let config = CONFIG.replace("[64, 256]", "[256, 64]");
    let folder = folder_with(&config.replace("[trial]", "failures_in_a_row = 3\n[trial]"));
    assert!(tune(&folder, "").exits_with(1).stdout.contains("failures in a row"));
    assert_eq!(rows(&log_of(&folder)).len(), 3);
}

#[test]
fn one_candidate_runs_alone_and_writes_nothing() {
    let folder = folder_with(CONFIG);
    let report = tune(&folder, "--json --only BLOCK_M=128,num_warps=8").exits_with(0).json();
    let tried = json!([{ "variant_id": kernel("128x64_w8"), "time_us": null, "failure": null }]);
    assert_eq!(report["candidates"], tried);
    assert!(!folder.path().join("evidence").exists());
}

#[test]
fn what_cannot_be_done_is_refused_by_name() {
    let folder = folder_with(CONFIG);
    fs::write(folder.path().join("table.json"), "{\"format\": 9}").unwrap();
    for (arguments, cause) in [
        ("--config none.toml", "cannot read none.toml"),
        ("--only blok_m=32", "no parameter `blok_m`"),
        ("--only block_n=256", "bytes of shared memory"),
        ("--only unroll=2", "is prebuilt"),
        ("--prebuild out", "needs Rust"),
        ("--table new.json", "dispatch never picks"),
        ("--table table.json", "has format 9"),
        ("--tuning table.json", "has format 9"),
        ("--audit", "needs a GPU"),
    ] {
        tune(&folder, arguments).refuses(&[cause]);
    }
}

#[test]
fn a_tuning_table_changes_which_kernel_runs() {
    let folder = tempfile::tempdir().unwrap();
    let bench = |flags: &str| {
        let command = format!("bench --device sim --json --heads 1 --seq 64 {flags}");
        flashcore_in(folder.path(), &command).exits_with(0).json()
    };
    let untuned = bench("");
    let shape = json!({
        "batch": 1, "heads": 1, "kv_heads": 1, "seq_q": 64, "seq_k": 64,
        "dim": 64, "dim_v": 64, "causal": false,
    });
    let entry = json!({
        "arch": "sm_90a", "sm_count": untuned["sm_count"], "shape": shape,
        "family": "hopper", "parameters": { "dim_qk": 128 },
    });
    let table = json!({ "format": 1, "entries": [{ "blok_m": "128" }, entry] });
    fs::write(folder.path().join("table.json"), table.to_string()).unwrap();
    let kernel = |report: serde_json::Value| report["results"][0]["kernel"].to_string();
    assert!(kernel(untuned).contains("_d64_"));
    assert!(kernel(bench("--tuning table.json")).contains("_d128_"));
    let check =
        flashcore_in(folder.path(), "check --device sim --tuning table.json faults/diagonal");
    assert!(check.exits_with(0).stderr.contains("table.json: entry 1 is passed over"));
}
