//! Writing and reading the [`Shares`] of a schedule that is made on the device.

use core::mem::{offset_of, transmute};

use crate::abi::{Share, Shares, Totals};
use crate::isa::global::Word;
use crate::isa::warp::{lane_id, warp_vote_count};
use crate::tile::{uniform, unrolled};

type Words = [u32; 4];

impl Shares {
    /// Whether the schedule is made on the device.
    pub fn are_given(&self) -> bool {
        self.address != 0
    }

    /// # Safety
    /// This must be the one thread that writes them.
    pub unsafe fn write_totals(&self, Totals { items: [a, b], warps, chunk_rate }: Totals) {
        // SAFETY: the caller vouches for the thread.
        unsafe { [a, b, warps, chunk_rate].store(self.address) }
    }

    /// # Safety
    /// `place` must be below the batch size, and this thread's alone.
    pub unsafe fn write(&self, place: u32, share: Share) {
        // SAFETY: a share is plain words, and the caller vouches for the place.
        unsafe {
            let words: [Words; size_of::<Share>() / 16] = transmute(share);
            for nth in 0..words.len() {
                words[nth].store(self.at(place) + 16 * nth as u64);
            }
        }
    }

    /// The totals. For this and all that follows, the `balance` kernel must have finished.
    pub fn totals(&self) -> Totals {
        // SAFETY: the host set the memory aside.
        let [a, b, warps, chunk_rate] = unsafe { Words::load(self.address) };
        Totals { items: [a, b], warps, chunk_rate }
    }

    /// The share that `item` belongs to, and the item's index in it. The whole warp must call it.
    pub fn of_item(&self, batch: u32, item: u32) -> (Share, u32) {
        let (queue, nth) = self.totals().queue_and_index(item);
        self.find(batch, offset_of!(Share, first_item) as u32 + 4 * queue, nth)
    }

    /// Likewise for a `warp` of the combine kernel.
    pub fn of_warp(&self, batch: u32, warp: u32) -> (Share, u32) {
        self.find(batch, offset_of!(Share, first_warp) as u32, warp)
    }

    /// The last share whose running total at `offset` is at most `nth`, and how far `nth` is past
    /// that. Each lane tries a place, so 1,024 sequences take two trips to memory.
    fn find(&self, batch: u32, offset: u32, nth: u32) -> (Share, u32) {
        // SAFETY: the callers below keep to the batch.
        let first = |place| unsafe { u32::load(self.at(place) + offset as u64) };
        let (mut place, mut places) = (0, batch);
        while places > 1 {
            let step = places.div_ceil(32);
            let own = (lane_id() + 1) * step;
            let holds = (own < places) & (first(place + own.min(places - 1)) <= nth);
            let passed = uniform(warp_vote_count(holds)) * step;
            (place, places) = (place + passed, step.min(places - passed));
        }
        // Word by word, so that a scheduler need not find registers for all of them at once.
        // SAFETY: the place is below the batch size, and so holds a share.
        let share = unsafe {
            transmute::<[u32; size_of::<Share>() / 4], Share>(unrolled(|nth| {
                u32::load(self.at(place) + 4 * nth as u64)
            }))
        };
        (share, nth - first(place))
    }

    fn at(&self, place: u32) -> u64 {
        self.address + Self::bytes(place)
    }
}

impl Totals {
    /// Deals the two queues into one order, so that some SMs multiply while the others wait for memory.
    fn queue_and_index(&self, item: u32) -> (u32, u32) {
        let [decodes, chunks] = self.items;
        let chunks_before = |item: u32| {
            let at_rate = ((item as u64 * self.chunk_rate as u64) >> 32) as u32;
            at_rate.max(item.saturating_sub(decodes)).min(chunks)
        };
        let before = chunks_before(item);
        if chunks_before(item + 1) > before { (1, before) } else { (0, item - before) }
    }
}
