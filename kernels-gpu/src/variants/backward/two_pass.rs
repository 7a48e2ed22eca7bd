//! The budget of the `two_pass` backward kernel.

use super::BackwardTile;
use crate::abi::Strips;
use crate::variants::{ROW_GROUP, Resources, Scores, Target, shared_tile_bytes};

configuration! {
    /// The tile of a `two_pass` backward kernel, as its first pass sees it.
    pub struct TwoPassTile(pub BackwardTile);
}

impl TwoPassTile {
    /// Shared memory set aside, in each pass, for barriers and the queue of work.
    pub const CONTROL_BYTES: u32 = 512;
    /// The queries of a work item of the second pass: a row group for each warpgroup.
    pub const QUERIES: u32 = 2 * ROW_GROUP;

    /// The buffers for V in the second pass. V is needed for less of a step than K, so it is the
    /// one to go short.
    pub const fn value_stages(&self) -> u32 {
        let room = Target::Sm90a.shared_bytes_limit() - 2 * Self::CONTROL_BYTES;
        let stages = self.0.stages;
        if self.second_pass_bytes(stages) <= room { stages } else { stages - 1 }
    }

    /// Whether the second pass has the registers for dO, beside dQ and two tiles of scores.
    pub const fn has_dout_in_registers(&self) -> bool {
        self.0.keys_in_registers && self.0.dim_qk / 2 + self.0.dim_v / 4 <= 128
    }

    /// The shared memory of the tiles of each pass. The second takes that of the first over.
    pub const fn tile_bytes(&self) -> [u32; 2] {
        let statistics = ROW_GROUP / Strips::ROWS * Strips::STATISTICS_BYTES;
        let (pair, weights) = (self.0.key_block_bytes(), 4 * ROW_GROUP * ROW_GROUP);
        let first = pair + self.0.stages * (pair + statistics) + weights;
        [first, self.second_pass_bytes(self.value_stages())]
    }

    /// What a block needs.
    pub const fn resources(&self) -> Resources {
        let [first, second] = self.tile_bytes();
        Resources {
            threads: 3 * 128,
            shared_bytes: if first > second { first } else { second } + 2 * Self::CONTROL_BYTES,
            min_blocks_per_sm: 1,
            max_registers: None,
            cluster_blocks: 1,
        }
    }

    /// The rule that it breaks, if any.
    pub const fn broken_rule(&self) -> Option<&'static str> {
        let BackwardTile { block_m, part_m, block_n, warps, stages, scores, .. } = self.0;
        match (block_m, part_m, block_n, warps, stages, scores) {
            (ROW_GROUP, ROW_GROUP, ROW_GROUP, 8, 2..=4, Scores::Plain) => None,
            _ => Some("`two_pass` has tiles of 64 by 64, 8 warps, 2 to 4 stages and plain scores"),
        }
    }

    const fn second_pass_bytes(&self, value_stages: u32) -> u32 {
        let BackwardTile { dim_qk, dim_v, stages, .. } = self.0;
        Self::QUERIES * self.0.row_bytes()
            + stages * shared_tile_bytes(ROW_GROUP, dim_qk)
            + value_stages * shared_tile_bytes(ROW_GROUP, dim_v)
    }
}
