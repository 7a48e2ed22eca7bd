//! Sums and sorting over all the threads of a block.

use super::{Arena, unrolled};
use crate::isa::warp::{lane_id, warp_shuffle_idx, warp_vote_any};
use crate::isa::{shared, thread};

/// A block of `THREADS`, a power of two from 32 on. All must call each function together.
pub struct Team<const THREADS: u32> {
    /// A word for each thread.
    words: u32,
    /// A vector for each warp.
    vectors: u32,
}

impl<const THREADS: u32> Team<THREADS> {
    /// Sets its memory aside.
    pub fn new(arena: &mut Arena) -> Self {
        Self { words: arena.reserve(4 * THREADS, 16), vectors: arena.reserve(THREADS / 2, 16) }
    }

    /// What `join` makes of the values of the threads before this one, and of all threads. It works
    /// on each element, and 0 is its identity.
    pub fn scan(&self, own: [f32; 4], join: impl Fn(usize, f32, f32) -> f32) -> [[f32; 4]; 2] {
        let join = |a: [f32; 4], b: [f32; 4]| unrolled(|at| join(at, a[at], b[at]));
        let from_below = |values: [f32; 4], lanes: u32| -> [f32; 4] {
            unrolled(|at| {
                let bits = warp_shuffle_idx(values[at].to_bits(), lane_id().saturating_sub(lanes));
                if lane_id() < lanes { 0.0 } else { f32::from_bits(bits) }
            })
        };
        let mut so_far = own;
        for bit in 0..5 {
            so_far = join(from_below(so_far, 1 << bit), so_far);
        }
        let own_warp = thread::thread_idx_x() / 32;
        let (mut before, mut all) = (from_below(so_far, 1), [0.0; 4]);
        if lane_id() == 31 {
            // SAFETY: the vector is this warp's, and the last call ended with a barrier.
            unsafe { shared::store(self.vectors + 16 * own_warp, so_far) }
        }
        thread::sync_threads();
        for warp in 0..THREADS / 32 {
            if warp == own_warp {
                before = join(all, before);
            }
            // SAFETY: nothing is written between the barriers.
            all = join(all, unsafe { shared::load(self.vectors + 16 * warp) });
        }
        thread::sync_threads();
        [before, all]
    }

    /// Whether `condition` holds in any thread.
    pub fn any(&self, condition: bool) -> bool {
        let in_warp = warp_vote_any(condition) as u32;
        // SAFETY: between two barriers, the words are either only read, or each written by one thread.
        let in_other = unsafe {
            shared::store(self.words + 4 * thread::thread_idx_x(), in_warp);
            thread::sync_threads();
            shared::load::<u32>(self.words + 4 * (32 * lane_id() % THREADS))
        };
        thread::sync_threads();
        warp_vote_any(in_other != 0)
    }

    /// Sorts the first `count` threads by `size`, largest first and otherwise in order. Returns the
    /// thread that comes in this one's place; the others keep theirs.
    pub fn sort(&self, size: u32, count: u32) -> u32 {
        let own = thread::thread_idx_x();
        // No two keys are equal.
        let size = if own < count { size.min(u32::MAX / THREADS) } else { 0 };
        let key = size * THREADS + (THREADS - 1 - own);
        // SAFETY: between two barriers, the words are either only read, or each written by one thread.
        unsafe {
            shared::store(self.words + 4 * own, key);
            thread::sync_threads();
            let mut rank = 0;
            for four in 0..count.div_ceil(4) {
                let [a, b, c, d]: [u32; 4] = shared::load(self.words + 16 * four);
                rank += (a > key) as u32 + (b > key) as u32 + (c > key) as u32 + (d > key) as u32;
            }
            thread::sync_threads();
            shared::store(self.words + 4 * if own < count { rank } else { own }, own);
            thread::sync_threads();
            shared::load(self.words + 4 * own)
        }
    }
}
