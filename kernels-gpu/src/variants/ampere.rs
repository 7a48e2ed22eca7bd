//! The configuration of the `ampere` forward kernel.

use core::fmt;

use super::budget::{Registers, broken_tile_rule};
use super::{ROW_GROUP, Resources, Scores, shared_tile_bytes, write_dims, write_flags};

configuration! {
    /// The tile shape of an `ampere` forward kernel.
    pub struct Ampere {
        /// The longest query and key; a multiple of 16.
        pub dim_qk: u32,
        /// The longest value; a multiple of 32.
        pub dim_v: u32,
        /// Query rows in a tile: 16, or a multiple of 64.
        pub block_m: u32,
        /// Keys in a block; a multiple of 16.
        pub block_n: u32,
        /// How many blocks must find registers on one SM. With 2 of four warps, a thread has 255; with 3, 168.
        pub blocks_per_sm: u32,
        /// Whether Q moves to registers. It is then not read again for each block of keys, and
        /// passes through V's buffer instead of having its own.
        pub q_in_registers: bool,
        /// Whether K and V are e4m3, and are widened where they arrive.
        #[cfg_attr(feature = "serde", serde(default, skip_serializing_if = "super::is_default"))]
        pub fp8_cache: bool,
        /// The inner loop.
        pub scores: Scores,
        /// Whether it is [listed](super::Variant::is_listed).
        #[cfg_attr(feature = "serde", serde(default, skip_serializing_if = "crate::variants::is_default"))]
        pub listed: bool,
    }
}

impl Ampere {
    /// The threads of a block: a warp for each strip of 16 rows, up to the SM's four schedulers.
    pub const fn threads(&self) -> u32 {
        2 * self.block_m / self.strips()
    }

    /// The strips that each warp computes.
    pub const fn strips(&self) -> u32 {
        if self.block_m < ROW_GROUP { 1 } else { self.block_m / ROW_GROUP }
    }

    /// Whether it is for heads above dim 256. No warp can hold such an output, so the host launches
    /// it for each half of V's columns.
    pub const fn is_wide(&self) -> bool {
        self.dim_qk > 256
    }

    /// The longest value, over all its launches.
    pub const fn widest_value(&self) -> u32 {
        if self.is_wide() { 2 * self.dim_v } else { self.dim_v }
    }

    /// The shared memory that Q, K and V each add.
    pub const fn tile_bytes(&self) -> [u32; 3] {
        let q = shared_tile_bytes(self.block_m, self.dim_qk);
        let k = shared_tile_bytes(self.block_n, self.dim_qk);
        let v = shared_tile_bytes(self.block_n, self.dim_v);
        [if self.q_in_registers { q.saturating_sub(v) } else { q }, k, v]
    }

    pub(super) fn budget(&self) -> Result<Registers, &'static str> {
        let &Self { dim_qk, dim_v, block_m, block_n, .. } = self;
        // Keys take no registers, so only shared memory limits their dim.
        let dim_qk = if dim_qk.is_multiple_of(16) { dim_qk.min(256) } else { dim_qk };
        let block_m = if block_m == 16 { ROW_GROUP } else { block_m };
        broken_tile_rule(block_m, [block_n, dim_qk, dim_v], 1).map_or(Ok(()), Err)?;
        Ok(Registers { for_tiles: self.strips() * (block_n + dim_v) / 2, per_thread: None })
    }

    /// What a block needs.
    pub const fn resources(&self) -> Resources {
        let [q, k, v] = self.tile_bytes();
        Resources {
            threads: self.threads(),
            shared_bytes: q + k + v,
            min_blocks_per_sm: self.blocks_per_sm,
            max_registers: None,
            cluster_blocks: 1,
        }
    }
}

impl fmt::Display for Ampere {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write_dims(f, self.dim_qk, self.dim_v)?;
        write!(f, "_{}x{}_b{}", self.block_m, self.block_n, self.blocks_per_sm)?;
        write_flags(
            f,
            &[
                (self.q_in_registers, "qreg"),
                (self.fp8_cache, "kv8"),
                self.scores.flag(),
                (self.listed, "listed"),
            ],
        )
    }
}
