//! What a program sees of drivers and cards that no test machine has. Each case runs this test
//! again in a child process that finds a mock driver first.

use std::path::Path;
use std::process::Command;

use flashcore::{Attention, DType, Device, Merge, Tensor, Workspace};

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
    let this_test = std::thread::current().name().unwrap().to_owned();
    child
        .args(["--nocapture", "--exact", &this_test])
        .env("LD_LIBRARY_PATH", folder)
        .env(DEFECT, defect);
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
    let launch = "launched [64, 1, 1, 384, 1, 1] in c0 with 1 attribute 6=1\n";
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

    assert!(output_with(folder.path(), "no_green").contains(&expected));

    std::fs::write(folder.path().join("libcuda.so.1"), "no library").unwrap();
    assert!(output_with(folder.path(), "none").contains("error: no NVIDIA driver"));
}

/// The mock's handles.
const PRIMARY: usize = 0xc0;
const GREEN: usize = 0xc1;
const GREEN_OF_ANOTHER_GPU: usize = 0xc2;
const PRIMARY_STREAM: usize = 0x50;
const GREEN_STREAM: usize = 0x51;
const PER_THREAD_STREAM: usize = 2;

/// The current context and the stream given; then the SMs to plan for and the context to run in.
const PLACES: [(usize, usize, u32, usize); 9] = [
    (GREEN, 0, 16, GREEN),
    (GREEN, PER_THREAD_STREAM, 16, GREEN),
    (GREEN, GREEN_STREAM, 16, GREEN),
    (GREEN, PRIMARY_STREAM, 132, PRIMARY),
    (PRIMARY, GREEN_STREAM, 16, GREEN),
    (PRIMARY, 0, 132, PRIMARY),
    (GREEN_OF_ANOTHER_GPU, 0, 132, PRIMARY),
    (0, GREEN_STREAM, 16, GREEN),
    (0, 0, 132, PRIMARY),
];

unsafe extern "C" {
    fn cuCtxPushCurrent_v2(context: usize) -> u32;
    fn cuCtxGetCurrent(context: &mut usize) -> u32;
}

fn make_current(context: usize) {
    // SAFETY: the mock takes any handle.
    assert_eq!(unsafe { cuCtxPushCurrent_v2(context) }, 0);
}

fn attend_in_each_place() -> flashcore::Result<()> {
    let device = Device::gpu(0)?;
    let zeros = || Tensor::zeros(&device, DType::F16, &[8, 1024, 16, 64]);
    let (x, out) = (zeros()?, zeros()?);
    let call = Attention::new(&x, &x, &x).kernel("hopper_f16_d64_128x128_s2_e32");
    for (context, stream, ..) in PLACES {
        make_current(context);
        let (stream, mut afterwards) = (std::ptr::without_provenance_mut(stream), 0);
        // SAFETY: the mock touches no memory.
        unsafe {
            let device = device.for_stream(stream)?;
            call.plan(&device)?.launch(out.as_raw(), None, Workspace::default(), stream)?;
            cuCtxGetCurrent(&mut afterwards);
        }
        assert_eq!(afterwards, context);
    }
    make_current(GREEN);
    let part = call.forward()?;
    Merge::new(&[(&part.out, &part.lse); 2]).run().map(drop)
}

#[test]
fn a_launch_is_planned_for_and_ordered_on_the_stream_that_the_caller_meant() {
    if std::env::var_os(DEFECT).is_some() {
        return attend_in_each_place().unwrap();
    }
    let folder = tempfile::tempdir().unwrap();
    build_mock(folder.path());
    let output = output_with(folder.path(), "none");
    let launches: Vec<_> = output.lines().filter(|line| line.starts_with("launched")).collect();
    assert_eq!(launches.len(), PLACES.len() + 2, "{output}");
    for (launch, place @ (_, _, sms, context)) in launches.iter().zip(PLACES) {
        let expected = format!("launched [{sms}, 1, 1, 384, 1, 1] in {context:x}");
        assert!(launch.starts_with(&expected), "{place:x?}: {launch}");
    }
    // Tensors are read and freed on the primary context's stream, so their work must stay there.
    assert!(launches[PLACES.len()..].iter().all(|launch| launch.contains(" in c0 ")), "{output}");
}
