//! Tiles in shared memory, and the division of that memory.

use core::marker::PhantomData;

use super::{Blocks, Extent, Operand, Place, RowBuffer, SharedStrip, TransposedStrip, unrolled};
use crate::abi::PANEL_ROW_BYTES;
use crate::isa::wgmma::Descriptor;
use crate::isa::{Half, Stored, loops, shared, warp};

/// Something that occupies shared memory.
pub trait Buffer: Copy {
    /// Its size, a multiple of its alignment.
    const BYTES: u32;
    /// What its address must be a multiple of; at most 1,024.
    const ALIGN: u32;

    /// # Safety
    /// The bytes at `address` must be aligned, and serve nothing else.
    unsafe fn at(address: u32) -> Self;
}

/// Hands out the block's shared memory from the front. Every thread makes the same requests, and
/// the compiler folds the answers into constants.
pub struct Arena {
    used_bytes: u32,
    capacity_bytes: u32,
}

impl Arena {
    /// # Safety
    /// The block must have `capacity_bytes` of dynamic shared memory, and only this arena.
    pub unsafe fn new(capacity_bytes: u32) -> Self {
        Self { used_bytes: 0, capacity_bytes }
    }

    /// Moves the last `bytes` into an arena of their own.
    pub fn split_off(&mut self, bytes: u32) -> Self {
        let capacity_bytes = self.capacity_bytes;
        self.capacity_bytes -= bytes;
        Self { used_bytes: self.capacity_bytes, capacity_bytes }
    }

    /// Sets `bytes` aside, and returns their address.
    ///
    /// # Panics
    /// If they do not fit. The build rejects any kernel that can panic.
    pub fn reserve(&mut self, bytes: u32, align: u32) -> u32 {
        let offset = self.used_bytes.next_multiple_of(align);
        self.used_bytes = offset + bytes;
        assert!(self.used_bytes <= self.capacity_bytes);
        shared::dynamic_shared_mem() + offset
    }

    /// Sets one buffer aside.
    pub fn take<B: Buffer>(&mut self) -> B {
        // SAFETY: the bytes are reserved for it.
        unsafe { B::at(self.reserve(B::BYTES, B::ALIGN)) }
    }
}

/// `R` rows by `C` columns of `E`, as the copy engine writes and the tensor cores read them.
///
/// The tile is cut into *panels* 128 bytes wide, stored one after another. In a panel's row `r`, the
/// 16-byte piece `i` is at place `i ^ (r % 8)`, which spreads a column over all the banks.
#[derive(Clone, Copy)]
pub struct SharedTile<E, R, C> {
    address: u32,
    shape: PhantomData<(E, R, C)>,
}

impl<E: Stored, R: Extent, C: Extent> Buffer for SharedTile<E, R, C> {
    const BYTES: u32 = Self::PANELS * Self::PANEL_BYTES;
    const ALIGN: u32 = 8 * Self::ROW_BYTES;

    unsafe fn at(address: u32) -> Self {
        Self { address, shape: PhantomData }
    }
}

impl<E: Stored, R: Extent, C: Extent> SharedTile<E, R, C> {
    /// The columns of a panel.
    pub const PANEL_COLUMNS: u32 = Self::ROW_BYTES / E::BYTES;
    /// The number of panels.
    pub const PANELS: u32 = C::LEN.div_ceil(Self::PANEL_COLUMNS);
    /// The size of one row of one panel.
    pub const ROW_BYTES: u32 = E::PANEL_ROW_BYTES;
    const PANEL_BYTES: u32 = R::LEN * Self::ROW_BYTES;

    /// Where an element would be without the swizzle.
    pub(super) fn offset(row: u32, column: u32) -> u32 {
        column / Self::PANEL_COLUMNS * Self::PANEL_BYTES
            + row * Self::ROW_BYTES
            + column % Self::PANEL_COLUMNS * E::BYTES
    }

    /// The bits of an offset that are flipped in this `row`. Narrow panels put two rows in a line of banks.
    pub(super) fn swizzle(row: u32) -> u32 {
        row / (PANEL_ROW_BYTES / Self::ROW_BYTES) % (Self::ROW_BYTES / 16) * 16
    }

    /// Where a panel's `row` starts.
    pub fn panel_row(self, panel: u32, row: u32) -> u32 {
        self.address + Self::offset(row, panel * Self::PANEL_COLUMNS)
    }

    /// The `N` columns from `first` on, which must be the start of a panel.
    pub fn columns<N: Extent>(self, first: u32) -> SharedTile<E, R, N> {
        SharedTile { address: self.panel_row(first / Self::PANEL_COLUMNS, 0), shape: PhantomData }
    }

    /// Where an element is.
    pub fn element(self, row: u32, column: u32) -> u32 {
        self.address + (Self::offset(row, column) ^ Self::swizzle(row))
    }

