//! What is particular to the `hopper_fp8` family. Its loaders are those of `hopper`.

use flashcore_kernels::abi::{Forward, Problem};
use flashcore_kernels::variants::{Element, HopperFp8, Scores};

use super::family::{Family, Tile};
use super::hopper::forward_parameters;
use super::launch::{MapElement, Parameters};
use super::needs::{Needs, Uses};

/// Multiply-adds of e4m3 that an SM's tensor cores do in a cycle.
const PRODUCTS_PER_CYCLE: u32 = 4096;
/// What a step costs for each key beyond its products, for its waits and its softmax: a fixed part,
/// and a part for each warpgroup that computes.
const CYCLES_PER_KEY: u32 = 3;
const CYCLES_PER_KEY_AND_GROUP: u32 = 4;

impl Family for HopperFp8 {
    fn tile(&self, needs: &Needs, registers: u32) -> Tile {
        let &HopperFp8 { dim_qk, dim_v, block_m, block_n, .. } = self;
        let products = block_m * block_n * (dim_qk + dim_v) / PRODUCTS_PER_CYCLE;
        let per_key = CYCLES_PER_KEY + self.consumers() * CYCLES_PER_KEY_AND_GROUP;
        Tile {
            // It scales the scores itself, whatever the scale.
            scores: Scores::General,
            cycles_per_block: products + block_n * per_key,
            ..self.loaders().tile(needs, registers)
        }
    }

    fn refusal(&self, needs: &Needs) -> Option<&'static str> {
        let Uses {
            alibi_slopes,
            bias,
            mask,
            tree_mask,
            dropout,
            block_mask,
            qv,
            key_indices,
            attention_chunk: _,
            softcap: _,
            block_table: _,
            small_pages: _,
            sm_margin: _,
            scale_above_one: _,
        } = needs.uses;
        let lacks = [
            (alibi_slopes, "`hopper_fp8` takes no `alibi_slopes`"),
            (bias, "`hopper_fp8` takes no `bias`"),
            (mask, "`hopper_fp8` takes no `mask`"),
            (tree_mask, "`hopper_fp8` takes no `tree_mask`"),
            (dropout, "`hopper_fp8` takes no dropout"),
            (block_mask, "`hopper_fp8` takes no `block_mask`"),
            (qv, "`hopper_fp8` takes no `qv`"),
            (key_indices, "`hopper_fp8` takes no `key_indices`"),
        ];
        lacks.into_iter().find_map(|(is_used, reason)| is_used.then_some(reason))
    }

    fn prepare(&self, problem: &mut Problem) {
        self.loaders().prepare(problem);
    }

    fn parameters(&self, _: Element, forward: Forward) -> Parameters {
        forward_parameters(MapElement::Byte, MapElement::Byte, forward)
    }
}
