//! Checks on the values of length arrays and page tables.
//!
//! The library cannot see these values, and its kernels clamp bad ones. Here they are at hand, so
//! a mistake is reported.
//!
//! A list of one length stands for a whole batch of such sequences. Empty tensors can claim any
//! batch size, so nothing here may grow with that.

use anyhow::{Result, bail, ensure};
use flashcore::{DType, Tensor};

use super::tensors::Tensors;

/// Checks them all, once shapes are known to agree. Returns the most queries and the most keys of
/// any sequence.
pub fn check(tensors: &Tensors) -> Result<[usize; 2]> {
    let values = |name| tensors.optional(name).map(Tensor::to_vec::<i32>).transpose();
    let (q, k) = (tensors.q.shape(), tensors.k.shape());
    let batch = values("cu_seqlens_q")?.map_or(q[0], |starts| starts.len().saturating_sub(1));
    let lengths = |name, total, rows| match values(name)? {
        Some(starts) => packed(name, &starts, total),
        None => Ok(vec![rows; batch.min(1)]),
    };
    let in_use = |name, room: &[usize]| {
        values(name)?.map_or(Ok(room.to_vec()), |given| used(name, &given, room))
    };
    let queries = in_use("seqused_q", &lengths("cu_seqlens_q", q[0], q[1])?)?;
    let width = tensors.optional("block_table").map_or(1, |table| table.shape()[1]);
    let room = lengths("cu_seqlens_k", k[0], width * k[1])?;
    let mut keys = in_use("seqused_k", &room)?;

    if let (Some(k_new), None) = (tensors.optional("k_new"), tensors.optional("slots")) {
        let new = lengths("cu_seqlens_k_new", k_new.shape()[0], k_new.shape()[1])?;
        for (sequence, (keys, new)) in keys.iter_mut().zip(new.iter().cycle()).enumerate() {
            *keys += new;
            ensure!(
                *keys <= room[0],
                "`k_new` brings sequence {sequence} to {keys} keys, but its cache holds {}",
                room[0]
            );
        }
        if let (Some(starts), Some(cos)) =
            (values("rotary_seqlens")?, tensors.optional("rotary_cos"))
        {
            let last_starts: Vec<_> =
                new.iter().map(|&new| cos.shape()[0].saturating_sub(new)).collect();
            used("rotary_seqlens", &starts, &last_starts)?;
        }
    }
    if let Some(table) = values("block_table")? {
        pages(&table, width, &keys, [k[0], k[1]])?;
    }
    if let Some(given) = tensors.optional("slots") {
        slots(given, k[0] * k[1])?;
    }
    Ok([queries, keys].map(|lengths| lengths.into_iter().max().unwrap_or(0)))
}

/// A negative slot skips its token on purpose; one past the cache's `count` is a mistake.
fn slots(slots: &Tensor, count: usize) -> Result<()> {
    let last = match slots.dtype() {
        DType::I32 => slots.to_vec::<i32>()?.into_iter().max().map(i64::from),
        _ => slots.to_vec::<i64>()?.into_iter().max(),
    };
    let last = last.unwrap_or(-1);
    ensure!(last < count as i64, "`slots` holds {last}, but the cache has {count} slots");
    Ok(())
}

/// The lengths of the sequences that `starts` packs into `total` rows.
fn packed(name: &str, starts: &[i32], total: usize) -> Result<Vec<usize>> {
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
fn used(name: &str, used: &[i32], room: &[usize]) -> Result<Vec<usize>> {
    let check = |(sequence, (&used, &room)): (usize, (&i32, &usize))| match usize::try_from(used) {
        Ok(used) if used <= room => Ok(used),
        _ => bail!("`{name}[{sequence}]` is {used}; it must be from 0 to {room}"),
    };
    used.iter().zip(room.iter().cycle()).enumerate().map(check).collect()
}

/// Checks the pages that hold each sequence's keys. The table's other entries may be anything.
fn pages(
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
