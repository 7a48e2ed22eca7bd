//! Queries that each see a list of keys.
//!
//! A tile then has one query, and goes through the *places* of its list as any other goes through
//! keys. So the schedule and the splits need not know of lists. Without one, a place is its own key.

use core::hint::select_unpredictable;

use super::mask::hide_if;
use super::{Attention, Span, Work};
use crate::abi::{Pages, View, WideForward};
use crate::isa::Half;
use crate::isa::global::{self, Word};
use crate::isa::warp::{lane_id, warp_vote_bits};
use crate::tile::{Accumulator, Blocks, Extent, Place, Rows, unrolled};

/// Which keys are at the places of a tile's list. The whole warp must call each function together.
pub struct ChosenKeys<'a> {
    pages: &'a Pages,
    /// The query's list, or 0.
    list: u64,
    /// One past the tile's last place.
    end: u32,
    keys: Span,
    /// The keys that exist, and that the query's position lets it see: the first, and how many.
    first_seen: u32,
    seen: u32,
    are_listed: bool,
}

/// The numbers at two of a block's 64 places, 32 apart, in each lane. They may not have arrived yet.
#[derive(Clone, Copy)]
pub struct Choices([u32; 2]);

impl<'a> ChosenKeys<'a> {
    /// The list of `work`. Earlier kernels must have finished.
    pub fn of(params: &'a WideForward, work: &Work) -> Self {
        let (lists, cache) = (&params.forward.problem.key_lists, &params.cache);
        let are_listed = lists.address != 0;
        let (mut keys, mut list, mut first_seen, mut seen) = (work.keys, 0, 0, work.key_end);
        if are_listed {
            keys = cache.keys.span(work.sequence);
            list = lists.at(work.queries.entry, work.queries.start + work.first_query);
            let first_position = cache.window.first_position(work.queries.len, keys.len);
            let window = cache.window.keys_seen_from(first_position + work.first_query as i32);
            first_seen = window.start.max(0) as u32;
            seen = (window.end.max(0) as u32).min(keys.len).saturating_sub(first_seen);
        }
        Self { pages: &cache.pages, list, end: work.key_end, keys, first_seen, seen, are_listed }
    }

    /// Starts reading the block from `first_place` on. Places past the end repeat the last one, since
    /// a choice between a number and none would wait for the number.
    pub fn start_reading(&self, first_place: u32) -> Choices {
        Choices(unrolled(|nth| {
            let place = places(first_place)[nth].min(self.end.saturating_sub(1));
            // SAFETY: the list has a number for each place before the end, and at least one.
            if self.are_listed { unsafe { u32::load(self.list + 4 * place as u64) } } else { 0 }
        }))
    }

    /// Sets a block's scores to -∞ at the places that name no key. Most blocks have none.
    pub fn hide_others(&self, scores: &mut Accumulator<Blocks<4>>, Choices(numbers): Choices) {
        if !self.are_listed {
            return;
        }
        let named: [u32; 2] = unrolled(|nth| warp_vote_bits(self.is_key(numbers[nth])));
        if named[0] & named[1] != u32::MAX {
            let own: [u32; 2] = unrolled(|nth| named[nth] >> Place::first_column());
            scores.for_each(|at, score| {
                let column = at.column_offset();
                hide_if(own[column as usize / 32] & 1 << (column % 32) == 0, score);
            });
        }
    }

    /// Where `view` has this lane's two keys of the block from `first_place` on; 0 for no key.
    pub fn locate(&self, view: &View, kv_head: u32, first_place: u32) -> [u64; 2] {
        let (Choices(listed), places) = (self.start_reading(first_place), places(first_place));
        let numbers = if self.are_listed { listed } else { places };
        let later = first_place + 128 + 2 * lane_id();
        if self.are_listed && later < self.end {
            // SAFETY: as in `start_reading`.
            unsafe { global::prefetch(self.list + 4 * later as u64) }
        }
        let pages: [_; 2] = unrolled(|nth| self.pages.look_up(self.keys, numbers[nth]));
        unrolled(|nth| {
            let (entry, row) = self.pages.locate_in(pages[nth], self.keys, numbers[nth]);
            let exists = self.is_key(numbers[nth]) & (places[nth] < self.end);
            select_unpredictable(exists, view.at(entry, row, kv_head), 0)
        })
    }

    /// A negative number is a large one here.
    fn is_key(&self, number: u32) -> bool {
        number.wrapping_sub(self.first_seen) < self.seen
    }
}

/// This lane's two places in a block.
fn places(first_place: u32) -> [u32; 2] {
    unrolled(|nth| first_place + 32 * nth as u32 + lane_id())
}

impl Attention<'_> {
    /// [`weigh`](Self::weigh), where `hide` can set more of the finished scores to -∞. Most of its
    /// factors are exactly 1.
    pub fn weigh_and_hide<E: Half, N: Extent>(
        &mut self,
        products: &mut Accumulator<N>,
        first_key: u32,
        hide: impl FnOnce(&mut Accumulator<N>),
    ) -> Rows<f32> {
        self.score::<E, N>(products, first_key.into());
        hide(products);
        let shrink = self.softmax.absorb_by_vote(products);
        self.drop_out(products, first_key);
        shrink
    }
}
