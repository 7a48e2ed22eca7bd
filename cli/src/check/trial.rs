//! Running one case.

use anyhow::{Context, Result};
use flashcore::unstable::{self, Stream};
use flashcore::{Device, Error, Merge};
use flashcore_reference::{Accuracy, Bound, Problem, Row, Sequences, Tensor};

use super::cases::{Case, Trial};
use super::{gradients, verify};
use crate::kernels;
use crate::workload::{
    Call, Distribution, GradientOracle, GradientOutputs, Inputs, Layout, Operands, Oracle, Outputs,
    Results, Workload,
};

/// A case whose float64 answer takes more multiplications than this is checked on a sample of rows.
const MULTIPLICATIONS: usize = 1 << 26;

const REPEATS: u64 = 3;

/// A case with its inputs and float64's answer: all that needs no device.
pub struct Prepared<'a> {
    pub case: &'a Case,
    pub oracle: Oracle,
    inputs: Inputs,
    gradients: Option<GradientOracle>,
}

/// What a case that passed has computed.
#[derive(Default)]
pub struct Passed {
    pub accuracy: Accuracy,
    /// None if the call was rightly refused, or if they mean nothing.
    pub results: Option<Results>,
}

impl<'a> Prepared<'a> {
    pub fn new(case: &'a Case) -> Self {
        Self::of(case, &case.workload)
    }

    fn of(case: &'a Case, workload: &Workload) -> Self {
        let mut inputs = case.inputs_of(workload);
        // The forward pass has cases of its own, so those for gradients spend little on it.
        let multiplications =
            if workload.backward { MULTIPLICATIONS / 64 } else { MULTIPLICATIONS };
        let oracle = Oracle::new(workload, &inputs, multiplications);
        if let Trial::OutOfRange(spoil) = case.trial {
            spoil(&mut inputs);
        }
        // On other values a few rows have most of the error, and a small sample holds too few.
        let effort = if workload.values == Distribution::Normal { 1 } else { 16 };
        let gradients =
            GradientOracle::new(workload, &oracle.problem, &mut inputs, effort * MULTIPLICATIONS);
        Self { case, oracle, inputs, gradients }
    }

    /// Runs the case, and notes in `kernel` which kernel did.
    pub fn attempt(&self, device: &Device, kernel: &mut Option<String>) -> Result<Passed> {
        let case = self.case;
        let device = device.with_arch(case.arch.unwrap_or(device.arch()))?;
        let device = &unstable::with_sm_count(&device, case.sms.unwrap_or(device.sm_count()));
        reorder_warps(device, case.workload.seed);

        let operands = Operands::new(device, &case.workload, &self.inputs)?;
        let outputs = Outputs::new(device, &operands)?;
        if matches!(case.trial, Trial::WithinBounds) {
            return self.stay_within_bounds(device, &operands, &outputs);
        }
        if let Some(expected) = &self.gradients {
            let is_backward = |name: &&str| device.backward_kernel_names().any(|own| own == *name);
            let forced = case.kernel.as_deref().filter(|name| !is_backward(name));
            let forward = Call::new(device, &operands, &outputs, forced)?;
            *kernel = forward.kernel_name().map(str::to_owned);
            forward.run()?;
            let results = outputs.read()?;
            self.verify(device, &operands, &results)?;
            let problem = &self.oracle.problem;
            let given_output = matches!(case.trial, Trial::GivenOutput)
                .then(|| expected.given_output(problem, &self.inputs, |at| results.row(at).out));
            let oracle = (problem, given_output.as_ref().unwrap_or(expected));
            let backward = case.kernel.as_deref().filter(is_backward);
            let gradients = GradientOutputs::new(device, &operands)?;
            let call = Call::backward(device, &operands, (&outputs, &gradients), backward)?;
            *kernel = forced.or(call.kernel_name()).map(str::to_owned);
            let accuracy = gradients::attempt(device, case, oracle, (&call, &gradients))?;
            return Ok(Passed { accuracy, results: Some(results) });
        }
        let call = match Call::new(device, &operands, &outputs, case.kernel.as_deref()) {
            Err(error) if self.may_be_refused(&error) => return Ok(Passed::default()),
            call => call?,
        };
        *kernel = call.kernel_name().map(str::to_owned);
        call.run()?;
        let results = call.take_results()?;
        let accuracy = self.verify(device, &operands, &results)?;

        let same_bits = |run, other: Results| {
            verify::same_bits(run, (&results, &other), verify::every_row(&self.oracle.problem))
        };
        match case.trial {
            Trial::Repeated => (1..=REPEATS).try_for_each(|repeat| {
                reorder_warps(device, case.workload.seed + repeat);
                call.run()?;
                same_bits("another run", call.take_results()?)
            })?,
            Trial::AsContiguous | Trial::AsContiguousOrRefused => {
                let contiguous = case.workload.clone().layout(Layout::Contiguous);
                same_bits("a contiguous copy", self.run_other(device, &contiguous, &self.inputs)?)?;
            }
            Trial::SideStream => same_bits("a side stream", on_side_stream(device, &call)?)?,
            Trial::Replayed { growth } => self.replay(device, &operands, &call, growth)?,
            Trial::BatchInvariant => self.run_each_alone(device, &results)?,
            Trial::Merged(cuts) => self.merge(device, cuts, &outputs).context("after merging")?,
            Trial::Once
            | Trial::AllClose(_)
            | Trial::RelativeRms(_)
            | Trial::NanSpreads
            | Trial::OutOfRange(_)
            | Trial::WithinBounds
            | Trial::GivenOutput
            | Trial::FiniteGradients => {}
        }
        Ok(Passed { accuracy, results: Some(results) })
    }

