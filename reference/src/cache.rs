//! Appending to a KV cache, with rotary embedding.

use crate::{Element, Problem, Row, Tensor};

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
        let used = self.keys.used.as_ref().expect("appending needs the used lengths");
        let mut next = self.clone();
        next.keys.used =
            Some(used.iter().map(|used| used.saturating_add(append.k.shape()[1] as i32)).collect());

        for source @ [sequence, new, kv_head] in append.k.row_indices() {
            let Ok(first) = usize::try_from(used[sequence]) else { continue };
            let Some([entry, row]) = self.cache_row(sequence, first + new) else { continue };
            let target = [entry, row, kv_head];
            next.k.row_mut(target).copy_from_slice(append.k.row(source));
            next.v.row_mut(target).copy_from_slice(append.v.row(source));
            if let Some(rotary) = &append.rotary {
                rotary.rotate(next.k.row_mut(target), first + new, self.element);
            }
        }
        if let Some(rotary) = &append.rotary {
            let ordered = self.window_left.is_some() || self.window_right.is_some();
            for row @ Row { sequence, query, .. } in self.rows() {
                let position = used[sequence].max(0) as usize + if ordered { query } else { 0 };
                rotary.rotate(next.q.row_mut(self.query_index(row)), position, self.element);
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
