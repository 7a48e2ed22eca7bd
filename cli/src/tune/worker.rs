//! The process that launches candidates. A kernel that faults or hangs ruins its CUDA context, and
//! so takes only this process with it.
//!
//! It answers each [`Request`], one line of JSON, with a line that holds a [`Reply`].

use std::path::PathBuf;
use std::sync::mpsc;
use std::{io, process, thread};

use anyhow::{Context, Result};
use flashcore::{Device, unstable};
use flashcore_reference::Bound;
use itertools::Itertools;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::shape::Shape;
use crate::bench::{Method, Rig};
use crate::provenance::Provenance;
use crate::{device, output};

#[derive(clap::Args)]
pub struct Args {
    /// Requests to serve, in place of those on standard input
    requests: Vec<String>,
}

#[derive(Clone, Serialize, Deserialize)]
pub enum Request {
    /// Gives the [`Provenance`].
    Describe,
    /// Goes on with the shipped kernels, and those in this folder.
    Open(Option<PathBuf>),
    /// Has the driver compile these kernels, and keep the result in its cache.
    Compile(Vec<String>),
    /// Makes the inputs, and gives the name of the kernel that dispatch picks for them.
    Prepare(Shape),
    /// Loads a kernel, and gives its [`Usage`](unstable::Usage).
    Load(String),
    /// Launches a kernel once, and gives [`Checked`].
    Check { kernel: String, tolerance: f64 },
    /// Times kernels side by side, and gives each one's median in µs.
    Time { kernels: Vec<String>, samples: u16 },
}

pub type Reply = Result<Value, Failure>;

#[derive(Serialize, Deserialize)]
pub struct Failure {
    pub cause: String,
    /// Whether the process is of no further use.
    pub is_fatal: bool,
}

#[derive(Serialize, Deserialize)]
pub struct Checked {
    /// None if it is not finite.
    pub max_error: Option<f64>,
    pub mismatch: Option<String>,
}

struct Worker {
    bare: Device,
    device: Device,
    rig: Option<(Shape, Rig)>,
}

pub fn serve(args: &Args, options: &device::Options) -> Result<()> {
    let device = options.open()?;
    let mut worker = Worker { bare: device.clone(), device, rig: None };
    let mut answer = |line: &String| {
        let reply: Reply = worker.answer(serde_json::from_str(line)?).map_err(|error| Failure {
            cause: output::one_line(&error),
            is_fatal: error.downcast_ref().is_some_and(flashcore::Error::is_sticky),
        });
        output::print(&serde_json::to_string(&reply)?)
    };
    if !args.requests.is_empty() {
        return args.requests.iter().try_for_each(answer);
    }
    let (lines, inbox) = mpsc::channel();
    thread::spawn(move || {
        io::stdin().lines().map_while(Result::ok).for_each(|line| drop(lines.send(line)));
        // The search has ended or was killed, and a kernel that hangs must not outlive it.
        process::exit(0)
    });
    inbox.iter().try_for_each(|line| answer(&line))
}

impl Worker {
    fn answer(&mut self, request: Request) -> Result<Value> {
        let device = &self.device;
        let rig = || self.rig.as_ref().map(|(_, rig)| rig).context("no shape has been prepared");
        Ok(match request {
            Request::Describe => json!(Provenance::new(device)),
            Request::Open(folder) => {
                self.device = match folder {
                    // SAFETY: the user named this folder, or the search built it.
                    Some(folder) => unsafe { self.bare.with_kernels(folder) }?,
                    None => self.bare.clone(),
                };
                Value::Null
            }
            Request::Compile(kernels) => {
                // A kernel that fails to load fails again when it is checked, and is logged then.
                kernels.iter().for_each(|kernel| drop(unstable::load(device, kernel)));
                Value::Null
            }
            Request::Load(kernel) => json!(unstable::usage(device, &kernel)?),
            Request::Prepare(shape) => {
                let rig = match self.rig.take().filter(|(prepared, _)| *prepared == shape) {
                    Some((_, rig)) => rig,
                    None => Rig::new(device, &shape.workload())?,
                };
                let (_, rig) = self.rig.insert((shape, rig));
                json!(rig.calls(device, None)?[0].kernel_name())
            }
            Request::Check { kernel, tolerance } => {
                let calls = rig()?.calls(device, Some(&kernel))?;
                let accuracy = rig()?.verify(device, &calls[0], Bound::AllClose(tolerance))?;
                let mismatch = accuracy.first_mismatch.map(|mismatch| mismatch.to_string());
                json!(Checked { max_error: Some(accuracy.out_error), mismatch })
            }
            Request::Time { kernels, samples } => {
                let rig = rig()?;
                let calls = |kernel: &String| rig.calls(device, Some(kernel));
                let calls: Vec<_> = kernels.iter().map(calls).try_collect()?;
                // A first launch also loads its kernel, which would shorten its graph.
                calls.iter().try_for_each(|calls| calls[0].run())?;
                let times = Method::new(samples, 1).race(device, &calls)?;
                json!(times.iter().map(|times| times.p50_us).collect_vec())
            }
        })
    }
}
