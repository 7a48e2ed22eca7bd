//! Turning rows of bf16 into f16, where they are.
//!
//! A power of two moves each row to the top of f16's range. Its elements then stay exact, down to
//! 2⁻³¹ of the largest. The tiles have the type that they are to get, and the whole warp must call
//! each function.

use super::{Blocks, Extent, Operand, Rows, SharedTile, per_row, quad_reduce};
use crate::isa::math::{max, pack, unpack};
use crate::isa::{Bf16, F16, Half};

impl<E: Half, N: Extent> Operand<E, N> {
    /// Returns what each of this thread's rows must then be multiplied by.
    pub fn bf16_to_f16(&mut self) -> Rows<f32> {
        let [scale, undo] = powers_of_two(self.own_largest([0.0; 2]));
        self.scale_to_f16(scale);
        undo
    }

    /// The largest of `floor` and the sizes of this thread's elements in each row.
    fn own_largest(&mut self, mut floor: Rows<f32>) -> Rows<f32> {
        self.for_each_pair(|row, pair| {
            let [first, second] = unpack::<Bf16>(*pair);
            floor[row] = max(floor[row], max(first.abs(), second.abs()));
        });
        floor
    }

    fn scale_to_f16(&mut self, scale: Rows<f32>) {
        self.for_each_pair(|row, pair| {
            let [first, second] = unpack::<Bf16>(*pair);
            *pair = pack::<F16>([first * scale[row], second * scale[row]]);
        });
    }
}

impl<E: Half, R: Extent, C: Extent> SharedTile<E, R, C> {
    /// [`Operand::bf16_to_f16`] for the 16 rows from `first_row` on, with the registers of one panel.
    ///
    /// # Safety
    /// No other warp may be accessing these rows.
    pub unsafe fn bf16_to_f16(self, first_row: u32) -> Rows<f32> {
        let panel = |nth| self.columns::<Blocks<4>>(nth * Self::PANEL_COLUMNS);
        let mut largest = [0.0; 2];
        for nth in 0..Self::PANELS {
            largest = panel(nth).load_rows(first_row).own_largest(largest);
        }
        let [scale, undo] = powers_of_two(largest);
        for nth in 0..Self::PANELS {
            let mut rows = panel(nth).load_rows(first_row);
            rows.scale_to_f16(scale);
            // SAFETY: the caller vouches for the rows.
            unsafe { panel(nth).store_rows(first_row, 0, &rows) };
        }
        undo
    }
}

/// Each row's scale, and its inverse.
fn powers_of_two(own_largest: Rows<f32>) -> [Rows<f32>; 2] {
    /// The exponent that a row's largest element gets.
    const TOP: u32 = 14;
    /// That of the exponents of `f32`.
    const BIAS: u32 = 127;
    let exponent = |row: usize| quad_reduce(own_largest[row], max).to_bits() >> 23;
    let undo = per_row(|row| exponent(row).max(TOP + 1) - TOP);
    [
        per_row(|row| f32::from_bits((2 * BIAS - undo[row]) << 23)),
        per_row(|row| f32::from_bits(undo[row] << 23)),
    ]
}
