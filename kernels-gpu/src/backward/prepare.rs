//! The kernel before the main one. Each warp fills one strip of the workspace, and clears one row of
//! each gradient if no sequence has that row.

use core::hint::select_unpredictable;

use super::strips::{QueryRows, Strip, warp_number};
use crate::abi::{Backward, LooseView, PANEL_COLUMNS, Sequences, Strips, View};
use crate::attention::QueryStatistics;
use crate::isa::global::Word;
use crate::isa::math::{fma, unpack};
use crate::isa::warp::{lane_id, sync_warp, warp_shuffle_in_eights, warp_shuffle_xor};
use crate::isa::{Half, thread};
use crate::tile::{DUMP_COLUMN_BYTES, Place, Rows, per_row, quad_reduce, unrolled, warp_sum};
use crate::variants::Scores;

/// Eight elements: what a thread moves at once.
type Piece = [u32; 4];
const PIECE_BYTES: u32 = size_of::<Piece>() as u32;

/// The kernel.
///
/// # Safety
/// `params` must describe valid memory, and the grid have a warp for each strip, for each slot, and for each row
/// of Q and of K unless all rows are in sequences.
pub unsafe fn run<E: Half>(params: &Backward) {
    let Backward { problem, gradients, schedule, .. } = params;
    thread::allow_next_kernel();
    thread::wait_for_earlier_kernels();
    let number = warp_number();
    if number == 0 && lane_id() == 0 {
        // SAFETY: the host set the counters aside for this.
        unsafe {
            0u32.store(schedule.counter);
            0u32.store(params.query_schedule.counter);
        }
    }
    if number < params.shares.slot_count && lane_id() == 0 {
        // SAFETY: each slot has a turn.
        unsafe { 0u32.store(params.shares.turn_at(number)) }
    }
    if let Some(strip) = Strip::find(params, number) {
        if params.loose_dout.rows.address != 0 {
            copy_dout(params, &strip.queries);
        }
        write_statistics::<E>(params, &strip);
        clear_sums(&params.strips, &strip);
    }
    if let Some(row) = StrayRow::find(&problem.queries, problem.batch, number) {
        row.clear(&gradients.dq, problem.heads, problem.dim_qk);
    }
    if let Some(row) = StrayRow::find(&problem.keys, problem.batch, number) {
        row.clear(&gradients.dk, schedule.kv_heads.get(), problem.dim_qk);
        row.clear(&gradients.dv, schedule.kv_heads.get(), problem.dim_v);
    }
}

fn clear_sums(strips: &Strips, strip: &Strip) {
    let sums = strips.sums_at(strip.index, 0);
    let mut offset = lane_id() * PIECE_BYTES;
    let is_stored = strips.first_stores != 0 && strip.is_visited;
    while strip.needs_sums && !is_stored && offset < strips.columns * DUMP_COLUMN_BYTES {
        // SAFETY: the strip is this warp's, and each lane has pieces of its own.
        unsafe { Piece::default().store(sums + offset as u64) }
        offset += 32 * PIECE_BYTES;
    }
    let column = lane_id() * PANEL_COLUMNS;
    if strips.turns != 0 && column < strips.columns {
        // SAFETY: as above.
        unsafe { 0u32.store(strips.turn_at(strip.index, column)) }
    }
    sync_warp();
}

fn write_statistics<E: Half>(params: &Backward, strip: &Strip) {
    let (Backward { problem, strips, schedule, .. }, queries) = (params, &strip.queries);
    let lses = per_row(|row| {
        let address = params.lse.at(queries.entry, queries.rows[row], queries.head);
        // SAFETY: a live row has an LSE.
        if queries.is_live[row] { unsafe { f32::load(address) } } else { f32::NEG_INFINITY }
    });
    let deltas = deltas::<E>(params, queries);
    let statistics = per_row(|row| {
        let address = params.dlse.at(queries.entry, queries.rows[row], queries.head);
        // What arrives for an LSE of -∞ is often NaN, which weights of 0 would not hide.
        let counts = params.dlse.address != 0 && lses[row] != f32::NEG_INFINITY;
        // SAFETY: a row with an LSE is live, and so has its gradient.
        let dlse = if counts { unsafe { f32::load(address) } } else { 0.0 };
        QueryStatistics { lse: lses[row], delta: deltas[row] - dlse }
    });

    let is_first_of_quad = Place::first_column() == 0;
    let scores = if schedule.is_general != 0 { Scores::General } else { Scores::Plain };
    if is_first_of_quad {
        for row in 0..2 {
            // SAFETY: the strip is this warp's, and the row this quad's.
            unsafe {
                statistics[row].store(scores, strips.statistics_at(strip.index), Place::rows()[row])
            }
        }
    }
    sync_warp();
    if let Some(sink) = problem.sink(queries.head) {
        let terms = statistics[0].sink_term(sink) + statistics[1].sink_term(sink);
        let sum = warp_sum(if is_first_of_quad { terms } else { 0.0 });
        if lane_id() == 0 {
            // SAFETY: with sinks, each strip has a term.
            unsafe { sum.store(strips.sink_term_at(strip.index)) }
        }
    }
}

