//! The backward pass: a kernel that prepares the workspace, the main one, and one that finishes dQ.

use arrayvec::ArrayVec;
use flashcore_kernels::abi::{
    Backward, Divisor, Gradients, KeySchedule, Order, PANEL_COLUMNS, Problem, Sequences, Strips,
};
use flashcore_kernels::variants::{self, BackwardTile, Scores, Variant};

use super::launch::{Launch, Parameters};
use super::workload::Workload;
use super::{Machine, dispatch, hopper, schedule};
use crate::kernels::{Kernel, Kernels};
use crate::validate::{BackwardRequest, Request, sweep};
use crate::{Error, Result};

/// Each array of the workspace starts on a cache line, if the workspace does.
const LINE_BYTES: u64 = 128;

/// A backward pass, all but the addresses of its gradients and its workspace.
pub(crate) struct BackwardPlan<'d> {
    pub request: BackwardRequest,
    pub main: &'d Kernel,
    prepare: &'d Kernel,
    finish: &'d Kernel,
    /// With the workspace's addresses left out.
    params: Backward,
    /// The rows of Q or K that the first kernel must check for being outside every sequence.
    unsure_rows: u32,
    sm_count: u32,
}

impl<'d> BackwardPlan<'d> {
    pub fn new(
        request: BackwardRequest,
        machine: Machine,
        kernels: &'d Kernels,
        forced: Option<&'d Kernel>,
    ) -> Result<Self> {
        let (main, tile) = choose(&request.forward, machine, kernels, forced)?;
        // The sums are laid out for the instructions of one target.
        let helper = |kernel| {
            let variant = Variant { kernel, ..main.variant };
            kernels
                .iter()
                .find(|kernel| kernel.variant == variant)
                .ok_or_else(|| no_kernel(machine))
        };
        let mut problem = request.forward.problem;
        let is_empty =
            [problem.batch, problem.heads, problem.queries.rows, problem.keys.rows].contains(&0);
        let schedule = if is_empty {
            (problem.queries, problem.keys) = (unused(problem.queries), unused(problem.keys));
            problem.keys.entries *= request.kv_heads.min(1);
            KeySchedule { kv_heads: Divisor::new(request.kv_heads.max(1)), ..Default::default() }
        } else {
            number_items(&request, &tile)?
        };
        let params = Backward {
            problem,
            out: request.out,
            lse: request.lse,
            dlse: request.dlse.unwrap_or_default(),
            dout: request.dout.rows,
            strips: strips(&problem, &tile)?,
            schedule,
            ..Backward::default()
        };
        Ok(Self {
            main,
            prepare: helper(variants::Kernel::BackwardPrepare)?,
            finish: helper(variants::Kernel::BackwardFinish)?,
            params,
            unsure_rows: unsure_rows("q", &problem.queries)?.max(unsure_rows("k", &problem.keys)?),
            sm_count: machine.sm_count,
            request,
        })
    }

    pub fn workspace_bytes(&self) -> usize {
        self.with_workspace_at(0).1 as usize
    }

    pub fn launches(&self, gradients: Gradients, workspace: u64) -> ArrayVec<Launch<'d>, 3> {
        let params = Backward { gradients, ..self.with_workspace_at(workspace).0 };
        let of_warps = |kernel, warps: u32| {
            let threads = 32 * u64::from(warps.max(1));
            Launch::of_threads(kernel, threads, Parameters::Backward(params))
        };
        let strips = params.strips.sweep.count;
        let mut launches = ArrayVec::new();
        launches.push(of_warps(self.prepare, strips.max(self.unsure_rows)));
        if params.schedule.items > 0 {
            launches.push(self.main_launch(params));
        }
        launches.push(of_warps(self.finish, strips.max(params.problem.heads)));
        launches
    }

    fn main_launch(&self, params: Backward) -> Launch<'d> {
        let (kernel, items) = (self.main, params.schedule.items);
        match &kernel.variant.kernel {
            variants::Kernel::HopperBackward(tile) => {
                let parameters = hopper::backward_parameters(kernel.variant.element, tile, params);
                Launch { kernel, blocks: items.min(self.sm_count), parameters }
            }
            _ => Launch { kernel, blocks: items, parameters: Parameters::Backward(params) },
        }
    }

    /// The parameters for a workspace at `address`, and where that ends.
    fn with_workspace_at(&self, mut address: u64) -> (Backward, u64) {
        let mut params = self.params;
        let Backward { problem, strips, schedule, dout, loose_dout, .. } = &mut params;
        let mut reserve = |bytes: u64| {
            let start = address;
            address += bytes.next_multiple_of(LINE_BYTES);
            start
        };
        let per_strip = |bytes: u32| u64::from(strips.sweep.count) * u64::from(bytes);
        strips.sums = reserve(per_strip(4 * Strips::ROWS * strips.columns));
        strips.statistics = reserve(per_strip(Strips::STATISTICS_BYTES));
        schedule.counter = reserve(4);
        if self.request.deterministic {
            strips.turns = reserve(per_strip(4 * strips.columns / PANEL_COLUMNS));
        }
        if problem.sinks != 0 {
            strips.sink_terms = reserve(per_strip(4));
        }
        if !self.request.dout_is_aligned {
            let Sequences { entries, rows, .. } = problem.queries;
            *dout = super::contiguous(0, rows, problem.heads, 2 * u64::from(problem.dim_v));
            dout.address = reserve(u64::from(entries) * dout.batch_stride);
            *loose_dout = self.request.dout;
        }
        (params, address)
    }
}

