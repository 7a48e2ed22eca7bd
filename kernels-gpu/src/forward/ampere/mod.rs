//! The forward pass on Ampere and Ada, and on any later card that lacks Hopper's instructions.
//!
//! A block does one work item. All its warps [load](loader) K and V together, and each
//! [computes](warp) its own rows of the tile. Nothing within a warp is asynchronous, so it is the
//! SM's other block that keeps the tensor cores busy during a softmax.

mod loader;
mod warp;

use crate::abi::Forward;
use crate::attention::Work;
use crate::isa::{Half, thread};
use crate::tile::{Arena, Extent, SharedTile, WorkItem};
use crate::variants::Ampere;
use loader::Loader;
use warp::WarpRows;

/// A tile configuration, with its sizes as types.
pub trait Config {
    /// The configuration.
    const TILE: Ampere;
    /// The type of Q, K, V and the output.
    type Element: Half;
    /// `block_m`.
    type Queries: Extent;
    /// `block_n`.
    type Keys: Extent;
    /// `dim_qk`.
    type DimQk: Extent;
    /// `dim_v`.
    type DimV: Extent;
}

type QTile<C> = SharedTile<<C as Config>::Element, <C as Config>::Queries, <C as Config>::DimQk>;
type KTile<C> = SharedTile<<C as Config>::Element, <C as Config>::Keys, <C as Config>::DimQk>;
type VTile<C> = SharedTile<<C as Config>::Element, <C as Config>::Keys, <C as Config>::DimV>;

/// The kernel, for warps of [`STRIPS`](Ampere::strips) times 16 rows.
///
/// # Safety
/// `params` must describe valid memory. The grid must have one block for each work item, with the
/// resources that the configuration states.
pub unsafe fn run<C: Config, const STRIPS: usize>(params: &Forward) {
    const { assert!(16 * STRIPS as u32 * C::TILE.warps == C::TILE.block_m) };
    let Some(work) = Work::of_item(params, thread::block_idx_x(), C::Keys::LEN) else { return };
    let work = work.uniform();
    // SAFETY: the caller vouches for the shared memory.
    let arena = unsafe { Arena::new(C::TILE.resources().shared_bytes) };
    let mut loader = Loader::<C>::start(params, &work, arena);
    let mut rows = WarpRows::<C, STRIPS>::new(params, &work, loader.queries());

    loop {
        let scores = rows.scores(loader.keys());
        let early = (!C::TILE.late).then(|| loader.values());
        let weights = rows.weigh(scores, loader.first_key());
        rows.add_values(&weights, early.unwrap_or_else(|| loader.values()));
        if !loader.advance() {
            break;
        }
    }
    rows.finish();
}
