//! What planning knows of the `wide` backward kernel.

use flashcore_kernels::abi::Backward;
use flashcore_kernels::variants::{BackwardTile, Element, WideTile};

use super::demands::Demands;
use super::family::{Description, Dq, Family};
use crate::Arch;
use crate::plan::family::Grid;
use crate::plan::hopper::backward_parameters;
use crate::plan::launch::Parameters;

/// What TMA brings an SM in a cycle while all SMs load. That bounds every sweep.
const BYTES_PER_CYCLE: u32 = 25;

impl Family for WideTile {
    fn tile(&self) -> &BackwardTile {
        &self.0
    }

    fn describe(&self, _: u32, _: Arch) -> Description {
        let tile = self.0;
        let cycles = tile.block_m * tile.row_bytes() / BYTES_PER_CYCLE;
        Description {
            tile,
            grid: Grid::Persistent,
            dq: Dq::OwnPass { rows: tile.block_m, cycles },
            items_per_sm: 1,
            cycles_per_step: 2 * cycles,
            cycles_per_item: 8000,
        }
    }

    fn refusal(&self, Demands { block_mask: _, sm_margin: _ }: Demands) -> Option<&'static str> {
        None
    }

    /// A share hands in dV halfway, and would wait there for the whole of the share before it.
    fn takes_turns(&self) -> bool {
        false
    }

    fn parameters(&self, element: Element, backward: Backward) -> Parameters {
        backward_parameters(element, &self.0, backward)
    }
}