/// The tile of a kernel that computes gradients, as opposed to a step before or after.
pub(crate) fn tile_of(kernel: &Kernel) -> Option<BackwardTile> {
    match kernel.variant.kernel {
        variants::Kernel::HopperBackward(tile) | variants::Kernel::AmpereBackward(tile) => {
            Some(tile)
        }
        _ => None,
    }
}

/// The default kernel with the machine's newest instructions and the smallest dims that fit.
fn choose<'d>(
    request: &Request,
    machine: Machine,
    kernels: &'d Kernels,
    forced: Option<&'d Kernel>,
) -> Result<(&'d Kernel, BackwardTile)> {
    let fit = |kernel: &'d Kernel| {
        let tile = tile_of(kernel).ok_or("it is no backward kernel")?;
        dispatch::admits(kernel, [tile.dim_qk, tile.dim_v], tile.scores, request, machine)?;
        Ok::<_, &'static str>((kernel, tile))
    };
    if let Some(kernel) = forced {
        let unsuitable = |reason| Error::UnsuitableKernel { kernel: kernel.name.clone(), reason };
        return fit(kernel).map_err(unsuitable);
    }
    let defaults = kernels.iter().filter(|kernel| kernel.is_default);
    let fitting = defaults.filter_map(|kernel| fit(kernel).ok());
    let best =
        fitting.filter(|(_, tile)| tile.scores == request.scores).max_by_key(|(kernel, tile)| {
            (kernel.variant.target as u8, std::cmp::Reverse(tile.dim_qk + tile.dim_v), tile.part_m)
        });
    best.ok_or_else(|| no_kernel(machine))
}

fn no_kernel(machine: Machine) -> Error {
    let reason = format!("is {}, for which no kernel runs this backward pass", machine.arch);
    Error::Unsupported { argument: "device", reason }
}

/// The same tensor, with every sequence empty.
fn unused(Sequences { entries, rows, .. }: Sequences) -> Sequences {
    Sequences { entries, rows, ..Sequences::default() }
}

fn unsure_rows(name: &'static str, sequences: &Sequences) -> Result<u32> {
    let rows = if sequences.may_leave_rows_out() { sequences.rows } else { 0 };
    Ok(sweep(name, [sequences.entries, rows, 1, 1])?.count)
}

fn strips(problem: &Problem, tile: &BackwardTile) -> Result<Strips> {
    let blocks = problem.queries.tiles_per_entry(problem.batch, tile.block_m);
    let strips_per_head = blocks.saturating_mul(tile.block_m / Strips::ROWS);
    Ok(Strips {
        sweep: sweep("q", [problem.queries.entries, strips_per_head, problem.heads, 1])?,
        block_m: Divisor::new(tile.block_m),
        columns: tile.sum_columns(),
        ..Strips::default()
    })
}

/// Numbers the items of a problem that is not empty.
fn number_items(request: &BackwardRequest, tile: &BackwardTile) -> Result<KeySchedule> {
    let (problem, kv_heads) = (&request.forward.problem, request.kv_heads);
    let tiles_per_column = problem.keys.tiles_per_entry(problem.batch, tile.block_n);
    let items = sweep("k", [problem.keys.entries, tiles_per_column, kv_heads, 1])?.count;
    let columns = problem.keys.entries * kv_heads;

    // A column goes over the Q, the dO and the sums of its query heads.
    let query_bytes = 2 * (problem.dim_qk + problem.dim_v) + 4 * tile.sum_columns();
    let queries = u64::from(request.forward.max_queries) * u64::from(problem.head_ratio.get());
    let section_columns = if Workload::of(&request.forward).is_uneven() {
        schedule::fitting_l2(columns, queries.saturating_mul(query_bytes.into()))
    } else {
        1
    };
    Ok(KeySchedule {
        items,
        kv_heads: Divisor::new(kv_heads),
        order: Order::new(columns, tiles_per_column, section_columns),
        is_general: (tile.scores == Scores::General).into(),
        ..KeySchedule::default()
    })
}
