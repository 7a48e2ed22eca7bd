//! What planning asks of a family of backward kernels, and each family's answers.
//!
//! The costs are fitted to an H100.

use std::panic::RefUnwindSafe;

use flashcore_kernels::abi::Backward;
use flashcore_kernels::variants::{
    self, AmpereTile, BackwardTile, Element, HopperTile, TwoPassTile,
};

use super::demands::Demands;
use crate::Arch;
use crate::kernels::Kernel;
use crate::plan::ampere::NO_SM_MARGIN;
use crate::plan::family::Grid;
use crate::plan::hopper::{PRODUCTS_PER_CYCLE, backward_parameters};
use crate::plan::launch::Parameters;

/// What an SM gets from L2 in a cycle, with ordinary loads and additions.
const L2_BYTES_PER_CYCLE: u32 = 20;

/// Implemented by a family's tile.
pub(crate) trait Family: Sync + RefUnwindSafe {
    /// Its sizes.
    fn tile(&self) -> &BackwardTile;

    /// Its tile and its cost, if it was compiled to this many `registers`.
    fn describe(&self, registers: u32, arch: Arch) -> Description;

    /// Names an option that it lacks, if the call has one.
    fn refusal(&self, demands: Demands) -> Option<&'static str>;

    /// Whether the shares of a block of keys may take turns in one slot.
    fn takes_turns(&self) -> bool {
        true
    }

    /// What it is launched with.
    fn parameters(&self, element: Element, backward: Backward) -> Parameters;
}

/// The family of a kernel that computes gradients, as opposed to a step before or after.
pub(crate) fn family_of(kernel: &Kernel) -> Option<&dyn Family> {
    use variants::Kernel::*;
    match &kernel.variant.kernel {
        HopperBackward(tile) => Some(tile),
        TwoPassBackward(tile) => Some(tile),
        WideBackward(tile) => Some(tile),
        AmpereBackward(tile) => Some(tile),
        Hopper(_) | HopperFp8(_) | Ampere(_) | Tiled(_) | Wide(_) | Lean(_) => None,
        Clear | Balance | Combine | Merge | Append | BackwardPrepare | BackwardFinish => None,
        BiasGradient | BiasSum | BlockMask => None,
        Quantize => None,
    }
}

/// What planning knows of a backward kernel, whatever its family.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Description {
    pub tile: BackwardTile,
    pub grid: Grid,
    pub dq: Dq,
    /// The work items that share an SM at any time.
    pub items_per_sm: u32,
    /// The time for one block of queries.
    pub cycles_per_step: u32,
    /// The time to start and finish a work item.
    pub cycles_per_item: u32,
}

/// How a kernel arrives at dQ.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Dq {
    /// Each block of keys adds to the sums.
    Summed,
    /// Likewise, but the first may store them, so that they need no clearing.
    SummedOrStored,
    /// Likewise, but a block that has all of a sequence's keys writes dQ itself.
    SummedOrDirect,
    /// By a pass of its own over tiles of `rows`, which takes `cycles` for each step of the first.
    OwnPass { rows: u32, cycles: u32 },
}

/// The multiply-adds of a step that has this many products over each of the two dims.
fn products(tile: &BackwardTile, over_dim_qk: u32, over_dim_v: u32) -> u32 {
    tile.block_m * tile.block_n * (over_dim_qk * tile.dim_qk + over_dim_v * tile.dim_v)
}

impl Family for HopperTile {
    fn tile(&self) -> &BackwardTile {
        &self.0
    }

    fn describe(&self, _: u32, _: Arch) -> Description {
        let tile = self.0;
        let (tensor, scalar) =
            (products(&tile, 3, 2) / PRODUCTS_PER_CYCLE, tile.block_m * tile.block_n / 8);
        // With no outbox, the warps themselves wait for their sums to leave.
        let cycles_per_step = if self.outboxes() == 0 { 3 * tensor } else { tensor + scalar };
        let dq = if self.can_store_sums() { Dq::SummedOrStored } else { Dq::Summed };
        let grid = Grid::Persistent;
        Description { tile, grid, dq, items_per_sm: 1, cycles_per_step, cycles_per_item: 4000 }
    }

    fn refusal(&self, Demands { block_mask: _, sm_margin: _ }: Demands) -> Option<&'static str> {
        None
    }

    fn parameters(&self, element: Element, backward: Backward) -> Parameters {
        backward_parameters(element, &self.0, backward)
    }
}

impl Family for TwoPassTile {
    fn tile(&self) -> &BackwardTile {
        &self.0
    }

    fn describe(&self, _: u32, _: Arch) -> Description {
        Description {
            tile: self.0,
            grid: Grid::Persistent,
            dq: Dq::OwnPass {
                rows: TwoPassTile::QUERIES,
                cycles: products(&self.0, 2, 1) / PRODUCTS_PER_CYCLE + 150,
            },
            items_per_sm: 1,
            cycles_per_step: products(&self.0, 2, 2) / PRODUCTS_PER_CYCLE + 350,
            cycles_per_item: 4000,
        }
    }

    fn refusal(&self, Demands { block_mask: _, sm_margin: _ }: Demands) -> Option<&'static str> {
        None
    }

    fn parameters(&self, element: Element, backward: Backward) -> Parameters {
        backward_parameters(element, &self.0, backward)
    }
}

impl Family for AmpereTile {
    fn tile(&self) -> &BackwardTile {
        &self.0
    }

    fn describe(&self, registers: u32, arch: Arch) -> Description {
        let tile = self.0;
        let items_per_sm = arch.sm().occupancy(self.resources(), registers).blocks.max(1);
        // Multiply-adds that an SM does in a cycle. Two strips share their reads of Q and dO, and
        // warps with the same keys that do not trade their scores compute them twice.
        let rate = match (self.strips(), tile.warps_per_key(1)) {
            (2, _) => 680,
            (_, 1) => 450,
            _ => 340,
        };
        // Small tiles move as many bytes for a query as large ones, and are bound by that.
        let traffic =
            tile.block_m * (tile.row_bytes() + 4 * tile.sum_columns()) / L2_BYTES_PER_CYCLE;
        Description {
            tile,
            grid: Grid::OnePerItem,
            // A block that writes dQ itself must visit every query.
            dq: if tile.listed { Dq::Summed } else { Dq::SummedOrDirect },
            items_per_sm,
            cycles_per_step: (products(&tile, 3, 2) / rate).max(traffic) * items_per_sm,
            cycles_per_item: 6000,
        }
    }

    fn refusal(&self, Demands { block_mask: _, sm_margin }: Demands) -> Option<&'static str> {
        sm_margin.then_some(NO_SM_MARGIN)
    }

    fn parameters(&self, _: Element, backward: Backward) -> Parameters {
        Parameters::Backward(backward)
    }
}
