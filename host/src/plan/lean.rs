//! What is particular to the `lean` family.

use flashcore_kernels::variants::Lean;

use super::ampere::NO_SM_MARGIN;
use super::family::{Family, Grid, Tile};
use super::needs::{Needs, Uses};
use super::wide;

/// From a warp's loads to its next ones.
const ROUND_CYCLES: u32 = 2000;
/// Finding the work, and joining the results.
const LATENCY_CYCLES: u32 = 2500;

impl Family for Lean {
    fn tile(&self, needs: &Needs, registers: u32) -> Tile {
        let &Lean { dim, block_n, warps, cluster_blocks, scores, .. } = self;
        Tile {
            dim_qk: dim,
            dim_v: dim,
            scores,
            block_m: Self::BLOCK_M,
            block_n,
            most_heads: self.most_heads(),
            grid: Grid::OnePerHostItem,
            key_groups: warps * cluster_blocks,
            takes_runs: false,
            items_per_sm: needs
                .machine
                .arch
                .sm()
                .occupancy(self.resources(), registers)
                .blocks
                .max(1),
            sms_per_item: cluster_blocks,
            cycles_per_block: ROUND_CYCLES / (warps * cluster_blocks),
            cycles_per_item: LATENCY_CYCLES,
        }
    }

    fn refusal(&self, needs: &Needs) -> Option<&'static str> {
        let Uses {
            attention_chunk,
            softcap: _,
            alibi_slopes: _,
            bias: _,
            mask: _,
            block_mask: _,
            tree_mask,
            qv,
            key_indices,
            dropout,
            block_table: _,
            small_pages,
            sm_margin,
            scale_above_one: _,
        } = needs.uses;
        let lacks = [
            (
                !needs.is_simple_decode,
                "it takes one query a sequence, with no `cu_seqlens` or `seqused_q`",
            ),
            (attention_chunk, "it takes no `attention_chunk`"),
            (tree_mask, "it takes no `tree_mask`"),
            (dropout, "it takes no `dropout`"),
            (small_pages, "its pages must be a multiple of 16 keys"),
            (sm_margin, NO_SM_MARGIN),
        ];
        let lack = lacks.into_iter().find_map(|(applies, reason)| applies.then_some(reason));
        lack.or(wide::refusal_by_others(qv, key_indices))
    }

    /// It is picked by [rules](super::spread) that the model cannot see.
    fn is_candidate(&self, _: &Needs) -> bool {
        false
    }
}
