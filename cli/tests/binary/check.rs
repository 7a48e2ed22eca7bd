//! `flashcore check` in the simulator.

use flashcore::{Arch, Device};

use crate::flashcore;

#[test]
fn the_covering_subset_passes_and_uses_every_shipped_kernel() {
    let report = flashcore("check --device sim --json").exits_with(0).json();
    assert_eq!((&report["total"]["skipped"], &report["not_run"]), (&0.into(), &0.into()));
    assert_eq!((&report["format"], &report["simulated"]), (&1.into(), &true.into()));
    for kernel in Device::simulator(Arch::Sm90a).kernel_names() {
        assert!(report["kernels"][kernel]["passed"].as_u64() > Some(0), "{kernel} did not run");
    }
}

#[test]
fn random_shapes_strides_and_options_pass() {
    let arguments = "check random/ --device sim --full --random 120 --seed 1 --json";
    let report = flashcore(arguments).exits_with(0).json();
    assert_eq!(report["groups"]["random"]["passed"], 120);
}

#[test]
fn random_serving_steps_pass() {
    let arguments =
        "check random-steps/ --skip sm_8 --device sim --full --random 120 --seed 1 --json";
    assert_eq!(flashcore(arguments).exits_with(0).json()["total"]["passed"], 60);
}

#[test]
fn every_forward_kernel_gives_the_value_row_of_a_dominant_key() {
    let arguments = "check /value-row --skip backward --device sim --full --json";
    let report = flashcore(arguments).exits_with(0).json();
    assert_eq!(report["total"]["passed"], Device::simulator(Arch::Sm90a).kernel_names().count());
}

#[test]
fn case_names_are_distinct() {
    let list = flashcore("check --device sim --full --list").exits_with(0).stdout;
    let mut names: Vec<_> = list.lines().filter_map(|line| line.split(' ').next()).collect();
    names.sort_unstable();
    assert!(names.len() > 1000);
    assert_eq!(names.windows(2).find(|pair| pair[0] == pair[1]), None);
}

#[test]
fn a_forced_kernel_skips_what_it_cannot_run() {
    let arguments = "check dims/8/ dims/248/ --full --device sim --kernel hopper_f16_d96 --json";
    let total = &flashcore(arguments).exits_with(0).json()["total"];
    assert!(total["passed"].as_u64() > Some(0) && total["passed"] == total["skipped"], "{total}");
}

#[test]
fn a_selection_that_would_run_nothing_is_refused() {
    flashcore("check no-such-case --device sim").refuses(&["no case matches"]);
    flashcore("check side-stream --device sim").refuses(&["need a GPU"]);
    flashcore("check --kernel fastest --device sim").refuses(&["matches no kernel", "hopper"]);
    flashcore("check --compare-sim --device sim").refuses(&["needs a GPU"]);
}
