//! The kernel that finishes a forward pass whose keys were split.
//!
//! In decoding there are few rows and the whole call takes microseconds, so what counts is how
//! often a thread waits for memory. A team of lanes shares out the splits of each vector of the
//! output: up to 128 splits are read in one wait, and then joined by shuffles.

use core::mem::transmute;

use crate::abi::{Combine, Cut};
use crate::attention::{Partial, RowTotal, Span, sweep_number};
use crate::isa::global::Word;
use crate::isa::loops::opaque;
use crate::isa::{Half, thread, warp};
use crate::tile::unrolled;
use crate::variants::Resources;

/// The body of the kernel.
///
/// # Safety
/// The addresses in `params` must be valid for its sizes. Unless the schedule was made on the
/// device, the grid must have a team of threads for each vector.
pub unsafe fn run<E: Half>(params: &Combine) {
    let Combine { problem, shares, runs, .. } = params;
    thread::allow_next_kernel();
    let mut warp = sweep_number() / 32;
    if runs.are_given() {
        // SAFETY: the caller's promise is the same.
        return unsafe { finish_cut::<E>(params, warp) };
    }
    if !shares.are_given() {
        let vector = Vector::of_batch(params, warp);
        thread::wait_for_earlier_kernels();
        let ([entry, row, ..], queries) = (vector.place, &problem.queries);
        let is_live = !queries.may_leave_rows_out() || queries.covers(problem.batch, entry, row);
        return vector.finish::<E>(params, is_live);
    }
    thread::wait_for_earlier_kernels();
    while warp < shares.totals().warps {
        Vector::of_share(params, warp).finish::<E>(params, true);
        warp += thread::grid_dim_x() * (Resources::SWEEP.threads / 32);
    }
}

/// Each cut has as many warps. Those of all the cuts in one sequence share out its vectors.
///
/// # Safety
/// As for [`run`].
unsafe fn finish_cut<E: Half>(params: &Combine, warp: u32) {
    let Combine { problem, partial, sweep, runs, splits: count, warps_per_cut, .. } = params;
    let (run_before, mut nth) = warps_per_cut.div_rem(warp);
    if run_before + 1 >= *count {
        return;
    }
    thread::wait_for_earlier_kernels();
    loop {
        // The cut is read anew each time, since no register is free for it.
        let address = runs.cut_at(partial, *count, opaque(run_before) + 1);
        // SAFETY: the attention kernel has written each run's cut, which is plain words.
        let cut = unsafe { transmute::<[u32; 4], Cut>(Word::load(address)) };
        let (first_run, splits) = (u32::from(cut.first_run), u32::from(cut.splits));
        let queries = Span { entry: cut.entry, start: cut.first_query, len: cut.queries };
        let own = nth + (run_before - first_run) * warps_per_cut.get();
        if own >= Combine::warps(queries.len * problem.heads * sweep.vectors.get(), splits) {
            return;
        }
        nth += (splits - 1) * warps_per_cut.get();
        let rows = [runs.partial_rows(first_run), runs.partial_rows(1)];
        Vector::of_sequence(params, queries, splits, rows, own).finish::<E>(params, true);
    }
}

/// The vector of the output that a lane works on.
struct Vector {
    place: [u32; 4],
    /// Lanes past the end repeat the last vector, since shuffles need the whole warp.
    is_repeat: bool,
    splits: u32,
    /// The row of the partial results that the first split has for it, unless there are runs.
    partial_row: u32,
    rows_per_split: u32,
}

impl Vector {
    /// For the `nth` warp, where every row has the same splits.
    fn of_batch(&Combine { ref problem, ref sweep, splits, .. }: &Combine, nth: u32) -> Self {
        let number = Self::number(nth, splits);
        let place @ [entry, row, ..] = sweep.locate(number.min(sweep.count - 1));
        Self {
            place,
            is_repeat: number >= sweep.count,
            splits,
            partial_row: problem.queries.partial_row(0, entry, row),
            rows_per_split: problem.queries.partial_row(1, 0, 0),
        }
    }

