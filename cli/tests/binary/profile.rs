//! `flashcore profile`.

use crate::{flashcore, flashcore_in};

#[test]
fn bad_input_and_a_missing_gpu_get_one_line() {
    flashcore("profile hopper --device sim").refuses(&["needs a GPU", "cargo xtask inspect"]);
    flashcore("profile hoper --device sim").refuses(&["hoper", "matches no kernel"]);
    flashcore("profile hopper --occupancy 20").refuses(&["--occupancy", "pass/good/excellent"]);
}

#[test]
#[ignore = "needs a GPU"]
fn a_missing_profiler_gets_one_line_and_leaves_no_files() {
    let folder = tempfile::tempdir().unwrap();
    let arguments = "profile ampere_f16_d256 --device gpu --ncu no-such-profiler";
    flashcore_in(folder.path(), arguments).refuses(&["no-such-profiler", "install it"]);
    assert_eq!(folder.path().read_dir().unwrap().count(), 0);
}
