//! What is to be computed, whichever kernel computes it.

use super::{BlockMask, Descales, Divisor, KeyLists, MAX_ROWS, View};

/// The inputs of attention, and what decides each score.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[cfg_attr(feature = "bytemuck", derive(bytemuck::NoUninit))]
#[repr(C)]
pub struct Problem {
    /// The queries. Addresses and strides of Q, K and V are multiples of 16 bytes.
    pub q: View,
    /// The keys.
    pub k: View,
    /// The values.
    pub v: View,
    /// Where each sequence's queries are.
    pub queries: Sequences,
    /// Where each sequence's keys and values are.
    pub keys: Sequences,
    /// How keys are spread over pages.
    pub pages: Pages,
    /// What only a kernel with [`Scores::General`](crate::variants::Scores) applies.
    pub modifiers: Modifiers,
    /// One `f32` logit for each query head, or 0.
    pub sinks: u64,
    /// Which keys a query sees.
    pub window: Window,
    /// Query heads for each KV head.
    pub head_ratio: Divisor,
    /// The number of sequences.
    pub batch: u32,
    /// The number of query heads.
    pub heads: u32,
    /// The length of a query or key.
    pub dim_qk: u32,
    /// The length of a value.
    pub dim_v: u32,
    /// What each product of a query and a key is multiplied by.
    pub scale: f32,
    /// Fills the struct to a multiple of 16 bytes.
    pub unused: u32,
    /// What only a [listed](crate::variants::Variant::is_listed) kernel applies.
    pub block_mask: BlockMask,
    /// The scales of e4m3 inputs.
    pub descales: Descales,
    /// Queries whose products with the values are added to those of `q` with the keys, or address 0.
    pub qv: View,
    /// The keys that each query sees, if they are listed.
    pub key_lists: KeyLists,
}

/// Where each sequence lies in a tensor. The arrays hold `i32`, and kernels clamp what they read.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[cfg_attr(feature = "bytemuck", derive(bytemuck::NoUninit))]
#[repr(C)]
pub struct Sequences {
    /// `batch + 1` row numbers: the sequences are packed end to end in batch entry 0.
    pub starts: u64,
    /// For each sequence, how many of its rows are in use, left padding included.
    pub used: u64,
    /// For each sequence, how many of its first rows to skip. Never given with pages.
    pub left_padding: u64,
    /// For each sequence, the batch entry (or row of the page table) that holds it.
    pub entry_of: u64,
    /// `batch + 1` numbers of the appended rows, if those are packed.
    pub appended_starts: u64,
    /// The tensor's batch entries, or the page table's rows; 1 when packed.
    pub entries: u32,
    /// The rows of one batch entry, or of all the pages in one row of the page table.
    pub rows: u32,
    /// Rows that count on top of `used`, since this call appended them: those of each sequence,
    /// or if they are packed, those of all.
    pub appended: u32,
    /// Lengths are cut to this, which keeps masks and biases in bounds. At most `rows`.
    pub longest: u32,
}

impl Sequences {
    /// Whether finding a sequence reads device memory.
    pub fn is_on_device(&self) -> bool {
        self.starts | self.used | self.left_padding | self.entry_of != 0
    }

    /// Whether some of the tensor's rows may belong to no sequence.
    pub fn may_leave_rows_out(&self) -> bool {
        self.is_on_device() || self.longest < self.rows
    }

    /// The row of the [partial results](super::Forward::partial) for a `row` of batch entry `entry`,
    /// where all rows have the same splits.
    pub fn partial_row(&self, split: u32, entry: u32, row: u32) -> u32 {
        (split * self.entries + entry) * self.rows + row
    }

    /// The tiles of `tile_rows` that one batch entry is given.
    ///
    /// Packed sequence `s` owns those from `start / tile_rows + s` on. That is enough for each, with
    /// at most one to spare, and needs no running total of tiles.
    pub fn tiles_per_entry(&self, batch: u32, tile_rows: u32) -> u32 {
        if self.starts == 0 { self.rows.div_ceil(tile_rows) } else { self.rows / tile_rows + batch }
    }
}

/// The page table of a paged cache, in which the batch index of K and V is a page number.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[cfg_attr(feature = "bytemuck", derive(bytemuck::NoUninit))]
#[repr(C)]
pub struct Pages {
    /// Rows of `i32` page numbers, or 0 where K and V are not paged.
    pub table: u64,
    /// From one row of the table to the next.
    pub table_stride: u64,
    /// The rows of a page.
    pub rows: Divisor,
    /// The number of pages; page numbers are clamped below it.
    pub count: u32,
    /// The rows that one copy moves: a key block, or half of one in a cluster. With pages, the
    /// greatest common divisor of that and a page's rows, or 1 if they are [gathered](Self::are_gathered).
    pub chunk_rows: Divisor,
    /// Fills the struct to a multiple of 8 bytes.
    pub unused: u32,
}

