//! The warpgroups that compute.
//!
//! FP8 tensor cores keep only 14 bits of a sum, and cut off the rest. So the output never stays in
//! their accumulator: each block's weights times V start from zero, and are added to it in `f32`.

use super::super::{KTile, QTile, WorkBox};
use super::{Config, Shared};
use crate::abi::Forward;
use crate::attention::{Fp8Attention, KeyBlocks, Searched, Weighed, Work};
use crate::isa::loops::opaque;
use crate::isa::{E4m3, thread};
use crate::tile::{Accumulator, Extent, Full, InFlight, Turns, uniform};
use crate::variants::ROW_GROUP;

type Keys<C> = <C as super::super::Config>::Keys;
type Output<C> = Accumulator<<C as super::super::Config>::DimV>;
type PendingProducts<'q, C> = InFlight<'q, Keys<C>, Full<KTile<C, E4m3>>>;

/// The main loop of consumer warp `warp`, counted from 0.
pub fn run<C: Config>(params: &Forward, shared: Shared<C>, warp: u32) {
    let mut consumer = Consumer::new(params, shared, warp);
    while let Some(work) = consumer.shared.work.next_work() {
        let mut tile = consumer.begin(work);
        let out = match C::FP8.looks_ahead {
            false => consumer.attend(&mut tile),
            true => consumer.attend_looking_ahead(&mut tile),
        };
        consumer.finish(tile, out);
    }
}

/// What a consumer warp keeps from tile to tile. It takes one turn for each block of keys.
struct Consumer<'a, C: Config> {
    params: &'a Forward,
    shared: Shared<C>,
    warp: u32,
    turns: Turns,
}

impl<'a, C: Config> Consumer<'a, C> {
    fn new(params: &'a Forward, mut shared: Shared<C>, warp: u32) -> Self {
        shared.q = shared.q.dealt_to(warp / 4, C::FP8.consumers());
        let groups = if C::FP8.takes_turns { C::FP8.consumers() } else { 1 };
        Self { params, shared, warp, turns: Turns::join(warp / 4, groups) }
    }

    /// Goes through a tile's keys, one step after another. Other warpgroups fill the gaps.
    fn attend(&mut self, tile: &mut Tile<C>) -> Output<C> {
        let mut out = Output::<C>::zero();
        loop {
            let products = self.start_products(tile).finish();
            let scores = tile.search(products);
            self.turns.take();
            let exponents = tile.attention.refer(scores);
            let block = tile.attention.weigh(exponents);
            if C::FP8.takes_turns {
                tile.queries.use_after(block.progress);
                self.turns.pass();
            }
            self.add_values(&mut out, &block);
            if !tile.has_more_keys() {
                return out;
            }
        }
    }

    /// The same, but the next block's `Q Kᵀ` runs behind a block's exponentials, and that block's
    /// weights times V behind the search of the next.
    fn attend_looking_ahead(&mut self, tile: &mut Tile<C>) -> Output<C> {
        let mut out = Output::<C>::zero();
        let products = self.start_products(tile).finish();
        let scores = tile.search(products);
        let mut exponents = tile.attention.refer(scores);
        while tile.has_more_keys() {
            // The exponents must have left the registers that the products go to.
            exponents.pin();
            let products = InFlight::product_transposed(&*tile.queries, self.shared.k.receive());
            exponents.pin();
            let block = tile.attention.weigh(exponents);
            let sums =
                InFlight::product_transposed(&block.weights, self.shared.transposed.receive());
            // SAFETY: they were started in this order.
            let (products, sums) = unsafe { products.followed_by(sums) }.finish_first();
            let scores = tile.search(products);
            out.scale_and_add(0, block.factors, sums.finish());
            exponents = tile.attention.refer(scores);
        }
        self.add_values(&mut out, &tile.attention.weigh(exponents));
        out
    }

    /// Adds a block's weights times its values to `out`, in as many parts as the registers require.
    /// One part is multiplied while the one before it is added.
    fn add_values(&mut self, out: &mut Output<C>, block: &Weighed<Keys<C>>) {
        let before = self.shared.transposed;
        let values = self.shared.transposed.receive();
        let start =
            |part| InFlight::product_transposed(&block.weights, values.part::<C::Part>(part));
        let last = C::FP8.parts() as usize - 1;
        let mut pending = start(0);
        for part in 0..last {
            if part > 0 {
                // This ends at once. Without it, ptxas starts the part early, in a third accumulator.
                before.look_at_next();
            }
            let sums;
            // SAFETY: they were started in this order.
            (sums, pending) = unsafe { pending.followed_by(start(part + 1)) }.finish_first();
            out.scale_and_add(part, block.factors, sums);
        }
        let sums = pending.finish();
        values.release();
        out.scale_and_add(last, block.factors, sums);
    }

    /// Starts the products of `tile`'s queries with its next block of keys.
    fn start_products<'q>(&mut self, tile: &'q Tile<C>) -> PendingProducts<'q, C> {
        InFlight::product_transposed(&*tile.queries, self.shared.k.receive())
    }

    /// The first of this warp's rows in a tile.
    fn first_row(&self) -> u32 {
        // What follows from the group is found anew for each tile, since no register is free for it.
        opaque(self.warp / 4) * ROW_GROUP + self.warp % 4 * 16
    }

    /// Starts on a tile, and waits for its queries.
    fn begin(&mut self, (work, message): (Work, Full<WorkBox>)) -> Tile<'a, C> {
        thread::wait_for_earlier_kernels();
        let attention = Fp8Attention::new(self.params, &work, self.first_row());
        let keys = work.key_blocks(C::Keys::LEN).dealt_to(0, 1);
        let seen_end = uniform(work.key_end_of_group(self.params, self.warp / 4));
        Tile { message, queries: self.shared.q.receive(), attention, keys, seen_end }
    }

    /// Lets the blocks go by that only other warpgroups see, and writes the results.
    fn finish(&mut self, tile: Tile<C>, out: Output<C>) {
        for _ in tile.keys {
            self.shared.k.receive().release();
            self.turns.take();
            self.turns.pass();
            self.shared.transposed.receive().release();
        }
        let work = tile.message.work();
        tile.message.release();
        tile.attention.finish(&work, self.first_row()).store_interleaved::<C::Element, _>(out);
    }
}

/// A warp's 16 rows of one tile.
struct Tile<'a, C: Config> {
    /// The work stays in shared memory, and is read again at the end, to save registers.
    message: Full<WorkBox>,
    queries: Full<QTile<C, E4m3>>,
    attention: Fp8Attention<'a>,
    /// The keys that have not been searched yet.
    keys: KeyBlocks,
    /// Where the keys end that this warpgroup's rows see.
    seen_end: u32,
}

impl<C: Config> Tile<'_, C> {
    fn has_more_keys(&self) -> bool {
        self.keys.starts_before(self.seen_end)
    }

    /// Counts off the block whose `products` are in, and searches them.
    fn search(&mut self, products: Accumulator<Keys<C>>) -> Searched<Keys<C>> {
        let first_key = self.keys.advance();
        // SAFETY: a tile with no more keys starts no more products.
        unsafe { self.queries.release_if(!self.has_more_keys()) };
        self.attention.search(products, first_key)
    }
}
