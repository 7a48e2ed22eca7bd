//! Operands of e4m3 for the tensor cores, which take 32 terms at a time and cannot transpose them.
//!
//! Of every 16 columns, a thread's accumulator has two pairs that are 8 apart, but the left operand
//! of a product takes four in a row. Rather than trade them between lanes, a [`Rounded`] leaves them
//! out of order, and [`Empty::transpose`] puts the terms of the right operand in the same order.
//!
//! It also sorts every 16 columns into the even and the odd ones, as is cheapest. The product is then
//! *interleaved*: each thread has four adjacent columns, which it can store without a shuffle.

use super::{Accumulator, Empty, Extent, LeftOperand, Rows, SharedTile, per_row, quad_reduce};
use crate::abi::PANEL_ROW_BYTES;
use crate::isa::fp8::pack_e4m3;
use crate::isa::global::Word;
use crate::isa::loops::opaque;
use crate::isa::math::{fma, max, permute_bytes};
use crate::isa::warp::{lane_id, warp_vote_any};
use crate::isa::wgmma::{Left, pin};
use crate::isa::{E4m3, barrier, shared};

/// 16 rows by `N` columns of e4m3, in the order of an accumulator.
pub struct Rounded<N: Extent>(N::Array<Rows<u32>>);

impl<N: Extent> Rounded<N> {
    /// All zeros.
    pub fn zero() -> Self {
        Self(N::splat([0; 2]))
    }

    /// Rounds the 16 columns of `from` that start at `16 * block` into their place.
    pub fn round(&mut self, block: usize, from: &Accumulator<N>) {
        self.0[block] = per_row(|row| {
            let ([a, b], [c, d]) = (from.pair(row, 2 * block), from.pair(row, 2 * block + 1));
            // Put off, the rounding would keep the columns in registers.
            opaque(pack_e4m3([a, b, c, d]))
        });
    }
}

impl<N: Extent> LeftOperand<E4m3, N> for Rounded<N> {
    fn blocks(&self) -> impl Fn(usize) -> Left {
        |block| {
            let ([a, b], [c, d]) = (self.0[block], self.0[block + 1]);
            Left::Registers([a, b, c, d])
        }
    }
}

impl<N: Extent> Accumulator<N> {
    /// The largest element of each row. The whole warp must call it.
    ///
    /// Hopper compares three integers in one instruction, but only two floats. The largest bits, as
    /// signed numbers, are the largest float unless all are negative; then the least bits are.
    pub fn row_max_by_bits(&self) -> Rows<f32> {
        let of_quads =
            |bits: Rows<i32>| per_row(|row| quad_reduce(f32::from_bits(bits[row] as u32), max));
        let bits = per_row(|row| self.reduce_bits(row, i32::max));
        let (largest, is_negative) = (of_quads(bits), warp_vote_any((bits[0] | bits[1]) < 0));
        if !is_negative {
            return largest;
        }
        let least = per_row(|row| self.reduce_bits(row, i32::min));
        of_quads(per_row(|row| if bits[row] < 0 { least[row] } else { bits[row] }))
    }

    /// Combines the bits of this thread's elements in a row.
    fn reduce_bits(&self, row: usize, combine: impl Fn(i32, i32) -> i32) -> i32 {
        let bits = |octet, nth: usize| self.pair(row, octet)[nth].to_bits() as i32;
        let with = |result, octet| combine(combine(result, bits(octet, 0)), bits(octet, 1));
        // Two independent chains, so that one's latency hides the other's.
        let [mut even, mut odd] = [bits(0, 0), bits(0, 1)];
        for block in 1..N::BLOCKS {
            even = opaque(with(even, 2 * block) as u32) as i32;
            odd = opaque(with(odd, 2 * block - 1) as u32) as i32;
        }
        combine(with(odd, Self::OCTETS - 1), even)
    }

