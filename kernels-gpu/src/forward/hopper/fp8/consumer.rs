//! The warpgroups that compute.
//!
//! FP8 tensor cores keep only 14 bits of a sum, and cut off the rest. So the output never stays in
//! their accumulator: each block's weights times V start from zero, and are added to it in `f32`.

use super::super::{QTile, WorkBox};
use super::{Config, Shared};
use crate::abi::Forward;
use crate::attention::{Epilogue, Fp8Attention, KeyBlocks, Searched, Weighing, Work};
use crate::isa::loops::opaque;
use crate::isa::{E4m3, thread};
use crate::tile::{Accumulator, Extent, Full, InFlight, Turns, uniform};
use crate::variants::{Fp8Step, ROW_GROUP};

type Keys<C> = <C as super::super::Config>::Keys;
type Output<C> = Accumulator<<C as super::super::Config>::DimV>;
type Queries<C> = Full<QTile<C, E4m3>>;

/// A tile of at most this many keys takes no turns at `Q Kᵀ`. It gains more if its warpgroups
/// drift apart, and fill the gaps at each other's ends.
const SHORT_KEYS: u32 = 1536;

/// The main loop of consumer warp `warp`, counted from 0.
pub fn run<C: Config>(params: &Forward, shared: Shared<C>, warp: u32) {
    let mut consumer = Consumer::new(params, shared, warp);
    while let Some(work) = consumer.shared.work.next_work() {
        let (epilogue, out) = match C::FP8.looks_ahead {
            false => consumer.attend(work),
            true => consumer.attend_looking_ahead(work),
        };
        epilogue.store_interleaved::<C::Element, _>(out);
    }
}

/// What a consumer warp keeps from tile to tile. It takes at most one turn for each block of keys.
struct Consumer<'a, C: Config> {
    params: &'a Forward,
    shared: Shared<C>,
    warp: u32,
    turns: Turns,
}

impl<'a, C: Config> Consumer<'a, C> {
    fn new(params: &'a Forward, mut shared: Shared<C>, warp: u32) -> Self {
        shared.q = shared.q.dealt_to(warp / 4, C::FP8.consumers());
        let groups = if C::FP8.turns_at.is_some() { C::FP8.consumers() } else { 1 };
        Self { params, shared, warp, turns: Turns::join(warp / 4, groups) }
    }

    /// Goes through a tile's keys, one step after another. Other warpgroups fill the gaps.
    fn attend(&mut self, work: (Work, Full<WorkBox>)) -> (Epilogue<'a>, Output<C>) {
        let mut tile = self.begin(work);
        let queries = self.shared.q.receive();
        let mut out = Output::<C>::zero();
        loop {
            let keys = self.shared.k.receive();
            let products = self.in_turn(Fp8Step::Products, tile.takes_turns, || {
                InFlight::product_transposed(&*queries, keys).finish()
            });
            let scores = tile.search::<C>(products, &queries);
            let block = self.in_turn(Fp8Step::Weights, tile.takes_turns, || {
                let mut block = tile.attention.refer(scores);
                block.start(C::Keys::LEN);
                if matches!(C::FP8.turns_at, Some(Fp8Step::Weights)) {
                    queries.use_after(block.progress());
                }
                block
            });
            tile.attention.count(&block);
            self.add_values(&mut out, &block);
            if !tile.has_more_keys() {
                break;
            }
        }
        Self::release_late(queries);
        self.skip(tile.keys.clone(), tile.takes_turns);
        (tile.finish(self.first_row()), out)
    }

    /// The same, but the next block's `Q Kᵀ` runs behind a block's last exponentials, and that
    /// block's weights times V behind the search of the next.
    fn attend_looking_ahead(&mut self, work: (Work, Full<WorkBox>)) -> (Epilogue<'a>, Output<C>) {
        let (early, late) = (C::FP8.early_keys, || C::FP8.early_keys..C::Keys::LEN);
        let queries = self.shared.q.receive();
        let products = InFlight::product_transposed(&*queries, self.shared.k.receive());
        let mut tile = self.begin(work);
        let mut out = Output::<C>::zero();
        let scores = tile.search::<C>(products.finish(), &queries);
        let mut block = tile.attention.refer(scores);
        block.start(early);
        while tile.has_more_keys() {
            // The exponents must have left the registers that the products go to.
            block.pin(late());
            let products = InFlight::product_transposed(&*queries, self.shared.k.receive());
            block.pin(late());
            block.weigh(late());
            tile.attention.count(&block);
            let sums =
                InFlight::product_transposed(&block.weights, self.shared.transposed.receive());
            // SAFETY: they were started in this order.
            let (products, sums) = unsafe { products.followed_by(sums) }.finish_first();
            let scores = tile.search::<C>(products, &queries);
            let next = tile.attention.refer(scores);
            out.scale_and_add(0, block.factors, sums.finish());
            block = next;
            block.start(early);
        }
        Self::release_late(queries);
        block.weigh(late());
        tile.attention.count(&block);
        let sums = InFlight::product_transposed(&block.weights, self.shared.transposed.receive());
        let (unseen_keys, epilogue) = (tile.keys.clone(), tile.finish(self.first_row()));
        out.scale_and_add(0, block.factors, sums.finish());
        self.skip(unseen_keys, false);
        (epilogue, out)
    }

