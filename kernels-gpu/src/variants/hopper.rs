//! The configuration of the `hopper` forward kernel.

use core::fmt;

use super::budget::{Registers, broken_tile_rule};
use super::{ROW_GROUP, Resources, Scores, Target, shared_tile_bytes, write_dims, write_flags};
use crate::abi::PANEL_ROW_BYTES;

configuration! {
    /// The tile shape and pipeline of a `hopper` forward kernel.
    pub struct Hopper {
        /// The longest query and key; a multiple of 16.
        pub dim_qk: u32,
        /// The longest value; a multiple of 32.
        pub dim_v: u32,
        /// Query rows in a thread block: one row group for each consumer warpgroup.
        pub block_m: u32,
        /// Keys in a block; a multiple of 16.
        pub block_n: u32,
        /// Buffers for K, and as many for V.
        pub stages: u32,
        /// The warpgroups that a tile's blocks of keys are dealt out to, to finish it sooner: 1,
        /// or 2 where the tile is one row group and `stages` is even.
        pub key_groups: u32,
        /// The thread blocks that share a tile, and each load of its K and V: 1, or 2 where there
        /// is one key group.
        pub cluster_blocks: u32,
        /// The keys of a block that are weighed before the wait for the block before it to be
        /// multiplied by V; a multiple of 8. Every four of them cost two registers.
        pub early_keys: u32,
        /// Whether Q moves to registers, so that each first product reads less shared memory.
        pub q_in_registers: bool,
        /// Unless 0, the cache is e4m3: K and V each arrive in this many buffers of their own, and
        /// one more warpgroup widens them into the `stages`.
        #[cfg_attr(feature = "serde", serde(default, skip_serializing_if = "super::is_default"))]
        pub fp8_stages: u32,
        /// The inner loop.
        pub scores: Scores,
        /// Whether it is [listed](super::Variant::is_listed).
        #[cfg_attr(feature = "serde", serde(default, skip_serializing_if = "crate::variants::is_default"))]
        pub listed: bool,
    }
}

impl Hopper {
    /// Shared memory set aside for barriers and the queue of work.
    pub const CONTROL_BYTES: u32 = 1024;

    /// Whether K and V are e4m3.
    pub const fn has_fp8_cache(&self) -> bool {
        self.fp8_stages != 0
    }

    /// The width of the panels that an e4m3 cache arrives in. TMA is slow to fill half of one with zeros.
    pub const fn narrow_panel_bytes(&self) -> u32 {
        let are_whole = (self.dim_qk | self.dim_v).is_multiple_of(PANEL_ROW_BYTES);
        if are_whole { PANEL_ROW_BYTES } else { PANEL_ROW_BYTES / 2 }
    }

    /// The row groups of a thread block.
    pub const fn row_groups(&self) -> u32 {
        self.block_m / ROW_GROUP
    }

    /// The query rows of a tile.
    pub const fn tile_rows(&self) -> u32 {
        self.block_m * self.cluster_blocks
    }

    /// The warpgroups that compute; one more loads.
    pub const fn consumers(&self) -> u32 {
        self.row_groups() * self.key_groups
    }

    /// The warpgroups in all.
    pub const fn warpgroups(&self) -> u32 {
        1 + self.consumers() + self.has_fp8_cache() as u32
    }

    /// The registers of a thread that loads or widens, and of one that computes.
    pub const fn registers(&self) -> [u32; 2] {
        match self.consumers() {
            ..=1 if self.has_fp8_cache() => [88, 248],
            2.. if self.has_fp8_cache() && self.block_n + self.dim_v < 256 => [64, 192],
            2.. if self.has_fp8_cache() => [32, 224],
            ..=1 => [248, 248],
            2 if self.key_groups == 2 && self.dim_v <= 64 => [88, 208],
            2 if self.has_registers_to_spare() => [88, 208],
            2 if self.scores.may_drop() && self.block_n + self.dim_v <= 192 => [40, 232],
            2 => [24, 240],
            3 => [32, 160],
            4.. => [32, 112],
        }
    }

    /// Whether its loaders have the registers to gather many rows at once.
    pub const fn has_roomy_loaders(&self) -> bool {
        self.registers()[0] >= 64
    }

    const fn has_registers_to_spare(&self) -> bool {
        matches!(self.scores, Scores::Plain) && !self.listed && self.block_n + self.dim_v <= 192
    }

