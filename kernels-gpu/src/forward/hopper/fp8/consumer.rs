//! The warpgroups that compute.
//!
//! FP8 tensor cores keep only 14 bits of a sum, and cut off the rest. So the output never stays in
//! their accumulator: each block's weights times V start from zero, and are added to it in `f32`.

use super::super::{KTile, QTile, WorkBox};
use super::{Config, Shared, TransposedTile};
use crate::abi::Forward;
use crate::attention::{Fp8Attention, KeyBlocks, Searched, Weighed};
use crate::isa::loops::opaque;
use crate::isa::{E4m3, thread};
use crate::tile::{Accumulator, Extent, Full, InFlight, Turns, uniform};
use crate::variants::ROW_GROUP;

type Keys<C> = <C as super::super::Config>::Keys;
type Products<C> = Accumulator<Keys<C>>;
type Output<C> = Accumulator<<C as super::super::Config>::DimV>;
type PendingProducts<'q, C> = InFlight<'q, Keys<C>, Full<KTile<C, E4m3>>>;
type PendingValues<'w, C> = InFlight<'w, <C as Config>::Part, Full<TransposedTile<C>>>;

/// The main loop of consumer warp `warp`, counted from 0.
pub fn run<C: Config>(params: &Forward, shared: Shared<C>, warp: u32) {
    let mut consumer = Consumer::new(params, shared, warp);
    let Some((_, message)) = consumer.shared.work.next_work() else { return };
    let (mut tile, mut products) = consumer.begin(message, || {});
    loop {
        let out = match C::FP8.overlaps_blocks {
            true => consumer.attend_overlapped(&mut tile, products),
            false => consumer.attend(&mut tile, products),
        };
        consumer.skip(tile.keys.clone());
        let first_row = consumer.first_row();
        let finish = || tile.finish(first_row, out);
        let Some((_, message)) = consumer.shared.work.next_work() else { return finish() };
        (tile, products) = consumer.begin(message, finish);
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
        let groups = if C::FP8.overlaps_blocks { C::FP8.consumers() } else { 1 };
        Self { params, shared, warp, turns: Turns::join(warp / 4, groups) }
    }

    /// Goes through a tile's keys, one step after another. Other warpgroups fill the gaps.
    fn attend(&mut self, tile: &mut Tile<C>, mut products: Products<C>) -> Output<C> {
        let mut out = Output::<C>::zero();
        loop {
            let scores = tile.search(products);
            self.add_values(&mut out, &tile.attention.weigh(scores));
            if !tile.has_more_keys() {
                return out;
            }
            products = self.start_products(&tile.queries).finish();
        }
    }

    /// The same, but a block's values are multiplied while the next block's scores are searched.
    fn attend_overlapped(&mut self, tile: &mut Tile<C>, products: Products<C>) -> Output<C> {
        let mut out = Output::<C>::zero();
        let scores = tile.search(products);
        let mut block = tile.attention.weigh(scores);
        while tile.has_more_keys() {
            let keys = self.shared.k.receive();
            self.turns.take();
            let products = InFlight::product_transposed(&*tile.queries, keys);
            let values = self.start_values(&block);
            self.turns.pass();
            // SAFETY: they were started in this order.
            let (products, values) = unsafe { products.followed_by(values) }.finish_first();
            let scores = tile.search(products);
            let progress = scores.largest[0] + scores.largest[1];
            out.scale_and_add(0, block.factors, values.finish_after(progress));
            block = tile.attention.weigh(scores);
        }
        self.add_values(&mut out, &block);
        out
    }

    fn row_group(&self) -> u32 {
        C::CLUSTER.dealt(self.warp / 4)
    }

    /// The first of this warp's rows in a tile.
    fn first_row(&self) -> u32 {
        opaque(self.row_group()) * ROW_GROUP + self.warp % 4 * 16
    }

    /// Starts on a tile, and returns it with its first block's products. `meanwhile` runs behind those.
    fn begin(
        &mut self,
        message: Full<WorkBox>,
        meanwhile: impl FnOnce(),
    ) -> (Tile<'a, C>, Products<C>) {
        thread::wait_for_earlier_kernels();
        let queries = self.shared.q.receive();
        let products = self.start_products(&queries);
        meanwhile();
        let work = message.work();
        let attention = Fp8Attention::new(self.params, &work, self.first_row());
        let keys = work.key_blocks(C::Keys::LEN).dealt_to(0, 1);
        let seen_end = uniform(work.key_end_of_group(self.params, self.row_group()));
        let products = products.finish();
        (Tile { message, queries, attention, keys, seen_end }, products)
    }

    /// Starts the products of the queries with the next block of keys.
    fn start_products<'q>(&mut self, queries: &'q QTile<C, E4m3>) -> PendingProducts<'q, C> {
        let keys = self.shared.k.receive();
        self.turns.take();
        let products = InFlight::product_transposed(queries, keys);
        self.turns.pass();
        products
    }

    /// Starts a block's weights times the next part of its values.
    fn start_values<'w>(&mut self, block: &'w Weighed<Keys<C>>) -> PendingValues<'w, C> {
        InFlight::product_transposed(&block.weights, self.shared.transposed.receive())
    }

    /// Adds a block's weights times its values to `out`, in as many parts as the registers require.
    fn add_values(&mut self, out: &mut Output<C>, block: &Weighed<Keys<C>>) {
        for part in 0..C::FP8.parts() as usize {
            out.scale_and_add(part, block.factors, self.start_values(block).finish());
        }
    }

    /// Lets the blocks of `keys` go by, which only other warpgroups see.
    fn skip(&mut self, keys: KeyBlocks) {
        for _ in keys {
            self.shared.k.receive().release();
            self.turns.take();
            self.turns.pass();
            for _ in 0..C::FP8.parts() {
                self.shared.transposed.receive().release();
            }
        }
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
        self.keys.upcoming() < self.seen_end
    }

    /// Counts off the block whose `products` are in, and searches them.
    fn search(&mut self, products: Products<C>) -> Searched<Keys<C>> {
        let first_key = self.keys.advance();
        // SAFETY: a tile with no more keys starts no more products.
        unsafe { self.queries.release_if(!self.has_more_keys()) };
        self.attention.search(products, first_key)
    }

    /// Writes the results.
    fn finish(self, first_row: u32, out: Output<C>) {
        let work = self.message.work();
        self.message.release();
        self.attention.finish(&work, first_row).store_interleaved::<C::Element, _>(out);
    }
}