/// `dO · O` for each row. The whole warp must call it.
///
/// Two quads read their rows together, so that every load takes whole cache lines.
fn deltas<E: Half>(
    Backward { problem, out, dout, .. }: &Backward,
    queries: &QueryRows,
) -> Rows<f32> {
    let of_quads = |own: Rows<u32>| -> [Rows<u32>; 2] {
        unrolled(|quad| per_row(|row| warp_shuffle_in_eights(own[row], 4 * quad as u32)))
    };
    let (rows, is_live) =
        (of_quads(queries.rows), of_quads(per_row(|row| queries.is_live[row].into())));
    let (mut sums, mut piece) = ([[0.0; 2]; 2], lane_id() % 8);
    while 8 * piece < problem.dim_v {
        let load = |view: &View, quad: usize, row: usize| {
            let address =
                view.vector_at::<Piece>([queries.entry, rows[quad][row], queries.head, piece]);
            // SAFETY: the piece lies within a live row.
            if is_live[quad][row] != 0 { unsafe { Piece::load(address) } } else { Piece::default() }
        };
        let pieces: [_; 2] =
            unrolled(|quad| per_row(|row| [load(out, quad, row), load(dout, quad, row)]));
        sums =
            unrolled(|quad| per_row(|row| add_products::<E>(sums[quad][row], pieces[quad][row])));
        piece += 8;
    }
    sync_warp();
    per_row(|row| {
        let of_quad = |first: usize| {
            select_unpredictable(lane_id() & 4 == 0, sums[first][row], sums[1 - first][row])
        };
        let from_other_quad = f32::from_bits(warp_shuffle_xor(f32::to_bits(of_quad(1)), 4));
        quad_reduce(of_quad(0) + from_other_quad, |a, b| a + b)
    })
}

fn add_products<E: Half>(mut sum: f32, [left, right]: [Piece; 2]) -> f32 {
    for pair in 0..4 {
        let (left, right) = (unpack::<E>(left[pair]), unpack::<E>(right[pair]));
        sum = fma(left[1], right[1], fma(left[0], right[0], sum));
    }
    sum
}

/// Makes the aligned copy of a loose dO, which the whole warp may then read.
fn copy_dout(Backward { problem, loose_dout, dout, .. }: &Backward, queries: &QueryRows) {
    let LooseView { rows, element_stride } = *loose_dout;
    for row in 0..2 {
        let mut piece = lane_id() % 4;
        while queries.is_live[row] && 8 * piece < problem.dim_v {
            let first = rows.at(queries.entry, queries.rows[row], queries.head)
                + 8 * piece as u64 * element_stride;
            let to =
                dout.vector_at::<Piece>([queries.entry, queries.rows[row], queries.head, piece]);
            // SAFETY: the piece lies within a live row of both, and is this thread's alone.
            unsafe {
                let element = |i: usize| u16::load(first + i as u64 * element_stride) as u32;
                let pairs: Piece = unrolled(|pair| element(2 * pair) | element(2 * pair + 1) << 16);
                pairs.store(to);
            }
            piece += 4;
        }
    }
    sync_warp();
}

/// A row that belongs to no sequence, so that no other kernel writes its gradient.
struct StrayRow {
    entry: u32,
    row: u32,
}

impl StrayRow {
    /// The tensor's row with this `number`, if it is one.
    fn find(sequences: &Sequences, batch: u32, number: u32) -> Option<Self> {
        if !sequences.may_leave_rows_out() {
            return None;
        }
        let entry = number.checked_div(sequences.rows)?;
        let row = number - entry * sequences.rows;
        (entry < sequences.entries && !sequences.covers(batch, entry, row))
            .then_some(Self { entry, row })
    }

    fn clear(&self, gradient: &View, heads: u32, dim: u32) {
        let mut piece = lane_id();
        while 8 * piece < dim {
            for head in 0..heads {
                let at = [self.entry, self.row, head, piece];
                // SAFETY: the row lies within the gradient, and each lane has pieces of its own.
                unsafe { Piece::default().store(gradient.vector_at::<Piece>(at)) }
            }
            piece += 32;
        }
    }
}