    /// Writes the first `columns` of each row of an interleaved product to the row's address, with
    /// `pack` turning four of a row into what is stored.
    ///
    /// # Safety
    /// Each address must be the quad's to write for that length, and aligned to 16 bytes. Each
    /// length must be a multiple of 16.
    pub unsafe fn store_interleaved<W: Word>(
        &self,
        addresses: Rows<u64>,
        columns: Rows<u32>,
        pack: impl Fn(usize, [f32; 4]) -> W,
    ) {
        let bytes = size_of::<W>() as u64;
        for row in 0..2 {
            let first = addresses[row] + bytes * (lane_id() % 4) as u64;
            for block in 0..N::BLOCKS {
                let ([a, c], [b, d]) = (self.pair(row, 2 * block), self.pair(row, 2 * block + 1));
                let word = pack(row, [a, b, c, d]);
                if 16 * (block as u32) < columns[row] {
                    // SAFETY: these 4 columns are within the row, and no other lane has them.
                    unsafe { word.store(first + 4 * bytes * block as u64) }
                }
            }
        }
    }

    /// Multiplies the `nth` group of `P` columns by each row's factor, and adds `part` to it.
    pub fn scale_and_add<P: Extent>(
        &mut self,
        nth: usize,
        factors: Rows<f32>,
        part: Accumulator<P>,
    ) {
        for block in 0..P::BLOCKS {
            for i in 0..8 {
                let sum = &mut self.0[nth * P::BLOCKS + block][i];
                *sum = fma(*sum, factors[i / 2 % 2], part.0[block][i]);
                // Put off, this would keep `part` in registers.
                pin(sum);
            }
        }
    }
}

impl<R: Extent, C: Extent> Empty<SharedTile<E4m3, C, R>> {
    /// Fills the stage with the transpose of `from`, to be multiplied by a [`Rounded`]. Four warps
    /// share the work, each with its own `nth`, below 4. Afterwards the warp may release `from`.
    pub fn transpose(self, from: &SharedTile<E4m3, R, C>, nth: u32) {
        // A matrix load transposes 16-bit elements, so a lane gets two adjacent columns of two rows.
        // It sorts those of two such loads into an even and an odd column.
        const EVEN: u32 = 0x6420;
        const ODD: u32 = 0x7531;
        // Addresses that were kept would take more registers than the warp has.
        let lane = opaque(lane_id());
        let source = from.element(lane, 16 * nth);
        let target = self.element(16 * nth + lane % 16, lane / 16 * 16);
        // A piece is 32 rows by 16 columns. Tiles are aligned, so the swizzle is an exclusive or.
        let moved = |address: u32, offset: u32| {
            (address ^ (offset % PANEL_ROW_BYTES)) + offset / PANEL_ROW_BYTES * PANEL_ROW_BYTES
        };
        let (across, pieces) = (C::LEN / 64, R::LEN / 32 * C::LEN / 64);
        let corner = |piece: u32| (piece / across * 32, piece % across * 64);
        let load = |piece| {
            let (row, column) = corner(piece);
            let offset = SharedTile::<E4m3, R, C>::offset(row, column);
            // SAFETY: the piece is within a stage that may be read.
            unsafe { shared::load_matrices_transposed(moved(source, offset)) }
        };
        let mut next = load(0);
        for piece in 0..pieces {
            let ((row, column), [a, b, c, d]) = (corner(piece), next);
            if piece + 1 < pieces {
                next = load(piece + 1);
            }
            let sort = |low, high| [permute_bytes(low, high, EVEN), permute_bytes(low, high, ODD)];
            let ([a, b], [c, d]) = (sort(a, b), sort(c, d));
            let offset = SharedTile::<E4m3, C, R>::offset(column, row);
            // SAFETY: the piece is this warp's alone, in a stage that is ours to fill.
            unsafe { shared::store_matrices(moved(target, offset), [a, b, c, d]) }
        }
        barrier::fence_async_proxy();
        self.publish();
    }
}
