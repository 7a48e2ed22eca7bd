//! The configuration of the `wide` forward kernel.

use core::fmt;

use super::budget::Registers;
use super::{
    Hopper, ROW_GROUP, Resources, Scores, Target, shared_tile_bytes, write_dims, write_flags,
};
use crate::abi::PANEL_COLUMNS;

configuration! {
    /// The head dims of a `wide` forward kernel. A thread block has 64 rows, and a block 64 keys.
    pub struct Wide {
        /// The longest query and key: `dim_v`, or 64 more.
        pub dim_qk: u32,
        /// The longest value; a multiple of 128.
        pub dim_v: u32,
        /// Whether each value is also the start of its key, and is loaded once for both.
        pub latent: bool,
        /// Whether K and V are e4m3, and are widened before they are multiplied.
        pub fp8_cache: bool,
        /// The thread blocks that share a tile, and each load of its K and V: 1 or 2.
        pub cluster_blocks: u32,
        /// The inner loop.
        pub scores: Scores,
    }
}

/// How many buffers each part of a block of keys has.
#[derive(Clone, Copy)]
pub struct WideStages {
    /// The halves of K, in turn.
    pub k: u32,
    /// Its columns that are in neither half.
    pub extra: u32,
    /// The first half of V, and the second.
    pub v: [u32; 2],
}

impl Wide {
    /// The keys of a block.
    pub const BLOCK_N: u32 = 64;
    /// Shared memory set aside for barriers and the queue of work.
    pub const CONTROL_BYTES: u32 = 1024;
    /// The weights of a block, and two numbers from each thread.
    pub const PARCEL_BYTES: u32 = shared_tile_bytes(ROW_GROUP, Self::BLOCK_N) + 128 * 8;
    /// The registers of a thread that loads.
    pub const LOADER_REGISTERS: u32 = 40;
    /// Those of one that computes weights.
    pub const SCORER_REGISTERS: u32 = 152;
    /// Those of one that holds output.
    pub const ADDER_REGISTERS: u32 = 160;

    /// The query rows of a tile.
    pub const fn tile_rows(&self) -> u32 {
        ROW_GROUP * self.cluster_blocks
    }

    /// Whether a key has a panel beyond the two halves.
    pub const fn has_extra(&self) -> bool {
        self.dim_qk > self.dim_v
    }

    /// The columns of a key that are no part of its value.
    pub const fn own_dim(&self) -> u32 {
        if self.latent { self.dim_qk - self.dim_v } else { self.dim_qk }
    }

    /// The columns of output that one instruction adds to. 256 would take more registers than each
    /// of 512 threads has at launch.
    pub const fn piece(&self) -> u32 {
        if self.dim_v == 512 { 128 } else { self.dim_v / 2 }
    }

    /// Whether the first half of Q moves to registers, which leaves room for one more half of K or V.
    /// General scores need those registers.
    pub const fn has_q_in_registers(&self) -> bool {
        matches!(self.scores, Scores::Plain)
    }

    /// The adders that hold a product back until the next block's scores are nearly in, so that it runs
    /// during their softmax. A latent kernel lacks the buffers to do that with both halves.
    pub const fn waiting_adders(&self) -> u32 {
        if self.latent { 1 } else { 2 }
    }

    /// The buffers for halves of Q.
    pub const fn q_stages(&self) -> u32 {
        2 - self.has_q_in_registers() as u32
    }

    /// The buffers for K and V as they are multiplied: as many as fit. First halves of V are held
    /// longer, and get any that is left over.
    pub const fn stages(&self) -> WideStages {
        let others = 3 * self.extra_bytes() + Self::PARCEL_BYTES + Self::CONTROL_BYTES;
        let halves = (Target::Sm90a.shared_bytes_limit() - others) / self.half_bytes();
        // The two halves of e4m3 take the room of one.
        let halves = halves - self.q_stages() - self.fp8_cache as u32;
        let extra = 2 * self.has_extra() as u32 - self.fp8_stages().extra;
        if self.latent {
            WideStages { k: 0, extra, v: [halves - halves / 2, halves / 2] }
        } else {
            WideStages { k: halves - halves / 4 * 2, extra, v: [halves / 4; 2] }
        }
    }

    /// The buffers that an e4m3 cache arrives in.
    pub const fn fp8_stages(&self) -> WideStages {
        let each = self.fp8_cache as u32;
        WideStages { k: 0, extra: each, v: [each; 2] }
    }

    /// The shared memory of all the stages of Q, of K, of V, and of the weights.
    pub const fn tile_bytes(&self) -> [u32; 4] {
        let (wide, narrow) = (self.stages(), self.fp8_stages());
        let (half, extra) = (self.half_bytes(), self.extra_bytes());
        [
            self.q_stages() * half + extra,
            wide.k * half + (wide.extra + narrow.extra) * extra,
            (wide.v[0] + wide.v[1]) * half + (narrow.v[0] + narrow.v[1]) * half / 2,
            Self::PARCEL_BYTES,
        ]
    }

    /// What a block needs.
    pub const fn resources(&self) -> Resources {
        let [q, k, v, weights] = self.tile_bytes();
        Resources {
            threads: 4 * 128,
            shared_bytes: q + k + v + weights + Self::CONTROL_BYTES,
            min_blocks_per_sm: 1,
            max_registers: None,
            cluster_blocks: self.cluster_blocks,
        }
    }

    /// The `hopper` kernel whose loaders would go through the same blocks of keys.
    pub const fn loads(&self) -> Hopper {
        Hopper {
            dim_qk: self.own_dim(),
            dim_v: self.dim_v,
            cluster_blocks: self.cluster_blocks,
            ..super::table::hopper(0, ROW_GROUP, Self::BLOCK_N, 0)
        }
    }

    /// The rule that it breaks, if any.
    pub const fn broken_rule(&self) -> Option<&'static str> {
        if !matches!(self.dim_v, 256 | 384 | 512) {
            Some("dim_v must be 256, 384 or 512")
        } else if self.dim_qk != self.dim_v && self.dim_qk != self.dim_v + PANEL_COLUMNS {
            Some("dim_qk must be dim_v, or 64 more")
        } else if self.fp8_cache
            && !(self.latent && self.dim_qk == 576 && self.has_q_in_registers())
        {
            Some("fp8_cache needs a latent kernel with a dim_qk of 576 and plain scores")
        } else if !matches!(self.cluster_blocks, 1 | 2) {
            Some("cluster_blocks must be 1 or 2")
        } else {
            None
        }
    }

    pub(super) fn budget(&self) -> Result<Registers, &'static str> {
        self.broken_rule().map_or(Ok(()), Err)?;
        let for_tiles = self.dim_v / 4;
        Ok(Registers { for_tiles, per_thread: Some(Self::ADDER_REGISTERS) })
    }

    const fn half_bytes(&self) -> u32 {
        shared_tile_bytes(Self::BLOCK_N, self.dim_v / 2)
    }

    const fn extra_bytes(&self) -> u32 {
        shared_tile_bytes(Self::BLOCK_N, self.dim_qk - self.dim_v)
    }
}

impl fmt::Display for Wide {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write_dims(f, self.dim_qk, self.dim_v)?;
        let is_cluster = self.cluster_blocks == 2;
        write_flags(
            f,
            &[
                (self.latent, "latent"),
                (self.fp8_cache, "kv8"),
                (is_cluster, "c2"),
                self.scores.flag(),
            ],
        )
    }
}
