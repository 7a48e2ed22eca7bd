//! The kernel after the main one. Each warp turns one strip's sums into dQ, and adds up the gradient
//! of one head's sink.

use super::Panel;
use super::strips::Strip;
use crate::abi::{Backward, PANEL_COLUMNS};
use crate::attention::sweep_number;
use crate::isa::global::Word;
use crate::isa::warp::{lane_id, sync_warp};
use crate::isa::{Half, thread};
use crate::tile::{Accumulator, per_row, warp_sum};

/// The kernel.
///
/// # Safety
/// `params` must describe valid memory, and the grid have a warp for each strip and for each head.
pub unsafe fn run<E: Half>(params: &Backward) {
    thread::allow_next_kernel();
    thread::wait_for_earlier_kernels();
    let number = sweep_number() / 32;
    if params.gradients.dsinks != 0 && number < params.problem.heads {
        write_dsink(params, number);
    }
    if let Some(strip) = Strip::find(params, number) {
        write_dq::<E>(params, &strip);
    }
}

fn write_dq<E: Half>(Backward { problem, gradients, strips, .. }: &Backward, strip: &Strip) {
    let rows = per_row(|row| gradients.dq.at(strip.entry, strip.rows[row], strip.head));
    let mut column = 0;
    while column < problem.dim_qk {
        // SAFETY: the sums are padded to whole panels.
        let mut dq =
            unsafe { Accumulator::<Panel>::from_dump(strips.sums_at(strip.index, column)) };
        dq.scale_rows([problem.scale; 2]);
        let columns = per_row(|row| if strip.is_live[row] { problem.dim_qk - column } else { 0 });
        // SAFETY: a live row lies within the gradient, and belongs to this quad alone.
        unsafe { dq.store_rounded::<E>(per_row(|row| rows[row] + 2 * column as u64), columns) }
        column += PANEL_COLUMNS;
    }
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
