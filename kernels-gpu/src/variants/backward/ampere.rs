//! The budget of the `ampere` backward kernel.

use super::BackwardTile;
use crate::abi::PANEL_COLUMNS;
use crate::variants::{Resources, Scores};

configuration! {
    /// The tile of an `ampere` backward kernel.
    pub struct AmpereTile(pub BackwardTile);
}

impl AmpereTile {
    /// The strips of 16 keys that each warp has. Two halve its reads of Q and dO, but need the
    /// registers, and enough queries and columns to share out.
    pub const fn strips(&self) -> u32 {
        let (tile, sharers) = (&self.0, self.0.warps_per_key(2));
        let has_enough = tile.part_m >= 16 * sharers && tile.dim_v >= PANEL_COLUMNS * sharers;
        if matches!(tile.scores, Scores::Plain) && has_enough { 2 } else { 1 }
    }

    /// Whether the warps that have the same keys each take some of the queries, and trade their
    /// scores through shared memory.
    pub const fn trades_scores(&self) -> bool {
        self.strips() == 2 && self.0.warps_per_key(2) > 1
    }

    /// The shared memory for K and V, for all stages of Q and dO, and for dS and P.
    pub const fn tile_bytes(&self) -> [u32; 3] {
        let tile = &self.0;
        // With the last stage padded, two blocks for dim 128 would just fail to share an SM of sm_80.
        let queries = (tile.stages - 1) * tile.query_part_bytes() + tile.unpadded_part_bytes();
        [tile.key_block_bytes(), queries, (1 + self.trades_scores() as u32) * tile.ds_bytes()]
    }

    /// What a block needs.
    pub const fn resources(&self) -> Resources {
        const WORK_BYTES: u32 = 64;
        let [keys, queries, ds] = self.tile_bytes();
        // General scores wait for memory in the middle of a step. At dim 64 the registers allow
        // more warps, to fill those waits.
        let is_lean = matches!(self.0.scores, Scores::General) && self.0.row_bytes() <= 256;
        Resources {
            threads: 32 * self.0.warps,
            shared_bytes: keys + queries + ds + WORK_BYTES,
            min_blocks_per_sm: if is_lean { 12 } else { 8 } / self.0.warps,
            max_registers: None,
            cluster_blocks: 1,
        }
    }

    /// The rule that it breaks, if any.
    pub const fn broken_rule(&self) -> Option<&'static str> {
        if self.0.keys_in_registers { Some("`ampere` keeps no keys in registers") } else { None }
    }
}
