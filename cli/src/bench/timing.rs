//! Side-by-side timing by replays of CUDA graphs.
//!
//! A GPU lowers its clock under load, so a contender inherits the heat of the one before it. The
//! order is therefore shuffled in each round, and each timed replay follows an untimed one.

use anyhow::Result;
use flashcore::Device;
use flashcore::unstable::{Graph, Stream};
use rand::SeedableRng;
use rand::rngs::SmallRng;
use rand::seq::SliceRandom;
use serde::Serialize;

use crate::workload::Call;

const CALLS_IN_A_GRAPH: std::ops::RangeInclusive<usize> = 2..=200;

#[derive(Clone, Copy, Serialize, clap::Args)]
#[command(next_help_heading = "Timing")]
pub struct Method {
    /// Timed replays of each kernel
    #[arg(long, default_value = "9", value_parser = clap::value_parser!(u16).range(1..))]
    rounds: u16,
    /// The length of one replay, within 2 to 200 calls
    #[arg(long, default_value = "20", value_name = "MS", value_parser = clap::value_parser!(u16).range(1..))]
    replay_ms: u16,
}

/// Percentiles, over the rounds, of a replay's time for each call.
#[derive(Clone, Copy)]
pub struct Times {
    pub p50_us: f64,
    pub p90_us: f64,
}

impl Method {
    pub const fn new(rounds: u16, replay_ms: u16) -> Self {
        Self { rounds, replay_ms }
    }

    /// Times each contender, which is a list of calls that take turns.
    pub fn race(&self, device: &Device, contenders: &[Vec<Call>]) -> Result<Vec<Times>> {
        let stream = Stream::new(device)?;
        device.synchronize()?;
        let capture = |calls: &Vec<Call>| self.capture(&stream, calls);
        let graphs = contenders.iter().map(capture).collect::<Result<Vec<_>>>()?;

        let mut samples = vec![Vec::new(); graphs.len()];
        let mut order: Vec<usize> = (0..graphs.len()).collect();
        let mut random = SmallRng::seed_from_u64(0);
        for _ in 0..self.rounds {
            order.shuffle(&mut random);
            for &contender in &order {
                let (graph, calls) = &graphs[contender];
                // SAFETY: the calls outlive `time`, which waits for both replays.
                let replay = || unsafe { stream.replay(graph) };
                replay()?;
                samples[contender].push(stream.time(replay)?.as_secs_f64() * 1e6 / *calls as f64);
            }
        }
        Ok(samples.into_iter().map(Times::new).collect())
    }

    /// A graph of about one replay's length, and the number of calls in it.
    fn capture(&self, stream: &Stream, calls: &[Call]) -> Result<(Graph, usize)> {
        // SAFETY: the stream is live and orders all the work, which `race` waits for.
        let enqueue = |call: &Call| unsafe { call.enqueue(stream.as_raw()) };
        let once = stream.time(|| enqueue(&calls[0]))?.as_secs_f64();
        let fitting = (f64::from(self.replay_ms) / 1e3 / once) as usize;
        let count = fitting.clamp(*CALLS_IN_A_GRAPH.start(), *CALLS_IN_A_GRAPH.end());
        let count = count.next_multiple_of(calls.len());
        let graph = stream.capture(|| calls.iter().cycle().take(count).try_for_each(enqueue))?;
        Ok((graph, count))
    }
}

impl Times {
    fn new(mut samples: Vec<f64>) -> Self {
        samples.sort_by(f64::total_cmp);
        let percentile = |share: f64| {
            let rank = share * (samples.len() - 1) as f64;
            let (below, above) = (samples[rank.floor() as usize], samples[rank.ceil() as usize]);
            below + (above - below) * rank.fract()
        };
        Self { p50_us: percentile(0.5), p90_us: percentile(0.9) }
    }
}

#[cfg(test)]
mod tests {
    use super::Times;

    #[test]
    fn percentiles_interpolate_between_sorted_samples() {
        let times = Times::new(vec![9.0, 1.0, 8.0, 2.0, 7.0, 3.0, 6.0, 4.0, 5.0]);
        assert_eq!(times.p50_us, 5.0);
        assert!((times.p90_us - 8.2).abs() < 1e-12);
        assert_eq!(Times::new(vec![3.0]).p90_us, 3.0);
    }
}
