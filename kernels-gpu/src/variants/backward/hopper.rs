//! The budget of the `hopper` backward kernel.

use super::BackwardTile;
use crate::abi::PANEL_COLUMNS;
use crate::variants::{ROW_GROUP, Resources, Scores};

configuration! {
    /// The tile of a `hopper` backward kernel.
    pub struct HopperTile(pub BackwardTile);
}

impl HopperTile {
    /// Shared memory set aside for barriers and the queue of work.
    pub const CONTROL_BYTES: u32 = 1024;
    /// The buffers for dS, which let one warpgroup run a step ahead of the other.
    pub const DS_STAGES: u32 = 2;

    /// The buffers for dQ: one for each warpgroup, if there is room.
    pub const fn outboxes(&self) -> u32 {
        if self.0.dq_panels() == 1 { 2 } else { 0 }
    }

    /// Whether each step's product for dQ waits for the next step. General scores leave no
    /// registers for that.
    pub const fn puts_dq_off(&self) -> bool {
        !matches!(self.0.scores, Scores::General) && self.outboxes() > 0
    }

    /// Whether its [first block of keys can store](crate::abi::Strips::first_stores) the sums. Under
    /// a block mask, blocks do not run in the order of their keys.
    pub const fn can_store_sums(&self) -> bool {
        self.outboxes() > 0 && !self.0.listed
    }

    /// The shared memory for K and V, for all stages of Q and dO, for dS and for dQ.
    pub const fn tile_bytes(&self) -> [u32; 4] {
        [
            self.0.key_block_bytes(),
            self.0.stages * self.0.query_part_bytes(),
            Self::DS_STAGES * self.0.ds_bytes(),
            self.outboxes() * ROW_GROUP * PANEL_COLUMNS * 4,
        ]
    }

    /// What a block needs.
    pub const fn resources(&self) -> Resources {
        let [keys, queries, ds, dq] = self.tile_bytes();
        Resources {
            threads: 128 + 32 * self.0.warps,
            shared_bytes: keys + queries + ds + dq + Self::CONTROL_BYTES,
            min_blocks_per_sm: 1,
            max_registers: None,
            cluster_blocks: 1,
        }
    }
}
