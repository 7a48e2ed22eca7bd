//! Checks on the values of length arrays and page tables.
//!
//! The library cannot see these values, and its kernels clamp bad ones. Here they are at hand, so
//! a mistake is reported.
//!
//! A list of one length stands for a whole batch of such sequences. Empty tensors can claim any
//! batch size, so nothing here may grow with that.

use anyhow::{Result, bail, ensure};

/// The lengths of the sequences that `starts` packs into `total` rows.
pub fn packed(name: &str, starts: &[i32], total: usize) -> Result<Vec<usize>> {
    let (Some(&first), Some(&last)) = (starts.first(), starts.last()) else {
        bail!("`{name}` is empty; it needs batch + 1 entries");
    };
    ensure!(first == 0, "`{name}` starts at {first}; give cumulative lengths that start at 0");
    if let Some(index) = starts.windows(2).position(|pair| pair[1] < pair[0]) {
        bail!("`{name}` decreases after entry {index}; give cumulative lengths");
    }
    ensure!(last as usize <= total, "`{name}` ends at {last}, but there are only {total} rows");
    Ok(starts.windows(2).map(|pair| (pair[1] - pair[0]) as usize).collect())
}

/// The used lengths, each of which must fit in the `room` of its sequence.
pub fn used(used: &[i32], room: &[usize]) -> Result<Vec<usize>> {
    let check = |(sequence, (&used, &room)): (usize, (&i32, &usize))| match usize::try_from(used) {
        Ok(used) if used <= room => Ok(used),
        _ => bail!("`seqused_k[{sequence}]` is {used}; it must be from 0 to {room}"),
    };
    used.iter().zip(room.iter().cycle()).enumerate().map(check).collect()
}

/// Checks the pages that hold each sequence's keys. The table's other entries may be anything.
pub fn pages(
    table: &[i32],
    width: usize,
    lengths: &[usize],
    [count, page_size]: [usize; 2],
) -> Result<()> {
    let sequences = table.chunks(width.max(1)).zip(lengths.iter().cycle());
    for (sequence, (pages, length)) in sequences.enumerate() {
        for (column, &page) in pages.iter().take(length.div_ceil(page_size.max(1))).enumerate() {
            ensure!(
                usize::try_from(page).is_ok_and(|page| page < count),
                "`block_table[{sequence}, {column}]` is {page}, but `k` has {count} pages"
            );
        }
    }
    Ok(())
}
