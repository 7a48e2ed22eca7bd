//! The block's shared memory.
//!
//! Rows and columns given to a tile must lie within it, and the barriers in [`run`](super::run)
//! keep a thread that writes apart from those that read.

use core::marker::PhantomData;

use super::Config;
use crate::isa::global::Word;
use crate::isa::math::{pack, unpack};
use crate::isa::warp::lane_id;
use crate::isa::{F16, shared};
use crate::tile::{Arena, unrolled};
use crate::variants::{Layout, Tiled};

/// All the tiles.
#[derive(Clone, Copy)]
pub struct Shared<C> {
    pub queries: Tile<C>,
    keys: Tile<C>,
    values: Tile<C>,
    pub scores: Tile<C>,
    /// With scores in f16, the same memory as theirs.
    pub weights: Tile<C>,
    /// Where the row state is, if it is not in registers.
    pub row_state: u32,
}

impl<C: Config> Shared<C> {
    pub fn new(mut arena: Arena) -> Self {
        let Tiled { dim, block_n, half_scores, .. } = C::TILE;
        let bytes = C::TILE.tile_bytes();
        let [q, k, v, s, p, row_state] = unrolled(|tile| arena.reserve(bytes[tile], 128));
        Self {
            queries: Tile::new(q, dim, 2),
            keys: Tile::new(k, dim, 2),
            values: Tile::new(v, dim, 2),
            scores: Tile::new(s, block_n, if half_scores { 2 } else { 4 }),
            weights: Tile::new(if half_scores { s } else { p }, block_n, 2),
            row_state,
        }
    }

    /// The buffer for the keys of `block`.
    pub fn keys(&self, block: u32) -> Tile<C> {
        self.keys.stage_of(block)
    }

    /// The buffer for the values of `block`.
    pub fn values(&self, block: u32) -> Tile<C> {
        self.values.stage_of(block)
    }
}

/// A matrix of f16 or f32, stored by rows in the configuration's [`Layout`].
#[derive(Clone, Copy)]
pub struct Tile<C> {
    address: u32,
    stride_bytes: u32,
    element_bytes: u32,
    config: PhantomData<C>,
}

impl<C: Config> Tile<C> {
    fn new(address: u32, columns: u32, element_bytes: u32) -> Self {
        let stride_bytes = C::TILE.layout.row_stride(columns * element_bytes);
        Self { address, stride_bytes, element_bytes, config: PhantomData }
    }

    /// Blocks of keys take the stages in turn.
    fn stage_of(self, block: u32) -> Self {
        Self { address: self.at(block % C::TILE.smem_stage * C::TILE.block_n, 0), ..self }
    }

    /// Where an element is.
    pub fn at(self, row: u32, column: u32) -> u32 {
        let swizzle = if C::TILE.layout == Layout::Swizzled { row % 8 * 16 } else { 0 };
        self.address + row * self.stride_bytes + ((column * self.element_bytes) ^ swizzle)
    }

    fn read<W: Word>(self, row: u32, column: u32) -> W {
        // SAFETY: see the module's documentation.
        unsafe { shared::load(self.at(row, column)) }
    }

    /// Stores raw elements, from a column that is a multiple of their number.
    pub fn write<W: Word>(self, row: u32, column: u32, word: W) {
        // SAFETY: see the module's documentation.
        unsafe { shared::store(self.at(row, column), word) }
    }

    /// One element of a tile of f16.
    pub fn element(self, row: u32, column: u32) -> f32 {
        unpack::<F16>(self.read::<u16>(row, column).into())[0]
    }

    /// Stores two elements, from an even column on.
    pub fn write_pair(self, row: u32, column: u32, pair: [f32; 2]) {
        match self.element_bytes {
            2 => self.write(row, column, pack::<F16>(pair)),
            _ => self.write(row, column, pair),
        }
    }

    /// The 8 elements from a multiple of 8 on.
    pub fn octet(self, row: u32, column: u32) -> [f32; 8] {
        if self.element_bytes == 2 {
            let pairs: [u32; 4] = self.read(row, column);
            unrolled(|i| unpack::<F16>(pairs[i / 2])[i % 2])
        } else {
            let halves: [[f32; 4]; 2] = [self.read(row, column), self.read(row, column + 4)];
            unrolled(|i| halves[i / 4][i % 4])
        }
    }

    /// This lane's part of the 16×16 f16 from a corner on, as the tensor cores take it: by quarters,
    /// the left two first, each `transposed` or not. The whole warp must call it.
    pub fn fragments(self, row: u32, column: u32, transposed: bool) -> [u32; 4] {
        let address = self.at(row + lane_id() % 16, column + lane_id() / 16 * 8);
        // SAFETY: see the module's documentation.
        unsafe {
            if transposed {
                shared::load_matrices_transposed(address)
            } else {
                shared::load_matrices(address)
            }
        }
    }
}
