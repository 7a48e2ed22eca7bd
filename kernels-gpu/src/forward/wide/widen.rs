//! Widening an e4m3 cache. The adders do it, since their products leave them idle half the time.

use super::{Config, ExtraTile, Shared, Side};
use crate::isa::{E4m3, Half};
use crate::tile::{Blocks, Extent, Ring, SharedTile};

/// Where some columns arrive, and where they go.
type Rings<E, D> = (Ring<SharedTile<E4m3, Side, D>>, Ring<SharedTile<E, Side, D>>);

/// One warp's part in it: an adder widens its own half, and two warps of the first the extra columns.
pub struct Widener<C: Config> {
    half: Rings<C::Element, C::HalfDim>,
    extra: Rings<C::Element, Blocks<4>>,
    /// Counted over both adders.
    warp: u32,
}

impl<C: Config> Widener<C> {
    pub fn new(Shared { narrow, blocks, .. }: &Shared<C>, warp: u32) -> Self {
        let half = (narrow.values(warp / 4), blocks.values(warp / 4));
        Self { half, extra: (narrow.extra, blocks.extra), warp }
    }

    /// Widens the next block, if the cache is e4m3.
    pub fn widen_block(&mut self) {
        if !C::TILE.fp8_cache {
            return;
        }
        let team = ExtraTile::<C::Element>::WIDENING_WARPS;
        let first_column = self.warp % 4 / team * Blocks::<8>::LEN;
        widen::<_, _, Blocks<8>>(&mut self.half, first_column, self.warp % team);
        if self.warp < team {
            widen::<_, _, Blocks<4>>(&mut self.extra, 0, self.warp);
        }
    }
}

/// The `nth` warp's part of `N` columns in the next stage.
fn widen<E: Half, D: Extent, N: Extent>((from, to): &mut Rings<E, D>, first_column: u32, nth: u32) {
    let (narrow, wide) = (from.receive(), to.acquire());
    // SAFETY: the one stage is filled, and these columns of the other are the team's to fill.
    unsafe { wide.columns::<N>(first_column).widen_from(narrow.columns(first_column), nth) };
    // Its fence also shows the stores to the tensor cores.
    narrow.release_after_loads();
    wide.publish();
}
