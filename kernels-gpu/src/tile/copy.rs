//! Filling a shared tile by `cp.async`, for cards without a copy engine.

use super::{Extent, SharedTile, widen};
use crate::abi::PANEL_COLUMNS;
use crate::isa::loops::opaque;
use crate::isa::{Half, Stored, cp_async, shared, thread};

/// The columns that one copy moves.
const PIECE_COLUMNS: u32 = 8;
/// The threads that share a row. Together they read one cache line, and write to every bank once.
const THREADS_PER_ROW: u32 = PANEL_COLUMNS / PIECE_COLUMNS;

/// One thread's share in its block's copies: a piece of each panel, in every few rows.
///
/// All threads of the block must start a copy. The tile is whole once each of them has committed
/// it and waited for it, and the block has synchronised.
#[derive(Clone, Copy)]
pub struct Copier {
    first_row: u32,
    first_column: u32,
    rows_per_pass: u32,
}

impl Copier {
    /// For a block of `threads`: a constant that is 32 or a multiple of 64.
    pub fn new(threads: u32) -> Self {
        let thread = thread::thread_idx_x() % threads;
        Self {
            first_row: thread / THREADS_PER_ROW,
            first_column: thread % THREADS_PER_ROW * PIECE_COLUMNS,
            rows_per_pass: threads / THREADS_PER_ROW,
        }
    }

    /// Waits until all that the block's threads have started to load has arrived.
    pub fn wait_for_all() {
        cp_async::commit();
        cp_async::wait::<0>();
        thread::sync_threads();
    }

    /// Starts filling `tile`. `locate` gives each row's address and its number of columns, a
    /// multiple of 8. The row's other columns become zeros.
    ///
    /// # Safety
    /// Those columns must be readable and aligned to 16 bytes, and nothing else may use the tile
    /// until it is whole.
    pub unsafe fn start_gathered<E: Half, R: Extent, C: Extent>(
        self,
        tile: SharedTile<E, R, C>,
        locate: impl Fn(u32) -> (u64, u32),
    ) {
        // SAFETY: the caller's promise is the same.
        unsafe { self.start_gathered_from::<E, _, _, _>(tile, locate) }
    }

    /// [`start_gathered`](Self::start_gathered), for rows that hold `S`. If that is e4m3, each piece
    /// is only half filled, until it is [widened](Self::widen_and_wait).
    ///
    /// # Safety
    /// As for that function.
    pub unsafe fn start_gathered_from<S: Stored, E: Half, R: Extent, C: Extent>(
        self,
        tile: SharedTile<E, R, C>,
        locate: impl Fn(u32) -> (u64, u32),
    ) {
        for pass in 0..R::LEN.div_ceil(self.rows_per_pass) {
            let (address, columns) = locate(self.first_row + pass * self.rows_per_pass);
            // SAFETY: the caller vouches for the row and the tile.
            unsafe { self.start_row::<S, _, _, _>(tile, pass, address, columns) }
        }
    }

    /// Starts filling the 16 rows of `tile` from `first_row` on, with fewer instructions: they lie
    /// `stride` bytes apart, from `address` on. All but the first `rows` and `columns` become zeros.
    ///
    /// # Safety
    /// As for [`start_gathered`](Self::start_gathered), for those rows.
    pub unsafe fn start_strided<E: Half, R: Extent, C: Extent>(
        self,
        (tile, first_row): (SharedTile<E, R, C>, u32),
        (address, stride): (u64, u64),
        (rows, columns): (i32, u32),
    ) {
        let mut from = address + self.first_row as u64 * stride + 2 * self.first_column as u64;
        if self.first_row >= 16 {
            return;
        }
        for pass in 0..16u32.div_ceil(self.rows_per_pass) {
            let rows_down = pass * self.rows_per_pass;
            for panel in 0..SharedTile::<E, R, C>::PANELS {
                let columns_on = panel * PANEL_COLUMNS;
                let rows = if self.first_column + columns_on < columns { rows } else { 0 };
                let exists =
                    (rows_down as i32) < opaque((rows - self.first_row as i32) as u32) as i32;
                let to = self.piece(tile, first_row + rows_down, columns_on);
                // SAFETY: the piece is this thread's alone, and is read only if it exists.
                unsafe { cp_async::start_exactly(to, from + 2 * columns_on as u64, exists) }
            }
            from += self.rows_per_pass as u64 * stride;
        }
    }

    /// [`wait_for_all`](Self::wait_for_all), after which `tile` holds the e4m3 rows that it was
    /// started on. Each thread widens the pieces that it has copied, where they are.
    ///
    /// # Safety
    /// The tile must have been so started, and not have been widened since.
    pub unsafe fn widen_and_wait<E: Half, R: Extent, C: Extent>(self, tile: SharedTile<E, R, C>) {
        cp_async::commit();
        cp_async::wait::<0>();
        for pass in 0..R::LEN / self.rows_per_pass {
            for panel in 0..SharedTile::<E, R, C>::PANELS {
                let piece = self.piece(tile, pass * self.rows_per_pass, panel * PANEL_COLUMNS);
                // SAFETY: the piece has arrived, and is this thread's alone until the barrier.
                unsafe { shared::store(piece, widen::<E>(shared::load(piece))) }
            }
        }
        thread::sync_threads();
    }

    /// Where this thread's piece is, so far down and on from its first.
    fn piece<E: Half, R: Extent, C: Extent>(
        self,
        tile: SharedTile<E, R, C>,
        rows_down: u32,
        columns_on: u32,
    ) -> u32 {
        let piece = tile.element(self.first_row, self.first_column)
            + SharedTile::<E, R, C>::offset(rows_down, columns_on);
        // The swizzle repeats every 8 rows, and a lone warp copies only 4 at once.
        if self.rows_per_pass < 8 { piece ^ (rows_down % 8 * 16) } else { piece }
    }

    /// Starts this thread's pieces of its row in one `pass` over the tile.
    ///
    /// # Safety
    /// As for [`start_gathered`](Self::start_gathered), for that row.
    unsafe fn start_row<S: Stored, E: Half, R: Extent, C: Extent>(
        self,
        tile: SharedTile<E, R, C>,
        pass: u32,
        address: u64,
        columns: u32,
    ) {
        let rows_down = pass * self.rows_per_pass;
        if self.first_row + rows_down >= R::LEN {
            return;
        }
        for panel in 0..SharedTile::<E, R, C>::PANELS {
            let columns_on = panel * PANEL_COLUMNS;
            let (to, bytes) = (self.piece(tile, rows_down, columns_on), S::BYTES as u64);
            let from = address + bytes * self.first_column as u64 + bytes * columns_on as u64;
            let exists = self.first_column + columns_on < columns;
            // SAFETY: the piece is this thread's alone, and is read only if it lies within the row.
            unsafe {
                match S::BYTES {
                    1 => cp_async::start::<8>(to, from, exists),
                    _ => cp_async::start::<16>(to, from, exists),
                }
            }
        }
    }
}
