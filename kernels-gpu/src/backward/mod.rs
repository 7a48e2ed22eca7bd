//! The backward pass, in three kernels.
//!
//! 1. [`prepare`] finds each query's [statistics](crate::attention::Statistics), and clears its sums
//!    unless they are [stored](crate::abi::Strips::first_stores).
//! 2. [`hopper`] or [`ampere`] keeps a block of keys and values in shared memory, and goes through the queries
//!    that see them. It gathers dK and dV in registers, and adds each step's part of dQ to the sums.
//!    [`two_pass`] goes through the scores a second time for dQ instead, and [`wide`] once for each gradient.
//! 3. [`finish`] rounds the sums to dQ, and adds up the [shares](crate::abi::KeyShares) of dK and dV.
//!
//! The gradient of a [`bias`] has kernels of its own, which follow.
//!
//! Everything here relies on the promise made at a kernel's launch: that the addresses in its
//! parameters are valid for the sizes in them.

pub mod ampere;
pub mod bias;
pub mod finish;
pub mod hopper;
mod key_rows;
pub mod prepare;
mod rows;
mod share;
mod strips;
pub mod two_pass;
mod walk;
pub mod wide;

use crate::abi::PANEL_COLUMNS;
use crate::attention::{Note, Statistics};
use crate::isa::Half;
use crate::tile::{Accumulator, Blocks, Buffer, Extent, Mailbox, RowBuffer, SharedTile};
use crate::variants::BackwardTile;

/// A tile configuration, with its sizes as types.
pub trait Config: Copy {
    /// The configuration.
    const TILE: BackwardTile;
    /// The strips of 16 keys that each warp has.
    const STRIPS: u32;
    /// The strips of 16 queries for which each warp computes dQ.
    const DQ_STRIPS: u32 = if Self::TILE.dq_panels() > 1 { Self::STRIPS } else { 1 };
    /// The type of the inputs and their gradients.
    type Element: Half;
    /// `block_m`.
    type Queries: Extent;
    /// `part_m`.
    type Part: Extent;
    /// `block_n`.
    type Keys: Extent;
    /// `dim_qk`.
    type DimQk: Extent;
    /// `dim_v`.
    type DimV: Extent;
    /// The queries of a part that one warp scores, where warps trade their scores.
    type Slice: Extent;
    /// The columns of dK that one warp computes.
    type DkColumns: Extent;
    /// The columns of dV that one warp computes.
    type DvColumns: Extent;
}

/// The columns of dQ that a warp computes at once.
type Panel = Blocks<{ PANEL_COLUMNS as usize / 16 }>;

/// `dSᵀ`, which the product `dQ = dS K` needs from all warps.
type DsTile<C> = SharedTile<<C as Config>::Element, <C as Config>::Keys, <C as Config>::Queries>;

/// A warp's [share](share::Share) of dK and dV so far.
struct KeyGradients<C: Config> {
    dk: Accumulator<C::DkColumns>,
    dv: Accumulator<C::DvColumns>,
}

impl<C: Config> KeyGradients<C> {
    fn zero() -> Self {
        Self { dk: Accumulator::zero(), dv: Accumulator::zero() }
    }
}

/// What stays in shared memory for a whole work item.
#[derive(Clone, Copy)]
struct KeyBlock<C: Config> {
    k: SharedTile<C::Element, C::Keys, C::DimQk>,
    v: SharedTile<C::Element, C::Keys, C::DimV>,
}

/// What each part of a step brings.
#[derive(Clone, Copy)]
struct QueryPart<C: Config> {
    q: SharedTile<C::Element, C::Part, C::DimQk>,
    dout: SharedTile<C::Element, C::Part, C::DimV>,
    statistics: Statistics<C::Part>,
    /// Its queries, in a listed `hopper` kernel. It lies in the padding.
    note: Mailbox<Note>,
}

impl<C: Config> Buffer for KeyBlock<C> {
    const BYTES: u32 = C::TILE.key_block_bytes();
    const ALIGN: u32 = 1024;

    unsafe fn at(mut address: u32) -> Self {
        // SAFETY: the parts fill the caller's bytes, and each tile's size keeps the alignment.
        unsafe { Self { k: next(&mut address), v: next(&mut address) } }
    }
}

impl<C: Config> Buffer for QueryPart<C> {
    const BYTES: u32 = C::TILE.query_part_bytes();
    const ALIGN: u32 = 1024;

    unsafe fn at(mut address: u32) -> Self {
        let address = &mut address;
        // SAFETY: as for a block of keys.
        unsafe {
            Self {
                q: next(address),
                dout: next(address),
                statistics: next(address),
                note: next(address),
            }
        }
    }
}

impl<C: Config> RowBuffer for KeyBlock<C> {
    const ROWS: u32 = C::Keys::LEN;

    fn zero_rows_from(self, first_row: u32) {
        self.k.zero_rows_from(first_row);
        self.v.zero_rows_from(first_row);
    }
}

impl<C: Config> RowBuffer for QueryPart<C> {
    const ROWS: u32 = C::Part::LEN;
    const COPIED_BYTES: u32 = Self::ROWS * C::TILE.row_bytes() + Statistics::<C::Part>::BYTES;

    fn zero_rows_from(self, first_row: u32) {
        self.q.zero_rows_from(first_row);
        self.dout.zero_rows_from(first_row);
    }
}

/// The buffer at `address`, which moves past it.
///
/// # Safety
/// As for [`Buffer::at`].
unsafe fn next<B: Buffer>(address: &mut u32) -> B {
    *address += B::BYTES;
    // SAFETY: the caller's promise is the same.
    unsafe { B::at(*address - B::BYTES) }
}
