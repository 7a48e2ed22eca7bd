//! The warpgroups that compute.
//!
//! Each step starts two products: the next block's scores `Q Kᵀ`, then the last block's weights
//! times V. The warpgroups take turns at that, so one's softmax runs behind the others' products.
//! Where they can, the steps go on across tiles without a gap: a tile's first scores pair with the
//! last values of the tile before.

use super::{Config, KTile, QTile, Shared, VTile, WorkBox};
use crate::abi::Forward;
use crate::attention::{
    Attention, BiasAhead, Caution, Columns, Descale, Epilogue, KeyBlocks, Work,
};
use crate::isa::loops::opaque;
use crate::isa::{Half, barrier, thread};
use crate::tile::{
    Accumulator, Barrier, Extent, Full, InFlight, InOrder, Operand, Rows, Turns, uniform,
};
use crate::variants::ROW_GROUP;

type Scores<C> = Accumulator<<C as Config>::Keys>;
type Weights<C> = Operand<<C as Config>::Element, <C as Config>::Keys>;
type Output<C> = Accumulator<<C as Config>::DimV>;
type PendingScores<'q, C> = InFlight<'q, <C as Config>::Keys, Full<KTile<C>>>;
type PendingOutput<'w, C> = InFlight<'w, <C as Config>::DimV, Full<VTile<C>>>;

