//! Masks that hide whole tiles of the scores.

use flashcore_kernels::abi::BlockMask;
use flashcore_reference::Tensor;
use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};

pub const TILE: usize = BlockMask::TILE as usize;

/// The lengths of the documents and of the prefix in a sequence of this length. They scale with it.
const TOKENS: usize = 8192;
const DOCUMENTS: [usize; 8] = [90, 2202, 517, 1340, 777, 1630, 310, 1326];
const PREFIX: usize = 1000;

/// What a mask keeps. Queries stand at the last keys.
#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Pattern {
    /// Eight causal documents of uneven lengths.
    Documents,
    /// Causal, with the first eighth visible to all.
    Prefix,
    /// The diagonal, and a random 15% of the other tiles.
    Blocks,
    /// Empty, full and partial tiles at random, with empty rows and columns.
    Random,
}

/// What a tile of [`Pattern::Random`] keeps.
#[derive(Clone, Copy)]
enum Fill {
    Noise { chance: f64 },
    Below { diagonal: usize },
    Corner { rows: usize, columns: usize },
    AllBut { row: usize, column: usize },
}

const EMPTY: Fill = Fill::Corner { rows: 0, columns: 0 };
const FULL: Fill = Fill::Corner { rows: TILE, columns: TILE };

impl Pattern {
    /// Ones and zeros of this `[batch, heads, seq_q, seq_k]`.
    pub fn mask(self, shape @ [.., seq_q, seq_k]: [usize; 4], seed: u64) -> Tensor {
        let random = &mut SmallRng::seed_from_u64(seed);
        let scaled = |tokens: usize| tokens * seq_k / TOKENS;
        let end_of = |query: usize| (query + 1 + seq_k).saturating_sub(seq_q);
        let mut mask = Tensor::filled(shape, 0.0);
        let mut fills = Vec::new();
        for index @ [.., query] in mask.row_indices() {
            let (row, end) = (mask.row_mut(index), end_of(query));
            match self {
                Self::Documents => {
                    let starts = (0..DOCUMENTS.len()).map(|n| scaled(DOCUMENTS[..n].iter().sum()));
                    row[starts.filter(|&start| start < end).max().unwrap_or(0)..end].fill(1.0);
                }
                Self::Prefix => row[..end.max(scaled(PREFIX))].fill(1.0),
                Self::Blocks | Self::Random => {
                    if query % TILE == 0 {
                        fills = self.row_of_tiles(seq_k.div_ceil(TILE), end / TILE, random);
                    }
                    for (keys, fill) in row.chunks_mut(TILE).zip(&fills) {
                        fill.write(keys, query % TILE, random);
                    }
                }
            }
        }
        mask
    }

    fn row_of_tiles(self, tiles: usize, diagonal: usize, random: &mut SmallRng) -> Vec<Fill> {
        let chances: &[f64] =
            if self == Self::Blocks { &[0.15] } else { &[0.0, 0.3, 0.6, 0.6, 1.0] };
        let chance = *chances.choose(random).expect("there is a chance");
        let fill = |tile| match (self, random.random_bool(chance)) {
            (Self::Blocks, is_kept) if is_kept || tile == diagonal => FULL,
            (Self::Random, true) => Fill::any(random),
            _ => EMPTY,
        };
        (0..tiles).map(fill).collect()
    }
}

impl Fill {
    fn any(random: &mut SmallRng) -> Self {
        let [row, column] = [(); 2].map(|()| random.random_range(0..TILE));
        match random.random_range(0..8) {
            0 => Self::Noise { chance: 0.01 },
            1 => Self::Noise { chance: 0.5 },
            2 => Self::Below { diagonal: row + column },
            3 | 4 => Self::Corner { rows: row + 1, columns: column + 1 },
            5 => Self::AllBut { row, column },
            _ => FULL,
        }
    }

    /// Writes row `query` of the tile into `keys`, which are zeros.
    fn write(self, keys: &mut [f32], query: usize, random: &mut SmallRng) {
        let first = match self {
            Self::Noise { chance } => return keys.fill_with(|| random.random_bool(chance).into()),
            Self::Below { diagonal } => (query + diagonal).saturating_sub(TILE),
            Self::Corner { rows, columns } => columns * usize::from(query < rows),
            Self::AllBut { .. } => TILE,
        };
        let first = first.min(keys.len());
        keys[..first].fill(1.0);
        if let Self::AllBut { row, column } = self
            && row == query
            && column < keys.len()
        {
            keys[column] = 0.0;
        }
    }
}
