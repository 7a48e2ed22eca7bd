//! Filling a stage by `cp.async` from 64 rows, some of which may not exist.

use core::ops::Range;

use super::{Blocks, Empty, Extent, SharedTile};
use crate::isa::warp::{lane_id, warp_shuffle_in_eights};
use crate::isa::{Stored, cp_async};

impl<E: Stored, C: Extent> Empty<SharedTile<E, Blocks<4>, C>> {
    /// Hands the stage to the readers once copies have brought it the rows' `columns`, and zeros
    /// after those. Each lane has the `addresses` of its own row and of the one 32 below; a row at 0
    /// is all zeros. Unlike [`gather`](Self::gather), it has no loop to wait in, and takes more
    /// registers. The whole warp must call it.
    ///
    /// # Safety
    /// The rows must be readable up to the end of `columns`. They and both ends of that must be
    /// aligned to 16 bytes.
    pub unsafe fn gather_rows(self, addresses: [u64; 2], columns: Range<u32>) {
        let offset = SharedTile::<E, Blocks<4>, C>::offset;
        // Eight lanes take their eight rows in turn, a cache line at a time.
        let column = lane_id() % 8 * 16 / E::BYTES;
        let first_piece = self.element(0, column) + offset(lane_id() / 8 * 8, 0);
        let own_start = columns.start + column;
        let own_length = columns.end.saturating_sub(own_start);
        for (group, own) in [(0, addresses[0]), (32, addresses[1])] {
            for row in 0..8 {
                let half = |bits: u32| warp_shuffle_in_eights((own >> bits) as u32, row) as u64;
                let start = half(0) | half(32) << 32;
                let from = start + (own_start * E::BYTES) as u64;
                for panel in 0..SharedTile::<E, Blocks<4>, C>::PANELS {
                    let on = panel * SharedTile::<E, Blocks<4>, C>::PANEL_COLUMNS;
                    let to = (first_piece ^ (16 * row)) + offset(group + row, on);
                    let exists = (start != 0) & (on < own_length);
                    // SAFETY: the piece is this lane's alone, and is read only if it is within a row.
                    unsafe { cp_async::start::<16>(to, from + (on * E::BYTES) as u64, exists) }
                }
            }
        }
        self.publish_after_copies();
    }
}
