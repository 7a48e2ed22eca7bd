//! The configuration of the `hopper_fp8` forward kernel.

use core::fmt;

use super::budget::{Registers, broken_tile_rule};
use super::{Hopper, ROW_GROUP, Resources, Target, table, write_dims, write_flags};
use crate::abi::PANEL_ROW_BYTES;

configuration! {
    /// The tile shape and pipeline of a forward kernel for e4m3 Q, K and V.
    pub struct HopperFp8 {
        /// The longest query and key; a multiple of 32.
        pub dim_qk: u32,
        /// The longest value; a multiple of 64.
        pub dim_v: u32,
        /// Query rows in a thread block: one row group for each consumer warpgroup.
        pub block_m: u32,
        /// Keys in a block; a multiple of 32, up to 128. The tensor cores add up no more than these.
        pub block_n: u32,
        /// Buffers for K, and as many for V.
        pub stages: u32,
        /// Buffers for the transposes of V.
        pub transposed_stages: u32,
        /// The columns of V in one product: a multiple of 64 that divides `dim_v`.
        pub part_v: u32,
        /// Whether the next block's scores are computed behind a block's exponentials, which takes
        /// registers for both.
        pub looks_ahead: bool,
        /// The keys of a block that are weighed before that look ahead; a multiple of 16. Their
        /// exponentials hide the multiply-adds of the output and the scores.
        pub early_keys: u32,
        /// The step at which the warpgroups take turns, if any. It keeps them out of phase.
        pub turns_at: Option<Fp8Step>,
    }

    /// A step in the loop of a [`HopperFp8`] kernel.
    pub enum Fp8Step {
        /// `Q Kᵀ`.
        Products,
        /// The exponentials.
        Weights,
    }
}

impl HopperFp8 {
    /// The `hopper` kernel whose loaders it uses.
    pub const fn loaders(&self) -> Hopper {
        let &Self { dim_qk, dim_v, block_m, block_n, stages, .. } = self;
        Hopper { dim_v, stages, ..table::hopper(dim_qk, block_m, block_n, 0) }
    }

    /// The warpgroups that compute; one more loads, and another transposes V.
    pub const fn consumers(&self) -> u32 {
        self.block_m / ROW_GROUP
    }

    /// The products that multiply a block's weights by V.
    pub const fn parts(&self) -> u32 {
        self.dim_v / self.part_v
    }

    /// The registers of a thread that loads or transposes, and of one that computes.
    pub const fn registers(&self) -> [u32; 2] {
        match self.consumers() {
            ..=1 => [64, 248],
            2 => [24, 232],
            3 => [24, 144],
            4.. => [32, 104],
        }
    }

    /// The rule that it breaks, if any.
    pub const fn broken_rule(&self) -> Option<&'static str> {
        let &Self { dim_qk, dim_v, block_n, part_v, early_keys, .. } = self;
        if dim_qk % 32 != 0 || block_n % 32 != 0 || dim_v % 64 != 0 {
            Some("dim_qk and block_n must be multiples of 32, and dim_v of 64")
        } else if block_n > 128 {
            Some("block_n must be at most 128, or the tensor cores lose too much of a sum")
        } else if !dim_v.is_multiple_of(part_v) || part_v % 64 != 0 {
            Some("part_v must be a multiple of 64 that divides dim_v")
        } else if self.looks_ahead && (part_v < dim_v || self.turns_at.is_some()) {
            Some("a kernel that looks ahead multiplies by all of V at once, and takes no turns")
        } else if early_keys % 16 != 0 || early_keys > block_n * self.looks_ahead as u32 {
            Some("early_keys must be a multiple of 16 up to block_n, and 0 without looks_ahead")
        } else if !matches!(self.transposed_stages, 2..=8) {
            Some("transposed_stages must be from 2 to 8")
        } else {
            self.loaders().broken_rule()
        }
    }

    /// The tiles whose Q fits beside K and V: two if they can, so that the next is there in time.
    pub const fn q_stages(&self) -> u32 {
        if self.shared_bytes(2) <= Target::Sm90a.shared_bytes_limit() { 2 } else { 1 }
    }

    /// The shared memory of all the stages of Q, of K, of V and of its transpose.
    pub const fn tile_bytes(&self) -> [u32; 4] {
        self.tile_bytes_with(self.q_stages())
    }

    /// What a block needs.
    pub const fn resources(&self) -> Resources {
        Resources {
            threads: 128 * (self.consumers() + 2),
            shared_bytes: self.shared_bytes(self.q_stages()),
            ..self.loaders().resources()
        }
    }

    pub(super) fn budget(&self) -> Result<Registers, &'static str> {
        let &Self { dim_qk, dim_v, block_m, block_n, stages, part_v, .. } = self;
        let broken = broken_tile_rule(block_m, [block_n, dim_qk, dim_v], stages);
        broken.or_else(|| self.broken_rule()).map_or(Ok(()), Err)?;
        let sums = part_v * self.parts().min(2);
        let beside_output = match self.looks_ahead {
            true => block_n + block_n.max(sums),
            false => block_n.max(sums),
        };
        let for_tiles = (dim_v + beside_output) / 2 + block_n / 8;
        Ok(Registers { for_tiles, per_thread: Some(self.registers()[1]) })
    }

    const fn tile_bytes_with(&self, q_stages: u32) -> [u32; 4] {
        const fn bytes(rows: u32, columns: u32) -> u32 {
            rows * columns.next_multiple_of(PANEL_ROW_BYTES)
        }
        [
            bytes(self.block_m, self.dim_qk) * q_stages,
            bytes(self.block_n, self.dim_qk) * self.stages,
            bytes(self.block_n, self.dim_v) * self.stages,
            bytes(self.dim_v, self.block_n) * self.transposed_stages,
        ]
    }

    const fn shared_bytes(&self, q_stages: u32) -> u32 {
        let [q, k, v, transposed] = self.tile_bytes_with(q_stages);
        q + k + v + transposed + Hopper::CONTROL_BYTES
    }
}

impl fmt::Display for HopperFp8 {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write_dims(f, self.dim_qk, self.dim_v)?;
        let Self { block_m, block_n, stages, transposed_stages, .. } = self;
        write!(f, "_{block_m}x{block_n}_s{stages}_t{transposed_stages}")?;
        if self.part_v != self.dim_v {
            write!(f, "_p{}", self.part_v)?;
        }
        if self.early_keys != 0 {
            write!(f, "_e{}", self.early_keys)?;
        }
        let at = |step| self.turns_at == Some(step);
        let (at_products, at_weights) = (at(Fp8Step::Products), at(Fp8Step::Weights));
        write_flags(
            f,
            &[(self.looks_ahead, "ahead"), (at_products, "qkturns"), (at_weights, "turns")],
        )
    }
}
