//! Attention over some of a row's keys, and joining several such results into one.

use super::softmax::{RowTotal, exp};
use crate::abi::{Combine, Output};
use crate::isa::Half;
use crate::isa::global::Word;
use crate::isa::math::{fma, max, pack, recip};
use crate::isa::warp::warp_shuffle_xor;

/// A few columns of one row's output over some of its keys, normalised by those keys alone.
#[derive(Clone, Copy)]
pub struct Partial {
    /// The softmax denominator of those keys.
    pub total: RowTotal,
    /// The columns.
    pub out: [f32; Combine::VECTOR as usize],
}

impl Partial {
    /// The result over no keys.
    pub fn empty(unit: f32) -> Self {
        Self { total: RowTotal { reference: f32::NEG_INFINITY, sum: 0.0, unit }, out: [0.0; 4] }
    }

    /// The result over the keys of all the `parts`, which have the same unit.
    pub fn join<const N: usize>(parts: [Self; N]) -> Self {
        let Self { mut total, mut out } = Self::empty(parts[0].total.unit);
        for part in &parts {
            total.reference = max(total.reference, part.total.reference);
        }
        // Finite, so that an empty part's -∞ gives 0 and not NaN.
        let offset = max(total.reference, f32::MIN);
        let weights =
            parts.map(|part| part.total.sum * exp((part.total.reference - offset) * total.unit));
        total.sum = weights.iter().sum();
        let normaliser = if total.sum == 0.0 { 0.0 } else { recip(total.sum) };
        for part in 0..N {
            for column in 0..out.len() {
                out[column] = fma(weights[part] * normaliser, parts[part].out[column], out[column]);
            }
        }
        Self { total, out }
    }

    /// That of the lane whose index differs in `lane_bits`. The whole warp must call this together.
    pub fn of_other_lane(&self, lane_bits: u32) -> Self {
        let theirs = |ours: f32| f32::from_bits(warp_shuffle_xor(ours.to_bits(), lane_bits));
        let RowTotal { reference, sum, unit } = self.total;
        Self {
            total: RowTotal { reference: theirs(reference), sum: theirs(sum), unit },
            out: self.out.map(theirs),
        }
    }

    /// Writes the finished columns, and if they are the row's first, its LSE.
    ///
    /// # Safety
    /// The vector must lie within the output, and be this thread's to write.
    pub unsafe fn store<E: Half>(
        self,
        sink: Option<f32>,
        output: &Output,
        [entry, row, head, vector]: [u32; 4],
    ) {
        let (share, lse) = self.total.share_and_lse(sink);
        let [a, b, c, d] = self.out.map(|column| column * share);
        let rounded = [pack::<E>([a, b]), pack::<E>([c, d])];
        // SAFETY: the caller vouches for the vector, and each row has one first vector.
        unsafe {
            rounded.store(output.out.vector_at::<[u32; 2]>([entry, row, head, vector]));
            if vector == 0 && output.lse.address != 0 {
                lse.store(output.lse.at(entry, row, head));
            }
        }
    }
}
