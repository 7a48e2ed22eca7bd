//! The left side of a product for scores, which stays for a whole work item.

use super::{Config, Group, Tile};
use crate::isa::thread;
use crate::tile::{Extent, Full, InFlight, Lease, Operand};

/// In registers, its rows leave their buffer to the next item's, and each product reads half as
/// much shared memory.
pub(super) enum Staying<C: Config, Dim: Extent> {
    InRegisters(Operand<C::Element, Dim>),
    InStage(Full<Tile<C, Dim>>),
}

impl<C: Config, Dim: Extent> Staying<C, Dim> {
    pub fn new(stage: Full<Tile<C, Dim>>, in_registers: bool) -> Self {
        if !in_registers {
            return Self::InStage(stage);
        }
        let rows = stage.load_rows(own_row());
        stage.release_after_loads();
        Self::InRegisters(rows)
    }

    pub fn times_transposed<R: Lease<Target = Tile<C, Dim>>>(
        &self,
        right: R,
    ) -> InFlight<'_, Group, R> {
        match self {
            Self::InRegisters(rows) => InFlight::product_transposed(rows, right),
            Self::InStage(stage) => InFlight::product_transposed(&**stage, right),
        }
    }

    pub fn release(self) {
        if let Self::InStage(stage) = self {
            stage.release();
        }
    }
}

/// This warp's first row in its warpgroup's tile.
pub(super) fn own_row() -> u32 {
    thread::thread_idx_x() / 32 % 4 * 16
}
