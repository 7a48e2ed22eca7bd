//! Time on the host for each call: planning alone, and planning with the launch.

use std::time::{Duration, Instant};

use criterion::Criterion;
use flashcore::unstable::Stream;
use flashcore::{Arch, Device, Result};
use flashcore_benches::{Shape, Workload, gpu_or_skip};

/// Few enough that the driver's queue never fills, which would time the GPU instead.
const CALLS_IN_BURST: u64 = 100;

const SHAPES: [(&str, Shape); 3] = [
    ("small", Shape::SMALL),
    ("small_causal", Shape { causal: true, ..Shape::SMALL }),
    ("decode", Shape { seq_k: 8192, ..Shape::DECODE }),
];

fn time_launches(workload: &Workload, stream: &Stream, calls: u64) -> Result<Duration> {
    let mut total = Duration::ZERO;
    for done in (0..calls).step_by(CALLS_IN_BURST as usize) {
        let start = Instant::now();
        for _ in 0..CALLS_IN_BURST.min(calls - done) {
            // SAFETY: the stream is waited for below, while the workload is still borrowed.
            unsafe { workload.launch(stream) }?;
        }
        total += start.elapsed();
        stream.synchronize()?;
    }
    Ok(total)
}

fn main() -> Result<()> {
    let gpu = gpu_or_skip("host_cost/launch");
    let stream = gpu.as_ref().map(Stream::new).transpose()?;
    let device = gpu.unwrap_or_else(|| Device::simulator(Arch::Sm90a));
    let mut criterion = Criterion::default()
        .sample_size(20)
        .warm_up_time(Duration::from_millis(100))
        .measurement_time(Duration::from_millis(400))
        .configure_from_args();
    let mut group = criterion.benchmark_group("host_cost");
    for (name, shape) in SHAPES {
        let workload = Workload::new(&device, shape)?;
        group.bench_function(format!("plan/{name}"), |bencher| {
            bencher.iter(|| workload.plan().expect("the problem is valid"));
        });
        if let Some(stream) = &stream {
            time_launches(&workload, stream, 1)?;
            workload.check()?;
            group.bench_function(format!("launch/{name}"), |bencher| {
                bencher.iter_custom(|calls| {
                    time_launches(&workload, stream, calls).expect("launches succeed")
                });
            });
        }
    }
    group.finish();
    criterion.final_summary();
    Ok(())
}
