//! Block masks: how one lies in its storage, and what one is made from.

use flashcore_kernels::abi::{BlockMask, Divisor, MaskBuild, Problem, ScoreView, TileLists, View};

use super::{ALIGNMENT, Argument, sweep};
use crate::error::require;
use crate::{DType, RawTensor, Result};

const TILE: u32 = BlockMask::TILE;
const MAX_TILES: u64 = 1 << 30;
/// A build has a warp for each line of either pass, and numbers its threads in 32 bits.
const MAX_LINES: usize = 1 << 26;
/// In a mask's own storage, a slot has the bits for both passes.
const SLOT_BYTES: u32 = 2 * TileLists::TILE_BYTES;

/// The arrays of a mask of a valid shape: a counter, the lists of each pass, and then the slots.
#[derive(Clone, Copy, Debug)]
pub(crate) struct MaskLayout {
    pub shape: [u32; 4],
    /// The shape in tiles. An empty mask has one.
    in_tiles: [u32; 4],
}

impl MaskLayout {
    pub fn new(name: &'static str, shape: [usize; 4]) -> Result<Self> {
        let ([batch, heads, queries, keys], most) = (shape, BlockMask::MAX_ROWS as usize);
        require!(
            queries.max(keys) <= most,
            Unsupported(name),
            "has shape {shape:?}; a block mask covers at most {most} queries and as many keys"
        );
        let [rows, columns] = [queries, keys].map(|length| length.div_ceil(TILE as usize));
        let in_tiles = [batch, heads, rows, columns].map(|size| size.max(1));
        require!(
            in_tiles.iter().fold(1, |tiles: u64, &size| tiles.saturating_mul(size as u64))
                <= MAX_TILES,
            Unsupported(name),
            "has shape {shape:?}, which makes over {MAX_TILES} tiles; cut the batch"
        );
        require!(
            in_tiles[0] * in_tiles[1] * (in_tiles[2] + in_tiles[3]) <= MAX_LINES,
            Unsupported(name),
            "has shape {shape:?}, which makes over {MAX_LINES} lists of tiles; cut the batch"
        );
        Ok(Self {
            shape: shape.map(|size| size as u32),
            in_tiles: in_tiles.map(|size| size as u32),
        })
    }

    pub fn tiles(&self) -> u64 {
        self.in_tiles.into_iter().map(u64::from).product()
    }

    /// The size of all but the slots.
    pub fn lists_bytes(&self) -> u64 {
        self.place(0, 1, 0).by_queries.bits
    }

    pub fn storage_bytes(&self, slots: u32) -> u64 {
        self.lists_bytes() + u64::from(slots.max(1)) * u64::from(SLOT_BYTES)
    }

    /// The mask that `storage` holds, with as many slots as that has room for.
    pub fn of_storage(&self, storage: &RawTensor) -> Result<BlockMask> {
        let storage = Argument::new("block_mask", storage).typed(DType::I32)?;
        let (shape, least) =
            (storage.with_aligned_rows()?.tensor.shape(), self.storage_bytes(1) / 4);
        require!(
            matches!(shape, &[words] if words as u64 >= least),
            storage.name,
            "has a storage of shape {shape:?}; a mask of shape {:?} needs [{least} or more]",
            self.shape
        );
        let slots = (4 * shape[0] as u64 - self.lists_bytes()) / u64::from(SLOT_BYTES);
        Ok(self.place(storage.tensor.address(), slots.min(MAX_TILES) as u32, SLOT_BYTES))
    }

    /// The mask at `address`. A slot starts with the bits for the forward pass.
    pub fn place(&self, mut address: u64, slots: u32, slot_bytes: u32) -> BlockMask {
        let [batch, heads, rows, columns] = self.in_tiles;
        let mut reserve = |bytes: u64| {
            let start = address;
            address += bytes.next_multiple_of(ALIGNMENT);
            start
        };
        let _found = reserve(4);
        let [by_queries, by_keys] = [(rows, columns), (columns, rows)].map(|(lines, width)| {
            let line_bytes = 4 * u64::from(batch * heads * lines);
            TileLists {
                entries: reserve(self.tiles() * u64::from(TileLists::ENTRY_BYTES)),
                counts: reserve(line_bytes),
                order: reserve(line_bytes),
                bits: 0,
                slot_bytes,
                slots: slots.max(1),
                lines,
                width,
                batch_lines: if batch == 1 { 0 } else { heads * lines },
                head_lines: if heads == 1 { 0 } else { lines },
            }
        });
        let (earlier, bits) = (reserve(2 * self.tiles()), reserve(0));
        BlockMask {
            by_queries: TileLists { bits, ..by_queries },
            by_keys: TileLists { bits: bits + u64::from(TileLists::TILE_BYTES), ..by_keys },
            earlier,
        }
    }
}

