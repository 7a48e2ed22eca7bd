//! Writing a tile's results, straight from registers.
//!
//! Each row has an address of its own, so packed sequences, packed heads and tails need nothing
//! special, and no shared memory is held back from the next tile.

use core::hint::select_unpredictable;

use super::softmax::OnlineSoftmax;
use super::{QueryRow, Work};
use crate::abi::{Forward, Problem, View};
use crate::isa::Half;
use crate::isa::global::Word;
use crate::isa::warp::{sync_warp, warp_vote_any};
use crate::tile::{Accumulator, Extent, Place, Rows, per_row};

/// All that is needed to write a thread's two rows, once their last product is in.
#[must_use]
pub struct Epilogue<'a> {
    params: &'a Forward,
    factors: Rows<f32>,
    addresses: Rows<u64>,
    is_live: Rows<bool>,
    is_partial: bool,
}

impl<'a> Epilogue<'a> {
    /// Writes the live rows' LSE, or with split keys their totals, and prepares for their output.
    pub(super) fn new(
        params: &'a Forward,
        work: &Work,
        rows: Rows<QueryRow>,
        softmax: OnlineSoftmax,
    ) -> Self {
        let Forward { problem, output, partial, .. } = params;
        // A vote shows ptxas that the lanes stay together.
        let is_partial = warp_vote_any(work.partial_row != Work::UNSPLIT);
        let in_output = |view: &View, row: QueryRow| {
            view.at(work.queries.entry, work.queries.start + row.query, row.head)
        };
        let in_partial =
            |row: QueryRow| partial.at(work.partial_row.wrapping_add(row.query), row.head);
        let totals = softmax.finish();
        let factors = per_row(|row| {
            let ((factor, total), row) = (totals[row], rows[row]);
            let writes = row.is_live & (Place::first_column() == 0);
            if is_partial {
                if writes {
                    // SAFETY: a live row lies within the results, and one lane of its quad writes.
                    unsafe { [total.reference, total.sum].store(in_partial(row).1) }
                }
                return factor;
            }
            let (share, lse) = total.share_and_lse(problem.sink(row.head));
            if writes & (output.lse.address != 0) {
                // SAFETY: as above.
                unsafe { lse.store(in_output(&output.lse, row)) }
            }
            factor * share
        });
        sync_warp();
        let addresses = per_row(|row| {
            select_unpredictable(
                is_partial,
                in_partial(rows[row]).0,
                in_output(&output.out, rows[row]),
            )
        });
        Self { params, factors, addresses, is_live: per_row(|row| rows[row].is_live), is_partial }
    }

    /// The same, with the output multiplied by `scale`.
    pub(super) fn scaled(self, scale: f32) -> Self {
        Self { factors: per_row(|row| self.factors[row] * scale), ..self }
    }

    /// Normalises `out`, the sum of all weights times values, and writes its live rows. The whole
    /// warp must call it.
    pub fn store<E: Half, N: Extent>(self, mut out: Accumulator<N>) {
        let problem = &self.params.problem;
        let columns = per_row(|row| if self.is_live[row] { problem.dim_v } else { 0 });
        out.scale_rows(self.factors);
        // SAFETY: a live row lies within the output, and belongs to this quad alone.
        unsafe {
            if self.is_partial {
                out.store(self.addresses, columns);
            } else {
                out.store_rounded::<E>(self.addresses, columns);
            }
        }
        // Without this, ptxas takes the lanes to be apart in whatever loop follows, and slows it.
        sync_warp();
    }
}

impl Problem {
    /// The sink logit of a query head, if there are sinks.
    pub fn sink(&self, head: u32) -> Option<f32> {
        // SAFETY: the host checked that there is one for each head.
        (self.sinks != 0).then(|| unsafe { f32::load(self.sinks + 4 * head as u64) })
    }
}
