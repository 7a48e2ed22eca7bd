//! Time on the GPU for each call, by CUDA events around graph replays. An "element" is one FLOP.

use std::time::Duration;

use criterion::{Bencher, Criterion, SamplingMode, Throughput};
use flashcore::unstable::Stream;
use flashcore::{Device, Result};
use flashcore_benches::{Shape, Workload, gpu_or_skip};

/// Enough that a replay's own cost is small beside the shortest kernel's.
const CALLS_IN_GRAPH: u32 = 20;

fn shapes() -> Vec<(String, Shape)> {
    let mut shapes = vec![("small".into(), Shape::SMALL), ("decode".into(), Shape::DECODE)];
    for dim in [64, 128, 256] {
        for (masking, causal) in [("full", false), ("causal", true)] {
            let (seq, heads) = (4096, 2048 / dim);
            let shape =
                Shape { batch: 4, seq_q: seq, seq_k: seq, heads, kv_heads: heads, dim, causal };
            shapes.push((format!("dim{dim}/{masking}"), shape));
        }
    }
    shapes
}

fn measure(bencher: &mut Bencher, device: &Device, workload: &Workload) -> Result<()> {
    let stream = Stream::new(device)?;
    // SAFETY: the workload outlives the graph, and `time` waits for every replay.
    let launch = |_| unsafe { workload.launch(&stream) };
    let graph = stream.capture(|| (0..CALLS_IN_GRAPH).try_for_each(launch))?;
    bencher.iter_custom(|calls| {
        let replays = calls.div_ceil(CALLS_IN_GRAPH.into());
        // SAFETY: as above.
        let time = stream.time(|| (0..replays).try_for_each(|_| unsafe { stream.replay(&graph) }));
        time.expect("replays succeed").mul_f64(calls as f64 / replays as f64) / CALLS_IN_GRAPH
    });
    Ok(())
}

fn main() -> Result<()> {
    let Some(device) = gpu_or_skip("kernel_time") else { return Ok(()) };
    let mut criterion = Criterion::default()
        .sample_size(10)
        .warm_up_time(Duration::from_millis(200))
        .measurement_time(Duration::from_millis(500))
        .configure_from_args();
    let mut group = criterion.benchmark_group("kernel_time");
    group.sampling_mode(SamplingMode::Flat);
    for (name, shape) in shapes() {
        // Made on first use, so that a shape that is filtered out costs nothing.
        let mut workload = None;
        group.throughput(Throughput::Elements(shape.flops())).bench_function(name, |bencher| {
            let upload = || Workload::new(&device, shape).expect("the problem fits");
            measure(bencher, &device, workload.get_or_insert_with(upload))
                .expect("capture succeeds");
        });
        workload.as_ref().map_or(Ok(()), Workload::check)?;
    }
    group.finish();
    criterion.final_summary();
    Ok(())
}