    /// Reading a result back checks the memory around it.
    fn stay_within_bounds(
        &self,
        device: &Device,
        operands: &Operands,
        outputs: &Outputs,
    ) -> Result<Passed> {
        let forward = Call::new(device, operands, outputs, None)?;
        forward.run()?;
        forward.renew_workspace()?;
        outputs.read()?;
        if self.case.workload.backward {
            let gradients = GradientOutputs::new(device, operands)?;
            let backward = Call::backward(device, operands, (outputs, &gradients), None)?;
            backward.run()?;
            backward.renew_workspace()?;
            gradients.read()?;
        }
        Ok(Passed::default())
    }

    fn may_be_refused(&self, error: &anyhow::Error) -> bool {
        let names_a_tensor = matches!(
            error.downcast_ref(),
            Some(
                Error::InvalidArgument { argument: "q" | "k" | "v", .. }
                    | Error::Unsupported { argument: "q" | "k" | "v", .. }
            )
        );
        names_a_tensor && matches!(self.case.trial, Trial::AsContiguousOrRefused)
    }

    fn verify(&self, device: &Device, operands: &Operands, results: &Results) -> Result<Accuracy> {
        let bound = self.bound(device)?;
        let (oracle, trial) = (&self.oracle, &self.case.trial);
        if self.inputs.changes_cache() {
            verify::appended(operands, &self.inputs)?;
        }
        match trial {
            Trial::NanSpreads => {
                results.check_complete(&oracle.problem, true)?;
                verify::nan_spreads(oracle, results)?;
                return verify::accurate(oracle, results, bound, |row| !verify::has_nan(row));
            }
            Trial::OutOfRange(_) => {
                results.check_complete(&oracle.problem, false)?;
                return verify::accurate(oracle, results, bound, |e| e.row.sequence == 0);
            }
            _ => {}
        }
        results.check_complete(&oracle.problem, false)?;
        results.check_unused_rows(&oracle.problem)?;
        if let (&Trial::AllClose(tolerance), Bound::Unfused) = (trial, bound) {
            verify::accurate(oracle, results, Bound::AllClose(tolerance), |_| true)?;
        }
        if let &Trial::RelativeRms(limit) = trial {
            verify::relative_rms(oracle, results, limit)?;
        }
        verify::accurate(oracle, results, bound, |_| true)
    }

    fn run_other(&self, device: &Device, workload: &Workload, inputs: &Inputs) -> Result<Results> {
        self.outputs_of(device, workload, inputs)?.read()
    }

    fn outputs_of(&self, device: &Device, workload: &Workload, inputs: &Inputs) -> Result<Outputs> {
        let operands = Operands::new(device, workload, inputs)?;
        let outputs = Outputs::new(device, &operands)?;
        Call::new(device, &operands, &outputs, self.case.kernel.as_deref())?.run()?;
        Ok(outputs)
    }

    fn replay(
        &self,
        device: &Device,
        operands: &Operands,
        call: &Call,
        growth: usize,
    ) -> Result<()> {
        let stream = Stream::new(device)?;
        // SAFETY: the stream is live, and each replay below ends before anything else happens.
        let graph = stream.capture(|| unsafe { call.enqueue(stream.as_raw()) })?;
        let mut workload = self.case.workload.clone();
        for step in 1..=REPEATS {
            workload.seed += 1;
            workload.used_k.iter_mut().flatten().for_each(|used| *used += growth);
            let next = Self::of(self.case, &workload);
            operands.overwrite(&next.inputs)?;
            device.synchronize()?;
            // SAFETY: `call` and its tensors outlive the wait that follows.
            unsafe { stream.replay(&graph) }?;
            stream.synchronize()?;
            let replayed = call.take_results()?;
            next.verify(device, operands, &replayed)
                .with_context(|| format!("in replay {step}"))?;

            call.run()?;
            let rows = verify::every_row(&next.oracle.problem);
            verify::same_bits("a replayed graph", (&call.take_results()?, &replayed), rows)?;
        }
        Ok(())
    }

