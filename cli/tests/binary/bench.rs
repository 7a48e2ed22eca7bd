//! `flashcore bench` in the simulator.

use crate::flashcore;

fn results(flags: &str) -> Vec<serde_json::Value> {
    let report = flashcore(&format!("bench --device sim --json {flags}")).exits_with(0).json();
    report["results"].as_array().unwrap().clone()
}

#[test]
fn the_default_shape_is_checked_and_counted_but_not_timed() {
    let [result] = &results("")[..] else { panic!("one shape gives one result") };
    assert_eq!(result["workload"], "f16 B=1 H=8 S=512 D=64");
    assert_eq!(result["counters"]["tensor_flops"], 4 * 8 * 512 * 512 * 64);
    assert!(result["max_error"].as_f64().is_some_and(|error| error > 0.0 && error < 1e-3));
    assert_eq!((&result["correct"], result.get("p50_us")), (&true.into(), None));
    assert!(flashcore("bench --device sim --seq 8").stdout.contains("no GPU timings"));
}

#[test]
fn lists_give_every_combination() {
    let results = results("--heads 2 --seq 40,70 --dtype f16,bf16 --page-size 0,16 --causal");
    let workloads: Vec<_> = results.iter().map(|result| &result["workload"]).collect();
    assert_eq!(workloads.len(), 8);
    assert_eq!(workloads[7], "bf16 B=1 H=2 S=70x80 D=64 causal used=[70] pages=16");
}

#[test]
fn every_option_runs() {
    for (flags, words) in [
        ("--seq 300 --seq-q 1 --kv-heads 2 --append --rotary --splits 2", "append=1 rotary"),
        ("--lengths 5,90,33 --heads 2 --window-left 20 --sinks", "left=20 packed=[5,90,33] sinks"),
        ("--seq 50 --bias heads --f32-bias --mask keys --alibi", "alibi mask=keys f32-bias=heads"),
        ("--seq 50 --layout bhsd --dim 192 --dim-v 128 --softcap 3", "D=192/128 softcap=3.0"),
        (
            "--lengths 90,9,5 --query-lengths 1,9,0 --append --page-size 1",
            "pages=1 append=9 new=[1,9,0]",
        ),
        ("--seq 50 --seq-q 4 --page-size 5 --write-cache --side-by-side", "i64 layout=sidebyside"),
        (
            "--seq 50 --seq-q 4 --chunk 16 --tree 4 --sm-margin 8",
            "chunk=16 tree=persequence(4) sm-margin=8",
        ),
        ("--seq 140 --heads 1 --block-mask prefix", "pattern=prefix block-mask=fromdense"),
        ("--seq 50 --heads 7 --kv-heads 1 --used-q 9", "used-queries=[9]"),
    ] {
        let workload = results(flags)[0]["workload"].to_string();
        assert!(workload.contains(words), "{workload}");
    }
}

#[test]
fn kernels_that_cannot_run_a_shape_are_left_out() {
    let results = results("--heads 1 --seq 30 --dim 200 --kernel auto,hopper");
    assert!(results.len() > 2 && results[0]["dispatched"] == true);
    let fits = |result: &serde_json::Value| result["kernel"].to_string().contains("_f16_d256");
    assert!(results.iter().all(fits));
}

#[test]
fn kernels_that_share_a_type_and_dims_bring_them() {
    let results = results("--heads 1 --seq 30 --kernel hopper_bf16_d192v128");
    assert_eq!(results[0]["workload"], "bf16 B=1 H=1 S=30 D=192/128");
}

#[test]
fn bad_shapes_are_refused() {
    for (flags, cause) in [
        ("--seq 0", "--seq"),
        ("--dim 20", "multiple of 8"),
        ("--dim 100000000", "--dim"),
        ("--heads 8 --kv-heads 3", "3 heads"),
        ("--batch 500000000 --seq 500000000", "limit"),
        ("--suite grid --dim 96", "no shape"),
        ("--kernel hopper_f16_d96 --dim 128", "cannot run"),
        ("--seq 4 --seq-q 9 --append", "--append"),
        ("--lengths 4,9 --query-lengths 1", "--query-lengths"),
        ("--chunk 0", "`attention_chunk`"),
        ("--sm-margin 1000", "`sm_margin`"),
        ("--tree 500000000", "limit"),
    ] {
        flashcore(&format!("bench --device sim {flags}")).refuses(&[cause]);
    }
}

#[test]
fn the_ladder_ends_with_the_fast_families_and_the_simulator_gives_it_no_times() {
    let report = flashcore("bench --device sim --ladder --heads 1 --seq 70 --json");
    let results = report.exits_with(0).json()["results"].as_array().unwrap().clone();
    let rungs: Vec<_> = results.iter().map(|result| result["rung"].as_str().unwrap()).collect();
    let expected = ["scalar", "vector", "warp", "tensor", "wide", "pipelined", "ampere", "hopper"];
    assert_eq!(rungs, expected);
    for (result, family) in results[5..].iter().zip(["tiled", "ampere", "hopper"]) {
        assert!(result["kernel"].as_str().unwrap().starts_with(family));
        assert!(result["p50_us"].is_null() && result["gain"].is_null());
    }
    assert_eq!(results[4]["resources"]["shared_bytes"], 49_152);

    flashcore("bench --device sim --ladder --dtype bf16").refuses(&["other element type"]);
    flashcore("bench --device sim --sweep --dim 128").refuses(&["dims up to 64"]);
}

#[test]
fn the_backward_pass_is_checked_and_makes_five_products() {
    let report = flashcore("bench --device sim --backward --heads 2 --json").exits_with(0).json();
    let result = &report["results"][0];
    assert!(result["kernel"].as_str().is_some_and(|name| name.contains("backward")));
    assert_eq!(result["counters"]["tensor_flops"], 10 * 2 * 512 * 512 * 64);
    assert!(result["max_error"].as_f64().is_some_and(|error| error > 0.0));
    flashcore("bench --device sim --backward --page-size 16").refuses(&["block_table"]);
}
