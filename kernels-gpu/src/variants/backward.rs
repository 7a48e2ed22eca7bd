//! The configuration of the backward kernels.

use core::fmt;

use super::{Resources, Scores};
use crate::abi::{PANEL_COLUMNS, Strips};

configuration! {
    /// The tile shape and pipeline of a backward kernel, of either family.
    pub struct BackwardTile {
        /// The longest query and key; a multiple of 32.
        pub dim_qk: u32,
        /// The longest value; a multiple of 32.
        pub dim_v: u32,
        /// Queries in a block; a multiple of 16.
        pub block_m: u32,
        /// Keys in a block, which stay in shared memory while their queries pass.
        pub block_n: u32,
        /// Buffers for the passing queries.
        pub stages: u32,
        /// The inner loop.
        pub scores: Scores,
        /// Experiments.
        pub flags: u32,
    }
}

impl BackwardTile {
    /// The warps that compute.
    pub const WARPS: u32 = 8;
    /// Shared memory that a `hopper` kernel sets aside for barriers and the queue of work.
    pub const CONTROL_BYTES: u32 = 1024;

    /// The columns of the sums that become dQ.
    pub const fn sum_columns(&self) -> u32 {
        self.dim_qk.next_multiple_of(PANEL_COLUMNS)
    }

    /// Whether dQ goes through shared memory.
    pub const fn stages_dq(&self) -> bool {
        self.block_n == 128 && self.flags & 1 == 0
    }

    /// A `hopper` kernel's shared memory for K and V, for all stages of Q and dO, for dS and for dQ.
    pub const fn hopper_tile_bytes(&self) -> [u32; 4] {
        let row_bytes = 2 * (self.sum_columns() + self.dim_v.next_multiple_of(PANEL_COLUMNS));
        let statistics = self.block_m / Strips::ROWS * Strips::STATISTICS_BYTES;
        [
            self.block_n * row_bytes,
            self.stages * (self.block_m * row_bytes + statistics.next_multiple_of(1024)),
            2 * 16 * Self::WARPS * self.block_m * 2,
            if self.stages_dq() { self.block_m * self.sum_columns() * 4 } else { 0 },
        ]
    }

    /// What a block of a `hopper` kernel needs.
    pub const fn hopper_resources(&self) -> Resources {
        let [keys, queries, ds, dq] = self.hopper_tile_bytes();
        Resources {
            threads: 128 + 32 * Self::WARPS,
            shared_bytes: keys + queries + ds + dq + Self::CONTROL_BYTES,
            min_blocks_per_sm: 1,
            max_registers: None,
        }
    }
}

impl fmt::Display for BackwardTile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "d{}", self.dim_qk)?;
        if self.dim_v != self.dim_qk {
            write!(f, "v{}", self.dim_v)?;
        }
        write!(f, "_{}x{}_s{}", self.block_m, self.block_n, self.stages)?;
        if self.flags != 0 {
            write!(f, "_f{}", self.flags)?;
        }
        f.write_str(if self.scores == Scores::General { "_general" } else { "" })
    }
}
