//! The warpgroup that computes `Q Kᵀ` and the softmax. It holds no output.

use super::{Config, ExtraTile, HalfTile, KeyRings, Shared, Side, turn_of_adder};
use crate::abi::WideForward;
use crate::attention::{Attention, ChosenKeys, Descale};
use crate::isa::warp::sync_warp;
use crate::isa::{barrier, thread};
use crate::tile::{Accumulator, Extent, Full, InFlight, Operand};
use crate::variants::ROW_GROUP;

/// The main loop of the scorer's `warp`, counted from 0.
pub fn run<C: Config>(params: &WideForward, mut shared: Shared<C>, warp: u32) {
    let first_row = C::CLUSTER.rank() * ROW_GROUP + 16 * warp;
    while let Some((work, message)) = shared.work.next_work() {
        thread::wait_for_earlier_kernels();
        let mut attention = Attention::new(&params.forward, C::TILE.scores, &work, first_row);
        let chosen = ChosenKeys::of(params, &work);
        let descale = Descale::new(C::TILE.fp8_cache, &params.forward.problem, &work);
        let queries = Queries::receive(&mut shared, warp);
        let mut blocks = work.key_blocks(Side::LEN).in_rounds_of(1).dealt_to(0, 1);
        let mut is_first = true;
        while let Some(first_key) = blocks.next() {
            let choices = chosen.start_reading(first_key);
            let mut scores = queries.multiply(&mut shared.blocks, !is_first);
            // SAFETY: after the last block there are no more products.
            unsafe { queries.release_if(blocks.is_over()) };
            descale.products(&mut scores);
            let hide = |scores: &mut _| chosen.hide_others(scores, choices);
            let shrink = attention.weigh_and_hide::<C::Element, _>(&mut scores, first_key, hide);
            let mut weights = scores.to_operand::<C::Element>();
            // The wait for the parcel should be all that is left.
            weights.pin();
            shared.parcels.acquire().send_weights(&weights, shrink);
            is_first = false;
        }
        let epilogue = descale.output(attention.finish(&message.work(), first_row));
        message.release();
        shared.parcels.acquire().send_words(epilogue.to_words());
    }
}

/// A tile's queries.
struct Queries<C: Config> {
    halves: [Full<HalfTile<C>>; 2],
    /// A copy of the first half, if the configuration keeps one; its stage is then released.
    registers: Option<Operand<C::Element, C::HalfDim>>,
    extra: Option<Full<ExtraTile<C::Element>>>,
}

impl<C: Config> Queries<C> {
    fn receive(shared: &mut Shared<C>, warp: u32) -> Self {
        let first = shared.q.receive();
        let registers = C::TILE.has_q_in_registers().then(|| first.load_rows(16 * warp));
        // TMA must not overtake those loads.
        barrier::fence_async_proxy();
        sync_warp();
        // SAFETY: with a copy in registers, the stage is left alone.
        unsafe { first.release_if(C::TILE.has_q_in_registers()) };
        let extra = C::TILE.has_extra().then(|| shared.q_extra.receive());
        Self { halves: [first, shared.q.receive()], registers, extra }
    }

    /// Their products with the next block of keys. Each part of that is released once it is read.
    /// The second half has the fewest buffers, so it comes last, and has the longest to arrive.
    fn multiply(
        &self,
        rings: &mut KeyRings<C, C::Element>,
        adders_wait: bool,
    ) -> Accumulator<Side> {
        let KeyRings { k, v, extra: extra_keys } = rings;
        let mut keys = |half: usize| match C::TILE.latent {
            true => v[half].receive(),
            false => k.receive(),
        };
        let first = match &self.registers {
            Some(registers) => InFlight::product_transposed(registers, keys(0)),
            None => InFlight::product_transposed(&*self.halves[0], keys(0)),
        };
        let all = match &self.extra {
            Some(extra) => first
                .plus_transposed(&**extra, extra_keys.receive())
                .plus_transposed(&*self.halves[1], keys(1)),
            None => first.plus_transposed(&*self.halves[1], keys(1)),
        };
        if adders_wait {
            (0..C::TILE.waiting_adders()).for_each(|half| turn_of_adder(half).arrive());
        }
        all.finish()
    }

    /// # Safety
    /// As for [`Full::release_if`].
    unsafe fn release_if(&self, last: bool) {
        // SAFETY: the caller's promise is the same.
        unsafe {
            self.halves[0].release_if(last & self.registers.is_none());
            self.halves[1].release_if(last);
            self.extra.iter().for_each(|extra| extra.release_if(last));
        }
    }
}
