//! Attention over some of a row's keys, and joining several such results into one.

use core::ops::Add;

use super::softmax::{RowTotal, exp};
use crate::abi::{Combine, Output};
use crate::isa::Half;
use crate::isa::global::Word;
use crate::isa::math::{fma, max, pack, recip};
use crate::isa::warp::warp_shuffle_xor;
use crate::tile::unrolled;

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
        Self {
            total: RowTotal { reference: f32::NEG_INFINITY, sum: 0.0, unit },
            out: [0.0; Combine::VECTOR as usize],
        }
    }

    /// The result over the keys of all the `parts`, which have the same unit.
    pub fn join<const N: usize>(parts: [Self; N]) -> Self {
        let Self { mut total, mut out } = Self::empty(parts[0].total.unit);
        for part in &parts {
            total.reference = max(total.reference, part.total.reference);
        }
        let weights = parts.map(|part| part.weight(total.reference));
        total.sum = weights.iter().sum();
        let normaliser = normaliser(total.sum);
        for part in 0..N {
            for column in 0..out.len() {
                out[column] = fma(weights[part] * normaliser, parts[part].out[column], out[column]);
            }
        }
        Self { total, out }
    }

    /// The result over the keys of all lanes that are a multiple of `distance`, a power of two, from
    /// this one. The whole warp must call it.
    pub fn join_lanes(self, distance: u32) -> Self {
        if distance == 32 {
            return self;
        }
        let [reference] = over_lanes(distance, [self.total.reference], max);
        let weight = self.weight(reference);
        let [sum] = over_lanes(distance, [weight], f32::add);
        let share = weight * normaliser(sum);
        let out = over_lanes(distance, unrolled(|column| self.out[column] * share), f32::add);
        Self { total: RowTotal { reference, sum, ..self.total }, out }
    }

    /// Its sum, measured against a `reference` that is at least its own.
    fn weight(&self, reference: f32) -> f32 {
        // Finite, so that an empty part's -∞ gives 0 and not NaN.
        let offset = max(reference, f32::MIN);
        self.total.sum * exp((self.total.reference - offset) * self.total.unit)
    }

    /// Writes it for the combine kernel, given the addresses of its row's output and total.
    ///
    /// # Safety
    /// The vector must lie within that row, and be this thread's to write.
    pub unsafe fn store_as_split(self, (out, total): (u64, u64), vector: u32) {
        let half = |nth: usize| -> [f32; 4] { unrolled(|column| self.out[4 * nth + column]) };
        // SAFETY: the caller vouches for the vector, and each row has one first vector.
        unsafe {
            half(0).store(out + 32 * vector as u64);
            half(1).store(out + 32 * vector as u64 + 16);
            if vector == 0 {
                [self.total.reference, self.total.sum].store(total);
            }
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
        let scaled = |column: usize| self.out[column] * share;
        let rounded: [u32; 4] = unrolled(|nth| pack::<E>([scaled(2 * nth), scaled(2 * nth + 1)]));
        // SAFETY: the caller vouches for the vector, and each row has one first vector.
        unsafe {
            rounded.store(output.out.vector_at::<[u32; 4]>([entry, row, head, vector]));
            if vector == 0 && output.lse.address != 0 {
                lse.store(output.lse.at(entry, row, head));
            }
        }
    }
}

fn normaliser(sum: f32) -> f32 {
    if sum == 0.0 { 0.0 } else { recip(sum) }
}

/// What `join` makes of each of the `values` of the lanes that are a multiple of `distance` apart.
fn over_lanes<const N: usize>(
    mut distance: u32,
    mut values: [f32; N],
    join: impl Fn(f32, f32) -> f32,
) -> [f32; N] {
    while distance < 32 {
        let theirs = |ours: f32| f32::from_bits(warp_shuffle_xor(ours.to_bits(), distance));
        values = unrolled(|nth| join(values[nth], theirs(values[nth])));
        distance *= 2;
    }
    values
}
