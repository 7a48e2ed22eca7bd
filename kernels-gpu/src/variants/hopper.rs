//! The configuration of the `hopper` forward kernel.

use core::fmt;

use super::{ROW_GROUP, Resources, Scores, shared_tile_bytes, write_dims, write_flags};

configuration! {
    /// The tile shape and pipeline of a `hopper` forward kernel.
    pub struct Hopper {
        /// The longest query and key; a multiple of 16.
        pub dim_qk: u32,
        /// The longest value; a multiple of 16.
        pub dim_v: u32,
        /// Query rows in a tile: one row group for each consumer warpgroup.
        pub block_m: u32,
        /// Keys in a block; a multiple of 16.
        pub block_n: u32,
        /// Buffers for K, and as many for V.
        pub stages: u32,
        /// Whether Q moves to registers, which halves what each first product reads from shared
        /// memory and frees Q's buffer for the next tile.
        pub q_in_registers: bool,
        /// Whether the consumer warpgroups take turns on the tensor cores.
        pub take_turns: bool,
        /// The inner loop.
        pub scores: Scores,
    }
}

impl Hopper {
    /// Shared memory set aside for barriers and the queue of work.
    pub const CONTROL_BYTES: u32 = 1024;

    /// The warpgroups that compute; one more loads.
    pub const fn consumers(&self) -> u32 {
        self.block_m / ROW_GROUP
    }

    /// The shared memory of Q, of all K stages and of all V stages.
    pub const fn tile_bytes(&self) -> [u32; 3] {
        [
            shared_tile_bytes(self.block_m, self.dim_qk),
            shared_tile_bytes(self.block_n, self.dim_qk) * self.stages,
            shared_tile_bytes(self.block_n, self.dim_v) * self.stages,
        ]
    }

    /// What a block needs.
    pub const fn resources(&self) -> Resources {
        let [q, k, v] = self.tile_bytes();
        Resources {
            threads: 128 * (self.consumers() + 1),
            shared_bytes: q + k + v + Self::CONTROL_BYTES,
            min_blocks_per_sm: 1,
            max_registers: None,
        }
    }
}

impl fmt::Display for Hopper {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write_dims(f, self.dim_qk, self.dim_v)?;
        write!(f, "_{}x{}_s{}", self.block_m, self.block_n, self.stages)?;
        let flags = [
            (self.q_in_registers, "qreg"),
            (self.take_turns, "turns"),
            (self.scores == Scores::General, "general"),
        ];
        write_flags(f, &flags)
    }
}
