//! The configuration of the backward kernels: the tile that all describe their work by, and in a
//! file for each family, what that family makes of it.

mod ampere;
mod hopper;
mod two_pass;
mod wide;

use core::fmt;

pub use ampere::AmpereTile;
pub use hopper::HopperTile;
pub use two_pass::TwoPassTile;
pub use wide::WideTile;

use super::{Scores, write_dims, write_flags};
use crate::abi::{PANEL_COLUMNS, Strips};

configuration! {
    /// The tile shape and pipeline of a backward kernel.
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
        /// Whether each warp keeps a copy of its keys and values in registers; not in `ampere`.
        pub keys_in_registers: bool,
        /// The inner loop.
        pub scores: Scores,
        /// Whether it is [listed](super::Variant::is_listed).
        #[cfg_attr(feature = "serde", serde(default, skip_serializing_if = "crate::variants::is_default"))]
        pub listed: bool,
    }
}

impl BackwardTile {
    /// The columns of dQ that a step computes: whole panels.
    pub const fn sum_columns(&self) -> u32 {
        self.dim_qk.next_multiple_of(PANEL_COLUMNS)
    }

    /// The parts of a block of queries.
    pub const fn parts(&self) -> u32 {
        self.block_m / self.part_m
    }

    /// How many warps share out the columns of each key's gradients, if each has `strips` of 16 keys.
    pub const fn warps_per_key(&self, strips: u32) -> u32 {
        16 * strips * self.warps / self.block_n
    }

    /// The panels of dQ that each warp computes, for 16 queries.
    pub const fn dq_panels(&self) -> u32 {
        self.sum_columns() / PANEL_COLUMNS * self.block_m / (16 * self.warps)
    }

    /// The shared memory of one key and its value, or of one query and its dO.
    pub const fn row_bytes(&self) -> u32 {
        2 * (self.sum_columns() + self.dim_v.next_multiple_of(PANEL_COLUMNS))
    }

    /// The shared memory of a block of keys and values.
    pub const fn key_block_bytes(&self) -> u32 {
        self.block_n * self.row_bytes()
    }

    /// The shared memory of one stage of Q, dO and their statistics.
    pub const fn query_part_bytes(&self) -> u32 {
        self.unpadded_part_bytes().next_multiple_of(1024)
    }

    const fn unpadded_part_bytes(&self) -> u32 {
        self.part_m * self.row_bytes() + self.part_m / Strips::ROWS * Strips::STATISTICS_BYTES
    }

    /// The shared memory of one block of dS.
    pub const fn ds_bytes(&self) -> u32 {
        2 * self.block_n * self.block_m.next_multiple_of(PANEL_COLUMNS)
    }
}

impl fmt::Display for BackwardTile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write_dims(f, self.dim_qk, self.dim_v)?;
        write!(f, "_{}x{}_s{}", self.block_m, self.block_n, self.stages)?;
        if self.part_m != self.block_m {
            write!(f, "_p{}", self.part_m)?;
        }
        if self.warps != 8 {
            write!(f, "_w{}", self.warps)?;
        }
        write_flags(
            f,
            &[(self.keys_in_registers, "kreg"), self.scores.flag(), (self.listed, "listed")],
        )
    }
}
