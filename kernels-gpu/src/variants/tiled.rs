//! The configuration of the `tiled` forward kernel, and its optimisation ladder.

use core::fmt;

use super::budget::Registers;
use super::{Element, Kernel, Resources, Target, Variant};

configuration! {
    /// Everything that can be varied in a `tiled` kernel.
    pub struct Tiled {
        /// The longest query, key and value: 64 or 128.
        pub dim: u32,
        /// Query rows in a tile.
        pub block_m: u32,
        /// Keys in a block.
        pub block_n: u32,
        /// Warps in a thread block. Each takes 16 or 32 rows, or some columns of 16 rows.
        pub num_warps: u32,
        /// Elements that one load from global memory moves: 1, 2, 4 or 8.
        pub vec_width: u32,
        /// Buffers for K, and as many for V. With more than one, `cp.async` fills them ahead.
        pub smem_stage: u32,
        /// Whether the tensor cores do the products, rather than one multiply-add at a time.
        pub use_wmma: bool,
        /// Who goes through a row of scores.
        pub reduce: Reduce,
        /// Whether scores are rounded to f16, which lets the weights take their place.
        pub half_scores: bool,
        /// How a tile's rows lie in shared memory.
        pub layout: Layout,
        /// Where a row's running maximum and sum are kept.
        pub row_state: RowState,
        /// Steps in the body of each inner loop; a power of two.
        pub unroll: u32,
        /// Whether loads go through the read-only cache.
        pub read_only: bool,
        /// The launch bound: how many blocks the registers of one SM must suffice for.
        pub min_blocks_per_sm: u32,
        /// A cap on the registers of a thread.
        pub max_registers: Option<u32>,
    }

    /// Who goes through a row of scores.
    pub enum Reduce {
        /// One lane, while the warp's spare lanes idle.
        Serial,
        /// All 32 lanes share the warp's rows, and join their results by shuffles.
        Warp,
    }

    /// How a tile's rows lie in shared memory.
    pub enum Layout {
        /// End to end, which puts all of a column in one bank.
        Dense,
        /// 16 bytes apart.
        Padded,
        /// End to end, with 16-byte piece `i` of row `r` at place `i ^ (r % 8)`.
        Swizzled,
    }

    /// Where a row's running maximum and sum are kept.
    pub enum RowState {
        /// In the lanes that go through the row. Other warps cannot see it there.
        Registers,
        /// In shared memory.
        Shared,
    }
}

impl Layout {
    /// From one row to the next, for rows of `bytes`.
    pub const fn row_stride(self, bytes: u32) -> u32 {
        if matches!(self, Self::Padded) { bytes + 16 } else { bytes }
    }
}

impl Tiled {
    /// The shared memory of one row's state.
    pub const ROW_STATE_BYTES: u32 = 16;

