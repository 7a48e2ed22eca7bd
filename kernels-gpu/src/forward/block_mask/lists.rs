//! From the kinds of the tiles to each line's list, and from the lists' lengths to their order.
//!
//! No load goes through L1, where a kernel that ran beside this one's start may have left its own
//! workspace.

use crate::abi::{BlockMask, Divisor, MaskBuild, MaskPhase, Sweep, TileLists};
use crate::isa::global::{Word, load_from_l2};
use crate::isa::warp::{lane_id, sync_warp, warp_vote_bits};
use crate::tile::warp_sum;

/// Does the phase's work on one `line`. The whole warp must call it.
#[inline(always)]
pub fn run(params: &MaskBuild, lists: &TileLists, line: u32, is_transposed: bool) {
    let plane = line.checked_div(lists.lines).unwrap_or(0);
    let index = line - plane * lists.lines;
    if params.phase == MaskPhase::Rank {
        return rank(lists, line - index, index);
    }
    let (head_plane, entries) = (params.heads.div_rem(plane), line * lists.width);
    let (mut first, mut count, mut kept_end) = (0, 0, 0);
    while first < lists.width {
        let tile = first + lane_id();
        let place = if is_transposed { [tile, index] } else { [index, tile] };
        let kind =
            if tile < lists.width { kind_at(params, head_plane, place) } else { BlockMask::EMPTY };
        sync_warp();
        let kept = warp_vote_bits(kind != BlockMask::EMPTY);
        let kept_before = kept & !(u32::MAX << lane_id());
        let end_of =
            |lanes: u32| if lanes == 0 { kept_end } else { first + 32 - lanes.leading_zeros() };
        if kind != BlockMask::EMPTY {
            let entry = (entries + count + kept_before.count_ones()) as u64;
            // SAFETY: a line has room for all its tiles, and this entry is this lane's.
            unsafe { [tile, kind].store(lists.entries + entry * TileLists::ENTRY_BYTES as u64) }
            if !is_transposed {
                let earlier = params.mask.earlier + 2 * (entries + tile) as u64;
                // SAFETY: each tile has such a number.
                unsafe { (end_of(kept_before) as u16).store(earlier) }
            }
        }
        (first, count, kept_end) = (first + 32, count + kept.count_ones(), end_of(kept));
    }
    if lane_id() == 0 {
        // SAFETY: each line has a count.
        unsafe { count.store(lists.counts + 4 * line as u64) }
    }
}

/// The slot of one of the mask's tiles, or whether it is empty or full.
fn kind_at(params: &MaskBuild, (entry, head): (u32, u32), [row, column]: [u32; 2]) -> u32 {
    let Sweep { count, rows, heads, vectors: columns } = &params.source_tiles;
    let number = if params.tiles.rows.address != 0 {
        let address =
            params.tiles.rows.at(entry, row, head) + column as u64 * params.tiles.key_stride;
        // SAFETY: the table has every tile.
        unsafe { load_from_l2(address) }
    } else if *count == 0 {
        BlockMask::FULL
    } else {
        let step =
            |outer: u32, size: &Divisor, index: u32| outer * size.get() + index.min(size.get() - 1);
        step(step(step(entry, rows, row), heads, head), columns, column)
    };
    if number < *count {
        // SAFETY: each tile of the source has a kind.
        unsafe { load_from_l2(params.kinds + 4 * number as u64) }
    } else if number == BlockMask::FULL {
        BlockMask::FULL
    } else {
        BlockMask::EMPTY
    }
}

/// Puts the line with this `index` after the longer ones of the plane that starts at `first_line`.
/// Equal lines keep their order, so that neighbours, which mostly read the same data, run together.
fn rank(lists: &TileLists, first_line: u32, index: u32) {
    // SAFETY: each line has a count.
    let count =
        |index: u32| unsafe { load_from_l2(lists.counts + 4 * (first_line + index) as u64) };
    let (own, mut other, mut ahead) = (count(index), lane_id(), 0);
    while other < lists.lines {
        ahead += (count(other) + (other < index) as u32 > own) as u32;
        other += 32;
    }
    sync_warp();
    let rank = warp_sum(ahead as f32) as u32;
    if lane_id() == 0 {
        // SAFETY: no two lines of a plane have the same rank.
        unsafe { index.store(lists.order + 4 * (first_line + rank) as u64) }
    }
}
