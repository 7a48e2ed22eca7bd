//! The first pass: 64 keys stay, and every query that sees them passes.
//!
//! One warpgroup holds dV and the other dK, so neither computes what the other does. The first
//! finds the weights and hands them over, and each one's scalar work runs behind the other's products.

use core::ops::Range;

use super::staying::{Staying, own_row};
use super::{Config, Group, KeyOperands, Operands, Pass};
use crate::abi::Backward;
use crate::attention::{KeyWork, ScoreTile, Statistics, score_gradients};
use crate::backward::key_rows::{Gradient, KeyRows};
use crate::tile::{Accumulator, Arena, Extent, Full, InFlight, Mailbox, Outbox, Ring, uniform};
use crate::variants::{BackwardTile, Scores};

/// The main loop of the warpgroup that has K: `Sᵀ = K Qᵀ`, and `dV += Pᵀ dO`.
pub(super) fn compute_dv<C: Config>(params: &Backward, mut shared: Shared<C>) {
    let Operands { staying: (mut k, _), passing: (mut q, mut dout), mut work, .. } =
        shared.operands;
    while let Some((work, message)) = work.next_work() {
        let keys = Staying::<C, _>::new(k.receive(), C::TILE.keys_in_registers);
        let mut dv = Accumulator::zero();
        for nth in own_steps(&work) {
            let (work, statistics) = (message.work(), shared.statistics.receive());
            let (step, corner) = (work.step(params, &C::TILE, nth), [own_row(), 0]);
            let tile =
                ScoreTile::new(&params.problem, Scores::Plain, work, step, corner, *statistics);
            let weights = tile.weigh(keys.times_transposed(q.receive()).finish());
            shared.weights.acquire().send(&weights);
            let weights = weights.to_operand();
            let pending = InFlight::add_product(dv, &weights, dout.receive());
            statistics.release_after_loads();
            dv = pending.finish();
        }
        keys.release();
        hand_in::<C, _>(params, message, Gradient::Dv, dv);
    }
}

/// The main loop of the warpgroup that has V: `dPᵀ = V dOᵀ`, and `dK += dSᵀ Q`.
pub(super) fn compute_dk<C: Config>(params: &Backward, mut shared: Shared<C>) {
    let Operands { staying: (_, mut v), passing: (mut q, mut dout), mut work, .. } =
        shared.operands;
    while let Some((work, message)) = work.next_work() {
        let values = Staying::<C, _>::new(v.receive(), C::TILE.keys_in_registers);
        let mut dk = Accumulator::zero();
        for _ in own_steps(&work) {
            let statistics = shared.statistics.receive();
            let deltas = statistics.deltas();
            let dp = values.times_transposed(dout.receive()).finish();
            let ds = score_gradients(&shared.weights.receive().take(), dp, |at| deltas.get(at));
            let ds = ds.to_operand();
            let pending = InFlight::add_product(dk, &ds, q.receive());
            statistics.release_after_loads();
            dk = pending.finish();
        }
        values.release();
        hand_in::<C, _>(params, message, Gradient::Dk, dk);
    }
}

/// The main loop of the warp that loads the statistics of each step's queries.
pub(super) fn load_statistics<C: Config>(params: &Backward, mut shared: Shared<C>) {
    while let Some((work, message)) = shared.operands.work.next_work() {
        message.release();
        for nth in work.steps() {
            let strip = work.step(params, &C::TILE, nth).strip;
            params.strips.load_statistics(strip, shared.statistics.acquire());
        }
    }
}

fn own_steps(work: &KeyWork) -> Range<u32> {
    0..uniform(work.steps().end)
}

fn hand_in<C: Config, N: Extent>(
    params: &Backward,
    message: Full<Mailbox<KeyWork>>,
    gradient: Gradient,
    tile: Accumulator<N>,
) {
    let rows = KeyRows { params, work: &message.work(), key_row: own_row() };
    message.release();
    rows.in_turn(C::TILE.warps, |slot| rows.put::<C::Element, N>(slot, gradient, 0, tile));
}

/// The block's shared memory during this pass.
pub(super) struct Shared<C: Config> {
    pub operands: KeyOperands<C>,
    /// `Pᵀ`, on its way from one warpgroup to the other.
    weights: Ring<Outbox<Group>>,
    statistics: Ring<Statistics<Group>>,
}

impl<C: Config> Shared<C> {
    pub fn new(mut tiles: Arena, mut control: Arena) -> Self {
        Self {
            operands: Operands::new(&mut tiles, &mut control, C::TILE.stages),
            weights: Ring::new(&mut tiles, &mut control, 1),
            statistics: Ring::new(&mut tiles, &mut control, C::TILE.stages),
        }
    }

    pub fn init(&self) {
        self.operands.init(3);
        self.weights.init_for_writers(4, 4);
        self.statistics.init(C::TILE.warps);
    }
}

impl Pass for KeyWork {
    const STAYING_TILES: u32 = 1;

    fn next(params: &Backward, tile: &BackwardTile) -> Option<Self> {
        Self::draw(params, tile)
    }
}