    /// Runs the first, a middle and the last sequence, each in a batch of one.
    fn run_each_alone(&self, device: &Device, together: &Results) -> Result<()> {
        let problem = &self.inputs.problem;
        for sequence in [0, problem.batch() / 2, problem.batch() - 1] {
            let alone = Inputs { problem: only_sequence(problem, sequence), ..self.inputs.clone() };
            // Packed calls are told their longest lengths, which are now this sequence's.
            let (seq_q, seq_k) = (problem.seq_q(sequence), problem.seq_k(sequence));
            let results = self.run_other(
                device,
                &Workload { seq_q, seq_k, ..self.case.workload.clone() },
                &alone,
            )?;
            let pair = |row| {
                let in_batch = Row { sequence, ..row };
                (in_batch, problem.query_index(in_batch), alone.problem.query_index(row))
            };
            verify::same_bits(
                "a batch of one",
                (together, &results),
                alone.problem.rows().map(pair),
            )?;
        }
        Ok(())
    }

    fn merge(&self, device: &Device, cuts: &[i32], outputs: &Outputs) -> Result<()> {
        let whole = &self.inputs.problem;
        let part = |cut: &[i32]| {
            let until =
                |end: i32| (0..whole.batch()).map(|s| end.min(whole.seq_k(s) as i32)).collect();
            let mut inputs = self.inputs.clone();
            inputs.problem.keys.left_padding = Some(until(cut[0]));
            inputs.problem.keys.used = Some(until(cut[1]));
            self.outputs_of(device, &self.case.workload, &inputs)
        };
        let parts = cuts.windows(2).map(part).collect::<Result<Vec<_>>>()?;
        let parts: Vec<_> = parts.iter().map(|part| (&part.out, &part.lse)).collect();
        Merge::new(&parts).run_into(&outputs.out, Some(&outputs.lse))?;
        verify::accurate(&self.oracle, &outputs.read()?, self.bound(device)?, |_| true).map(drop)
    }

    fn bound(&self, device: &Device) -> Result<Bound> {
        self.case.kernel.as_deref().map_or(Ok(Bound::Unfused), |name| kernels::bound(device, name))
    }
}

pub fn reorder_warps(device: &Device, seed: u64) {
    if let Some(simulator) = unstable::simulator(device) {
        simulator.set_seed(seed);
    }
}

fn on_side_stream(device: &Device, call: &Call) -> Result<Results> {
    let stream = Stream::new(device)?;
    device.synchronize()?;
    // SAFETY: the stream is live, nothing else is queued, and the wait follows at once.
    unsafe { call.enqueue(stream.as_raw()) }?;
    stream.synchronize()?;
    call.take_results()
}

/// One sequence of a batch of caches, or of a packed batch, as a batch of one.
fn only_sequence(problem: &Problem, sequence: usize) -> Problem {
    let cut = |tensor: &Tensor, sequences: &Sequences| {
        let [_, rows, heads, dim] = tensor.shape();
        let (entry, rows) = match &sequences.starts {
            Some(starts) => (0, starts[sequence] as usize..starts[sequence + 1] as usize),
            None => (sequence, 0..rows),
        };
        Tensor::from_fn([1, rows.len(), heads, dim], |[_, row, head, column]| {
            tensor.at([entry, rows.start + row, head, column])
        })
    };
    let Problem { q, k, v, queries, keys, .. } = problem;
    let mut alone = Problem { q: cut(q, queries), ..problem.clone() };
    match &problem.page_table {
        Some(table) => alone.page_table = Some(vec![table[sequence].clone()]),
        None => (alone.k, alone.v) = (cut(k, keys), cut(v, keys)),
    }
    let whole = |tensor: &Tensor| vec![0, tensor.shape()[1] as i32];
    alone.queries.starts = queries.starts.as_ref().map(|_| whole(&alone.q));
    alone.keys.starts = keys.starts.as_ref().map(|_| whole(&alone.k));
    alone.keys.used = Some(vec![problem.seq_k(sequence) as i32]);
    alone
}
