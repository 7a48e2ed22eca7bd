//! The configuration of the `lean` forward kernel.

use core::fmt;

use super::budget::Registers;
use super::{Resources, Scores, shared_tile_bytes, write_flags};

configuration! {
    /// The shape of a `lean` forward kernel.
    pub struct Lean {
        /// The longest query, key and value: 64 or 128.
        pub dim: u32,
        /// Keys in a block; a multiple of 16.
        pub block_n: u32,
        /// The warps of a thread block, which take blocks of keys in turn: 2, 4 or 8.
        pub warps: u32,
        /// How many thread blocks must find registers on one SM.
        pub blocks_per_sm: u32,
        /// The thread blocks that share a tile's keys: 1, 2, 4 or 8.
        pub cluster_blocks: u32,
        /// Plain or general.
        pub scores: Scores,
    }
}

impl Lean {
    /// Query rows in a tile.
    pub const BLOCK_M: u32 = 16;

    /// The keys that a thread block works on at once.
    pub const fn keys_per_round(&self) -> u32 {
        self.warps * self.block_n
    }

    /// The rows that may be live. With more, an SM would hold only two blocks of a cluster at dim 128.
    pub const fn most_heads(&self) -> u32 {
        if self.dim > 64 && self.cluster_blocks > 1 { 8 } else { Self::BLOCK_M }
    }

    /// The size of their results in `f32`. Each row has room for its total too.
    pub const fn sheet_bytes(&self) -> u32 {
        self.most_heads() * 4 * (self.dim + 8)
    }

    /// What each warp has for a block of K and one of V, and in the end for its results.
    pub const fn warp_bytes(&self) -> u32 {
        let (blocks, sheet) = (2 * shared_tile_bytes(self.block_n, self.dim), self.sheet_bytes());
        if blocks > sheet { blocks } else { sheet.next_multiple_of(1024) }
    }

    /// The shared memory for Q, for all warps, and for what the rest of the cluster sends.
    pub const fn tile_bytes(&self) -> [u32; 3] {
        let inbox = if self.cluster_blocks > 1 { self.sheet_bytes() + 16 } else { 0 };
        [shared_tile_bytes(Self::BLOCK_M, self.dim), self.warps * self.warp_bytes(), inbox]
    }

    pub(super) fn budget(&self) -> Result<Registers, &'static str> {
        if !matches!(self.dim, 64 | 128) || !matches!(self.block_n, 16 | 32 | 48 | 64) {
            Err("dim must be 64 or 128, and block_n a multiple of 16, up to 64")
        } else if !matches!(self.warps, 2 | 4 | 8) || !matches!(self.cluster_blocks, 1 | 2 | 4 | 8)
        {
            Err("warps must be 2, 4 or 8, and cluster_blocks 1, 2, 4 or 8")
        } else if !matches!(self.scores, Scores::Plain | Scores::General) {
            Err("scores must be plain or general")
        } else {
            Ok(Registers { for_tiles: (self.block_n + self.dim) / 2, per_thread: None })
        }
    }

    /// What a block needs.
    pub const fn resources(&self) -> Resources {
        let [q, warps, inbox] = self.tile_bytes();
        Resources {
            threads: 32 * self.warps,
            shared_bytes: q + warps + inbox,
            min_blocks_per_sm: self.blocks_per_sm,
            max_registers: None,
            cluster_blocks: self.cluster_blocks,
        }
    }
}

impl fmt::Display for Lean {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { dim, block_n, warps, blocks_per_sm, cluster_blocks, scores } = self;
        write!(f, "d{dim}_{}x{block_n}_w{warps}_b{blocks_per_sm}", Self::BLOCK_M)?;
        if *cluster_blocks > 1 {
            write!(f, "_c{cluster_blocks}")?;
        }
        write_flags(f, &[scores.flag()])
    }
}
