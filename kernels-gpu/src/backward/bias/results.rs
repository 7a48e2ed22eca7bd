//! Writing a warp's tile of the gradient.

use super::Side;
use crate::abi::{BiasGradient, BiasType, ScoreBuffer, Strips};
use crate::isa::Half;
use crate::isa::global::Word;
use crate::isa::math::pack;
use crate::isa::warp::warp_shuffle_xor;
use crate::tile::{Accumulator, Place, per_row, quad_reduce};

const TILE: u32 = BiasGradient::TILE;

/// Writes the `sums` of the rows from `first_row` on, for the CTA at this place in the grid. If the
/// bias has one query or one key, they are first added up along that axis. The whole warp must call it.
pub fn store<E: Half>(
    params: &BiasGradient,
    [sequence, head, query, key]: [u32; 4],
    first_row: u32,
    mut sums: Accumulator<Side>,
) {
    let BiasGradient { results, shape: [_, _, queries, keys], .. } = params;
    let (mut first_query, mut first_key) = (query * TILE + first_row, key * TILE);
    let (mut rows, mut columns) =
        (queries.saturating_sub(first_query), keys - first_key.min(*keys));
    if *queries == 1 {
        sums = column_totals(&sums);
        (first_query, rows) = (first_query / Strips::ROWS, 1);
    }
    if *keys == 1 {
        let own = sums.own_sums(Accumulator::<Side>::OCTETS);
        let totals = per_row(|row| quad_reduce(own[row], |a, b| a + b));
        sums.for_each(|at, sum| *sum = totals[at.row]);
        (first_key, columns) = (key, 1);
    }
    let row_of = |row: usize| first_query + Place::rows()[row];
    let addresses = per_row(|row| results.view.at([sequence, head, row_of(row), first_key]));
    let columns = per_row(|row| if Place::rows()[row] < rows { columns } else { 0 });
    // SAFETY: these columns lie within the results, and belong to this quad alone.
    unsafe {
        match (params.has_aligned_rows != 0, results.element) {
            (true, BiasType::Element) => sums.store_rounded::<E>(addresses, columns),
            (true, BiasType::F32) => sums.store(addresses, columns),
            (false, _) => sums.for_each(|at, sum| {
                let column = Place::first_column() + at.column_offset();
                if column < columns[at.row] {
                    let address = addresses[at.row] + column as u64 * results.view.key_stride;
                    results.store::<E>(address, *sum);
                }
            }),
        }
    }
}

/// A tile whose first row is the sum of all 16.
fn column_totals(sums: &Accumulator<Side>) -> Accumulator<Side> {
    let mut totals = Accumulator::zero();
    totals.for_each(|at, total| {
        if at.row == 0 {
            *total = sums.get(at) + sums.get(Place { row: 1, ..at });
            for bit in 2..5 {
                *total += f32::from_bits(warp_shuffle_xor(total.to_bits(), 1 << bit));
            }
        }
    });
    totals
}

impl ScoreBuffer {
    /// Rounds one element to the buffer's type, and writes it.
    ///
    /// # Safety
    /// `address` must be that of an element which is this thread's to write.
    pub(super) unsafe fn store<E: Half>(&self, address: u64, value: f32) {
        // SAFETY: the caller vouches for the address.
        unsafe {
            match self.element {
                BiasType::Element => (pack::<E>([value, 0.0]) as u16).store(address),
                BiasType::F32 => value.store(address),
            }
        }
    }
}