/// The main loop of consumer warp `warp`, counted from 0.
pub fn run<C: Config>(params: &Forward, shared: Shared<C>, warp: u32) {
    let mut consumer = Consumer::new(params, shared, warp);
    // Key groups serve small problems, which end before caution can pay, and decodes, which wait for memory.
    let mut caution = Caution::new(C::TILE.key_groups == 1);
    while let Some(work) = consumer.shared.work.next_work() {
        let mut tile = consumer.begin(work);
        let keys = tile.keys.peek();
        let mut scores = consumer.start_scores(&tile).finish();
        tile.weigh_first(&mut scores, keys);
        let mut weights = scores.to_operand();
        let mut out = Output::<C>::zero();
        loop {
            while tile.has_more_keys() {
                let keys = tile.keys.peek();
                let (scores, pending) = consumer.start_both(&tile, &weights, out).finish_first();
                (weights, out) = tile.weigh_later(scores, keys, pending, &mut caution);
            }
            // Keys that only other warpgroups see would stand between this tile and the next.
            if !tile.keys.is_over() || !C::TILE.overlaps_tiles() {
                break;
            }
            let Some(work) = consumer.shared.work.next_work() else { break };
            let mut next = consumer.begin(work);
            let keys = next.keys.peek();
            let both = consumer.start_both(&next, &weights, out);
            let epilogue = tile.finish(consumer.first_row());
            let (mut scores, pending) = both.finish_first();
            let progress = next.weigh_first(&mut scores, keys);
            out = pending.finish_after(progress);
            weights = scores.to_operand();
            epilogue.store::<C::Given, _>(out);
            (tile, out) = (next, Output::<C>::zero());
        }
        let pending = InFlight::add_product(out, &weights, consumer.shared.v.receive());
        match C::TILE.key_groups {
            1 => consumer.drain(tile, pending),
            _ => consumer.gather(tile, pending),
        }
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
        let key_groups = C::TILE.key_groups;
        let (group, key_group) = (warp / 4, warp / 4 % key_groups);
        shared.q = shared.q.dealt_to(group / key_groups, C::TILE.row_groups());
        shared.k = shared.k.dealt_to(key_group, key_groups);
        shared.v = shared.v.dealt_to(key_group, key_groups);
        Self { params, shared, warp, turns: Turns::join(group, C::TILE.consumers()) }
    }

    fn key_group(&self) -> u32 {
        self.warp / 4 % C::TILE.key_groups
    }

    fn row_group(&self) -> u32 {
        C::CLUSTER.dealt(if C::TILE.key_groups == 1 { self.warp / 4 } else { 0 })
    }

    /// The first of this warp's rows in a tile.
    fn first_row(&self) -> u32 {
        // What follows from the group is found anew for each tile, since no register is free for it.
        opaque(self.row_group()) * ROW_GROUP + self.warp % 4 * 16
    }

    /// Starts on a tile, and waits for its queries.
    fn begin(&mut self, (work, message): (Work, Full<WorkBox>)) -> Tile<'a, C> {
        let (work, keys) = work.walk(&self.params.problem, C::Keys::LEN, C::TILE.listed);
        let mut attention = Attention::new(self.params, C::TILE.scores, &work, self.first_row());
        let keys = keys.in_order_for(C::TILE.scores, &self.params.problem, &work);
        // Every key group takes as many steps as the first, if need be on blocks past the end.
        let keys = keys.dealt_to(self.key_group(), C::TILE.key_groups);
        let seen_end = match C::TILE.tile_rows() {
            rows if rows == ROW_GROUP || C::TILE.listed => keys.end(),
            _ => uniform(work.key_end_of_group(self.params, self.row_group())),
        };
        if C::TILE.plans_ahead() {
            attention.plan_ahead(&work, self.first_row());
            // ptxas would otherwise wait for earlier kernels before that.
            self.shared.q.look_at_next();
        }
        thread::wait_for_earlier_kernels();
        let mut bias = attention.bias_ahead(&work);
        if let Some(bias) = &mut bias {
            bias.load(keys.upcoming());
        }
        let mut descale = Descale::new(C::TILE.has_fp8_cache(), &self.params.problem, &work);
        let queries = self.shared.q.receive();
        let mut query_registers =
            C::TILE.q_in_registers.then(|| queries.load_rows(self.warp % 4 * 16));
        if C::Given::ELEMENT != C::Element::ELEMENT {
            descale = descale.with_rows(match &mut query_registers {
                Some(registers) => registers.bf16_to_f16(),
                None => self.make_f16(&queries),
            });
        }
        Tile { message, queries, query_registers, attention, descale, bias, keys, seen_end }
    }

    /// Turns bf16 queries into f16, and returns what their rows must now be multiplied by.
    fn make_f16(&self, queries: &Full<QTile<C>>) -> Rows<f32> {
        // SAFETY: key groups keep such queries in registers, so these rows are this warp's alone.
        let factors = unsafe { queries.bf16_to_f16(self.warp % 4 * 16) };
        barrier::fence_async_proxy();
        Barrier::Warpgroup(self.warp / 4).wait();
        factors
    }

    /// Starts `tile`'s next scores.
    fn start_scores<'q>(&mut self, tile: &'q Tile<C>) -> PendingScores<'q, C> {
        let keys = self.shared.k.receive();
        self.turns.take();
        let scores = tile.start_scores(keys);
        self.turns.pass();
        scores
    }

    /// Starts `tile`'s next scores, and then `out + weights * V`.
    fn start_both<'q, 'w>(
        &mut self,
        tile: &'q Tile<C>,
        weights: &'w Weights<C>,
        out: Output<C>,
    ) -> InOrder<PendingScores<'q, C>, PendingOutput<'w, C>> {
        let keys = self.shared.k.receive();
        self.turns.take();
        let scores = tile.start_scores(keys);
        let out = InFlight::add_product(out, weights, self.shared.v.receive());
        self.turns.pass();
        // SAFETY: they were started in this order.
        unsafe { scores.followed_by(out) }
    }

    /// Ends a tile with no other to follow it at once.
    fn drain(&mut self, tile: Tile<C>, out: PendingOutput<C>) {
        let (unseen_keys, epilogue) = (tile.keys.clone(), tile.finish(self.first_row()));
        let out = out.finish();
        // The other warpgroups wait for the turns, and nobody for the output.
        self.skip(unseen_keys);
        epilogue.store::<C::Given, _>(out);
    }

    /// Ends a tile whose keys were dealt out. The second key group is the later, so it finds the
    /// first one's result ready, and can do most of the rest behind its own last product.
    fn gather(&mut self, mut tile: Tile<C>, out: PendingOutput<C>) {
        if self.key_group() == 0 {
            tile.message.release();
            return tile.attention.hand_over(&out.finish(), self.shared.result.acquire());
        }
        let add_other = tile.attention.take_over(self.shared.result.receive());
        let epilogue = tile.finish(self.first_row());
        epilogue.store::<C::Given, _>(add_other(out.finish()));
    }

    /// Lets the blocks of `keys` go by.
    fn skip(&mut self, keys: KeyBlocks) {
        for _ in keys {
            self.shared.k.receive().release();
            self.turns.take();
            self.turns.pass();
            self.shared.v.receive().release();
        }
    }
}