/// A valid source of a block mask.
#[derive(Clone, Copy, Debug)]
pub(crate) struct MaskRequest {
    pub layout: MaskLayout,
    /// All but the addresses that are written.
    pub build: MaskBuild,
}

impl MaskRequest {
    pub fn of_dense(mask: &RawTensor) -> Result<Self> {
        let mask = Argument::new("mask", mask).typed(DType::Bool)?;
        let shape = mask.tensor.shape();
        require!(
            shape.len() >= 2,
            mask.name,
            "has shape {shape:?}; it must be [batch, heads, seq_q, seq_k], or [seq_q, seq_k]"
        );
        Self::of_scores(mask.by_scores(), mask.padded_shape())
    }

    /// That of a problem's dense mask. With none, it keeps everything.
    pub fn of_problem(problem: &Problem) -> Result<Self> {
        let shape = [problem.batch, problem.heads, problem.queries.longest, problem.keys.longest];
        Self::of_scores(problem.modifiers.mask, shape.map(|size| size as usize))
    }

    pub fn of_tiles(
        [queries, keys]: [usize; 2],
        tiles: &RawTensor,
        partial: &RawTensor,
    ) -> Result<Self> {
        let tiles = Argument::new("tiles", tiles).typed(DType::I32)?;
        let [batch, heads, ..] = without_broadcast(tiles.padded_shape(), tiles.by_scores());
        let layout = MaskLayout::new(tiles.name, [batch, heads, queries, keys])?;
        let (shape, needed) =
            (tiles.tensor.shape(), [queries, keys].map(|n| n.div_ceil(TILE as usize)));
        require!(
            shape.ends_with(&needed),
            tiles.name,
            "has shape {shape:?}; for {queries} queries and {keys} keys it must end in {needed:?}"
        );

        let has_bits = partial.dtype() == DType::I32;
        let partial = Argument::new("partial", partial);
        let meaning = "bool [n, 128, 128], or i32 [n, 128, 4]";
        let [count, ..] = partial.sizes::<3>(meaning)?;
        let (dtype, width) = if has_bits { (DType::I32, TILE / 32) } else { (DType::Bool, TILE) };
        partial.typed(dtype)?.shaped(meaning, &[count, TILE, width].map(|size| size as usize))?;
        if has_bits {
            partial.with_contiguous_rows()?;
        }
        let [_, batch_stride, row_stride, key_stride] = partial.strides_bytes();
        let rows =
            View { address: partial.tensor.address(), batch_stride, row_stride, head_stride: 0 };
        let mut request =
            Self::new(layout, ScoreView { rows, key_stride }, [count, 1, TILE, TILE])?;
        request.build.has_bits = has_bits.into();
        if !tiles.tensor.is_empty() {
            request.build.tiles = tiles.by_scores();
        }
        Ok(request)
    }

    fn of_scores(source: ScoreView, shape: [usize; 4]) -> Result<Self> {
        let [batch, heads, queries, keys] = without_broadcast(shape, source);
        let layout = MaskLayout::new("mask", [batch, heads, shape[2], shape[3]])?;
        let entries = if source.rows.address == 0 { 0 } else { batch };
        Self::new(layout, source, [entries, heads, queries, keys].map(|size| size as u32))
    }

    /// The shape is that of the `source`.
    fn new(layout: MaskLayout, source: ScoreView, shape: [u32; 4]) -> Result<Self> {
        let [entries, heads, queries, keys] = shape;
        let [entry, head, query, key] = shape.map(|size| size.saturating_sub(1));
        let tiles = [entries, queries.div_ceil(TILE), heads, keys.div_ceil(TILE)];
        let build = MaskBuild {
            source,
            source_end: source.rows.at(entry, query, head) + u64::from(key) * source.key_stride + 1,
            source_tiles: sweep("mask", tiles)?,
            source_lengths: [queries, keys],
            heads: Divisor::new(layout.in_tiles[1]),
            planes: layout.in_tiles[0] * layout.in_tiles[1],
            ..MaskBuild::default()
        };
        Ok(Self { layout, build })
    }
}

/// `shape`, with at most 1 for each axis that `view` does not step along.
fn without_broadcast(shape: [usize; 4], ScoreView { rows, key_stride }: ScoreView) -> [usize; 4] {
    let strides = [rows.batch_stride, rows.head_stride, rows.row_stride, key_stride];
    std::array::from_fn(|axis| if strides[axis] == 0 { shape[axis].min(1) } else { shape[axis] })
}