    /// Adds a block's weights times its values to `out`, in as many parts as the registers require.
    /// One part is multiplied while the one before it is added.
    fn add_values(&mut self, out: &mut Output<C>, block: &Weighing<Keys<C>>) {
        let values = self.shared.transposed.receive();
        let start = |nth| InFlight::<C::Part, _>::product_with_part(&block.weights, &*values, nth);
        let last = C::FP8.parts() as usize - 1;
        let mut pending = start(0);
        for part in 0..last {
            let sums;
            // SAFETY: they were started in this order.
            (sums, pending) = unsafe { pending.followed_by(start(part + 1)) }.finish_first();
            // Without this branch, ptxas starts the next part early, in a third accumulator.
            if part as u32 * C::Part::LEN < self.params.problem.dim_v {
                out.scale_and_add(part, block.factors, sums);
            }
        }
        let sums = pending.finish();
        values.release();
        out.scale_and_add(last, block.factors, sums);
    }

    /// Does a `step`: in this warpgroup's turn, if the tile `takes_turns` and the kernel does so there.
    #[inline(always)]
    fn in_turn<T>(&self, step: Fp8Step, takes_turns: bool, run: impl FnOnce() -> T) -> T {
        let waits = takes_turns && C::FP8.turns_at == Some(step);
        if waits {
            self.turns.take();
        }
        let result = run();
        if waits {
            self.turns.pass();
        }
        result
    }

    /// The first of this warp's rows in a tile.
    fn first_row(&self) -> u32 {
        // What follows from the group is found anew for each tile, since no register is free for it.
        opaque(self.warp / 4) * ROW_GROUP + self.warp % 4 * 16
    }

    /// Starts on a tile.
    fn begin(&self, (work, message): (Work, Full<WorkBox>)) -> Tile<'a> {
        thread::wait_for_earlier_kernels();
        let attention = Fp8Attention::new(self.params, &work, self.first_row());
        let keys = work.key_blocks(C::Keys::LEN).dealt_to(0, 1);
        let seen_end = uniform(work.key_end_of_group(self.params, self.warp / 4));
        let takes_turns =
            C::FP8.turns_at != Some(Fp8Step::Products) || !keys.ends_within(SHORT_KEYS);
        Tile { message, attention, keys, seen_end, takes_turns }
    }

    /// Releases a tile's queries, unless its last [search](Tile::search) has.
    fn release_late(queries: Queries<C>) {
        if C::FP8.q_stages() > 1 {
            queries.release();
        }
    }

    /// Lets the blocks go by that only other warpgroups see.
    fn skip(&mut self, keys: KeyBlocks, takes_turns: bool) {
        for _ in keys {
            self.shared.k.receive().release();
            if takes_turns {
                self.turns.take();
                self.turns.pass();
            }
            self.shared.transposed.receive().release();
        }
    }
}

/// A warp's 16 rows of one tile.
struct Tile<'a> {
    /// The work stays in shared memory, and is read again at the end, to save registers.
    message: Full<WorkBox>,
    attention: Fp8Attention<'a>,
    /// The keys that have not been searched yet.
    keys: KeyBlocks,
    /// Where the keys end that this warpgroup's rows see.
    seen_end: u32,
    /// The same in all warpgroups.
    takes_turns: bool,
}

impl<'a> Tile<'a> {
    fn has_more_keys(&self) -> bool {
        self.keys.starts_before(self.seen_end)
    }

    /// Counts off the block whose `products` are in, and searches them. After the last it releases
    /// the `queries`, if the next tile's have no other stage to load into.
    fn search<C: Config>(
        &mut self,
        products: Accumulator<Keys<C>>,
        queries: &Queries<C>,
    ) -> Searched<Keys<C>> {
        let first_key = self.keys.advance();
        if C::FP8.q_stages() == 1 {
            // SAFETY: a tile with no more keys starts no more products.
            unsafe { queries.release_if(!self.has_more_keys()) };
        }
        self.attention.search(products, first_key)
    }

    fn finish(self, first_row: u32) -> Epilogue<'a> {
        let work = self.message.work();
        self.message.release();
        self.attention.finish(&work, first_row)
    }
}
