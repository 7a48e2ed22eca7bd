//! Where each sequence lies: dense, packed or paged.

use flashcore_kernels::abi::{Divisor, MAX_ROWS, Pages, Sequences};

use super::{Argument, Call, Rows};
use crate::error::require;
use crate::{DType, RawTensor, Result};

pub(super) struct Layout {
    pub batch: u32,
    pub queries: Sequences,
    pub keys: Sequences,
    pub pages: Pages,
}

pub(super) fn layout(call: &Call, q: &Rows, k: &Rows) -> Result<Layout> {
    let given = &call.optional;
    check_combinations(call)?;
    let batch = match given.cu_seqlens_q {
        Some(starts) => {
            let [bounds] = Argument::new("cu_seqlens_q", starts).sizes("[batch + 1]")?;
            require!(bounds > 0, "cu_seqlens_q", "is empty; it must be [batch + 1]");
            bounds - 1
        }
        None => q.entries,
    };
    let starts =
        |name, tensor| Argument::vector(name, tensor, DType::I32, "[batch + 1]", batch + 1);
    let per_sequence = |name, tensor| Argument::vector(name, tensor, DType::I32, "[batch]", batch);

    let (pages, cache) = match given.block_table {
        Some(table) => paged(table, k)?,
        None => (Pages::default(), whole(k.entries, k.rows)),
    };
    let holder = if given.block_table.is_some() { "block_table" } else { "k" };
    if given.cache_batch_idx.is_some() {
        require!(
            cache.entries > 0 || batch == 0,
            holder,
            "has no entry for `cache_batch_idx` to name"
        );
    } else if given.cu_seqlens_k.is_none() {
        let entries = cache.entries;
        require!(
            entries == batch,
            holder,
            "has a batch of {entries}, and the queries have {batch}"
        );
    }

    let queries = Sequences {
        starts: starts("cu_seqlens_q", given.cu_seqlens_q)?,
        used: per_sequence("seqused_q", given.seqused_q)?,
        ..whole(q.entries, q.rows)
    };
    let keys = Sequences {
        starts: starts("cu_seqlens_k", given.cu_seqlens_k)?,
        used: per_sequence("seqused_k", given.seqused_k)?,
        left_padding: per_sequence("left_padding", given.left_padding)?,
        entry_of: per_sequence("cache_batch_idx", given.cache_batch_idx)?,
        ..cache
    };
    Ok(Layout { batch, queries, keys, pages })
}

pub(super) fn whole(entries: u32, rows: u32) -> Sequences {
    Sequences { entries, rows, longest: rows, ..Sequences::default() }
}

fn check_combinations(call: &Call) -> Result<()> {
    let given = &call.optional;
    let (is_packed, is_paged) = (given.cu_seqlens_k.is_some(), given.block_table.is_some());
    require!(
        !(is_packed && is_paged),
        "cu_seqlens_k",
        "cannot describe a paged cache; give its lengths as `seqused_k`"
    );
    require!(
        !(is_packed && given.cache_batch_idx.is_some()),
        "cache_batch_idx",
        "names batch entries, and keys packed by `cu_seqlens_k` have none"
    );
    require!(
        !(is_paged && given.left_padding.is_some()),
        Unsupported("left_padding"),
        "cannot be combined with `block_table`"
    );
    Ok(())
}

/// The page table, and the cache as seen through it.
fn paged(table: &RawTensor, k: &Rows) -> Result<(Pages, Sequences)> {
    let argument = Argument::new("block_table", table).typed(DType::I32)?;
    let [entries, width] = argument.sizes("[batch, pages_per_sequence]")?;
    let [.., table_stride, _] = argument.with_contiguous_rows()?.strides_bytes();
    let (count, page_rows) = (k.entries, k.rows);
    require!(page_rows > 0, "k", "has pages of 0 rows");
    if table.is_empty() {
        return Ok((Pages::default(), whole(entries, 0)));
    }
    require!(count > 0, "k", "has no page for `block_table` to name");
    let rows = width.saturating_mul(page_rows);
    require!(
        rows <= MAX_ROWS,
        Unsupported("block_table"),
        "has {width} pages of {page_rows} keys in a row; the limit is {MAX_ROWS} keys"
    );
    let pages = Pages {
        table: table.address(),
        table_stride,
        rows: Divisor::new(page_rows),
        count,
        ..Pages::default()
    };
    Ok((pages, whole(entries, rows)))
}
