//! The commands on a GPU.

use flashcore_reference::{Element, Problem};

use crate::files::{Folder, Input, normal};
use crate::flashcore;

#[test]
#[ignore = "needs a GPU"]
fn the_covering_subset_passes_with_streams_and_graphs() {
    let report = flashcore("check --device gpu --quick --json").exits_with(0).json();
    assert_eq!(report["simulated"], false);
    assert!(
        report["cuda"].is_string() && report["groups"]["launches"]["passed"].as_u64() > Some(4)
    );
}

#[test]
#[ignore = "needs a GPU"]
fn the_simulator_agrees_with_the_gpu() {
    let report = flashcore("check shapes/ --device gpu --compare-sim --json").exits_with(0).json();
    assert!(report["total"]["agreement"]["bit_equal"].as_u64() > Some(0));
}

#[test]
#[ignore = "needs a GPU"]
fn run_solves_a_file() {
    let problem = normal(Element::Bf16, [2, 150, 4, 128], [2, 300, 2, 128]);
    let folder = Folder::new(&Input::of(&problem).bytes());
    assert_eq!(folder.run("--device gpu --causal").exits_with(0).stderr, "");
    folder.assert_solves(&Problem { window_right: Some(0), ..problem });
}

#[test]
#[ignore = "needs a GPU"]
fn bench_checks_and_times() {
    let flags = "--seq 4096 --seq-q 1,512 --rounds 3 --replay-ms 1";
    let report = flashcore(&format!("bench --device gpu --json {flags}")).exits_with(0).json();
    for result in [&report["results"][0], &report["results"][1]] {
        let [p50, p90] = ["p50_us", "p90_us"].map(|key| result[key].as_f64().unwrap());
        assert!(0.0 < p50 && p50 <= p90 && result["correct"] == true, "{result}");
    }
}

#[test]
#[ignore = "needs a GPU"]
fn too_little_memory_is_one_line() {
    // The bias alone takes 256 GiB, so the test never fills a card that other programs are using.
    let bench = flashcore("bench --device gpu --batch 2 --seq 65536 --bias full --f32-bias");
    bench.refuses(&["out of memory"]);
}
