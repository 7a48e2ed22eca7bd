//! The kernel that finishes a forward pass whose keys were split.
//!
//! In decoding there are few rows and the whole call takes microseconds, so what counts is how
//! often a thread waits for memory. A team of lanes shares out the splits of each vector of the
//! output: up to 128 splits are read in one wait, and then joined by shuffles.

use crate::abi::Combine;
use crate::attention::{Partial, RowTotal, sweep_number};
use crate::isa::global::Word;
use crate::isa::{Half, thread, warp};
use crate::variants::Resources;

/// The body of the kernel.
///
/// # Safety
/// The addresses in `params` must be valid for its sizes. Unless the schedule was made on the
/// device, the grid must have a team of threads for each vector.
pub unsafe fn run<E: Half>(params: &Combine) {
    let Combine { problem, shares, .. } = params;
    thread::allow_next_kernel();
    let mut warp = sweep_number() / 32;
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

/// The vector of the output that a lane works on.
struct Vector {
    place: [u32; 4],
    /// Lanes past the end repeat the last vector, since shuffles need the whole warp.
    is_repeat: bool,
    splits: u32,
    /// The row of the partial results that the first split has for it.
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
    fn of_share(Combine { problem, sweep, shares, .. }: &Combine, nth: u32) -> Self {
        let (share, nth) = shares.of_warp(problem.batch, nth);
        let queries = problem.queries.span(share.sequence);
        let count = queries.len * problem.heads * sweep.vectors.get();
        let number = Self::number(nth, share.splits.get());
        let [_, query, head, vector] = sweep.locate(number.min(count - 1));
        Self {
            place: [queries.entry, queries.start + query, head, vector],
            is_repeat: number >= count,
            splits: share.splits.get(),
            partial_row: share.first_partial_row + query,
            rows_per_split: queries.len,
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

    /// Joins all its splits. The whole warp must call it.
    fn join(&self, params: &Combine) -> Partial {
        let mut joined = self.join_own_splits(params);
        let mut distance = 32 >> Combine::team_bits(self.splits);
        while distance < 32 {
            joined = Partial::join([joined, joined.of_other_lane(distance)]);
            distance *= 2;
        }
        joined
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
    fn load(&self, &Combine { ref partial, unit, .. }: &Combine, split: u32) -> Partial {
        let [.., head, vector] = self.place;
        let row = self.partial_row + split.min(self.splits - 1) * self.rows_per_split;
        let (out, total) = partial.at(row, head);
        // SAFETY: the row, the head and the vector are within the partial results.
        let ([reference, sum], out) =
            unsafe { (<[f32; 2]>::load(total), <[f32; 4]>::load(out + 16 * vector as u64)) };
        if split < self.splits {
            Partial { total: RowTotal { reference, sum, unit }, out }
        } else {
            Partial::empty(unit)
        }
    }

    /// Joins its splits, and writes the result if its row `is_live`. The whole warp must call it.
    fn finish<E: Half>(&self, params: &Combine, is_live: bool) {
        let sink = params.problem.sink(self.place[2]);
        let joined = self.join(params);
        if is_live && !self.is_repeat && self.member() == 0 {
            // SAFETY: the vector is within the output, and its team has one first member.
            unsafe { joined.store::<E>(sink, &params.output, self.place) }
        }
    }
}
