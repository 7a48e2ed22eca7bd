//! Tiles in registers: 16 rows for each warp, laid out as the tensor cores want them.
//!
//! The four lanes of a *quad* share two rows, `lane / 4` and the one 8 below it. Of every 8
//! columns, each of them holds two adjacent ones. `mma.sync` and `wgmma` agree on this.

use core::marker::PhantomData;

use super::{Blocks, Extent};
use crate::isa::global::Word;
use crate::isa::warp::{lane_id, warp_shuffle_xor};
use crate::isa::{Half, math};

/// One value for each of a thread's two rows.
pub type Rows<T> = [T; 2];

/// `value` of row 0 and of row 1. (`array::map` can leave a loop, and with it a stack frame.)
pub fn per_row<T>(mut value: impl FnMut(usize) -> T) -> Rows<T> {
    [value(0), value(1)]
}

/// Where one of a thread's elements lies in a tile.
#[derive(Clone, Copy)]
pub struct Place {
    /// Which of the thread's two rows.
    pub row: usize,
    /// How many of the thread's elements in that row come before it.
    pub index: u32,
}

impl Place {
    /// This thread's rows among its warp's 16.
    pub fn rows() -> Rows<u32> {
        [lane_id() / 4, lane_id() / 4 + 8]
    }

    /// This thread's first column.
    pub fn first_column() -> u32 {
        lane_id() % 4 * 2
    }

    /// The element's column, counted from [`first_column`](Self::first_column).
    pub fn column_offset(self) -> u32 {
        self.index / 2 * 8 + self.index % 2
    }
}

/// 16 rows by `N` columns of `f32`.
#[derive(Clone)]
pub struct Accumulator<N: Extent>(pub(super) N::Array<[f32; 8]>);

/// 16 rows by `N` columns of `E`: the left side of a product.
pub struct Operand<E, N: Extent>(pub(super) N::Array<[u32; 4]>, pub(super) PhantomData<E>);

impl<N: Extent> Accumulator<N> {
    /// The groups of 8 columns, in each of which a thread holds one pair for each row.
    pub const OCTETS: usize = 2 * N::BLOCKS;

    /// All zeros.
    pub fn zero() -> Self {
        Self(N::splat([0.0; 8]))
    }

    /// This thread's two elements in one row of the columns from `8 * octet` on.
    pub fn pair(&self, row: usize, octet: usize) -> [f32; 2] {
        let (block, first) = (&self.0[octet / 2], octet % 2 * 4 + row * 2);
        [block[first], block[first + 1]]
    }

    /// This thread's element at a place.
    pub fn get(&self, Place { row, index }: Place) -> f32 {
        self.pair(row, index as usize / 2)[index as usize % 2]
    }

    /// The 16 columns from `16 * nth` on.
    pub fn block(&self, nth: usize) -> Accumulator<Blocks<1>> {
        Accumulator([self.0[nth]])
    }

    /// Visits each of this thread's elements, from left to right.
    pub fn for_each(&mut self, mut visit: impl FnMut(Place, &mut f32)) {
        for block in 0..N::BLOCKS {
            for i in 0..8 {
                let place = Place { row: i / 2 % 2, index: (block * 4 + i / 4 * 2 + i % 2) as u32 };
                visit(place, &mut self.0[block][i]);
            }
        }
    }

    /// Multiplies each row by its factor.
    pub fn scale_rows(&mut self, factors: Rows<f32>) {
        self.for_each(|place, value| *value *= factors[place.row]);
    }

    /// The sum of this thread's elements in the first `octets` of each row.
    pub fn own_sums(&self, octets: usize) -> Rows<f32> {
        per_row(|row| {
            let [first, second] = self.pair(row, 0);
            let mut sum = first + second;
            for octet in 1..octets {
                let [even, odd] = self.pair(row, octet);
                sum = sum + even + odd;
            }
            sum
        })
    }

    /// The largest of `floor` and the elements of each row. The whole warp must call it.
    pub fn row_max(&self, floor: Rows<f32>) -> Rows<f32> {
        per_row(|row| quad_reduce(self.own_max_of(row, floor[row]), math::max))
    }

    /// The same, of this thread's elements alone.
    pub fn own_max(&self, floor: Rows<f32>) -> Rows<f32> {
        per_row(|row| self.own_max_of(row, floor[row]))
    }