impl Pages {
    /// TMA copies pages whose rows are a multiple of this.
    pub const TMA_ROWS: u32 = 16;

    /// Whether a `hopper` kernel loads them row by row.
    pub fn are_gathered(&self) -> bool {
        self.chunk_rows.get() == 1
    }
}

/// The query at position `p` sees the keys from `p - left` to `p + right` that are in its chunk.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[cfg_attr(feature = "bytemuck", derive(bytemuck::NoUninit))]
#[repr(C)]
pub struct Window {
    /// At most [`Window::UNBOUNDED`].
    pub left: u32,
    /// At most [`Window::UNBOUNDED`]; 0 is causal.
    pub right: u32,
    /// 1 if query `i` has position `i + seq_k - seq_q`, and 0 if it has position `i`.
    pub bottom_right: u32,
    /// The positions of a chunk.
    pub chunk: Divisor,
    /// A chunk starts this far before position 0, and before any query.
    pub chunk_shift: u32,
}

impl Window {
    /// A reach that covers every key from every position.
    pub const UNBOUNDED: u32 = 2 * MAX_ROWS;

    /// Hides nothing: one chunk has all positions.
    pub const ALL: Self = Self {
        left: Self::UNBOUNDED,
        right: Self::UNBOUNDED,
        bottom_right: 1,
        chunk: Divisor::new(2 * Self::UNBOUNDED),
        chunk_shift: Self::UNBOUNDED,
    };

    /// Hides what is outside a query's chunk of `size`, from 1 to [`MAX_ROWS`]. That bounds the
    /// reach too, which is all that planning needs to know of chunks.
    pub fn of_chunks(size: u32) -> Self {
        let (chunk, chunk_shift) = (Divisor::new(size), MAX_ROWS.next_multiple_of(size));
        Self { left: size - 1, right: size - 1, chunk, chunk_shift, ..Self::ALL }
    }
}

/// What happens to a score after scaling, in the order of the fields.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[cfg_attr(feature = "bytemuck", derive(bytemuck::NoUninit))]
#[repr(C)]
pub struct Modifiers {
    /// The bound of `softcap * tanh(score / softcap)`, or 0 for none.
    pub softcap: f32,
    /// The type of the elements of `bias`.
    pub bias_type: BiasType,
    /// ALiBi's `f32` slopes, by sequence and head.
    pub slopes: View,
    /// Added to the scores.
    pub bias: ScoreView,
    /// Bytes; 0 hides a key.
    pub mask: ScoreView,
    /// Hides keys by the queries whose positions they have.
    pub tree: TreeMask,
    /// Which weights are dropped after the softmax.
    pub dropout: Dropout,
}

/// `size` by `size` bytes for each sequence. A 0 at `[i, j]` hides from query `i` the key at the
/// position of query `j`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[cfg_attr(feature = "bytemuck", derive(bytemuck::NoUninit))]
#[repr(C)]
pub struct TreeMask {
    /// Element `[0, 0]` of the first sequence.
    pub address: u64,
    /// From one sequence to the next.
    pub batch_stride: u64,
    /// From one `i` to the next.
    pub row_stride: u64,
    /// From one `j` to the next.
    pub key_stride: u64,
    /// 0 for no mask.
    pub size: u32,
    /// Fills the struct to a multiple of 8 bytes.
    pub unused: u32,
}

/// Drops each weight, or not, by a counter-based generator.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[cfg_attr(feature = "bytemuck", derive(bytemuck::NoUninit))]
#[repr(C)]
pub struct Dropout {
    /// The generator's key.
    pub seed: u64,
    /// Where its counter starts.
    pub offset: u64,
    /// Two `u64` that are added to `seed` and `offset`, or 0.
    pub state: u64,
    /// The probability of being dropped, times 2³²; 0 for no dropout.
    pub threshold: u32,
    /// What the weights that stay are multiplied by.
    pub keep_scale: f32,
}

/// The element type of a bias.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[cfg_attr(feature = "bytemuck", derive(bytemuck::NoUninit))]
#[repr(u32)]
pub enum BiasType {
    /// The type of Q.
    #[default]
    Element,
    /// `f32`.
    F32,
}

/// One element for each score, aligned only to its own size. Queries and keys count from the start
/// of their sequence, and a stride of 0 broadcasts.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[cfg_attr(feature = "bytemuck", derive(bytemuck::NoUninit))]
#[repr(C)]
pub struct ScoreView {
    /// The element for key 0, by sequence, query and head.
    pub rows: View,
    /// From one key to the next.
    pub key_stride: u64,
}