/// A warp's 16 rows of one tile.
struct Tile<'a, C: Config> {
    /// The work stays in shared memory, and is read again at the end, to save registers.
    message: Full<WorkBox>,
    queries: Full<QTile<C>>,
    /// A copy of the queries, if the configuration keeps one.
    query_registers: Option<Operand<C::Element, C::DimQk>>,
    attention: Attention<'a>,
    descale: Descale,
    bias: Option<BiasAhead<'a, C::Keys>>,
    /// The keys that have not been weighed yet.
    keys: KeyBlocks,
    /// Where the keys end that this warpgroup's rows see.
    seen_end: u32,
}

impl<'a, C: Config> Tile<'a, C> {
    fn has_more_keys(&self) -> bool {
        self.keys.starts_before(self.seen_end)
    }

    fn start_scores(&self, keys: Full<KTile<C>>) -> PendingScores<'_, C> {
        match &self.query_registers {
            Some(queries) => InFlight::product_transposed(queries, keys),
            None => InFlight::product_transposed(&*self.queries, keys),
        }
    }

    /// Turns the first block's scores into weights. Returns a number that is known once their
    /// maxima are.
    fn weigh_first(&mut self, scores: &mut Scores<C>, keys: Columns) -> f32 {
        self.advance();
        self.descale.products(scores);
        self.add_bias(scores, keys);
        let [upper, lower] = self.attention.weigh::<C::Given, _>(scores, keys);
        upper + lower
    }

    /// Turns a later block's scores into weights, and brings the output so far into line with them.
    fn weigh_later(
        &mut self,
        mut scores: Scores<C>,
        keys: Columns,
        out: PendingOutput<C>,
        caution: &mut Caution,
    ) -> (Weights<C>, Output<C>) {
        self.advance();
        self.descale.products(&mut scores);
        self.add_bias(&mut scores, keys);
        let guess = self.attention.guess::<C::Given, _>(scores, keys, caution);
        let mut out = match C::TILE.early_keys {
            0 => out.finish(),
            keys => out.finish_after(guess.sum_of_first(keys)),
        };
        (self.attention.confirm(guess, &mut out, caution), out)
    }

    /// Adds the bias that was loaded ahead, if any, and starts on the next block's.
    #[inline(always)]
    fn add_bias(&mut self, products: &mut Scores<C>, keys: Columns) {
        if let Some(bias) = &mut self.bias {
            bias.score::<C::Given>(products, keys.first);
            bias.load(self.keys.upcoming());
        }
    }

    /// Counts off a block whose scores are in.
    fn advance(&mut self) {
        self.keys.advance();
        // Once the last scores are in, the next tile's Q can load behind their softmax.
        // SAFETY: a tile with no more keys starts no more scores, and does not advance again.
        unsafe { self.queries.release_if(!self.has_more_keys()) };
    }

    fn finish(self, first_row: u32) -> Epilogue<'a> {
        let work = self.message.work();
        self.message.release();
        self.descale.output(self.attention.finish(&work, first_row))
    }
}