    /// For the `nth` warp, where each sequence has its own. The whole warp must call it.
    fn of_share(params @ Combine { problem, shares, .. }: &Combine, nth: u32) -> Self {
        let (share, nth) = shares.of_warp(problem.batch, nth);
        let queries = problem.queries.span(share.sequence);
        let rows = [share.first_partial_row, queries.len];
        Self::of_sequence(params, queries, share.splits.get(), rows, nth)
    }

    /// For the `nth` warp of one sequence, whose partial results start at `first_row`.
    fn of_sequence(
        params: &Combine,
        queries: Span,
        splits: u32,
        [first_row, rows_per_split]: [u32; 2],
        nth: u32,
    ) -> Self {
        let Combine { problem, sweep, .. } = params;
        let count = queries.len * problem.heads * sweep.vectors.get();
        let number = Self::number(nth, splits);
        let [_, query, head, vector] = sweep.locate(number.min(count - 1));
        Self {
            place: [queries.entry, queries.start + query, head, vector],
            is_repeat: number >= count,
            splits,
            partial_row: first_row + query,
            rows_per_split,
        }
    }

    /// Neighbouring lanes read neighbouring vectors, so a team's members are spread over the warp.
    fn number(warp: u32, splits: u32) -> u32 {
        let teams = 32 >> Combine::team_bits(splits);
        warp * teams + (warp::lane_id() & (teams - 1))
    }

    /// This lane's index in its team.
    fn member(&self) -> u32 {
        warp::lane_id() >> (5 - Combine::team_bits(self.splits))
    }

    fn join_own_splits(&self, params: &Combine) -> Partial {
        const AT_ONCE: usize = Combine::SPLITS_AT_ONCE as usize;
        let team_bits = Combine::team_bits(self.splits);
        let mut parts = [Partial::empty(params.unit); AT_ONCE + 1];
        let mut first = 0;
        loop {
            for nth in 0..AT_ONCE {
                parts[nth] = self.load(params, first + ((nth as u32) << team_bits) + self.member());
            }
            parts[AT_ONCE] = Partial::join(parts);
            first += Combine::SPLITS_AT_ONCE << team_bits;
            if first >= self.splits {
                return parts[AT_ONCE];
            }
        }
    }

    /// One split's result; past the last split, an empty one. No branch keeps the loads apart.
    fn load(&self, &Combine { ref partial, ref runs, unit, .. }: &Combine, split: u32) -> Partial {
        let [.., head, vector] = self.place;
        let nth = split.min(self.splits - 1);
        let row = self.partial_row + nth * self.rows_per_split + runs.row_in_run(nth == 0);
        let (out, total) = partial.at(row, head);
        // SAFETY: the row, the head and the vector are within the partial results.
        let ([reference, sum], halves) = unsafe {
            let half = |nth: usize| <[f32; 4]>::load(out + 32 * vector as u64 + 16 * nth as u64);
            (<[f32; 2]>::load(total), [half(0), half(1)])
        };
        let out = unrolled(|column| halves[column / 4][column % 4]);
        if split < self.splits {
            Partial { total: RowTotal { reference, sum, unit }, out }
        } else {
            Partial::empty(unit)
        }
    }

    /// Joins its splits, and writes the result if its row `is_live`. The whole warp must call it.
    fn finish<E: Half>(&self, params: &Combine, is_live: bool) {
        let sink = params.problem.sink(self.place[2]);
        let joined = self.join_own_splits(params).join_lanes(32 >> Combine::team_bits(self.splits));
        if is_live && !self.is_repeat && self.member() == 0 {
            // SAFETY: the vector is within the output, and its team has one first member.
            unsafe { joined.store::<E>(sink, &params.output, self.place) }
        }
    }
}
