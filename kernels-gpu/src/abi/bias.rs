//! The parameters of the kernels for the gradient of a bias. Four numbers are always a sequence, a
//! head, a query and a key, also those of a [`Sweep`].

use super::{BiasType, Problem, ScoreView, Strips, Sweep, View};

/// The gradient of each score, summed over the axes along which the bias is broadcast.
///
/// Scores are cut into tiles of one sequence and head. Along each axis there are `n` CTAs, and
/// CTA `i` takes the tiles `i`, `i + n` and so on. Where the bias varies, that is one tile.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[cfg_attr(feature = "bytemuck", derive(bytemuck::NoUninit))]
#[repr(C)]
pub struct BiasGradient {
    /// As in [`Backward`](super::Backward).
    pub problem: Problem,
    /// Likewise.
    pub dout: View,
    /// Likewise; only the statistics are read, which must be those of general scores.
    pub strips: Strips,
    /// The gradient, or the parts that a [`BiasSum`] adds up. Where the bias is broadcast, each
    /// CTA has an index of its own here, and along the queries each of its warps.
    pub results: ScoreBuffer,
    /// The CTAs along each axis.
    pub grid: Sweep,
    /// The shape of the bias.
    pub shape: [u32; 4],
    /// The CTAs along the first axis, which the grid leaves unsaid.
    pub sequence_ctas: u32,
    /// 1 if the rows of the results are contiguous, aligned to 16 bytes, and a multiple of 8 long.
    pub has_aligned_rows: u32,
}

impl BiasGradient {
    /// The warps of a CTA, each of which has one strip of a tile's queries.
    pub const WARPS: u32 = 4;
    /// The queries of a tile, and its keys.
    pub const TILE: u32 = Self::WARPS * Strips::ROWS;
    /// The CTAs that share an SM, if its shared memory allows.
    pub const CTAS_PER_SM: u32 = 2;
    /// Two stages, each with a panel of Q, K, dO and V.
    pub const SHARED_BYTES: u32 = 2 * 4 * Self::TILE * super::PANEL_COLUMNS * 2;
}

/// Adds up the parts of a [`BiasGradient`], in a fixed order.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[cfg_attr(feature = "bytemuck", derive(bytemuck::NoUninit))]
#[repr(C)]
pub struct BiasSum {
    /// The parts, in `f32`.
    pub from: ScoreView,
    /// The gradient.
    pub to: ScoreBuffer,
    /// Its elements.
    pub elements: Sweep,
    /// The parts of one element. Their indices are added to its own.
    pub parts: Sweep,
}

/// A tensor to write, which is indexed as a bias is.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[cfg_attr(feature = "bytemuck", derive(bytemuck::NoUninit))]
#[repr(C)]
pub struct ScoreBuffer {
    /// Where its elements are.
    pub view: ScoreView,
    /// Their type.
    pub element: BiasType,
    /// Fills the struct to a multiple of 8 bytes.
    pub unused: u32,
}

impl ScoreView {
    /// The address of one element.
    pub const fn at(&self, [sequence, head, query, key]: [u32; 4]) -> u64 {
        self.rows.at(sequence, query, head) + key as u64 * self.key_stride
    }
}
