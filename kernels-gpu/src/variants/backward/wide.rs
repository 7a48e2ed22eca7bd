//! The budget of the `wide` backward kernel.

use super::BackwardTile;
use crate::abi::{PANEL_COLUMNS, Strips};
use crate::variants::{ROW_GROUP, Resources, shared_tile_bytes};

configuration! {
    /// The tile of a `wide` backward kernel. Its `stages` are panels of the operands that pass.
    pub struct WideTile(pub BackwardTile);
}

impl WideTile {
    /// The longest head, whose gradient takes half the registers of an SM.
    pub const DIM: u32 = 512;
    /// Shared memory set aside for barriers and the queues of work.
    pub const CONTROL_BYTES: u32 = 1024;
    /// The buffers for the statistics of a step's queries.
    pub const STATISTICS_STAGES: u32 = 2;

    /// The shared memory of the operands that stay, of those that pass, and of a step's scores.
    pub const fn tile_bytes(&self) -> [u32; 3] {
        let panel = shared_tile_bytes(ROW_GROUP, PANEL_COLUMNS);
        [self.0.key_block_bytes(), self.0.stages * panel, self.0.ds_bytes()]
    }

    /// What a block needs.
    pub const fn resources(&self) -> Resources {
        let [staying, passing, scores] = self.tile_bytes();
        let statistics =
            Self::STATISTICS_STAGES * ROW_GROUP / Strips::ROWS * Strips::STATISTICS_BYTES;
        Resources {
            threads: 3 * 128,
            shared_bytes: staying + passing + scores + statistics + Self::CONTROL_BYTES,
            min_blocks_per_sm: 1,
            max_registers: None,
            cluster_blocks: 1,
        }
    }

    /// The rule that it breaks, if any.
    pub const fn broken_rule(&self) -> Option<&'static str> {
        let BackwardTile { dim_qk, dim_v, block_m, part_m, block_n, warps, stages, .. } = self.0;
        match ([dim_qk, dim_v], [block_m, part_m, block_n], warps, self.0.keys_in_registers) {
            _ if stages < Self::DIM / PANEL_COLUMNS => Some("`wide` needs a stage for each panel"),
            ([Self::DIM, Self::DIM], [ROW_GROUP, ROW_GROUP, ROW_GROUP], 8, false) => None,
            _ => {
                Some("`wide` has dims of 512, tiles of 64 by 64, 8 warps and no keys in registers")
            }
        }
    }
}
