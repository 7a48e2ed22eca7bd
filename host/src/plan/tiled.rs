//! What is particular to the `tiled` family, which runs only when it is asked for by name.

use flashcore_kernels::variants::{Scores, Tiled};

use super::family::{Family, Grid, Tile};
use super::needs::{Needs, Uses};

impl Family for Tiled {
    /// It never competes with another kernel, so its speed needs no model.
    fn tile(&self, _: &Needs, _: u32) -> Tile {
        Tile {
            dim_qk: self.dim,
            dim_v: self.dim,
            scores: Scores::General,
            block_m: self.block_m,
            block_n: self.block_n,
            most_heads: 1,
            grid: Grid::OnePerWholeTile,
            key_groups: 1,
            takes_runs: false,
            items_per_sm: 1,
            sms_per_item: 1,
            cycles_per_block: 0,
            cycles_per_item: 0,
        }
    }

    fn refusal(&self, needs: &Needs) -> Option<&'static str> {
        let Uses {
            attention_chunk: _,
            softcap,
            alibi_slopes,
            bias,
            mask,
            block_mask: _,
            tree_mask,
            qv,
            key_indices,
            dropout,
            block_table,
            small_pages: _,
            sm_margin,
            scale_above_one,
        } = needs.uses;
        let options = [
            (softcap, "it takes no `softcap`"),
            (alibi_slopes, "it takes no `alibi_slopes`"),
            (bias, "it takes no `bias`"),
            (mask, "it takes no `mask`"),
            (tree_mask, "it takes no `tree_mask`"),
            (qv, "it takes no `qv`"),
            (key_indices, "it takes no `key_indices`"),
            (sm_margin, "it takes no `sm_margin`"),
            (dropout, "it takes no `dropout`"),
            (block_table, "it takes no `block_table`"),
            (needs.splits > Some(1), "it takes no `splits` above 1"),
            (self.half_scores && scale_above_one, "its f16 scores take no `scale` above 1"),
        ];
        options.into_iter().find_map(|(is_given, reason)| is_given.then_some(reason))
    }
}
