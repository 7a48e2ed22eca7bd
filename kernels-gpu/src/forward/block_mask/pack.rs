//! From the bools of one tile to its kind and its bits.
//!
//! The block first brings the tile to shared memory as bits in the order of the keys. Most tiles
//! end there, as empty or full. For the others, each thread gathers one query's bits and one key's.

use crate::abi::{BlockMask, MaskBuild, TileLists};
use crate::isa::global::{self, Word};
use crate::isa::loops::{keep_rolled, opaque};
use crate::isa::warp::{lane_id, warp_vote_any};
use crate::isa::{shared, thread};
use crate::tile::unrolled;
use crate::variants::Resources;

const TILE: u32 = BlockMask::TILE;
const _: () = assert!(Resources::SWEEP.threads == TILE, "each thread has a row");

/// What a thread loads at once: 16 bools, or the bits of a row.
type Piece = [u32; 4];
/// The pieces of bools in a row, and so the rows in which each thread has one.
const PIECES_PER_ROW: u32 = TILE / 16;
/// The pieces that a thread has in flight.
const AT_ONCE: usize = 4;

/// The whole block must call it.
pub fn run(params: &MaskBuild) {
    let (number, own) = (thread::block_idx_x(), thread::thread_idx_x());
    if params.has_bits == 0 {
        read_bools(params, params.source_tiles.locate(number));
    } else {
        let row = params.source.rows.at(number, own, 0);
        // SAFETY: the source has this row, and the row in shared memory is this thread's.
        unsafe { shared::store::<Piece>(row_at(own), unrolled(|i| u32::load(row + 4 * i as u64))) }
    }
    thread::sync_threads();

    let kind = uniform_kind().unwrap_or_else(|| take_slot(params, number));
    if own == 0 {
        // SAFETY: each tile has a kind.
        unsafe { kind.store(params.kinds + 4 * number as u64) }
    }
    if kind < BlockMask::FULL {
        // SAFETY: nothing writes the rows any more.
        let octet_of = |query, octet| unsafe { shared::load::<u8>(row_at(query) + octet) } as u32;
        write_bits(&params.mask.by_queries, kind, |octet| octet_of(own, octet));
        write_bits(&params.mask.by_keys, kind, |octet| {
            let bit = |nth: u32| (octet_of(8 * octet + nth, own / 8) >> (own % 8) & 1) << nth;
            (0..8).fold(0, |bits, nth| bits | bit(nth))
        });
    }
}

/// Where a query's bits are in shared memory.
fn row_at(query: u32) -> u32 {
    shared::dynamic_shared_mem() + query * TileLists::ROW_BYTES
}

/// Queries and keys past the source's end repeat its last, so that they make no tile partial.
fn read_bools(params: &MaskBuild, [entry, row, head, column]: [u32; 4]) {
    let (source, [queries, keys]) = (&params.source, params.source_lengths);
    let piece = thread::thread_idx_x() % PIECES_PER_ROW;
    let first_key = (column * TILE + 16 * piece).min(keys - 1);
    let last = (keys - 1 - first_key).min(15);
    let start = source.rows.at(entry, 0, head) + first_key as u64 * source.key_stride;
    for round in 0..opaque(PIECES_PER_ROW / AT_ONCE as u32) {
        keep_rolled();
        let own_row = |nth: usize| {
            TILE / PIECES_PER_ROW * (round * AT_ONCE as u32 + nth as u32)
                + thread::thread_idx_x() / PIECES_PER_ROW
        };
        let query = |nth| (row * TILE + own_row(nth)).min(queries - 1);
        let addresses = unrolled(|nth| start + query(nth) as u64 * source.rows.row_stride);
        let bits = in_vectors(params, addresses)
            .unwrap_or_else(|| one_by_one(addresses, source.key_stride, last));
        for nth in 0..AT_ONCE {
            let repeating = (bits[nth] << (31 - last)) as i32 >> (31 - last);
            // SAFETY: these 16 bits are this thread's.
            unsafe { shared::store(row_at(own_row(nth)) + 2 * piece, repeating as u16) }
        }
    }
}