    /// Where the element at `row` and `column` is, when moved on by a number of row and column
    /// blocks whose bits `column` has clear. The swizzle repeats, so all of them are constants added to four registers.
    pub fn in_each_block(self, row: u32, column: u32) -> impl Fn(usize, usize) -> u32 {
        let first = Self::offset(row, column) ^ Self::swizzle(row);
        move |row_block, column_block| {
            let column = 16 * column_block as u32;
            let in_panel = column % Self::PANEL_COLUMNS;
            self.address
                + (first ^ Self::offset(0, in_panel))
                + Self::offset(16 * row_block as u32, column - in_panel)
        }
    }

    /// Zeroes the [gap](crate::abi::PanelMaps) that copies of so many `columns` leave in each row,
    /// and returns its bytes. The whole warp must call it.
    pub fn zero_gap(self, columns: u32) -> u32 {
        let end = columns.next_multiple_of(Self::PANEL_COLUMNS);
        let mut column = columns;
        while column < end {
            loops::keep_rolled();
            for first_row in (0..R::LEN).step_by(32) {
                let row = first_row + warp::lane_id();
                if row < R::LEN {
                    // SAFETY: the piece is within the tile, and neither a copy nor another lane writes it.
                    unsafe { shared::store(self.element(row, column), [0u32; 4]) }
                }
            }
            column += 16 / E::BYTES;
        }
        (end - columns) * E::BYTES
    }

    /// How the tensor cores address the tile, from the corner of a row and a column block on. Row
    /// blocks count from `first_row`, a multiple of 8.
    pub(super) fn descriptors(self, first_row: u32) -> impl Fn(usize, usize) -> Descriptor {
        const { assert!(Self::ROW_BYTES == PANEL_ROW_BYTES, "a descriptor states this swizzle") };
        let origin = Descriptor::new(self.panel_row(0, first_row), Self::PANEL_BYTES);
        move |row, column| origin.advance(Self::offset(16 * row as u32, 16 * column as u32))
    }
}

impl<E: Half, R: Extent, C: Extent> SharedTile<E, R, C> {
    /// Loads the 16 rows from `first_row` on into registers. The whole warp must call it.
    pub fn load_rows(self, first_row: u32) -> Operand<E, C> {
        Operand::load(SharedStrip { tile: self, first_row })
    }

    /// Likewise for the 16 columns from `first_column` on, which become rows.
    pub fn load_columns(self, first_column: u32) -> Operand<E, R> {
        Operand::load(TransposedStrip { tile: self, first_column })
    }

    /// The reverse of [`load_rows`](Self::load_rows), for the `N` columns from `first_column` on. `N` must
    /// be a power of two that divides `first_column`.
    ///
    /// # Safety
    /// No other warp may be accessing these rows.
    pub unsafe fn store_rows<N: Extent>(
        self,
        first_row: u32,
        first_column: u32,
        rows: &Operand<E, N>,
    ) {
        let (lane, rows_down) = (warp::lane_id(), Self::offset(first_row, 0));
        let piece = self.in_each_block(lane % 16, first_column + lane / 16 * 8);
        let pairs: [_; 4] = unrolled(|i| {
            self.in_each_block(
                Place::rows()[i % 2],
                first_column + i as u32 / 2 * 8 + Place::first_column(),
            )
        });
        for block in 0..N::BLOCKS {
            // SAFETY: the caller vouches for the rows, and each lane has addresses of its own.
            unsafe {
                if cfg!(target_feature = "sm_90") {
                    shared::store_matrices(piece(0, block) + rows_down, rows.0[block]);
                } else {
                    for i in 0..4 {
                        shared::store(pairs[i](0, block) + rows_down, rows.0[block][i]);
                    }
                }
            }
        }
    }
}

impl<E: Half, R: Extent> SharedTile<E, R, Blocks<4>> {
    /// The `N` rows of a lone panel from `first` on, a multiple of 8.
    pub fn rows<N: Extent>(self, first: u32) -> SharedTile<E, N, Blocks<4>> {
        SharedTile { address: self.panel_row(0, first), shape: PhantomData }
    }
}

impl<E: Stored, R: Extent, C: Extent> RowBuffer for SharedTile<E, R, C> {
    const ROWS: u32 = R::LEN;

    fn zero_rows_from(self, first_row: u32) {
        let mut offset = first_row * Self::ROW_BYTES + 16 * warp::lane_id();
        while offset < Self::PANEL_BYTES {
            for panel in 0..Self::PANELS {
                // SAFETY: the piece is within the tile, and no other lane has it.
                unsafe { shared::store(self.panel_row(panel, 0) + offset, [0u32; 4]) }
            }
            offset += 16 * 32;
        }
    }
}
