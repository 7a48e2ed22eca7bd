//! Progress on standard error, shown only on a terminal.

use std::time::Duration;

use flashcore::{Device, unstable};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

/// A bar that counts `unit`s, and vanishes when its last clone is dropped.
pub fn bar(total: usize, unit: &str) -> ProgressBar {
    let template = format!("{{bar:24}} {{pos}}/{{len}} {unit}, {{elapsed}} {{wide_msg}}");
    let style = ProgressStyle::with_template(&template).expect("the template is valid");
    ProgressBar::new(total as u64).with_style(style).with_finish(ProgressFinish::AndClear)
}

/// Does `work`, showing how far the simulator has come with each launch.
pub fn while_simulating<T>(device: &Device, work: impl FnOnce() -> T) -> T {
    let Some(simulator) = unstable::simulator(device) else { return work() };
    let bar = bar(0, "blocks simulated");
    bar.enable_steady_tick(Duration::from_millis(500));
    let shared = bar.clone();
    simulator.set_progress(move |finished, total| {
        shared.set_length(total);
        shared.set_position(finished);
    });
    let result = work();
    bar.finish_and_clear();
    result
}
