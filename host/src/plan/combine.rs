//! The partial results of split keys, and the launch that finishes them.

use flashcore_kernels::abi::{Combine, Cut, Divisor, Forward, Partials, Schedule, Sweep};
use flashcore_kernels::variants::Scores;

use super::Machine;
use super::launch::{Launch, Parameters};
use crate::Result;
use crate::error::require;
use crate::kernels::Kernel;
use crate::validate::{ALIGNMENT, Request, sweep};

const WARP_LANES: u64 = 32;
const MAX_PARTIAL_HEADS: u32 = 1 << 31;
/// Where the device chooses the splits, the grid has a warp for this many heads of the workspace,
/// which is seldom full. A larger one would keep the next kernel off the SMs.
const HEADS_PER_WARP: u64 = 4;
/// As many as fit at once.
const MOST_WARPS_PER_SM: u32 = 24;

pub(super) struct CombinePlan<'d> {
    kernel: &'d Kernel,
    sweep: Sweep,
    partial_rows: u32,
    warps: u64,
    /// The runs that the batch is cut into, if any.
    runs: u32,
}

impl<'d> CombinePlan<'d> {
    /// For the same `splits` of every row.
    pub fn of_all_rows(kernel: &'d Kernel, request: &Request, splits: u32) -> Result<Self> {
        let (sweep, queries) = (vectors(request)?, &request.problem.queries);
        let partial_rows = (queries.entries * queries.rows).saturating_mul(splits);
        require!(
            partial_rows.saturating_mul(request.problem.heads) <= MAX_PARTIAL_HEADS,
            Unsupported("q"),
            "has too many rows for {splits} splits; cut the batch"
        );
        let warps = Combine::warps(sweep.count, splits).into();
        Ok(Self { kernel, sweep, partial_rows, warps, runs: 0 })
    }

    /// For whichever sequences the device splits, within so many rows.
    pub fn of_shares(
        kernel: &'d Kernel,
        request: &Request,
        partial_rows: u32,
        machine: Machine,
    ) -> Result<Self> {
        let heads = u64::from(partial_rows) * u64::from(request.problem.heads);
        let warps = (heads / HEADS_PER_WARP).clamp(1, most_warps(machine).into());
        Ok(Self { kernel, sweep: vectors(request)?, partial_rows, warps, runs: 0 })
    }

    /// For the sequences that lie in several of the `schedule`'s runs.
    pub fn of_runs(
        kernel: &'d Kernel,
        request: &Request,
        schedule: &Schedule,
        machine: Machine,
    ) -> Result<Self> {
        let (sweep, runs) = (vectors(request)?, schedule.splits.get());
        let useful =
            Combine::warps(schedule.runs.queries * sweep.heads.get() * sweep.vectors.get(), 2);
        let warps_per_cut = (most_warps(machine) / (runs - 1)).clamp(1, useful);
        let (partial_rows, warps) = (schedule.runs.partial_rows(runs), warps_per_cut * (runs - 1));
        Ok(Self { kernel, sweep, partial_rows, warps: warps.into(), runs })
    }

    pub fn workspace_bytes(&self) -> u64 {
        let results = self.partial_heads() * (self.head_bytes() + u64::from(Partials::TOTAL_BYTES));
        (results + u64::from(self.runs) * size_of::<Cut>() as u64).next_multiple_of(ALIGNMENT)
    }

    /// Lays out the rows, and then their totals, from `address` on.
    pub fn partial(&self, address: u64) -> Partials {
        Partials {
            outs: address,
            totals: address + self.partial_heads() * self.head_bytes(),
            heads: self.sweep.heads.get(),
            out_bytes: self.head_bytes() as u32,
        }
    }

    pub fn launch(&self, forward: &Forward, scores: Scores) -> Launch<'d> {
        let Forward { problem, output, partial, schedule } = *forward;
        let combine = Combine {
            problem,
            partial,
            output,
            sweep: self.sweep,
            shares: schedule.shares,
            runs: schedule.runs,
            splits: schedule.splits.get(),
            warps_per_cut: Divisor::new(self.warps as u32 / (self.runs.max(2) - 1)),
            unit: scores.unit(problem.scale),
        };
        Launch::of_threads(self.kernel, self.warps * WARP_LANES, Parameters::Combine(combine))
    }

    fn partial_heads(&self) -> u64 {
        u64::from(self.partial_rows) * u64::from(self.sweep.heads.get())
    }

    fn head_bytes(&self) -> u64 {
        u64::from(self.sweep.vectors.get() * Combine::VECTOR) * size_of::<f32>() as u64
    }
}

fn most_warps(machine: Machine) -> u32 {
    MOST_WARPS_PER_SM * machine.sm_count
}

fn vectors(Request { problem, .. }: &Request) -> Result<Sweep> {
    let queries = &problem.queries;
    sweep("q", [queries.entries, queries.rows, problem.heads, problem.dim_v / Combine::VECTOR])
}
