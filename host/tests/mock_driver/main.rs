//! What a program sees of drivers and cards that no test machine has. Each case runs this test
//! again in a child process that finds a mock driver first.

use std::path::Path;
use std::process::Command;

use flashcore::{Attention, DType, Device, Tensor};

const DEFECT: &str = "MOCK_DEFECT";

fn attend_twice() -> flashcore::Result<()> {
    let device = Device::gpu(0)?;
    println!("opened {device:?}");
    let x = Tensor::zeros(&device, DType::F16, &[1, 512, 8, 64])?;
    let call = Attention::new(&x, &x, &x);
    call.forward().and_then(|_| call.forward()).map(drop)
}

fn build_mock(folder: &Path) {
    let source = folder.join("libcuda.rs");
    std::fs::write(&source, include_str!("libcuda.rs")).unwrap();
    let mut rustc = Command::new("rustc");
    rustc.args(["--edition=2024", "--crate-type=cdylib", "-o"]).arg(folder.join("libcuda.so.1"));
    assert!(rustc.arg(source).status().unwrap().success());
}

fn output_with(folder: &Path, defect: &str) -> String {
    let mut child = Command::new(std::env::current_exe().unwrap());
    child.arg("--nocapture").env("LD_LIBRARY_PATH", folder).env(DEFECT, defect);
    let output = child.output().unwrap();
    assert!(output.status.success(), "{defect}: {output:?}");
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn each_defect_gets_its_own_error_and_the_context_is_restored() {
    if std::env::var_os(DEFECT).is_some() {
        return attend_twice().unwrap_or_else(|error| println!("error: {error}"));
    }
    let folder = tempfile::tempdir().unwrap();
    build_mock(folder.path());

    let healthy = output_with(folder.path(), "none");
    let launch = "launched [64, 1, 1, 384, 1, 1] with 1 attribute 6=1\n";
    let expected = format!(
        "opened Mock (sm_90a, 132 SMs)\ncompiled\n{launch}{launch}released with 0 contexts"
    );
    assert!(healthy.contains(&expected) && !healthy.contains("error: "), "{healthy}");

    for (defect, expected) in [
        ("no_card", "error: there is no GPU 0: the driver sees 0"),
        ("mismatch", "error: cuInit failed with CUDA error 803: libcuda and the kernel module"),
        ("old_driver", "error: the NVIDIA driver is for CUDA 11.8; install one for 12.3"),
        ("old_card", "error: Mock is sm_70; use a GPU that is sm_80 or later"),
        ("busy", "error: cuDevicePrimaryCtxRetain failed with CUDA error 46: mocked"),
        ("full", "with 0 contexts pushed\nerror: out of memory for 524288 more bytes"),
        ("old_compiler", "; update it (too new; fatal)"),
    ] {
        let output = output_with(folder.path(), defect);
        assert!(output.contains(expected), "{defect}: {output}");
    }

    std::fs::write(folder.path().join("libcuda.so.1"), "no library").unwrap();
    assert!(output_with(folder.path(), "none").contains("error: no NVIDIA driver"));
}
