//! Filling a stage by `cp.async`, from rows that lie too far apart for TMA.

use super::{Empty, Extent, SharedTile};
use crate::isa::warp::{lane_id, warp_shuffle_in_eights};
use crate::isa::{Stored, cp_async, loops};

impl<E: Stored, R: Extent, C: Extent> Empty<SharedTile<E, R, C>> {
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
            let is_wide = SharedTile::<E, R, C>::PANELS > 2;
            loops::repeat(8, is_wide && !is_roomy, |row| {
                let half =
                    |bits: u32| (warp_shuffle_in_eights((own >> bits) as u32, row) as u64) << bits;
                let start = half(0) | half(32);
                let from = start + E::BYTES as u64 * column as u64;
                let to = (first_piece ^ (16 * row)) + offset(row, 0);
                for panel in 0..SharedTile::<E, R, C>::PANELS {
                    let on = panel * SharedTile::<E, R, C>::PANEL_COLUMNS;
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
