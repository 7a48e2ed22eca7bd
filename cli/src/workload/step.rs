//! What a step of a serving engine adds to a workload.

use flashcore_reference::{Problem, Row, Serving, Tensor};

use super::generate::starts;
use super::{Workload, longest};

/// A mask over the last keys, and its side.
#[derive(Clone, Copy, Debug)]
pub enum Tree {
    Shared(usize),
    PerSequence(usize),
}

/// The type of a cache's slot numbers.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum SlotType {
    I32,
    I64,
}

/// Tokens, and the slots of the cache that they are written to.
#[derive(Clone, Debug)]
pub struct Write {
    pub k: Tensor,
    pub v: Tensor,
    pub slots: Vec<i64>,
}

impl Workload {
    pub fn used_queries(self, lengths: &[usize]) -> Self {
        Self { used_q: Some(lengths.to_vec()), ..self }
    }

    pub fn append_packed(self, lengths: &[usize]) -> Self {
        Self { packed_new: Some(lengths.to_vec()), ..self.append(longest(lengths)) }
    }

    pub fn own_rotary_starts(self) -> Self {
        Self { own_rotary_starts: true, ..self }
    }

    pub fn write_cache(self, slots: SlotType) -> Self {
        Self { written: Some(slots), ..self }
    }

    pub fn chunk(self, positions: usize) -> Self {
        Self { chunk: Some(positions), ..self }
    }

    pub fn tree(self, tree: Tree) -> Self {
        Self { tree: Some(tree), ..self }
    }

    pub fn sm_margin(self, sms: usize) -> Self {
        Self { sm_margin: Some(sms), ..self }
    }

    /// A tree mask keeps every other key, and rotary positions of their own lie anywhere.
    pub(super) fn serving(&self, mut normal: impl FnMut([usize; 4]) -> Tensor) -> Serving {
        let mut serving = Serving::default();
        serving.chunk = self.chunk;
        serving.fp8 = self.descales(&mut normal);
        serving.new_starts = self.packed_new.as_deref().map(starts);
        serving.tree_mask = self.tree.map(|tree| {
            let shape = match tree {
                Tree::Shared(side) => [1, 1, side, side],
                Tree::PerSequence(side) => [1, self.batch, side, side],
            };
            normal(shape).map(|x| (x > 0.0).into())
        });
        let start = |sequence: usize| ((sequence * 37 + 5) % self.seq_k.max(1)) as i32;
        serving.rotary_starts =
            self.own_rotary_starts.then(|| (0..self.batch).map(start).collect());
        serving
    }

    /// A token for each query, bound for the key at its position, and some with no valid slot.
    pub(super) fn write(
        &self,
        problem: &Problem,
        mut normal: impl FnMut([usize; 4]) -> Tensor,
    ) -> Option<Write> {
        let slot_type = self.written?;
        let [pages, page_size, ..] = problem.k.shape();
        let slot = |row: Row| {
            let key = usize::try_from(problem.position(row)).ok();
            key.filter(|&key| key < problem.seq_k(row.sequence)).map_or(-1, |key| {
                let [page, row, _] = problem.key_index(row.sequence, key, 0);
                (page * page_size + row) as i64
            })
        };
        let mut slots: Vec<i64> = problem.rows().filter(|row| row.head == 0).map(slot).collect();
        slots.extend([-1, (pages * page_size) as i64]);
        slots.extend(match slot_type {
            SlotType::I32 => [i32::MIN, i32::MAX].map(i64::from),
            // Their low halves are valid slots.
            SlotType::I64 => [i64::MIN, 1 << 32 | 1],
        });
        let [k, v] = [self.dim, self.dim_v].map(|dim| normal([1, slots.len(), self.kv_heads, dim]));
        Some(Write { k, v, slots })
    }
}
