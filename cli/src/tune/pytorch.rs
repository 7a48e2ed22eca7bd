//! PyTorch's times, which a candidate's fitness is measured against.

use std::collections::BTreeMap;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};
use serde::Deserialize;

use super::shape::Shape;
use super::supervisor::{self, PATIENCE};

/// The name of the time of PyTorch's own choice of back end.
pub const SDPA: &str = "sdpa";

/// Times in µs, by the name of what was timed.
pub type Times = BTreeMap<String, f64>;

#[derive(Default)]
pub struct PyTorch {
    pub version: Option<String>,
    times: Vec<(Shape, Times)>,
}

impl PyTorch {
    /// Times all the shapes in one process, which takes seconds to start.
    pub fn measure(python: &Path, mut shapes: Vec<Shape>) -> Result<Self> {
        #[derive(Deserialize)]
        struct Printed {
            version: String,
            times: Vec<Times>,
        }
        shapes.dedup();
        let mut command = Command::new(python);
        command.args(["-c", include_str!("sdpa.py"), &serde_json::to_string(&shapes)?]);
        let printed = supervisor::output_of(&mut command, PATIENCE)?;
        let Printed { version, times } = serde_json::from_str(printed.lines().last().unwrap_or(""))
            .context("it printed no times")?;
        Ok(Self { version: Some(version), times: shapes.into_iter().zip(times).collect() })
    }

    /// Empty if there is no PyTorch.
    pub fn times_on(&self, shape: Shape) -> Times {
        let found = self.times.iter().find(|(measured, _)| *measured == shape);
        found.map(|(_, times)| times.clone()).unwrap_or_default()
    }
}
