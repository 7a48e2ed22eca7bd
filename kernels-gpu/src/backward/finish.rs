//! The kernel after the main one. Each warp adds up the shares of one panel of dK or dV, or turns
//! one strip's sums into dQ. It also adds up the gradient of one head's sink.

use super::Panel;
use super::key_rows::{Gradient, KeyRows};
use super::strips::{Strip, warp_number};
use crate::abi::{Backward, PANEL_COLUMNS, Strips};
use crate::attention::KeyWork;
use crate::isa::global::Word;
use crate::isa::warp::{lane_id, sync_warp};
use crate::isa::{Half, thread};
use crate::tile::{Accumulator, warp_sum};

/// The kernel.
///
/// # Safety
/// `params` must describe valid memory, and the grid have a warp for each panel of the shares, and
/// after those one for each strip. With sinks it must have one for each head.
pub unsafe fn run<E: Half>(params: &Backward) {
    thread::allow_next_kernel();
    thread::wait_for_earlier_kernels();
    let number = warp_number();
    if params.gradients.dsinks != 0 && number < params.problem.heads {
        write_dsink(params, number);
    }
    if number < params.shares.sweep.count {
        join_shares::<E>(params, number);
    } else if let Some(strip) = Strip::find(params, number - params.shares.sweep.count) {
        write_dq::<E>(params, &strip);
    }
}

fn write_dq<E: Half>(params: &Backward, strip: &Strip) {
    let (strips, mut column) = (&params.strips, 0);
    while strip.needs_sums && column < params.problem.dim_qk {
        let (sums, columns) = (strips.sums_at(strip.index, column), strips.columns_from(column));
        // SAFETY: the strip has these columns.
        let dq = unsafe { Accumulator::<Panel>::from_dump(sums, columns) };
        strip.queries.store_dq::<E, _>(params, column, dq);
        column += PANEL_COLUMNS;
    }
}

/// Adds up the slots of one panel of a strip of keys, if its block had several shares.
fn join_shares<E: Half>(params: &Backward, number: u32) {
    let shares = &params.shares;
    let [block, strip, panel, _] = shares.sweep.locate(number);
    let first_slot = block * shares.slots.get();
    // SAFETY: each slot has a turn.
    let is_used = lane_id() < shares.slots.get()
        && unsafe { u32::load(shares.turn_at(first_slot + lane_id())) } > 0;
    sync_warp();
    let used = warp_sum(if is_used { 1.0 } else { 0.0 }) as u32;
    let work = KeyWork::of_block(params, shares.first_block + block, &shares.block_n);
    let (Some(work), 1..) = (work, used) else { return };

    let rows = KeyRows { params, work: &work, key_row: strip * Strips::ROWS };
    let (gradient, panel) = match panel.checked_sub(params.problem.dim_qk.div_ceil(PANEL_COLUMNS)) {
        None => (Gradient::Dk, panel),
        Some(panel) => (Gradient::Dv, panel),
    };
    let mut sum = Accumulator::<Panel>::zero();
    for slot in first_slot..first_slot + used {
        let (dump, columns) = rows.dump(slot, gradient, panel * PANEL_COLUMNS);
        // SAFETY: a slot that has been used has been written whole.
        let share = unsafe { Accumulator::<Panel>::from_dump(dump, columns) };
        sum.for_each(|at, sum| *sum += share.get(at));
    }
    rows.store::<E, _>(gradient, panel * PANEL_COLUMNS, &sum);
}

fn write_dsink(Backward { gradients, strips, .. }: &Backward, head: u32) {
    let strips_per_entry = &strips.sweep.rows;
    let (mut sum, mut nth) = (0.0, lane_id());
    while nth < strips.sweep.heads.quotient(strips.sweep.count) {
        let (entry, position) = strips_per_entry.div_rem(nth);
        // SAFETY: with sinks, each strip has a term.
        sum += unsafe { f32::load(strips.sink_term_at(strips.index(entry, head, position))) };
        nth += 32;
    }
    sync_warp();
    let sum = warp_sum(sum);
    if lane_id() == 0 {
        // SAFETY: the host checked that there is an element for each head.
        unsafe { sum.store(gradients.dsinks + 4 * head as u64) }
    }
    sync_warp();
}
