//! What a warp's access costs: passes through the shared-memory banks, and sectors of global memory.

use crate::Counters;
use crate::lanes::{Lanes, Mask, WARP_SIZE, each};

const BANK_BYTES: u32 = 4;
const WAVEFRONT_BYTES: u32 = 128;
pub const SECTOR_BYTES: u64 = 32;

/// Counts an access of `bytes` by each of `lanes` to shared memory.
///
/// The banks serve as many lanes at a time as ask for 128 bytes in all. Among those, each further
/// address in one bank costs another wavefront.
pub fn count_wavefronts(counters: &mut Counters, addresses: &Lanes<u64>, lanes: Mask, bytes: u32) {
    let unit_bytes = bytes.max(BANK_BYTES);
    let banks = WAVEFRONT_BYTES / unit_bytes;
    for start in (0..WARP_SIZE).step_by(banks as usize) {
        let served = lanes & Mask::MAX >> (32 - banks) << start;
        let mut depths = [0u8; WARP_SIZE];
        for_each_distinct(addresses, served, unit_bytes.ilog2(), |unit| {
            depths[(unit as u32 & (banks - 1)) as usize] += 1;
        });
        let wavefronts = u64::from(depths.into_iter().max().unwrap_or(0));
        counters.shared_wavefronts += wavefronts;
        counters.bank_conflicts += wavefronts.saturating_sub(1);
    }
}

/// The sectors that `lanes` touch.
pub fn count_sectors(addresses: &Lanes<u64>, lanes: Mask) -> u64 {
    let mut sectors = 0;
    for_each_distinct(addresses, lanes, SECTOR_BYTES.ilog2(), |_| sectors += 1);
    sectors
}

/// Visits each distinct `address >> shift` of `lanes` once.
#[inline(always)]
fn for_each_distinct(addresses: &Lanes<u64>, lanes: Mask, shift: u32, mut visit: impl FnMut(u64)) {
    let (mut seen, mut count, mut highest) = ([0; WARP_SIZE], 0, None);
    for unit in each(lanes).map(|lane| addresses[lane] >> shift) {
        // Addresses mostly rise from lane to lane, which saves the search.
        if Some(unit) > highest || Some(unit) < highest && !seen[..count].contains(&unit) {
            seen[count] = unit;
            count += 1;
            highest = highest.max(Some(unit));
            visit(unit);
        }
    }
}
