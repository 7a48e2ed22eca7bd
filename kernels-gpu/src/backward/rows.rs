//! The operands of the backward pass, as TMA loads them.
//!
//! Whatever follows a sequence in memory must not stay in its last block of any operand: a weight
//! of 0 would not hide a NaN there.

use core::mem::offset_of;

use crate::abi::{HopperBackward, PANEL_COLUMNS, Sequences, Strips};
use crate::attention::{Span, Statistics};
use crate::isa::barrier::MBarrier;
use crate::isa::tma::{self, Map};
use crate::isa::warp::{lane_id, sync_warp};
use crate::isa::{Half, thread};
use crate::tile::{Buffer, Empty, Extent, SharedTile};

/// The tensor maps.
#[derive(Clone, Copy)]
pub struct Maps {
    /// Those of Q and dO.
    pub queries: [Map; 2],
    /// Those of K and V.
    pub keys: [Map; 2],
}

impl Maps {
    /// Finds them, and starts fetching them. The whole block must call it.
    ///
    /// # Safety
    /// There must be a [`HopperBackward`] at `launch_params`.
    pub unsafe fn fetch(launch_params: u64) -> Self {
        // SAFETY: the caller's promise is the same.
        unsafe { Self::fetch_with_gaps(launch_params, [PANEL_COLUMNS; 2]) }
    }

    /// The same, for copies that leave a [gap](crate::abi::PanelMaps) after these dims.
    ///
    /// # Safety
    /// As for [`fetch`](Self::fetch). Each dim must be the problem's, or else whole panels.
    pub unsafe fn fetch_with_gaps(launch_params: u64, [dim_qk, dim_v]: [u32; 2]) -> Self {
        // SAFETY: the caller vouches for the maps.
        let map = |offset: usize, dim| unsafe {
            Map::of_panels(launch_params + offset as u64, dim, PANEL_COLUMNS)
        };
        let queries = [
            map(offset_of!(HopperBackward, q_map), dim_qk),
            map(offset_of!(HopperBackward, dout_map), dim_v),
        ];
        let keys = [
            map(offset_of!(HopperBackward, k_map), dim_qk),
            map(offset_of!(HopperBackward, v_map), dim_v),
        ];
        match thread::thread_idx_x() {
            32 => queries.into_iter().for_each(Map::prefetch),
            64 => keys.into_iter().for_each(Map::prefetch),
            _ => {}
        }
        Self { queries, keys }
    }
}

/// One head's rows of a sequence, from `first` on.
#[derive(Clone, Copy)]
pub struct Rows {
    pub span: Span,
    pub first: u32,
    pub head: u32,
}

impl Rows {
    /// How many there are, if other rows follow them in the tensor. Past its end come zeros anyway.
    pub fn left_in(&self, tensor: &Sequences) -> u32 {
        if self.span.start + self.span.len == tensor.rows {
            u32::MAX
        } else {
            self.span.len.saturating_sub(self.first)
        }
    }

    fn corner(&self, panel: u32) -> [u32; 4] {
        [panel * PANEL_COLUMNS, self.span.start + self.first, self.head, self.span.entry]
    }

    /// Starts bringing them into L2.
    pub fn prefetch<Dim: Extent>(&self, map: Map) {
        for panel in 0..Dim::LEN.div_ceil(PANEL_COLUMNS) {
            map.prefetch_4d(self.corner(panel));
        }
    }

    /// Starts copying them to `tile`.
    ///
    /// # Safety
    /// Nothing else may use the tile until `done` says that its bytes have come.
    pub unsafe fn load<E: Half, R: Extent, C: Extent>(
        &self,
        map: Map,
        tile: SharedTile<E, R, C>,
        done: MBarrier,
    ) {
        // SAFETY: the caller's promise is the same.
        unsafe { self.load_from(map, 0, tile, done) }
    }

    /// [`load`](Self::load) for their columns from `first_panel` on, by one lane of the warp.
    ///
    /// # Safety
    /// As for that function.
    pub unsafe fn copy<E: Half, R: Extent, C: Extent>(
        &self,
        map: Map,
        first_panel: u32,
        tile: SharedTile<E, R, C>,
        done: MBarrier,
    ) {
        if lane_id() == 0 {
            // SAFETY: the caller's promise is the same.
            unsafe { self.load_from(map, first_panel, tile, done) }
        }
    }

    unsafe fn load_from<E: Half, R: Extent, C: Extent>(
        &self,
        map: Map,
        first_panel: u32,
        tile: SharedTile<E, R, C>,
        done: MBarrier,
    ) {
        for panel in 0..SharedTile::<E, R, C>::PANELS {
            // SAFETY: the caller vouches for the tile, and the box is one panel of it.
            unsafe { map.load_4d(tile.panel_row(panel, 0), self.corner(first_panel + panel), done) }
        }
    }
}

impl Strips {
    /// Fills `stage` with the statistics of a block of queries from `strip` on. The whole warp must
    /// call it.
    pub(super) fn load_statistics<N: Extent>(&self, strip: u32, stage: Empty<Statistics<N>>) {
        let (to, done) = stage.expect(Statistics::<N>::BYTES);
        if lane_id() == 0 {
            // SAFETY: the stage is ours to fill, and the workspace is padded to whole blocks.
            unsafe {
                tma::load(to.address, self.statistics_at(strip), Statistics::<N>::BYTES, done)
            }
        }
        sync_warp();
    }
}
