//! The two warpgroups that add up weights times values, each for half of the columns.

use super::widen::Widener;
use super::{Config, Shared, Side, turn_of_adder};
use crate::abi::Forward;
use crate::attention::Epilogue;
use crate::isa::thread;
use crate::isa::warp::warp_vote_any;
use crate::tile::{Accumulator, Extent, InFlight, uniform};

/// The main loop of a `warp`, counted from 0 over both adders.
pub fn run<C: Config>(params: &Forward, mut shared: Shared<C>, warp: u32) {
    let half = warp / 4;
    let (mut values, mut widener) = (shared.blocks.values(half), Widener::new(&shared, warp));
    thread::wait_for_earlier_kernels();
    while let Some((work, message)) = shared.work.next_work() {
        message.release();
        widener.widen_block();
        let mut out = Accumulator::<C::HalfDim>::zero();
        // Work with no keys has one block too.
        for later_blocks in (0..uniform(work.blocks(Side::LEN).max(1))).rev() {
            if later_blocks > 0 {
                widener.widen_block();
            }
            let parcel = shared.parcels.receive();
            let (shrink, weights) = (parcel.notes(), parcel.weights::<C::Element>());
            if warp_vote_any(shrink != [1.0; 2]) {
                out.scale_rows(shrink);
            }
            if half < C::TILE.waiting_adders() && later_blocks > 0 {
                turn_of_adder(half).wait();
            }
            out = InFlight::add_product_in_pieces::<C::Piece>(out, &weights, values.receive())
                .finish();
            parcel.release();
        }
        let parcel = shared.parcels.receive();
        // SAFETY: after a tile's weights the scorer sends its epilogue, and the halves are apart.
        let epilogue = unsafe { Epilogue::from_words(params, parcel.words()) };
        parcel.release();
        epilogue.store_columns::<C::Element, _>(half * C::HalfDim::LEN, out);
    }
}
