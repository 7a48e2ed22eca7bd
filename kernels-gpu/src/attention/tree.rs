//! The small mask among a sequence's queries, which verifies a tree of speculated tokens.

use super::mask::hide_if;
use crate::abi::TreeMask;
use crate::isa::global::Word;
use crate::isa::loops::{keep_rolled, opaque};
use crate::isa::warp::{sync_warp, warp_vote_any};
use crate::tile::{Accumulator, Extent, Place, Rows};

impl TreeMask {
    /// Hides keys from the rows of these `queries`, in a block whose first key is at the position of
    /// query `first`. Only a block or two meet the mask. The whole warp must call it.
    pub fn apply<N: Extent>(
        &self,
        scores: &mut Accumulator<N>,
        sequence: u32,
        queries: Rows<u32>,
        first: i32,
    ) {
        if !warp_vote_any((-(N::LEN as i32)..self.size as i32).contains(&first)) {
            return;
        }
        let own_first = (first as u32).wrapping_add(Place::first_column());
        for row in 0..2 {
            // Nothing is computed ahead of the branch, where it would take registers from every block.
            let hidden = self.hidden_bits::<N>(opaque(sequence), opaque(queries[row]), own_first);
            scores
                .for_each(|at, score| hide_if(at.row == row && hidden >> at.index & 1 == 1, score));
        }
    }

    /// A bit for each of this thread's scores in a row, whose first is for the key of query `first`.
    fn hidden_bits<N: Extent>(&self, sequence: u32, query: u32, first: u32) -> u64 {
        let row =
            self.address + sequence as u64 * self.batch_stride + query as u64 * self.row_stride;
        let mut hidden = 0;
        for index in 0..opaque(N::LEN / 4) {
            keep_rolled();
            let key = first.wrapping_add(Place { row: 0, index }.column_offset());
            if query.max(key) < self.size {
                // SAFETY: the query and the key are within the mask.
                let byte = unsafe { u8::load(row + key as u64 * self.key_stride) };
                hidden |= ((byte == 0) as u64) << index;
            }
        }
        sync_warp();
        hidden
    }
}
