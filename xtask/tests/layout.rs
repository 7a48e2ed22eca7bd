//! What the stamp on a folder of kernels depends on, tried on a copy of the kernels' source.

use std::fs;
use std::path::Path;
use std::process::Command;

fn output(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn the_layout_follows_what_the_host_and_the_kernels_share_and_nothing_else() {
    let kernels = Path::new(env!("CARGO_MANIFEST_DIR")).join("../kernels-gpu");
    let scratch = tempfile::tempdir().unwrap();
    let script = scratch.path().join("build");
    output(Command::new("cp").arg("-r").arg(kernels.join("src")).arg(scratch.path()));
    let mut rustc = Command::new("rustc");
    output(rustc.args(["--edition=2024", "-o"]).arg(&script).arg(kernels.join("build.rs")));
    let layout = || output(Command::new(&script).current_dir(&scratch));
    assert!(layout().ends_with(&format!("={}\n", flashcore_kernels::LAYOUT)));

    for (file, addition, counts) in [
        ("abi/problem.rs", "struct More;", true),
        ("abi/forward.rs", "// A field now means something else.", true),
        ("abi/a_new_file.rs", "struct More;", true),
        ("variants/hopper.rs", "const MORE: u32 = 1;", true),
        ("tile/dump.rs", "const MORE: u32 = 1;", true),
        ("abi/problem.rs", "\r\n", false),
        ("abi/problem.rs.orig", "struct More;", false),
        ("variants/table.rs", "const MORE: u32 = 1;", false),
        ("forward/hopper/consumer.rs", "const MORE: u32 = 1;", false),
    ] {
        let (before, path) = (layout(), scratch.path().join("src").join(file));
        fs::write(&path, fs::read_to_string(&path).unwrap_or_default() + addition).unwrap();
        assert_eq!(layout() != before, counts, "{file}");
    }
}
