//! The block mask of an input file.

use anyhow::{Context, Result, bail, ensure};
use flashcore::{BlockMask, Tensor};

use super::tensors::Tensors;
use crate::workload::TILE;

/// From the bools of `block_mask`, or from `tiles` and `partial_tiles`.
pub fn build(tensors: &Tensors) -> Result<Option<BlockMask>> {
    let mask = match (tensors.optional("block_mask"), tensors.pair("tiles", "partial_tiles")?) {
        (None, None) => return Ok(None),
        (Some(dense), None) => BlockMask::from_dense(dense).context("cannot use `block_mask`")?,
        (None, Some((tiles, partial))) => {
            let mask = BlockMask::from_tiles(lengths(tensors, tiles), tiles, partial);
            let mask = mask.context("cannot use `tiles` and `partial_tiles`")?;
            check_numbers(tiles, partial.shape()[0])?;
            mask
        }
        (Some(_), Some(_)) => bail!("give `block_mask` or `tiles`, not both"),
    };
    Ok(Some(mask))
}

/// Those of `q` and `k`. Packed and paged ones have none, and any that the tiles cover will do.
fn lengths(tensors: &Tensors, tiles: &Tensor) -> [usize; 2] {
    let covered =
        |from_end| tiles.shape().iter().nth_back(from_end).map_or(0, |tiles| tiles * TILE);
    let rows = |tensor: &Tensor| (tensor.shape().len() == 4).then(|| tensor.shape()[1]);
    let keys = rows(&tensors.k).filter(|_| tensors.optional("block_table").is_none());
    [rows(&tensors.q).unwrap_or(covered(1)), keys.unwrap_or(covered(0))]
}

/// The library takes a number that is out of range for an empty tile.
fn check_numbers(tiles: &Tensor, partial: usize) -> Result<()> {
    for (index, number) in tiles.to_vec::<i32>()?.into_iter().enumerate() {
        ensure!(
            (-2..partial as i64).contains(&number.into()),
            "element {index} of `tiles` is {number}; it must be -1 (empty), -2 (full) or below \
             {partial}, the length of `partial_tiles`"
        );
    }
    Ok(())
}
