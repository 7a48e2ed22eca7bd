//! `mma.sync`, and the product of one warp that `wgmma` is made of as well.
//!
//! In the fragments of both, lane `4 g + t` holds elements `2 t` and `2 t + 1` of row `g` of an
//! 8 x 8 block (of column `g`, for B). Further registers hold the blocks below, then those beside.

use super::{effect, unsupported};
use crate::decode::{Convergence, Decoded, Decoder, Type};
use crate::float16::Format;
use crate::lanes::{ALL_LANES, Lanes, Mask, WARP_SIZE, array_of, mask_where, vectorized};
use crate::machine::{Register, Registers, Step, ZERO};

/// The rows that one warp computes.
pub const ROWS: usize = 16;
/// The length of each dot product.
pub const DEPTH: usize = 16;

/// One warp's rows of A.
#[derive(Default)]
pub struct Rows {
    /// Indexed by k, then by row.
    pub values: [[f32; ROWS]; DEPTH],
    /// The rows with an undefined element, one bit each.
    pub undefined: u16,
}

/// Eight columns of B.
#[derive(Clone, Default)]
pub struct Columns {
    /// Indexed by column, then by k.
    pub values: [[f32; DEPTH]; 8],
    pub undefined: u8,
}

/// The low and the high halves of a register's lanes.
#[inline(always)]
fn widen(words: &Lanes, format: Format) -> [Lanes<f32>; 2] {
    let mut halves = [[0.0; WARP_SIZE]; 2];
    for (lane, &word) in words.iter().enumerate() {
        (halves[0][lane], halves[1][lane]) = (format.widen(word), format.widen(word >> 16));
    }
    halves
}

/// The groups of four lanes that contain one of `lanes`.
fn groups_of(lanes: Mask) -> u8 {
    if lanes == 0 {
        0
    } else {
        (0..8).fold(0, |groups, g| groups | u8::from(lanes >> (4 * g) & 0xf != 0) << g)
    }
}

impl Rows {
    pub fn from_fragment(registers: &Registers, fragment: &[Register], format: Format) -> Self {
        vectorized(
            #[inline(always)]
            || {
                let mut rows = Self::default();
                for (index, register) in fragment.iter().enumerate().take(4) {
                    let (top, left) = (index % 2 * 8, index / 2 * 8);
                    for (half, values) in
                        widen(registers.words(register.low), format).iter().enumerate()
                    {
                        for t in 0..4 {
                            let column: [f32; 8] = array_of(|g| values[4 * g + t]);
                            rows.values[left + 2 * t + half][top..top + 8].copy_from_slice(&column);
                        }
                    }
                    rows.undefined |=
                        u16::from(groups_of(registers.undefined(register.low))) << top;
                }
                rows
            },
        )
    }
}

impl Columns {
    fn from_fragment(registers: &Registers, fragment: &[Register], format: Format) -> Self {
        vectorized(
            #[inline(always)]
            || {
                let mut columns = Self::default();
                for (index, register) in fragment.iter().enumerate().take(2) {
                    let halves = widen(registers.words(register.low), format);
                    for (g, column) in columns.values.iter_mut().enumerate() {
                        let part: [f32; 8] = array_of(|k| halves[k % 2][4 * g + k / 2]);
                        column[8 * index..8 * index + 8].copy_from_slice(&part);
                    }
                    columns.undefined |= groups_of(registers.undefined(register.low));
                }
                columns
            },
        )
    }
}

/// Writes `a * b + addends` to `targets`, four registers for each eight columns.
///
/// An undefined element spoils only its own row of A or column of B.
pub fn multiply_add(
    registers: &mut Registers,
    a: &Rows,
    b: &[Columns],
    addends: Option<&[Register]>,
    targets: &[Register],
) {
    vectorized(
        #[inline(always)]
        || {
            for (block, columns) in b.iter().enumerate() {
                let products = [dot_products(a, columns, 0), dot_products(a, columns, 1)];
                // All four are read before any is written, since they may be the same registers.
                let mut results = [([0; WARP_SIZE], 0); 4];
                for (index, (sums, undefined)) in results.iter_mut().enumerate() {
                    let (below, parity) = (index / 2, index % 2);
                    let addend = addends.map_or(ZERO, |addends| addends[4 * block + index].low);
                    let (old, products) = (registers.words(addend), &products[parity][below]);
                    *sums = array_of(|lane| (f32::from_bits(old[lane]) + products[lane]).to_bits());
                    *undefined = registers.undefined(addend)
                        | spoiled_lanes(
                            (a.undefined >> (8 * below)) as u8,
                            columns.undefined >> parity,
                        );
                }
                for (target, (sums, undefined)) in targets[4 * block..].iter().zip(&results) {
                    registers.write(target.low, ALL_LANES, sums, *undefined);
                }
            }
        },
    );
}

/// The even or the odd columns of the product, as the registers of its upper and lower half.
#[inline(always)]
fn dot_products(a: &Rows, b: &Columns, parity: usize) -> [Lanes<f32>; 2] {
    let mut sums = [[0f32; ROWS]; 4];
    for (k, a) in a.values.iter().enumerate() {
        for (t, sums) in sums.iter_mut().enumerate() {
            let b = b.values[2 * t + parity][k];
            *sums = array_of(|row| a[row].mul_add(b, sums[row]));
        }
    }
    // Opaque, so that the compiler vectorises the loop above along rows, and shuffles only here.
    let sums = std::hint::black_box(sums);
    [array_of(|lane| sums[lane % 4][lane / 4]), array_of(|lane| sums[lane % 4][8 + lane / 4])]
}

/// The lanes that hold one of `rows`, or one of the even `columns`.
#[inline(always)]
pub fn spoiled_lanes(rows: u8, columns: u8) -> Mask {
    if rows | columns == 0 {
        0
    } else {
        mask_where(|lane| (rows >> (lane / 4) | columns >> (lane % 4 * 2)) & 1 != 0)
    }
}

/// Takes the types `.f32.f16.f16` or `.f32.bf16.bf16`.
pub fn operand_format(d: &mut Decoder) -> Decoded<Format> {
    match (d.ty()?, d.ty()?, d.ty()?) {
        (Type::F32, Type::Half(a), Type::Half(b)) if a == b => Ok(a),
        _ => unsupported(),
    }
}

pub fn count_flops(step: &mut Step, columns: usize) {
    step.block.counters.tensor_flops += (2 * ROWS * DEPTH * columns) as u64;
}

pub fn mma(d: &mut Decoder) -> Decoded {
    let format = operand_format(d)?;
    for modifier in ["sync", "aligned", "m16n8k16", "row", "col", "f32"] {
        d.require(&[modifier])?;
    }
    d.convergence = Convergence::Whole;
    let targets = d.destination_vector(4)?;
    let (a, b, addends) = (d.source_vector(4)?, d.source_vector(2)?, d.source_vector(4)?);
    effect(move |step| {
        let registers = &mut step.warp.registers;
        let (a, b) = (
            Rows::from_fragment(registers, &a, format),
            Columns::from_fragment(registers, &b, format),
        );
        multiply_add(registers, &a, &[b], Some(&addends), &targets);
        count_flops(step, 8);
        Ok(())
    })
}