    /// The rungs of the ladder, each one step from the last.
    pub const fn ladder(dim: u32) -> [(&'static str, Self); 6] {
        let scalar = Self {
            dim,
            block_m: 64,
            block_n: 64,
            num_warps: 4,
            vec_width: 1,
            smem_stage: 1,
            use_wmma: false,
            reduce: Reduce::Serial,
            half_scores: false,
            layout: Layout::Swizzled,
            row_state: RowState::Registers,
            unroll: 4,
            read_only: false,
            min_blocks_per_sm: 1,
            max_registers: None,
        };
        let vector = Self { vec_width: 8, ..scalar };
        let warp = Self { reduce: Reduce::Warp, ..vector };
        let tensor = Self { use_wmma: true, ..warp };
        let wide = Self { block_m: 128, num_warps: 8, half_scores: true, ..tensor };
        let pipelined = Self { smem_stage: 2, ..wide };
        [
            ("scalar", scalar),
            ("vector", vector),
            ("warp", warp),
            ("tensor", tensor),
            ("wide", wide),
            ("pipelined", pipelined),
        ]
    }

    /// The ladder's top rung at five tile shapes, each with 4 and 8 warps. The row state is in
    /// shared memory throughout, since warps with under 16 rows need it there.
    pub fn tile_sweep(dim: u32) -> impl Iterator<Item = Self> {
        let [.., (_, top)] = Self::ladder(dim);
        let top = Self { row_state: RowState::Shared, ..top };
        let shapes = [(64, 64), (128, 64), (64, 128), (128, 128), (32, 128)];
        shapes.into_iter().flat_map(move |(block_m, block_n)| {
            [4, 8].map(|num_warps| Self { block_m, block_n, num_warps, ..top })
        })
    }

    /// The kernel with this configuration.
    pub const fn variant(self) -> Variant {
        Variant { target: Target::Sm80, element: Element::F16, kernel: Kernel::Tiled(self) }
    }

    /// The rows that each warp takes through the softmax.
    pub const fn softmax_rows(&self) -> u32 {
        self.block_m / self.num_warps
    }

    /// The lanes that go through one row of scores.
    pub const fn lanes_per_row(&self) -> u32 {
        match self.reduce {
            Reduce::Serial => 1,
            Reduce::Warp => 32 / self.softmax_rows(),
        }
    }

    /// The rows of a product that one warp computes.
    pub const fn patch_rows(&self) -> u32 {
        self.softmax_rows().next_multiple_of(16)
    }

    /// The warps that share out the columns of the same rows of a product.
    pub const fn warps_across(&self) -> u32 {
        self.patch_rows() / self.softmax_rows()
    }

    /// The registers of one thread that hold scores and output.
    pub const fn accumulator_registers(&self) -> u32 {
        self.block_m * (self.block_n + self.dim) / (32 * self.num_warps)
    }

    /// The shared memory of Q, of all K stages, of all V stages, of the scores S, of the weights P
    /// where they need their own, and of the row state.
    pub const fn tile_bytes(&self) -> [u32; 6] {
        let &Self { dim, block_m, block_n, layout, .. } = self;
        let queries = block_m * layout.row_stride(2 * dim);
        let keys = block_n * layout.row_stride(2 * dim) * self.smem_stage;
        let halves = block_m * layout.row_stride(2 * block_n);
        let floats = block_m * layout.row_stride(4 * block_n);
        let (scores, weights) = if self.half_scores { (halves, 0) } else { (floats, halves) };
        let state = match self.row_state {
            RowState::Registers => 0,
            RowState::Shared => block_m * Self::ROW_STATE_BYTES,
        };
        [queries, keys, keys, scores, weights, state]
    }

    /// What a block needs.
    pub const fn resources(&self) -> Resources {
        let [q, k, v, s, p, state] = self.tile_bytes();
        Resources {
            threads: 32 * self.num_warps,
            shared_bytes: q + k + v + s + p + state,
            min_blocks_per_sm: self.min_blocks_per_sm,
            max_registers: self.max_registers,
            cluster_blocks: 1,
        }
    }

    /// The first rule of the kernel that this configuration breaks.
    pub const fn broken_rule(&self) -> Option<&'static str> {
        let &Self { dim, block_m, block_n, num_warps, vec_width, smem_stage, .. } = self;
        Some(if !matches!(dim, 64 | 128) {
            "dim must be 64 or 128"
        } else if !matches!(block_m, 16..=256) || block_m % 16 != 0 {
            "block_m must be a multiple of 16, up to 256"
        } else if !matches!(block_n, 64 | 128 | 192 | 256) {
            "block_n must be a multiple of 64, up to 256"
        } else if !block_m.is_multiple_of(num_warps)
            || !matches!(self.softmax_rows(), 4 | 8 | 16 | 32)
        {
            "block_m must be 4, 8, 16 or 32 times num_warps"
        } else if !matches!(vec_width, 1 | 2 | 4 | 8) {
            "vec_width must be 1, 2, 4 or 8"
        } else if !matches!(smem_stage, 1..=4) {
            "smem_stage must be from 1 to 4"
        } else if smem_stage > 1 && vec_width == 1 {
            "cp.async moves at least 4 bytes, so smem_stage above 1 needs vec_width above 1"
        } else if smem_stage > 1 && self.read_only {
            "cp.async has no read-only form, so smem_stage above 1 rules out read_only"
        } else if self.warps_across() > 1 && matches!(self.row_state, RowState::Registers) {
            "with under 16 rows a warp, warps share rows, so row_state must be shared"
        } else if !self.unroll.is_power_of_two() {
            "unroll must be a power of two"
        } else {
            return None;
        })
    }

    pub(super) fn budget(&self, element: Element) -> Result<Registers, &'static str> {
        let of_element = (element != Element::F16).then_some("the element must be f16");
        of_element.or(self.broken_rule()).map_or(Ok(()), Err)?;
        Ok(Registers { for_tiles: self.accumulator_registers(), per_thread: None })
    }
}

impl fmt::Display for Tiled {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let &Self { dim, block_m, block_n, num_warps, vec_width, smem_stage, unroll, .. } = self;
        if let Some((rung, _)) = Self::ladder(dim).iter().find(|(_, preset)| preset == self) {
            return write!(f, "d{dim}_{rung}");
        }
        write!(f, "d{dim}_{block_m}x{block_n}_w{num_warps}_v{vec_width}_s{smem_stage}_u{unroll}")?;
        let suffixes = [
            (self.use_wmma, "_mma"),
            (self.reduce == Reduce::Serial, "_serial"),
            (self.half_scores, "_half"),
            (self.layout == Layout::Dense, "_dense"),
            (self.layout == Layout::Padded, "_padded"),
            (self.row_state == RowState::Shared, "_shared"),
            (self.read_only, "_nc"),
        ];
        suffixes.iter().filter(|(on, _)| *on).try_for_each(|(_, suffix)| f.write_str(suffix))?;
        if self.min_blocks_per_sm != 1 {
            write!(f, "_b{}", self.min_blocks_per_sm)?;
        }
        self.max_registers.map_or(Ok(()), |cap| write!(f, "_r{cap}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_wide_rung_fills_exactly_the_shared_memory_that_needs_no_opt_in() {
        let [.., (_, wide), _] = Tiled::ladder(64);
        assert_eq!(wide.tile_bytes(), [16_384, 8192, 8192, 16_384, 0, 0]);
        assert_eq!(wide.resources().shared_bytes, 49_152);
    }

    #[test]
    fn impossible_configurations_name_their_rule() {
        let [.., (_, top)] = Tiled::ladder(64);
        assert_eq!(top.broken_rule(), None);
        for (config, rule) in [
            (Tiled { num_warps: 0, ..top }, "times num_warps"),
            (Tiled { num_warps: 2, ..top }, "times num_warps"),
            (Tiled { num_warps: 16, ..top }, "row_state must be shared"),
            (Tiled { vec_width: 1, ..top }, "at least 4 bytes"),
            (Tiled { block_n: u32::MAX, ..top }, "block_n"),
        ] {
            assert!(config.broken_rule().unwrap().contains(rule), "{config:?}");
        }
    }
}
