//! Writing to a KV cache: by appending, with rotary embedding, or to numbered slots.

use crate::{Element, Problem, Row, Sequences, Serving, Tensor};

/// New keys and values, to be written after the used part of each sequence's cache.
#[derive(Clone, Debug)]
pub struct Append {
    /// `[batch, new, kv_heads, dim]`.
    pub k: Tensor,
    /// As `k`, with a last axis of its own.
    pub v: Tensor,
    /// The rotation of the new keys and of the queries.
    pub rotary: Option<Rotary>,
}

/// Rotary position embedding of the first `2 * pairs` columns.
#[derive(Clone, Debug)]
pub struct Rotary {
    /// `[1, 1, positions, pairs]`.
    pub cos: Tensor,
    /// As `cos`.
    pub sin: Tensor,
    /// Whether pair `i` is columns `2i` and `2i + 1`, rather than `i` and `i + pairs`.
    pub interleaved: bool,
}

impl Rotary {
    fn rotate(&self, row: &mut [f32], position: usize, element: Element) {
        let position = position.min(self.cos.shape()[2] - 1);
        let (cos, sin) = (self.cos.row([0, 0, position]), self.sin.row([0, 0, position]));
        for pair in 0..cos.len() {
            let (a, b) =
                if self.interleaved { (2 * pair, 2 * pair + 1) } else { (pair, pair + cos.len()) };
            let [x, y, cos, sin] = [row[a], row[b], cos[pair], sin[pair]].map(f64::from);
            row[a] = element.round(x * cos - y * sin) as f32;
            row[b] = element.round(x * sin + y * cos) as f32;
        }
    }
}

impl Problem {
    /// The problem that attention sees once the new rows are in the cache and Q is rotated.
    ///
    /// As in flash-attn 2, a new key's rotary position is its slot in the cache, left padding
    /// included. Under a causal mask or a window, query `i` has the position of new key `i`;
    /// otherwise every query has that of the first.
    ///
    /// A new row is dropped if its sequence's used length, its entry, its slot or its page is out
    /// of range.
    pub fn after(&self, append: &Append) -> Self {
        self.after_in(&Serving::default(), append)
    }

    /// As [`after`](Self::after), in a serving step. Chunks count as a window.
    pub fn after_in(&self, serving: &Serving, append: &Append) -> Self {
        let used = self.keys.used.as_ref().expect("appending needs the used lengths");
        let new_rows = Sequences { starts: serving.new_starts.clone(), ..Sequences::default() };
        let rotate = |vector: &mut [f32], sequence: usize, offset: usize| {
            let first = serving.rotary_starts.as_ref().unwrap_or(used)[sequence].max(0) as usize;
            if let Some(rotary) = &append.rotary {
                rotary.rotate(vector, first + offset, self.element);
            }
        };
        let (mut next, mut grown) = (self.clone(), used.clone());
        for sequence in 0..self.batch() {
            let (source, rows) = new_rows.locate(sequence, append.k.shape()[1]);
            grown[sequence] = used[sequence].saturating_add(rows.len() as i32);
            let Ok(first) = usize::try_from(used[sequence]) else { continue };
            for (new, source_row) in rows.enumerate() {
                let Some([entry, row]) = self.cache_row(sequence, first + new) else { continue };
                for kv_head in 0..self.k.shape()[2] {
                    let (from, to) = ([source, source_row, kv_head], [entry, row, kv_head]);
                    next.k.row_mut(to).copy_from_slice(append.k.row(from));
                    next.v.row_mut(to).copy_from_slice(append.v.row(from));
                    rotate(next.k.row_mut(to), sequence, new);
                    if let Some(fp8) = &serving.fp8 {
                        fp8.store(sequence, kv_head, next.k.row_mut(to), next.v.row_mut(to));
                    }
                }
            }
        }
        next.keys.used = Some(grown);
        if append.rotary.is_some() {
            let ordered = self.window_left.or(self.window_right).or(serving.chunk).is_some();
            for row @ Row { sequence, query, .. } in self.rows() {
                rotate(
                    next.q.row_mut(self.query_index(row)),
                    sequence,
                    if ordered { query } else { 0 },
                );
            }
        }
        next
    }

    /// The entry or page of K, and the row there, that is a sequence's `slot`, if there is one.
    fn cache_row(&self, sequence: usize, slot: usize) -> Option<[usize; 2]> {
        let [entries, rows, ..] = self.k.shape();
        let own =
            self.keys.entry_of.as_ref().map_or(sequence as i32, |entry_of| entry_of[sequence]);
        let (entry, row) = match &self.page_table {
            Some(table) => (*table.get(usize::try_from(own).ok()?)?.get(slot / rows)?, slot % rows),
            None => (own, slot),
        };
        let entry = usize::try_from(entry).ok()?;
        (entry < entries && row < rows).then_some([entry, row])
    }
}

/// Copies each token of `new`, `[1, tokens, kv_heads, dim]`, to its slot of a `cache` of
/// `[pages, page_size, kv_heads, dim]`. A token whose slot is out of range is skipped.
pub fn write_cache(cache: &mut Tensor, new: &Tensor, slots: &[i64]) {
    let [pages, page_size, ..] = cache.shape();
    for source @ [_, token, kv_head] in new.row_indices() {
        if let Some(slot) =
            usize::try_from(slots[token]).ok().filter(|&slot| slot < pages * page_size)
        {
            cache
                .row_mut([slot / page_size, slot % page_size, kv_head])
                .copy_from_slice(new.row(source));
        }
    }
}