/// The 16 bools from each of some rising `addresses` on, if the whole warp can load them as pieces.
#[inline(always)]
fn in_vectors(params: &MaskBuild, addresses: [u64; AT_ONCE]) -> Option<[u32; AT_ONCE]> {
    let source = &params.source;
    let is_inside = addresses[0] / 16 * 16 >= source.rows.address
        && (addresses[AT_ONCE - 1] + 16).next_multiple_of(16) <= params.source_end;
    if warp_vote_any(source.key_stride != 1 || !is_inside) {
        return None;
    }
    // SAFETY: the aligned pieces around each 16 bools lie within the source's span.
    let around = |address: u64| true_bits(unsafe { Piece::load(address / 16 * 16) });
    let bits = unrolled(|nth| around(addresses[nth]));
    if !warp_vote_any(!(addresses[0] | source.rows.row_stride).is_multiple_of(16)) {
        return Some(bits);
    }
    Some(unrolled(|nth| (bits[nth] | around(addresses[nth] + 15) << 16) >> (addresses[nth] % 16)))
}

/// The same in any layout. It reads up to the `last` of the 16.
#[inline(always)]
fn one_by_one(addresses: [u64; AT_ONCE], stride: u64, last: u32) -> [u32; AT_ONCE] {
    let mut bits = [0; AT_ONCE];
    for key in 0..opaque(16) {
        keep_rolled();
        // SAFETY: the query and the key are within the source.
        let byte = |nth: usize| unsafe { u8::load(addresses[nth] + key.min(last) as u64 * stride) };
        bits = unrolled(|nth| bits[nth] | ((byte(nth) != 0) as u32) << key);
    }
    bits
}

/// A bit for each of 16 bytes: whether it is not 0.
fn true_bits(bools: Piece) -> u32 {
    const LOW: u32 = 0x7f7f_7f7f;
    /// Moves the top bit of each byte to one of the word's top four.
    const GATHER: u32 = 0x0020_4081;
    let of_word = |word: u32| ((((word & LOW) + LOW) | word) & !LOW).wrapping_mul(GATHER) >> 28;
    (0..4).fold(0, |bits, i| bits | of_word(bools[i]) << (4 * i))
}

/// Whether the tile is empty or full, if it is either. Each warp finds that for itself.
fn uniform_kind() -> Option<u32> {
    let (mut any, mut all) = (0, u32::MAX);
    for nth in 0..TILE / 32 {
        // SAFETY: nothing writes the rows any more.
        let [a, b, c, d]: Piece = unsafe { shared::load(row_at(32 * nth + lane_id())) };
        (any, all) = (any | a | b | c | d, all & a & b & c & d);
    }
    match (warp_vote_any(any != 0), warp_vote_any(all != u32::MAX)) {
        (false, _) => Some(BlockMask::EMPTY),
        (_, false) => Some(BlockMask::FULL),
        _ => None,
    }
}

/// The slot of the partial tile with this `number`. The whole block must call it.
fn take_slot(params: &MaskBuild, number: u32) -> u32 {
    if params.found == 0 {
        return number;
    }
    if thread::thread_idx_x() == 0 {
        // SAFETY: the counter is only added to, and no thread reads the word before the barrier.
        unsafe { shared::store(row_at(TILE), global::fetch_add(params.found, 1)) }
    }
    thread::sync_threads();
    // SAFETY: it is not written again.
    let slot = unsafe { shared::load(row_at(TILE)) };
    if slot < params.mask.by_queries.slots { slot } else { BlockMask::EMPTY }
}

/// Writes this thread's row of a slot. `kept` gives a bit for each of 8 columns, from `8 * octet` on.
fn write_bits(lists: &TileLists, slot: u32, kept: impl Fn(u32) -> u32) {
    if lists.bits == 0 {
        return;
    }
    let mut words = Piece::default();
    for octet in 0..opaque(TILE / 8) {
        let bits = kept(octet);
        words = unrolled(|lane| words[lane] | (bits >> (2 * lane) & 3) << (2 * octet));
    }
    let row = thread::thread_idx_x() * TileLists::ROW_BYTES;
    // SAFETY: the slot is this block's, and the row this thread's.
    unsafe { words.store(lists.bits + slot as u64 * lists.slot_bytes as u64 + row as u64) }
}
