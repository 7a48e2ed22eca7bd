//! Writing a tile's results, straight from registers.
//!
//! Each row has an address of its own, so packed sequences, packed heads and tails need nothing
//! special, and no shared memory is held back from the next tile.

use core::hint::select_unpredictable;

use super::{QueryRow, RowTotal, Work};
use crate::abi::{Forward, Problem, View};
use crate::isa::Half;
use crate::isa::global::Word;
use crate::isa::math::pack;
use crate::isa::warp::{sync_warp, warp_vote_any};
use crate::isa::wgmma::pin;
use crate::tile::{Accumulator, Extent, Place, Rows, per_row, settled, unrolled};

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
    /// `finish_softmax` gives the factor that normalises each row, and its total.
    pub(super) fn new(
        params: &'a Forward,
        work: &Work,
        rows: Rows<QueryRow>,
        finish_softmax: impl FnOnce() -> Rows<(f32, RowTotal)>,
    ) -> Self {
        let Forward { problem, output, .. } = params;
        // A vote shows ptxas that the lanes stay together.
        let is_partial = warp_vote_any(work.partial_row != Work::UNSPLIT);
        let totals = finish_softmax();
        let factors = per_row(|row| {
            let ((factor, total), row) = (totals[row], rows[row]);
            let writes = row.is_live & (Place::first_column() == 0);
            if is_partial {
                if writes {
                    // SAFETY: a live row lies within the results, and one lane of its quad writes.
                    unsafe { [total.reference, total.sum].store(work.in_partial(params, row).1) }
                }
                return factor;
            }
            let (share, lse) = total.share_and_lse(problem.sink(row.head));
            if writes & (output.lse.address != 0) {
                // SAFETY: as above.
                unsafe { lse.store(work.in_view(&output.lse, row)) }
            }
            factor * share
        });
        sync_warp();
        let addresses = Self::addresses(params, work, rows, is_partial);
        Self { params, factors, addresses, is_live: per_row(|row| rows[row].is_live), is_partial }
    }

    fn addresses(
        params: &Forward,
        work: &Work,
        rows: Rows<QueryRow>,
        is_partial: bool,
    ) -> Rows<u64> {
        per_row(|row| {
            let (part, whole) =
                (work.in_partial(params, rows[row]).0, work.in_view(&params.output.out, rows[row]));
            select_unpredictable(is_partial, part, whole)
        })
    }

    /// For rows whose `destination` [is bare](Destination::is_bare), and that `factors` normalise.
    pub(super) fn bare(params: &'a Forward, destination: Destination, factors: Rows<f32>) -> Self {
        let Destination { addresses, is_live, .. } = destination;
        Self { params, factors, addresses, is_live, is_partial: false }
    }

    /// The same, which need not find its addresses if their destination is `known`.
    pub(super) fn with_addresses(self, known: Option<Destination>) -> Self {
        Self { addresses: known.map_or(self.addresses, |known| known.addresses), ..self }
    }

    /// The same, with the output multiplied by `scale`.
    pub(super) fn scaled(self, scale: f32) -> Self {
        Self { factors: per_row(|row| self.factors[row] * scale), ..self }
    }

    /// Normalises `out`, the sum of all weights times values, and writes its live rows. The whole
    /// warp must call it.
    pub fn store<E: Half, N: Extent>(self, out: Accumulator<N>) {
        let dim_v = self.params.problem.dim_v;
        self.store_up_to::<E, N>(dim_v, out);
    }

    /// [`store`](Self::store), where `out` has the columns from `first` on, a multiple of 8.
    pub fn store_columns<E: Half, N: Extent>(mut self, first: u32, out: Accumulator<N>) {
        let skipped_bytes = first * if self.is_partial { 4 } else { E::BYTES };
        self.addresses = per_row(|row| self.addresses[row] + skipped_bytes as u64);
        let left = self.params.problem.dim_v.saturating_sub(first);
        self.store_up_to::<E, N>(left, out);
    }

    /// Its state, for a thread of another warpgroup that holds the same rows.
    pub fn to_words(&self) -> [[u32; 4]; 2] {
        per_row(|row| {
            let (address, flags) = (self.addresses[row], 2 * self.is_partial as u32);
            let flags = flags + self.is_live[row] as u32;
            [address as u32, (address >> 32) as u32, self.factors[row].to_bits(), flags]
        })
    }

    /// The reverse of [`to_words`](Self::to_words). The whole warp must call it.
    ///
    /// # Safety
    /// The `words` must come from there, and no two threads may store the same columns by them.
    pub unsafe fn from_words(params: &'a Forward, words: [[u32; 4]; 2]) -> Self {
        Self {
            params,
            addresses: per_row(|row| words[row][0] as u64 | (words[row][1] as u64) << 32),
            factors: per_row(|row| f32::from_bits(words[row][2])),
            is_live: per_row(|row| words[row][3] & 1 != 0),
            is_partial: warp_vote_any(words[0][3] & 2 != 0),
        }
    }

    /// [`store`](Self::store), for a product of e4m3, whose columns are interleaved.
    pub fn store_interleaved<E: Half, N: Extent>(self, out: Accumulator<N>) {
        let columns = per_row(|row| if self.is_live[row] { self.params.problem.dim_v } else { 0 });
        // Scaled ahead of the stores, the output would need twice the registers. Scaled only where it
        // is stored, it would need a branch for each store.
        let scale = |row: usize, mut four: [f32; 4]| {
            four.iter_mut().for_each(pin);
            four = unrolled(|i| four[i] * self.factors[row]);
            four.iter_mut().for_each(pin);
            four
        };
        let round = |[a, b, c, d]: [f32; 4]| [pack::<E>([a, b]), pack::<E>([c, d])];
        // SAFETY: a live row lies within the output, and belongs to this quad alone.
        unsafe {
            if self.is_partial {
                out.store_interleaved(self.addresses, columns, scale);
            } else {
                out.store_interleaved(self.addresses, columns, |row, four| round(scale(row, four)));
            }
        }
        sync_warp();
    }

    fn store_up_to<E: Half, N: Extent>(self, length: u32, mut out: Accumulator<N>) {
        let columns = per_row(|row| if self.is_live[row] { length } else { 0 });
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

/// Where a thread's two rows go, for a warp that finds that out before it has any scores.
#[derive(Clone, Copy)]
pub(super) struct Destination {
    addresses: Rows<u64>,
    is_live: Rows<bool>,
    /// Whether there is only the output to write: no LSE, no sink, and no other split.
    pub is_bare: bool,
}

impl Destination {
    /// That of these `rows`, [`settled`].
    pub fn settled(params: &Forward, work: &Work, rows: Rows<QueryRow>) -> Self {
        let is_partial = work.partial_row != Work::UNSPLIT;
        let addresses = Epilogue::addresses(params, work, rows, is_partial);
        let half =
            |row: usize, shift: u32| (settled((addresses[row] >> shift) as u32) as u64) << shift;
        let has_more = is_partial | (params.output.lse.address | params.problem.sinks != 0);
        Self {
            addresses: per_row(|row| half(row, 32) | half(row, 0)),
            is_live: per_row(|row| settled(rows[row].is_live.into()) != 0),
            is_bare: !warp_vote_any(has_more),
        }
    }
}

impl Work {
    fn in_view(&self, view: &View, row: QueryRow) -> u64 {
        view.at(self.queries.entry, self.queries.start + row.query, row.head)
    }

    /// Where a row's partial output is, and its total.
    fn in_partial(&self, params: &Forward, row: QueryRow) -> (u64, u64) {
        params.partial.at(self.partial_row.wrapping_add(row.query), row.head)
    }
}

impl Problem {
    /// The sink logit of a query head, if there are sinks.
    pub fn sink(&self, head: u32) -> Option<f32> {
        // SAFETY: the host checked that there is one for each head.
        (self.sinks != 0).then(|| unsafe { f32::load(self.sinks + 4 * head as u64) })
    }
}