    /// Whether its scheduler can find [runs](crate::abi::Runs), which takes as many registers.
    pub const fn takes_runs(&self) -> bool {
        self.has_roomy_loaders() && self.cluster_blocks == 1 && !self.listed
    }

    /// The rule that its warpgroups or its cluster break, if any.
    pub const fn broken_rule(&self) -> Option<&'static str> {
        if !matches!(self.row_groups().saturating_mul(self.key_groups), 1..=4) {
            Some("block_m / 64 * key_groups must be from 1 to 4")
        } else if !matches!((self.cluster_blocks, self.key_groups), (1, _) | (2, 1)) {
            Some("cluster_blocks must be 1, or 2 with one key group")
        } else if self.has_fp8_cache() && (self.consumers() > 2 || self.cluster_blocks != 1) {
            Some("with fp8_stages, at most two warpgroups compute, and there is no cluster")
        } else if self.has_fp8_cache() && self.key_groups != 1 && !self.q_in_registers {
            Some("with fp8_stages, key groups need q_in_registers")
        } else {
            None
        }
    }

    /// Whether a tile's first product can start before the tile before it has ended. General scores
    /// leave no registers for the state of two tiles, and key groups must first add up their results.
    pub const fn overlaps_tiles(&self) -> bool {
        !matches!(self.scores, Scores::General) && self.key_groups == 1
    }

    /// Whether a tile finds the addresses of its results before it starts, and the first tile of a dense
    /// batch is found by a short cut. That shortens a small problem's chain of steps, and takes a dozen registers.
    pub const fn plans_ahead(&self) -> bool {
        matches!((self.key_groups, self.scores), (2, Scores::Plain)) && !self.has_fp8_cache()
    }

    /// The tiles whose Q fits beside K and V: two if they can, so that the next is there in time.
    pub const fn q_stages(&self) -> u32 {
        if self.shared_bytes(2) <= Target::Sm90a.shared_bytes_limit() { 2 } else { 1 }
    }

    /// The shared memory of all the stages of Q, of K and of V, and of a key group's result.
    pub const fn tile_bytes(&self) -> [u32; 4] {
        self.tile_bytes_with(self.q_stages())
    }

    /// What a block needs.
    pub const fn resources(&self) -> Resources {
        Resources {
            threads: 128 * self.warpgroups(),
            shared_bytes: self.shared_bytes(self.q_stages()),
            min_blocks_per_sm: 1,
            max_registers: None,
            cluster_blocks: self.cluster_blocks,
        }
    }

    pub(super) fn budget(&self) -> Result<Registers, &'static str> {
        let &Self { dim_qk, dim_v, block_m, block_n, stages, .. } = self;
        let broken = broken_tile_rule(block_m, [block_n, dim_qk, dim_v], stages);
        broken.or(self.broken_rule()).map_or(Ok(()), Err)?;
        let for_tiles = (block_n + dim_v) / 2 + block_n / 4;
        Ok(Registers { for_tiles, per_thread: Some(self.registers()[1]) })
    }

    const fn tile_bytes_with(&self, q_stages: u32) -> [u32; 4] {
        [
            shared_tile_bytes(self.block_m, self.dim_qk) * q_stages,
            self.ring_bytes(self.dim_qk),
            self.ring_bytes(self.dim_v),
            ROW_GROUP * (self.dim_v + 8) * 4 * self.key_groups.saturating_sub(1),
        ]
    }

    const fn ring_bytes(&self, dim: u32) -> u32 {
        shared_tile_bytes(self.block_n, dim) * self.stages
            + self.block_n * dim.next_multiple_of(self.narrow_panel_bytes()) * self.fp8_stages
    }

    const fn shared_bytes(&self, q_stages: u32) -> u32 {
        let [q, k, v, result] = self.tile_bytes_with(q_stages);
        q + k + v + result + Self::CONTROL_BYTES
    }
}

impl fmt::Display for Hopper {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write_dims(f, self.dim_qk, self.dim_v)?;
        write!(f, "_{}x{}_s{}_e{}", self.block_m, self.block_n, self.stages, self.early_keys)?;
        if self.key_groups != 1 {
            write!(f, "_g{}", self.key_groups)?;
        }
        if self.has_fp8_cache() {
            write!(f, "_kv8s{}", self.fp8_stages)?;
        }
        if self.cluster_blocks != 1 {
            write!(f, "_c{}", self.cluster_blocks)?;
        }
        write_flags(
            f,
            &[(self.q_in_registers, "qreg"), self.scores.flag(), (self.listed, "listed")],
        )
    }
}
