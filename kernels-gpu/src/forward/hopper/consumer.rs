//! The warpgroups that compute.
//!
//! Each step starts two products: the next block's scores `Q Kᵀ`, then the last block's weights
//! times V. The softmax of the first runs while the tensor cores do the second. The steps go on
//! across tiles without a gap: a tile's first scores pair with the last values of the tile before.

use super::{Config, KTile, QTile, Shared, VTile, WorkBox};
use crate::abi::Forward;
use crate::attention::{Attention, Epilogue, Work};
use crate::isa::thread;
use crate::tile::{Accumulator, Extent, Full, InFlight, Operand, Rows, Turns, uniform};

type Scores<C> = Accumulator<<C as Config>::Keys>;
type Weights<C> = Operand<<C as Config>::Element, <C as Config>::Keys>;
type Output<C> = Accumulator<<C as Config>::DimV>;
type PendingScores<C> = InFlight<<C as Config>::Keys, Full<KTile<C>>>;
type PendingOutput<C> = InFlight<<C as Config>::DimV, Full<VTile<C>>>;

/// The main loop of consumer warp `warp`, counted from 0.
pub fn run<C: Config>(params: &Forward, shared: Shared<C>, warp: u32) {
    let mut consumer = Consumer::new(params, shared, warp);
    let Some(work) = consumer.shared.work.next_work() else { return };
    let mut tile = consumer.begin(work);

    let mut scores = tile.start_scores(consumer.shared.k.receive()).finish::<0>();
    tile.weigh(&mut scores);
    let mut weights = scores.to_operand();
    let mut out = Output::<C>::zero();
    loop {
        while tile.has_more_keys() {
            let (scores, pending) = consumer.multiply(&tile, &weights, out);
            let mut scores = scores.finish::<1>();
            let shrink = tile.weigh(&mut scores);
            out = pending.finish::<0>();
            weights = scores.to_operand();
            out.scale_rows(shrink);
        }
        let Some(work) = consumer.shared.work.next_work() else { break };
        let mut next = consumer.begin(work);
        let (scores, pending) = consumer.multiply(&next, &weights, out);
        let epilogue = tile.finish(warp);
        let mut scores = scores.finish::<1>();
        next.weigh(&mut scores);
        out = pending.finish::<0>();
        weights = scores.to_operand();
        epilogue.store::<C::Element, _>(out);
        (tile, out) = (next, Output::<C>::zero());
    }
    let pending = InFlight::add_product(out, &weights, consumer.shared.v.receive());
    tile.finish(warp).store::<C::Element, _>(pending.finish::<0>());
}

/// What a consumer warp keeps from tile to tile.
struct Consumer<'a, C: Config> {
    params: &'a Forward,
    shared: Shared<C>,
    warp: u32,
    turns: Option<Turns>,
}

impl<'a, C: Config> Consumer<'a, C> {
    fn new(params: &'a Forward, shared: Shared<C>, warp: u32) -> Self {
        let group = warp / 4;
        let turns = C::TILE.take_turns.then(|| Turns::join(group, C::TILE.consumers()));
        Self { params, shared: Shared { q: shared.q.lone_stage(group), ..shared }, warp, turns }
    }

    /// Starts on a tile, and waits for its queries.
    fn begin(&mut self, (work, message): (Work, Full<WorkBox>)) -> Tile<'a, C> {
        let attention = Attention::new(self.params, C::TILE.scores, &work, 16 * self.warp);
        let (first_key, key_end) = (uniform(work.key_begin), uniform(work.key_end));
        thread::wait_for_earlier_kernels();
        let queries = self.shared.q.receive();
        let query_registers = C::TILE.q_in_registers.then(|| queries.load_rows(self.warp % 4 * 16));
        queries.release_if(C::TILE.q_in_registers);
        Tile { message, queries, query_registers, attention, first_key, key_end }
    }

    /// Starts `tile`'s next scores, and then `out + weights * V`.
    fn multiply(
        &mut self,
        tile: &Tile<C>,
        weights: &Weights<C>,
        out: Output<C>,
    ) -> (PendingScores<C>, PendingOutput<C>) {
        let keys = self.shared.k.receive();
        self.turns.iter().for_each(Turns::take);
        let scores = tile.start_scores(keys);
        let out = InFlight::add_product(out, weights, self.shared.v.receive());
        self.turns.iter().for_each(Turns::pass);
        (scores, out)
    }
}

/// A warp's 16 rows of one tile.
struct Tile<'a, C: Config> {
    /// The work stays in shared memory, and is read again at the end, to save registers.
    message: Full<WorkBox>,
    queries: Full<QTile<C>>,
    /// A copy of the queries, if the configuration keeps one; their stage is then released.
    query_registers: Option<Operand<C::Element, C::DimQk>>,
    attention: Attention<'a>,
    /// Where the block that is weighed next starts.
    first_key: u32,
    key_end: u32,
}

impl<'a, C: Config> Tile<'a, C> {
    fn has_more_keys(&self) -> bool {
        self.first_key < self.key_end
    }

    fn start_scores(&self, keys: Full<KTile<C>>) -> PendingScores<C> {
        match &self.query_registers {
            Some(queries) => InFlight::product_transposed(queries, keys),
            None => InFlight::product_transposed(&*self.queries, keys),
        }
    }

    /// Turns the next block's scores into weights. Returns how much the output so far shrinks.
    fn weigh(&mut self, scores: &mut Scores<C>) -> Rows<f32> {
        let first_key = self.first_key;
        self.first_key += C::Keys::LEN;
        if !C::TILE.q_in_registers {
            // Once the last scores are in, the next tile's Q can load behind their softmax.
            self.queries.release_if(!self.has_more_keys());
        }
        self.attention.weigh::<C::Element, _>(scores, first_key)
    }

    fn finish(self, warp: u32) -> Epilogue<'a> {
        let work = self.message.work();
        self.message.release();
        self.attention.finish(&work, 16 * warp)
    }
}
