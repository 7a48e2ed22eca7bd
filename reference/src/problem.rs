//! The inputs of attention, and where each sequence's rows are in them.

use std::ops::Range;

use crate::{Dropout, Element, Tensor};

/// Everything that decides the result of a forward pass.
#[derive(Clone, Debug)]
pub struct Problem {
    /// The type of Q, K, V and the output.
    pub element: Element,
    /// `[batch, seq_q, heads, dim]`, or `[1, total_q, heads, dim]` when packed.
    pub q: Tensor,
    /// `[entries, seq_k, kv_heads, dim]`; packed as Q is, or `[pages, page_size, kv_heads, dim]`.
    pub k: Tensor,
    /// As K, with a last axis of its own.
    pub v: Tensor,
    /// Where each sequence's queries are.
    pub queries: Sequences,
    /// Where each sequence's keys and values are.
    pub keys: Sequences,
    /// For each entry, the pages that hold its keys and values.
    pub page_table: Option<Vec<Vec<i32>>>,
    /// What each product is multiplied by; `dim^-0.5` unless given.
    pub scale: Option<f32>,
    /// What position a query has.
    pub alignment: Alignment,
    /// How far before its position a query sees.
    pub window_left: Option<usize>,
    /// How far after its position a query sees; 0 is causal.
    pub window_right: Option<usize>,
    /// The bound of `softcap * tanh(score / softcap)`.
    pub softcap: Option<f32>,
    /// ALiBi's slopes, broadcast to `[1, 1, batch, heads]`.
    pub slopes: Option<Tensor>,
    /// Added to the scores; broadcast to `[batch, heads, seq_q, seq_k]`.
    pub bias: Option<Tensor>,
    /// 0 hides a key; broadcast as the bias is.
    pub mask: Option<Tensor>,
    /// For each head, a logit that joins the softmax's denominator.
    pub sinks: Option<Vec<f32>>,
    /// Which weights are dropped after the softmax.
    pub dropout: Option<Dropout>,
}

/// Where sequences lie in a tensor. By default, sequence `i` is all of batch entry `i`.
#[derive(Clone, Debug, Default)]
pub struct Sequences {
    /// `batch + 1` row numbers: the sequences are packed end to end in entry 0.
    pub starts: Option<Vec<i32>>,
    /// For each sequence, how many of its rows are in use, left padding included.
    pub used: Option<Vec<i32>>,
    /// For each sequence, how many of its first rows to skip.
    pub left_padding: Option<Vec<i32>>,
    /// For each sequence, the entry that holds it.
    pub entry_of: Option<Vec<i32>>,
}

/// Which corner of the score matrix the diagonal runs through.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Alignment {
    /// Query `i` has position `i + seq_k - seq_q`.
    #[default]
    BottomRight,
    /// Query `i` has position `i`.
    TopLeft,
}

/// One row of the output.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Row {
    /// The sequence within the batch.
    pub sequence: usize,
    /// The query within the sequence.
    pub query: usize,
    /// The query head.
    pub head: usize,
}

impl Sequences {
    /// The entry that holds `sequence`, and its rows there, for entries of `capacity` rows.
    pub(crate) fn locate(&self, sequence: usize, capacity: usize) -> (usize, Range<usize>) {
        let read = |array: &Option<Vec<i32>>, index: usize, most: usize| {
            array.as_ref().map(|array| (array[index].max(0) as usize).min(most))
        };
        let start = read(&self.starts, sequence, capacity).unwrap_or(0);
        let room =
            read(&self.starts, sequence + 1, capacity).unwrap_or(capacity).max(start) - start;
        let used = read(&self.used, sequence, room).unwrap_or(room);
        let padding = read(&self.left_padding, sequence, used).unwrap_or(0);
        let own_entry = if self.starts.is_some() { 0 } else { sequence };
        let entry = read(&self.entry_of, sequence, usize::MAX).unwrap_or(own_entry);
        (entry, start + padding..start + used)
    }
}

impl Problem {
    /// Dense attention with no options.
    pub fn new(element: Element, q: Tensor, k: Tensor, v: Tensor) -> Self {
        Self {
            element,
            q,
            k,
            v,
            queries: Sequences::default(),
            keys: Sequences::default(),
            page_table: None,
            scale: None,
            alignment: Alignment::default(),
            window_left: None,
            window_right: None,
            softcap: None,
            slopes: None,
            bias: None,
            mask: None,
            sinks: None,
            dropout: None,
        }
    }

    /// The number of sequences.
    pub fn batch(&self) -> usize {
        self.queries.starts.as_ref().map_or(self.q.shape()[0], |starts| starts.len() - 1)
    }

    /// The number of query heads.
    pub fn heads(&self) -> usize {
        self.q.shape()[2]
    }

    /// The number of queries in a sequence.
    pub fn seq_q(&self, sequence: usize) -> usize {
        self.queries.locate(sequence, self.q.shape()[1]).1.len()
    }

    /// The number of keys in a sequence.
    pub fn seq_k(&self, sequence: usize) -> usize {
        self.locate_keys(sequence).1.len()
    }

    /// Every row of the output.
    pub fn rows(&self) -> impl Iterator<Item = Row> {
        (0..self.batch()).flat_map(move |sequence| {
            (0..self.seq_q(sequence)).flat_map(move |query| {
                (0..self.heads()).map(move |head| Row { sequence, query, head })
            })
        })
    }

    /// The index of `row` in Q and in the output.
    pub fn query_index(&self, row: Row) -> [usize; 3] {
        let (entry, rows) = self.queries.locate(row.sequence, self.q.shape()[1]);
        [entry, rows.start + row.query, row.head]
    }

    /// The index in K and V of a key, counted from the start of its sequence.
    pub fn key_index(&self, sequence: usize, key: usize, kv_head: usize) -> [usize; 3] {
        let (entry, rows) = self.locate_keys(sequence);
        let (slot, page_size) = (rows.start + key, self.k.shape()[1]);
        match &self.page_table {
            Some(table) => [table[entry][slot / page_size] as usize, slot % page_size, kv_head],
            None => [entry, slot, kv_head],
        }
    }

    /// The position of a query among the keys of its sequence.
    pub fn position(&self, row: Row) -> i64 {
        let shift = match self.alignment {
            Alignment::BottomRight => {
                self.seq_k(row.sequence) as i64 - self.seq_q(row.sequence) as i64
            }
            Alignment::TopLeft => 0,
        };
        row.query as i64 + shift
    }

    /// The keys within the window of a query.
    pub fn window(&self, row: Row) -> Range<usize> {
        let (position, seq_k) = (self.position(row), self.seq_k(row.sequence) as i64);
        let first = self.window_left.map_or(0, |left| position - left as i64);
        let end = self.window_right.map_or(seq_k, |right| position + right as i64 + 1);
        first.clamp(0, seq_k) as usize..end.clamp(0, seq_k) as usize
    }

    fn locate_keys(&self, sequence: usize) -> (usize, Range<usize>) {
        let pages = self.page_table.as_ref().map_or(1, |table| table[0].len());
        self.keys.locate(sequence, pages * self.k.shape()[1])
    }
}
