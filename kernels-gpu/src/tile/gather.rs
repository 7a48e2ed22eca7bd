//! Filling a stage by `cp.async`, from rows that lie too far apart for TMA.

use super::{Empty, Extent, SharedTile};
use crate::abi::PANEL_ROW_BYTES;
use crate::isa::warp::{lane_id, warp_shuffle_in_eights};
use crate::isa::{Stored, cp_async, loops};

impl<E: Stored, R: Extent, C: Extent> Empty<SharedTile<E, R, C>> {
    /// The columns of a cache line, and the lines of a row.
    const LINE_COLUMNS: u32 = PANEL_ROW_BYTES / E::BYTES;
    const LINES: u32 = C::LEN.div_ceil(Self::LINE_COLUMNS);
    /// Narrow panels may leave room for only half of a row's last line.
    const HOLDS_LINES: bool = E::PANEL_ROW_BYTES == PANEL_ROW_BYTES;

    /// Hands the stage to the readers once copies have filled the first `columns` of every row, and
    /// the rest with zeros. `locate(n)` is the address of row `32 * n` plus the lane's index. Unless
    /// the warp `is_roomy`, loops stay rolled, which takes fewer registers. The whole warp must call it.
    ///
    /// # Safety
    /// The rows must be aligned to 16 bytes and readable for `columns`, a whole number of such pieces.
    pub unsafe fn gather(self, columns: u32, is_roomy: bool, locate: impl Fn(u32) -> u64) {
        // SAFETY: the caller's promise is the same.
        unsafe { self.gather_where(columns, is_roomy, locate, |_| true) }
    }

    /// [`gather`](Self::gather), with zeros for each row whose address fails `exists`.
    ///
    /// # Safety
    /// As for that function, for the other rows.
    pub unsafe fn gather_where(
        self,
        columns: u32,
        is_roomy: bool,
        locate: impl Fn(u32) -> u64,
        exists: impl Fn(u64) -> bool,
    ) {
        let offset = SharedTile::<E, R, C>::offset;
        loops::repeat(R::LEN.div_ceil(32), !is_roomy, |group| {
            let own = locate(if is_roomy { group } else { loops::opaque(group) });
            // Eight lanes take their eight rows in turn. Together they read one cache line, and write
            // to every bank once.
            let first_row = 32 * group + lane_id() / 8 * 8;
            let column = lane_id() % 8 * (16 / E::BYTES);
            let first_piece = self.element(0, column) + offset(first_row, 0);
            let is_in_tile = R::LEN % 32 == 0 || first_row < R::LEN;
            let is_wide = Self::LINES > 2;
            loops::repeat(8, is_wide && !is_roomy, |row| {
                let half =
                    |bits: u32| (warp_shuffle_in_eights((own >> bits) as u32, row) as u64) << bits;
                let start = half(0) | half(32);
                let from = start + E::BYTES as u64 * column as u64;
                let to = (first_piece ^ SharedTile::<E, R, C>::swizzle(row)) + offset(row, 0);
                for line in 0..Self::LINES {
                    let on = line * Self::LINE_COLUMNS;
                    let is_in_tile = is_in_tile & (Self::HOLDS_LINES || column + on < C::LEN);
                    let (to, from) = (to + offset(0, on), from + E::BYTES as u64 * on as u64);
                    let is_read = exists(start) & (column + on < columns);
                    // SAFETY: the piece is this lane's alone, and is read only if it is within a row.
                    unsafe { cp_async::start_if(is_in_tile, to, from, is_read) }
                }
            });
        });
        self.publish_after_copies();
    }
}
