//! A mask as lists of the tiles that it keeps, and the parameters of the kernel that makes them.

use super::{Divisor, ScoreView, Sweep};

/// Which tiles of the scores a mask keeps, and which scores of its *partial* tiles. The other kept
/// tiles are *full*. Kernels clamp all that they read of it.
///
/// Queries and keys count from the start of their sequence. What a tile says of those past the end
/// means nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[cfg_attr(feature = "bytemuck", derive(bytemuck::NoUninit))]
#[repr(C)]
pub struct BlockMask {
    /// For the forward pass: rows are queries, and columns are keys.
    pub by_queries: TileLists,
    /// For the backward pass: rows are keys, and columns are queries.
    pub by_keys: TileLists,
    /// A `u16` for each tile of each line of `by_queries`: one past the last kept tile before it, or
    /// 0 if there is none. With `deterministic`, that tile adds to dQ first.
    pub earlier: u64,
}

impl BlockMask {
    /// The queries of a tile, and its keys.
    pub const TILE: u32 = 128;
    /// The most queries, and the most keys.
    pub const MAX_ROWS: u32 = 1 << 22;
    /// In place of a slot, for a tile that keeps no score.
    pub const EMPTY: u32 = u32::MAX;
    /// In place of a slot, for a tile that keeps every score.
    pub const FULL: u32 = u32::MAX - 1;

    /// Whether the call has one.
    pub const fn is_given(&self) -> bool {
        self.by_queries.lines != 0
    }

    /// Whether heads differ in their lists.
    pub const fn varies_by_head(&self) -> bool {
        self.by_queries.head_lines != 0
    }
}

/// A [`BlockMask`] as one pass reads it. A *line* is the tiles that have the same rows, and a
/// *plane* is the lines of one head of one sequence.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[cfg_attr(feature = "bytemuck", derive(bytemuck::NoUninit))]
#[repr(C)]
pub struct TileLists {
    /// For each line, room for `width` pairs of `u32`: a kept tile's index in the line, and its
    /// slot or [`BlockMask::FULL`]. They rise by index.
    pub entries: u64,
    /// For each line, a `u32`: how many entries it has.
    pub counts: u64,
    /// For each plane, the `u32` indices of its lines, the longest first.
    pub order: u64,
    /// The first slot. A slot has a partial tile's bits: four `u32` for each row, one for each lane
    /// of a quad. Bit `i` of word `w` is column `i / 2 * 8 + 2 * w + i % 2`, as in a product's result.
    pub bits: u64,
    /// From one slot to the next.
    pub slot_bytes: u32,
    /// At least 1.
    pub slots: u32,
    /// The lines of a plane.
    pub lines: u32,
    /// The tiles of a line.
    pub width: u32,
    /// The lines from one sequence to the next; 0 broadcasts.
    pub batch_lines: u32,
    /// The lines from one head to the next; 0 broadcasts.
    pub head_lines: u32,
}

impl TileLists {
    /// The size of an entry.
    pub const ENTRY_BYTES: u32 = 8;
    /// The size of one row's bits.
    pub const ROW_BYTES: u32 = BlockMask::TILE / 8;
    /// The size of one tile's bits.
    pub const TILE_BYTES: u32 = BlockMask::TILE * Self::ROW_BYTES;
}

/// The parameters of the `block_mask` kernel, which runs once for each [`MaskPhase`].
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[cfg_attr(feature = "bytemuck", derive(bytemuck::NoUninit))]
#[repr(C)]
pub struct MaskBuild {
    /// What to write. Bits with address 0 are left out.
    pub mask: BlockMask,
    /// The bools to read: a dense mask, or one partial tile in each batch entry.
    pub source: ScoreView,
    /// Just past the source's last byte.
    pub source_end: u64,
    /// An `i32` for each tile of the mask: [`BlockMask::FULL`], the number of a tile of the source,
    /// or anything else for an empty one. With address 0, each tile is the source's at the same
    /// place; or full, if there is no source.
    pub tiles: ScoreView,
    /// A `u32` for each tile of the source: its slot, or whether it is empty or full.
    pub kinds: u64,
    /// A `u32` that counts the partial tiles, and so hands out slots. A tile that gets none is
    /// empty. With address 0, each tile of the source has the slot of its own number.
    pub found: u64,
    /// Numbers the source's tiles; its vectors go along the keys. An axis of size 1 broadcasts.
    pub source_tiles: Sweep,
    /// The source's queries and keys.
    pub source_lengths: [u32; 2],
    /// 1 if the source is not bools but rows of four `u32`, in which bit `i` of word `w` is key
    /// `32 * w + i`.
    pub has_bits: u32,
    /// The mask's planes in one sequence.
    pub heads: Divisor,
    /// All its planes.
    pub planes: u32,
    /// What this launch does.
    pub phase: MaskPhase,
}

impl MaskBuild {
    /// Holds a tile's bits, and then its slot.
    pub const SHARED_BYTES: u32 = TileLists::TILE_BYTES + 16;
}

/// The steps of making a [`BlockMask`], in order.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[cfg_attr(feature = "bytemuck", derive(bytemuck::NoUninit))]
#[repr(u32)]
pub enum MaskPhase {
    /// One thread zeroes [`MaskBuild::found`].
    #[default]
    Reset,
    /// A block for each tile of the source finds its kind, and writes its bits if it is partial.
    Pack,
    /// A warp for each line, of queries and then of keys, lists its tiles.
    List,
    /// A warp for each line finds its place in the order.
    Rank,
}
