//! The configuration of the `ampere` forward kernel.

use core::fmt;

use super::{Resources, Scores, shared_tile_bytes};

configuration! {
    /// The tile shape and pipeline of an `ampere` forward kernel.
    pub struct Ampere {
        /// The longest query and key; a multiple of 16.
        pub dim_qk: u32,
        /// The longest value; a multiple of 32.
        pub dim_v: u32,
        /// Query rows in a tile; a multiple of the [row group](super::ROW_GROUP).
        pub block_m: u32,
        /// Keys in a block; a multiple of 16.
        pub block_n: u32,
        /// The warps that share a tile's rows, in multiples of 16.
        pub warps: u32,
        /// Buffers for K, and as many for V: 1 or 2.
        pub stages: u32,
        /// How many blocks must find registers on one SM.
        pub blocks_per_sm: u32,
        /// Whether Q moves to registers, instead of being read again for each block of keys.
        pub q_in_registers: bool,
        /// Whether a warp skips rescaling its output when none of its rows has a new maximum.
        pub lazy_rescale: bool,
        /// Whether the wait for V comes after the softmax, instead of before it.
        pub late: bool,
        /// The inner loop.
        pub scores: Scores,
    }
}

impl Ampere {
    /// The strips of 16 rows that each warp computes.
    pub const fn strips(&self) -> u32 {
        self.block_m / (16 * self.warps)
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
            threads: 32 * self.warps,
            shared_bytes: q + k + v,
            min_blocks_per_sm: self.blocks_per_sm,
            max_registers: None,
        }
    }
}

impl fmt::Display for Ampere {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { dim_qk, dim_v, block_m, block_n, warps, stages, blocks_per_sm, .. } = self;
        write!(f, "d{dim_qk}")?;
        if dim_v != dim_qk {
            write!(f, "v{dim_v}")?;
        }
        write!(f, "_{block_m}x{block_n}_w{warps}_s{stages}_b{blocks_per_sm}")?;
        let suffixes = [
            (self.q_in_registers, "_qreg"),
            (self.lazy_rescale, "_lazy"),
            (self.late, "_late"),
            (self.scores == Scores::General, "_general"),
        ];
        suffixes.iter().filter(|(on, _)| *on).try_for_each(|(_, suffix)| f.write_str(suffix))
    }
}
