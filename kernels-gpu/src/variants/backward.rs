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
        /// Queries whose scores are in registers at once; a multiple of 16 that divides `block_m`.
        pub part_m: u32,
        /// Keys in a block, which stay in shared memory while their queries pass.
        pub block_n: u32,
        /// The warps that compute.
        pub warps: u32,
        /// Buffers for the passing queries, each of `part_m`.
        pub stages: u32,
        /// The inner loop.
        pub scores: Scores,
        /// Experiments.
        pub flags: u32,
    }
}

impl BackwardTile {
    /// Shared memory that a `hopper` kernel sets aside for barriers and the queue of work.
    pub const CONTROL_BYTES: u32 = 1024;

    /// The columns of the sums that become dQ.
    pub const fn sum_columns(&self) -> u32 {
        self.dim_qk.next_multiple_of(PANEL_COLUMNS)
    }

    /// The pieces, of at most one panel, in which a warp computes its part of dQ.
    pub const fn dq_pieces(&self) -> u32 {
        (self.sum_columns() * self.block_m / (16 * self.warps)).div_ceil(PANEL_COLUMNS)
    }

    /// The columns of dQ, of dK and of dV that a warp computes at once, for 16 rows of each.
    pub const fn warp_columns(&self) -> [u32; 3] {
        let rows = 16 * self.warps;
        [
            self.sum_columns() * self.block_m / rows / self.dq_pieces(),
            self.dim_qk * self.block_n / rows,
            self.dim_v * self.block_n / rows,
        ]
    }

    /// The shared memory of one key and its value, or of one query and its dO.
    pub const fn row_bytes(&self) -> u32 {
        2 * (self.sum_columns() + self.dim_v.next_multiple_of(PANEL_COLUMNS))
    }

    /// The shared memory of a block of keys and values.
    pub const fn key_block_bytes(&self) -> u32 {
        self.block_n * self.row_bytes()
    }

    /// The shared memory of one stage of Q, dO and their statistics. It has 16 bytes to spare.
    pub const fn query_part_bytes(&self) -> u32 {
        let statistics = self.part_m / Strips::ROWS * Strips::STATISTICS_BYTES;
        (self.part_m * self.row_bytes() + statistics + 16).next_multiple_of(1024)
    }

    /// The shared memory of one block of dS.
    pub const fn ds_bytes(&self) -> u32 {
        2 * self.block_n * self.block_m.next_multiple_of(PANEL_COLUMNS)
    }

    /// Buffers for dS.
    pub const fn ds_stages(&self) -> u32 {
        2 - (self.flags >> 4 & 1)
    }

    /// Whether a `hopper` kernel has room to send dQ through shared memory.
    pub const fn has_outboxes(&self) -> bool {
        self.dim_qk <= 128 && self.flags & 1 == 0
    }

    /// A `hopper` kernel's shared memory for K and V, for all stages of Q and dO, for dS and for dQ.
    pub const fn hopper_tile_bytes(&self) -> [u32; 4] {
        [
            self.key_block_bytes() * (1 + (self.flags >> 3 & 1)),
            self.stages * self.query_part_bytes(),
            self.ds_stages() * self.ds_bytes(),
            if self.has_outboxes() { self.block_m * self.sum_columns() * 4 } else { 0 },
        ]
    }

    /// What a block of a `hopper` kernel needs.
    pub const fn hopper_resources(&self) -> Resources {
        let [keys, queries, ds, dq] = self.hopper_tile_bytes();
        Resources {
            threads: 128 + 32 * self.warps,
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
        if self.part_m != self.block_m {
            write!(f, "_p{}", self.part_m)?;
        }
        if self.flags != 0 {
            write!(f, "_f{}", self.flags)?;
        }
        f.write_str(if self.scores == Scores::General { "_general" } else { "" })
    }
}
