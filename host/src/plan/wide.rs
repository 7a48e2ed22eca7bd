//! What is particular to the `wide` family: the calls that it is for, its speed and its parameters.

use flashcore_kernels::abi::{
    Cache, Divisor, Forward, Pages, Problem, Sequences, View, WideForward, Window,
};
use flashcore_kernels::variants::{Element, Wide};

use super::family::{Family, Grid, Tile};
use super::hopper::{PRODUCTS_PER_CYCLE, cache_map, query_map};
use super::launch::{MapElement, Parameters};
use super::needs::{Needs, Uses};
use crate::validate::NARROW_DIM;

/// What a step costs beyond its products.
const STEP_CYCLES: u32 = 200;
/// A step takes a cycle longer for so many bytes that its SM reads from L2.
const BYTES_PER_CYCLE: u32 = 128;
/// From a tile's first load to its first product, and from its last product to its last store.
const ITEM_CYCLES: u32 = 4000;

/// What another family says to a call with these options.
pub(super) fn refusal_by_others(qv: bool, key_indices: bool) -> Option<&'static str> {
    let of_qv = qv.then_some("`qv` needs one of Hopper's `wide` kernels");
    of_qv.or(key_indices.then_some("`key_indices` needs one of Hopper's `wide` kernels"))
}

impl Family for Wide {
    fn tile(&self, _: &Needs, _: u32) -> Tile {
        let &Wide { dim_qk, dim_v, cluster_blocks, scores, .. } = self;
        let products = 64 * Self::BLOCK_N * (dim_qk + dim_v) / PRODUCTS_PER_CYCLE;
        let width = if self.fp8_cache { 1 } else { 2 };
        let loaded_bytes = width * Self::BLOCK_N * (self.own_dim() + dim_v) / cluster_blocks;
        Tile {
            dim_qk,
            dim_v,
            scores,
            block_m: self.tile_rows(),
            block_n: Self::BLOCK_N,
            most_heads: self.tile_rows(),
            grid: Grid::Persistent,
            key_groups: 1,
            takes_runs: self.loads().takes_runs(),
            items_per_sm: 1,
            sms_per_item: cluster_blocks,
            cycles_per_block: products + STEP_CYCLES + loaded_bytes / BYTES_PER_CYCLE,
            cycles_per_item: ITEM_CYCLES,
        }
    }

    fn refusal(&self, needs: &Needs) -> Option<&'static str> {
        let Uses {
            qv,
            key_indices,
            attention_chunk: _,
            softcap: _,
            alibi_slopes: _,
            bias: _,
            block_mask: _,
            mask: _,
            tree_mask: _,
            dropout: _,
            block_table: _,
            small_pages: _,
            sm_margin: _,
            scale_above_one: _,
        } = needs.uses;
        if self.latent && !(qv || needs.has_values_in_keys) {
            Some("it needs `qv`, or a `v` that is all of `k` but at most its last 64 columns")
        } else if qv && !self.latent {
            Some("only latent kernels take `qv`")
        } else if self.own_dim() == 0 && (qv || needs.dim_qk > needs.dim_v) {
            Some("it needs keys that are their own values")
        } else if key_indices && self.cluster_blocks > 1 {
            Some("a cluster cannot share the loads of `key_indices`")
        } else {
            None
        }
    }

    fn is_candidate(&self, needs: &Needs) -> bool {
        let is_wide = needs.dim_qk.max(needs.dim_v) > NARROW_DIM;
        let is_latent = needs.uses.qv || (is_wide && needs.has_values_in_keys);
        self.latent == is_latent && (is_wide || is_latent || needs.uses.key_indices)
    }

    fn prepare(&self, problem: &mut Problem) {
        self.loads().prepare(problem);
    }

    fn parameters(&self, element: Element, mut forward: Forward) -> Parameters {
        let problem @ Problem { q, k, v, qv, keys, pages, window, dim_qk, dim_v, .. } =
            forward.problem;
        let (halves, first_extra_column): ((View, u32), _) = match self.latent {
            true if qv.address != 0 => ((qv, dim_v), 0),
            true => ((q, dim_v), dim_v),
            false => ((q, dim_qk), self.dim_v),
        };
        let cache = if self.fp8_cache { MapElement::Byte } else { element.into() };
        let maps = [
            query_map(element.into(), &forward, (q, dim_qk)),
            cache_map(cache, &problem, &k, dim_qk),
            cache_map(cache, &problem, &v, dim_v),
            query_map(element.into(), &forward, halves),
        ];
        if problem.key_lists.address != 0 {
            forward.problem = over_places(problem);
        }
        let cache = Cache { keys, pages, window, unused: [0; 3] };
        let wide = WideForward { forward, cache, first_extra_column, unused: [0; 3] };
        Parameters::Wide { maps, wide }
    }
}

/// The problem in which the places of a list stand for keys.
fn over_places(problem: Problem) -> Problem {
    let (entries, rows) = (problem.batch, problem.key_lists.count);
    Problem {
        keys: Sequences { entries, rows, longest: rows, ..Sequences::default() },
        pages: Pages { chunk_rows: Divisor::new(1), ..Pages::default() },
        window: Window::ALL,
        ..problem
    }
}
