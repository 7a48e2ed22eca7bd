//! The online softmax, on scores in shared memory.
//!
//! A row's weights are taken against the largest score so far. When that grows, all that was
//! summed before shrinks by one factor, so no score is needed again.
//!
//! Each thread works on one row. A warp's first lanes take one of its rows each; the other lanes
//! idle, or with [`Reduce::Warp`](crate::variants::Reduce) take further parts of the same rows.

use core::f32::consts::LOG2_E;

use super::shared::Shared;
use super::{Config, repeat};
use crate::abi::Forward;
use crate::attention::{RowTotal, Work};
use crate::isa::global::Word;
use crate::isa::math::{exp2, fma, max, pack, recip};
use crate::isa::thread::thread_idx_x;
use crate::isa::warp::{lane_id, sync_warp, warp_shuffle_idx, warp_shuffle_xor};
use crate::isa::{F16, shared};
use crate::tile::unrolled;
use crate::variants::{RowState, Tiled};

/// What is known of a row.
#[derive(Clone, Copy)]
struct State {
    /// The largest score so far. It starts finite, so that a hidden key's -∞ gives 0 and not NaN.
    largest: f32,
    /// The sum of `exp(score - largest)`.
    sum: f32,
    /// What the row's output must be multiplied by next.
    factor: f32,
}

/// One thread's part in the softmax. The whole warp must call each function together.
pub struct Softmax<C> {
    shared: Shared<C>,
    row: u32,
    /// Unused if the state is in shared memory.
    in_registers: State,
}

impl<C: Config> Softmax<C> {
    const ROWS: u32 = C::TILE.softmax_rows();
    const LANES: u32 = C::TILE.lanes_per_row();

    pub fn new(shared: Shared<C>) -> Self {
        let row = thread_idx_x() / 32 * Self::ROWS + lane_id() % Self::ROWS;
        let start = State { largest: f32::MIN, sum: 0.0, factor: 1.0 };
        let mut softmax = Self { shared, row, in_registers: start };
        softmax.set_state(start);
        softmax
    }

    /// Turns the tile of scores into the tile of weights.
    pub fn absorb(&mut self) {
        let before = self.state();

        let mut largest = before.largest;
        self.for_each_octet(|_, scores| largest = scores.into_iter().fold(largest, max));
        let largest = Self::across_row(largest, max);

        let weigh = |score: f32| exp2((score - largest) * LOG2_E);
        let mut sum = 0.0;
        self.for_each_octet(|column, scores| {
            let weights: [f32; 8] = unrolled(|i| weigh(scores[i]));
            sum += weights.iter().sum::<f32>();
            let pairs: [u32; 4] = unrolled(|i| pack::<F16>([weights[2 * i], weights[2 * i + 1]]));
            self.shared.weights.write(self.row, column, pairs);
        });
        let sum = Self::across_row(sum, |a, b| a + b);

        let shrink = weigh(before.largest);
        self.set_state(State { largest, sum: fma(before.sum, shrink, sum), factor: shrink });
    }

    /// Writes the LSE, and leaves the factors that normalise the output.
    pub fn finish(&mut self, Forward { problem, output, .. }: &Forward, work: &Work) {
        let State { largest, sum, .. } = self.state();
        let total = RowTotal { reference: largest, sum, unit: 1.0 };
        let (share, lse) = total.share_and_lse(problem.sink(work.first_head));
        let query = work.first_query + self.row;
        if Self::part() == 0 && query < work.queries.len && output.lse.address != 0 {
            let row = work.queries.start + query;
            // SAFETY: the row lies within the output, and one of its lanes writes.
            unsafe { lse.store(output.lse.at(work.queries.entry, row, work.first_head)) }
        }
        // The floor keeps the zeros of a row that saw no key from becoming NaN.
        let factor = share * recip(max(sum, f32::MIN_POSITIVE));
        self.set_state(State { largest, sum, factor });
    }

    /// What the output of any `row` of this warp's patch must be multiplied by now.
    pub fn factor(&self, row: u32) -> f32 {
        match C::TILE.row_state {
            RowState::Registers => {
                let own = self.in_registers.factor.to_bits();
                f32::from_bits(warp_shuffle_idx(own, row % Self::ROWS))
            }
            RowState::Shared => self.stored_state(row).factor,
        }
    }

    /// Which of its row's lanes this is. From [`LANES`](Self::LANES) on, it idles.
    fn part() -> u32 {
        lane_id() / Self::ROWS
    }

    /// Visits this lane's share of its row's scores, 8 at a time, with their first column.
    fn for_each_octet(&self, mut visit: impl FnMut(u32, [f32; 8])) {
        let part = Self::part();
        if part < Self::LANES {
            repeat::<C>(C::TILE.block_n / 8 / Self::LANES, |step| {
                let column = 8 * (step * Self::LANES + part);
                visit(column, self.shared.scores.octet(self.row, column));
            });
        }
    }

    /// Combines the values of a row's lanes, for all of them.
    fn across_row(mut value: f32, combine: impl Fn(f32, f32) -> f32) -> f32 {
        for step in 0..Self::LANES.ilog2() {
            let other = warp_shuffle_xor(value.to_bits(), Self::ROWS << step);
            value = combine(value, f32::from_bits(other));
        }
        value
    }

    fn state(&self) -> State {
        match C::TILE.row_state {
            RowState::Registers => self.in_registers,
            RowState::Shared => self.stored_state(self.row),
        }
    }

    fn stored_state(&self, row: u32) -> State {
        // SAFETY: the row is the tile's, and a barrier follows each `set_state`.
        let [largest, sum, factor, _] = unsafe { shared::load(self.state_address(row)) };
        State { largest, sum, factor }
    }

    fn set_state(&mut self, state: State) {
        self.in_registers = state;
        if C::TILE.row_state == RowState::Shared {
            let State { largest, sum, factor } = state;
            sync_warp(); // The row's other lanes must have read the old state,
            if Self::part() == 0 {
                // SAFETY: the row is this warp's, and one of its lanes writes.
                unsafe { shared::store(self.state_address(self.row), [largest, sum, factor, 0.0]) }
            }
            sync_warp(); // and must see the new one.
        }
    }

    fn state_address(&self, row: u32) -> u32 {
        self.shared.row_state + row * Tiled::ROW_STATE_BYTES
    }
}
