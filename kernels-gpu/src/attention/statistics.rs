//! The two numbers that the backward pass needs of each query: the offset that turns its scores
//! into weights, and its Δ.

use core::f32::consts::LOG2_E;
use core::marker::PhantomData;

use super::softmax::exp;
use crate::abi::Strips;
use crate::isa::global::Word;
use crate::isa::math::fma;
use crate::isa::shared;
use crate::isa::warp::lane_id;
use crate::tile::{Buffer, Extent, Place};
use crate::variants::Scores;

/// A strip holds its queries' offsets, and then their Δ.
const DELTAS: u32 = Strips::STATISTICS_BYTES / 2;

/// The statistics of one query.
#[derive(Clone, Copy)]
pub struct QueryStatistics {
    /// Its LSE; -∞ if it sees nothing, or does not exist.
    pub lse: f32,
    /// Its output times that output's gradient, less the gradient of its LSE.
    pub delta: f32,
}

impl QueryStatistics {
    /// The size of LSE from which `f32` cannot tell weights to within a factor of two.
    const COARSE: f32 = (1 << 22) as f32;

    /// What it adds to the gradient of a `sink` logit.
    pub fn sink_term(self, sink: f32) -> f32 {
        -exp(sink + self.offset(Scores::General)) * self.delta
    }

    /// Writes them for query `row` of the strip at `address`.
    ///
    /// # Safety
    /// That query's statistics must be this thread's to write.
    pub unsafe fn store(self, scores: Scores, address: u64, row: u32) {
        let address = address + place_of(row);
        // SAFETY: the caller vouches for the strip and the row.
        unsafe {
            self.offset(scores).store(address);
            self.delta.store(address + DELTAS as u64);
        }
    }

    /// The offset and the Δ that were [stored](Self::store) for a query.
    ///
    /// # Safety
    /// The strip must have been written.
    pub(super) unsafe fn load(address: u64, row: u32) -> [f32; 2] {
        let address = address + place_of(row);
        // SAFETY: the caller vouches for the strip.
        unsafe { [f32::load(address), f32::load(address + DELTAS as u64)] }
    }

    /// What to add before exponentiating: a base-2 exponent, or a score if those are
    /// [unbounded](Scores::are_unbounded).
    ///
    /// -∞ makes every weight 0. A [coarse](Self::COARSE) LSE is raised by more than its rounding
    /// error, so that weights come out too small rather than infinite.
    fn offset(self, scores: Scores) -> f32 {
        let lse = if self.lse == f32::NEG_INFINITY { f32::INFINITY } else { self.lse };
        let margin = if lse.abs() < Self::COARSE { 0.0 } else { 8.0 * f32::EPSILON };
        let offset = -fma(lse.abs(), margin, lse);
        if scores.are_unbounded() { offset } else { offset * LOG2_E }
    }
}

/// Where a query's offset lies in its strip. The four queries that one thread has as columns lie together.
fn place_of(row: u32) -> u64 {
    4 * (row % 8 / 2 * 4 + row / 8 * 2 + row % 2) as u64
}

/// The statistics of `N` queries, in shared memory.
#[derive(Clone, Copy)]
pub struct Statistics<N> {
    /// Where they are.
    pub address: u32,
    queries: PhantomData<N>,
}

impl<N: Extent> Buffer for Statistics<N> {
    const BYTES: u32 = N::BLOCKS as u32 * Strips::STATISTICS_BYTES;
    const ALIGN: u32 = 16;

    unsafe fn at(address: u32) -> Self {
        Self { address, queries: PhantomData }
    }
}

impl<N: Extent> Statistics<N> {
    /// Those of the `S` queries from `first` on, a multiple of 16.
    pub fn slice<S>(self, first: u32) -> Statistics<S> {
        let address = self.address + first / Strips::ROWS * Strips::STATISTICS_BYTES;
        Statistics { address, queries: PhantomData }
    }

    pub(super) fn offsets(self) -> PerColumn<N> {
        PerColumn::load(self.address)
    }

    /// Loads the Δ of this thread's columns.
    pub fn deltas(self) -> PerColumn<N> {
        PerColumn::load(self.address + DELTAS)
    }
}

/// One statistic for each of a thread's columns.
pub struct PerColumn<N: Extent>(N::Array<[f32; 4]>);

impl<N: Extent> PerColumn<N> {
    fn load(address: u32) -> Self {
        let (own, mut blocks) = (address + lane_id() % 4 * 16, N::splat([0.0; 4]));
        for block in 0..N::BLOCKS {
            // SAFETY: the address is within the statistics, which stay as they are while in use.
            blocks[block] = unsafe { shared::load(own + block as u32 * Strips::STATISTICS_BYTES) };
        }
        Self(blocks)
    }

    /// That of the column which has this element.
    pub fn get(&self, Place { index, .. }: Place) -> f32 {
        self.0[index as usize / 4][index as usize % 4]
    }
}