    fn own_max_of(&self, row: usize, floor: f32) -> f32 {
        // Two independent chains, so that one's latency hides the other's.
        let [mut even, mut odd] = self.pair(row, 0);
        for octet in 1..Self::OCTETS {
            let pair = self.pair(row, octet);
            (even, odd) = (math::max(even, pair[0]), math::max(odd, pair[1]));
        }
        math::max(math::max(even, floor), odd)
    }

    /// Rounds to `E`.
    pub fn to_operand<E: Half>(&self) -> Operand<E, N> {
        let mut blocks = N::splat([0; 4]);
        for block in 0..N::BLOCKS {
            for i in 0..4 {
                blocks[block][i] = math::pack::<E>(self.pair(i % 2, 2 * block + i / 2));
            }
        }
        Operand(blocks, PhantomData)
    }

    /// Rounds the first `columns` of each row to `E`, and writes them to the row's address. The
    /// whole warp must call it.
    ///
    /// # Safety
    /// Each address must be the quad's to write for that length, and aligned to 16 bytes. Each
    /// length must be a multiple of 8.
    pub unsafe fn store_rounded<E: Half>(&self, addresses: Rows<u64>, columns: Rows<u32>) {
        const { assert!(N::LEN % 32 == 0, "a quad stores 32 columns at a time") };
        let own_column = lane_id() % 4 * 8;
        for span in 0..Self::OCTETS / 4 {
            for row in 0..2 {
                let pair = |octet: usize| math::pack::<E>(self.pair(row, 4 * span + octet));
                let octet = quad_transpose([pair(0), pair(1), pair(2), pair(3)]);
                if 32 * span as u32 + own_column < columns[row] {
                    // SAFETY: these 8 columns are within the row, and no other lane has them.
                    unsafe {
                        octet.store(addresses[row] + 2 * own_column as u64 + 64 * span as u64)
                    }
                }
            }
        }
    }

    /// Writes the first `columns` of each row to the row's address.
    ///
    /// # Safety
    /// As for [`store_rounded`](Self::store_rounded).
    pub unsafe fn store(&self, addresses: Rows<u64>, columns: Rows<u32>) {
        for row in 0..2 {
            let first = addresses[row] + 4 * Place::first_column() as u64;
            for octet in 0..Self::OCTETS {
                if 8 * (octet as u32) < columns[row] {
                    // SAFETY: these 2 columns are within the row, and no other lane has them.
                    unsafe { self.pair(row, octet).store(first + 32 * octet as u64) }
                }
            }
        }
    }
}

impl<E: Half, N: Extent> Operand<E, N> {
    /// Visits each of this thread's pairs, with which of its two rows that is in.
    pub fn for_each_pair(&mut self, mut visit: impl FnMut(usize, &mut u32)) {
        for block in 0..N::BLOCKS {
            for i in 0..4 {
                visit(i % 2, &mut self.0[block][i]);
            }
        }
    }
}

/// Combines the values of a quad's four lanes, for all of them. The whole warp must call it.
pub fn quad_reduce(value: f32, combine: impl Fn(f32, f32) -> f32) -> f32 {
    let with = |value: f32, lane_bits| {
        combine(value, f32::from_bits(warp_shuffle_xor(value.to_bits(), lane_bits)))
    };
    with(with(value, 1), 2)
}

/// The sum of the values of all lanes, for all of them. The whole warp must call it.
pub fn warp_sum(mut value: f32) -> f32 {
    for bit in 0..5 {
        value += f32::from_bits(warp_shuffle_xor(value.to_bits(), 1 << bit));
    }
    value
}

/// Word `i` of lane `j` of a quad becomes word `j` of lane `i`. This turns a pair from each of four
/// octets into one whole octet, and back. The whole warp must call it.
pub fn quad_transpose([a, b, c, d]: [u32; 4]) -> [u32; 4] {
    let swap = |low: u32, high: u32, lane_bit: u32| {
        let upper = lane_id() & lane_bit != 0;
        let received = warp_shuffle_xor(if upper { low } else { high }, lane_bit);
        if upper { (received, high) } else { (low, received) }
    };
    let ((a, b), (c, d)) = (swap(a, b, 1), swap(c, d, 1));
    let ((a, c), (b, d)) = (swap(a, c, 2), swap(b, d, 2));
    [a, b, c, d]
}
