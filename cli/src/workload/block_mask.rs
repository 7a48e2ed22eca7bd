//! A workload's mask as a block mask on a device.

use anyhow::Result;
use flashcore::unstable::{self, MaskBuild, MaskSource};
use flashcore::{BlockMask, DType, Device, Tensor, Workspace};
use flashcore_reference as reference;
use itertools::{Itertools, iproduct};
use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};

use super::Workload;
use super::pattern::TILE;

const EMPTY: i32 = -1;
const FULL: i32 = -2;

/// How the library is given a block mask.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Listing {
    FromDense,
    FromTiles,
    /// From tiles, of which the empty ones have numbers that are out of range.
    FromWildTiles,
    /// One word in this many of its storage is overwritten, so that results mean nothing.
    Spoilt(u32),
}

impl Listing {
    /// `mask` is the workload's, and `uploaded` is its copy on the device.
    pub fn build(
        self,
        workload: &Workload,
        mask: &reference::Tensor,
        uploaded: &Tensor,
    ) -> Result<BlockMask> {
        let [batch, heads, ..] = mask.shape();
        let shape = [batch, heads, workload.seq_q, workload.seq_k];
        match self {
            Self::FromDense => Ok(BlockMask::from_dense(&uploaded.broadcast_to(&shape)?)?),
            Self::FromTiles | Self::FromWildTiles => self.tiled(uploaded.device(), mask, shape),
            Self::Spoilt(one_in) => spoilt(&uploaded.broadcast_to(&shape)?, one_in, workload.seed),
        }
    }

    /// Tiles on the ragged edge count as partial, and say `true` of what lies beyond it.
    fn tiled(
        self,
        device: &Device,
        mask: &reference::Tensor,
        shape: [usize; 4],
    ) -> Result<BlockMask> {
        let [batch, heads, seq_q, seq_k] = shape;
        let grid = [batch, heads, seq_q.div_ceil(TILE), seq_k.div_ceil(TILE)];
        let (mut tiles, mut partial) = (Vec::new(), Vec::new());
        for (entry, head, row, column) in iproduct!(0..batch, 0..heads, 0..grid[2], 0..grid[3]) {
            let scores =
                iproduct!(row * TILE..(row + 1) * TILE, column * TILE..(column + 1) * TILE);
            let is_kept = |(query, key)| {
                query >= seq_q || key >= seq_k || mask.at([entry, head, query, key]) != 0.0
            };
            let kept = scores.map(is_kept).map(u8::from).collect_vec();
            let is_ragged = (row + 1) * TILE > seq_q || (column + 1) * TILE > seq_k;
            tiles.push(match kept.iter().all_equal_value() {
                Ok(0) => EMPTY,
                Ok(_) if !is_ragged => FULL,
                _ => partial.len() as i32,
            });
            if tiles.last() >= Some(&0) {
                partial.push(kept);
            }
        }
        if self == Self::FromWildTiles {
            let wild = [partial.len() as i32, i32::MAX, FULL - 1, i32::MIN, 100_000].into_iter();
            let empty = tiles.iter_mut().filter(|tile| **tile == EMPTY);
            empty.zip(wild.cycle()).for_each(|(tile, wild)| *tile = wild);
        }
        let partial = Tensor::from_bytes(
            device,
            DType::Bool,
            &partial.concat(),
            &[partial.len(), TILE, TILE],
        )?;
        let tiles = Tensor::from_slice(device, &tiles, &grid)?;
        Ok(BlockMask::from_tiles([seq_q, seq_k], &tiles, &partial)?)
    }
}

/// Its storage is no larger than it must be, so that a memory checker sees any read beyond it.
fn spoilt(dense: &Tensor, one_in: u32, seed: u64) -> Result<BlockMask> {
    let device = dense.device();
    let build = MaskBuild::new(device, MaskSource::Dense(dense.as_raw()))?;
    let words = build.storage_words(build.most_partial());
    let storage = Tensor::zeros(device, DType::I32, &[words])?;
    let bytes = build.workspace_bytes();
    let scratch = unstable::unwritten(device, DType::Bool, &[bytes])?;
    let workspace = Workspace::new(scratch.as_raw().address(), bytes);
    // SAFETY: all three tensors are distinct, and live until the read below has waited for this.
    unsafe { build.launch(storage.as_raw(), workspace, std::ptr::null_mut()) }?;
    let mut words = storage.to_vec::<i32>()?;

    let random = &mut SmallRng::seed_from_u64(seed);
    for word in &mut words {
        if random.random_ratio(1, one_in) {
            let (small, any) = (random.random_range(-3..9), random.random());
            let wild = [small, small, small, any, i32::MAX, i32::MIN, 100_000];
            *word = *wild.choose(random).expect("there are wild numbers");
        }
    }
    let storage = Tensor::from_slice(device, &words, &[words.len()])?;
    Ok(unstable::block_mask_in(storage, build.shape()))
}
