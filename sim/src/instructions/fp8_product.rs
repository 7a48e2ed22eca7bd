//! What Hopper's tensor cores make of 32 products of e4m3 and an addend: less than an f32 sum.
//!
//! They align all 33 terms to the largest exponent among them, and cut each off [`FRACTION_BITS`]
//! below it. The sum is cut to as many. A product's exponent is the sum of its factors' exponents,
//! so its significand can reach 4.
//!
//! The operands lie as those of a 16-bit product do, with two elements in the place of each. So they
//! are read as [`PAIRS`], which keeps the bits, and taken apart here.

use super::mma::{Columns, DEPTH, ROWS, Rows, spoiled_lanes};
use crate::float8;
use crate::float16::Format;
use crate::lanes::{ALL_LANES, Lanes, array_of, vectorized};
use crate::machine::{Register, Registers, ZERO};

/// The format to read the operands in.
pub const PAIRS: Format = Format::Bf16;
const FRACTION_BITS: u32 = 13;
/// The exponent's bits in an f32.
const EXPONENT: u32 = 0x7f80_0000;

/// [`multiply_add`](super::mma::multiply_add) for operands that were read as [`PAIRS`].
pub fn multiply_add(
    registers: &mut Registers,
    a: &Rows,
    b: &[Columns],
    accumulates: bool,
    accumulators: &[Register],
) {
    vectorized(
        #[inline(always)]
        || {
            let mut rows = [[0.0; ROWS]; 2 * DEPTH];
            for (k, values) in rows.iter_mut().enumerate() {
                *values = array_of(|row| element(a.values[k / 2][row], k));
            }
            let powers = rows.map(|values| values.map(factor_power));
            for (columns, targets) in b.iter().zip(accumulators.chunks(4)) {
                let addend = |index: usize| if accumulates { targets[index].low } else { ZERO };
                let mut results: [Lanes; 4] = array_of(|index| *registers.words(addend(index)));
                for (column, pairs) in columns.values.iter().enumerate() {
                    let place = |row: usize| (row / 8 * 2 + column % 2, row % 8 * 4 + column / 2);
                    let old = array_of(|row| f32::from_bits(results[place(row).0][place(row).1]));
                    let factors = array_of(|k| element(pairs[k / 2], k));
                    for (row, sum) in dot_products(&rows, &powers, &factors, old).iter().enumerate()
                    {
                        results[place(row).0][place(row).1] = sum.to_bits();
                    }
                }
                for (index, sums) in results.iter().enumerate() {
                    let rows = (a.undefined >> (index / 2 * 8)) as u8;
                    let undefined = registers.undefined(addend(index))
                        | spoiled_lanes(rows, columns.undefined >> (index % 2));
                    registers.write(targets[index].low, ALL_LANES, sums, undefined);
                }
            }
        },
    );
}

/// Element `k` of a row or column, given the pair that holds it.
#[inline(always)]
fn element(pair: f32, k: usize) -> f32 {
    float8::widen(pair.to_bits() >> (16 + k % 2 * 8))
}

/// Two to the exponent of `value`, or 0.
#[inline(always)]
fn power(value: f32) -> f32 {
    f32::from_bits(value.to_bits() & EXPONENT)
}

/// [`power`] for an e4m3, whose subnormal values share an exponent.
#[inline(always)]
fn factor_power(value: f32) -> f32 {
    if value == 0.0 { 0.0 } else { power(value).max(float8::SMALLEST_NORMAL) }
}

/// One column of the result. `powers` are those of `a`.
#[inline(always)]
fn dot_products(
    a: &[[f32; ROWS]; 2 * DEPTH],
    powers: &[[f32; ROWS]; 2 * DEPTH],
    b: &[f32; 2 * DEPTH],
    addends: [f32; ROWS],
) -> [f32; ROWS] {
    // The floor is below every product, and keeps the units finite. Floats of one sign order as their bits do.
    let mut largest: [u32; ROWS] = array_of(|row| power(addends[row]).to_bits().max(1 << 28));
    for (powers, &b) in powers.iter().zip(b) {
        let b = factor_power(b);
        largest = array_of(|row| largest[row].max((powers[row] * b).to_bits()));
    }
    let units: [f32; ROWS] = array_of(|row| {
        (1 << FRACTION_BITS) as f32
            / f32::from_bits(largest[row].min(f32::MAX.to_bits() & EXPONENT))
    });
    // These are integers below 2²⁴, so the additions are exact.
    let mut sums: [f32; ROWS] = array_of(|row| (addends[row] * units[row]).trunc());
    for (a, &b) in a.iter().zip(b) {
        sums = array_of(|row| sums[row] + (a[row] * b * units[row]).trunc());
    }
    let kept = u32::MAX << (f32::MANTISSA_DIGITS - 1 - FRACTION_BITS);
    array_of(|row| f32::from_bits((sums[row] / units[row]).to_bits() & kept))
}
