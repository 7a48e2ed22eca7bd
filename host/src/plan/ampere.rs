//! What is particular to the `ampere` family: its speed, and how many of its blocks share an SM.

use flashcore_kernels::variants::{Ampere, ROW_GROUP, Scores};

use super::family::{Family, Grid, Tile};
use super::needs::{Needs, Uses};
use super::wide;

/// Multiply-adds that an SM does in a cycle, if each warp has one strip of rows.
const PRODUCTS_PER_CYCLE: u32 = 620;
/// What each further strip adds to that, by sharing the same reads of K and V.
const PRODUCTS_PER_FURTHER_STRIP: u32 = 130;
/// The share of its speed that an SM keeps with one block, whose softmax nothing hides.
const LONE_BLOCK_PERCENT: u32 = 70;
/// From a tile's first load to its first product, and from its last product to its last store.
const LATENCY_CYCLES: u32 = 1500;

/// Why neither pass of this family takes a margin.
pub(super) const NO_SM_MARGIN: &str = "it takes no `sm_margin`, since its CTAs go to any free SM";

impl Family for Ampere {
    fn tile(&self, needs: &Needs, registers: u32) -> Tile {
        let &Ampere { dim_qk, dim_v, block_m, block_n, scores, .. } = self;
        let items_per_sm =
            needs.machine.arch.sm().occupancy(self.resources(), registers).blocks.max(1);
        let rate = PRODUCTS_PER_CYCLE + PRODUCTS_PER_FURTHER_STRIP * (self.strips() - 1);
        let rate_of_each =
            if items_per_sm == 1 { rate * LONE_BLOCK_PERCENT / 100 } else { rate / items_per_sm };
        Tile {
            dim_qk,
            dim_v: self.widest_value(),
            scores,
            block_m,
            block_n,
            most_heads: block_m.min(ROW_GROUP),
            grid: Grid::OnePerItem,
            key_groups: 1,
            takes_runs: false,
            items_per_sm,
            sms_per_item: 1,
            cycles_per_block: block_m * block_n * (dim_qk + dim_v) / rate_of_each,
            cycles_per_item: LATENCY_CYCLES + block_m * dim_v / 16,
        }
    }

    fn slice_columns(&self) -> Option<u32> {
        self.is_wide().then_some(self.dim_v)
    }

    fn refusal(&self, needs: &Needs) -> Option<&'static str> {
        let Uses {
            attention_chunk,
            softcap: _,
            alibi_slopes: _,
            bias: _,
            mask: _,
            block_mask: _,
            tree_mask: _,
            qv,
            key_indices,
            dropout: _,
            block_table: _,
            small_pages: _,
            sm_margin,
            scale_above_one: _,
        } = needs.uses;
        if sm_margin {
            Some(NO_SM_MARGIN)
        } else if attention_chunk && self.scores == Scores::Plain {
            Some("only its general kernels take `attention_chunk`")
        } else {
            wide::refusal_by_others(qv, key_indices)
        }
    }
}
