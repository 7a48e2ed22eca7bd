//! A forward workload on a device, with all that it takes to check and time kernels on it.

use anyhow::Result;
use flashcore::{Device, unstable};
use flashcore_reference::{Accuracy, Bound};
use itertools::Itertools;

use crate::device::is_simulated;
use crate::progress;
use crate::workload::{Call, Operands, Oracle, Outputs, Workload};

/// Results are checked on as many rows as take this many multiplications in float64.
pub const MULTIPLICATIONS: usize = 1 << 24;

/// With no more queries than this, a call is bound by reading its cache, which must then be cold.
const DECODE_QUERIES: usize = 16;

/// Rotated caches add up to this many times L2, within [`MOST_CACHES`].
const TIMES_L2: usize = 4;
const MOST_CACHES: usize = 200;

pub struct Rig {
    copies: Vec<Operands>,
    outputs: Outputs,
    pub oracle: Oracle,
}

impl Rig {
    pub fn new(device: &Device, workload: &Workload) -> Result<Self> {
        let inputs = workload.inputs();
        let first = Operands::new(device, workload, &inputs)?;
        let outputs = Outputs::new(device, &first)?;
        // The library refuses an inconsistent problem by name, which float64 could not.
        first.attention().plan(device)?;
        let others =
            (1..cache_count(device, &first)).map(|_| Operands::new(device, workload, &inputs));
        let copies = [Ok(first)].into_iter().chain(others).try_collect()?;
        Ok(Self { copies, outputs, oracle: Oracle::new(workload, &inputs, MULTIPLICATIONS) })
    }

    /// The calls of one kernel, or of dispatch's choice, which take turns in a timing.
    pub fn calls<'a>(&'a self, device: &'a Device, kernel: Option<&str>) -> Result<Vec<Call<'a>>> {
        let call = |operands| Call::new(device, operands, &self.outputs, kernel);
        self.copies.iter().map(call).collect()
    }

    /// Runs one of those calls, and compares its result with float64.
    pub fn verify(&self, device: &Device, call: &Call, bound: Bound) -> Result<Accuracy> {
        self.outputs.poison()?;
        progress::while_simulating(device, || call.run())?;
        let rows = self.oracle.indices().map(|index| self.outputs.read_row(index));
        Ok(self.oracle.compare(&rows.collect::<Result<Vec<_>>>()?, bound))
    }
}

/// How many copies of the inputs the calls take turns on.
fn cache_count(device: &Device, operands: &Operands) -> usize {
    if is_simulated(device) || operands.workload.seq_q > DECODE_QUERIES {
        return 1;
    }
    let bytes = |name| 2 * operands.placed(name).shape().iter().product::<usize>();
    (TIMES_L2 * unstable::l2_bytes(device)).div_ceil(bytes("k") + bytes("v")).min(MOST_CACHES)
}
