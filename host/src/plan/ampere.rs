//! What is particular to the `ampere` family: its speed, and how many of its blocks share an SM.

use flashcore_kernels::variants::Ampere;

use super::dispatch::Tile;

/// Multiply-adds that an SM does in a cycle, if each warp has one strip of rows. Shared memory is
/// then the limit; each further strip shares the same reads.
const PRODUCTS_PER_CYCLE: u32 = 640;
const PRODUCTS_PER_FURTHER_STRIP: u32 = 160;
/// From a tile's first load to its first product, and from its last product to its last store.
const LATENCY_CYCLES: u32 = 1500;

pub(super) fn tile(config: &Ampere) -> Tile {
    let &Ampere { dim_qk, dim_v, block_m, block_n, blocks_per_sm, scores, .. } = config;
    let rate = PRODUCTS_PER_CYCLE + PRODUCTS_PER_FURTHER_STRIP * (config.strips() - 1);
    Tile {
        dim_qk,
        dim_v,
        scores,
        block_m,
        block_n,
        items_per_sm: blocks_per_sm,
        cycles_per_block: blocks_per_sm * block_m * block_n * (dim_qk + dim_v) / rate,
        cycles_per_item: LATENCY_CYCLES + block_m * dim_v / 16,
    }
}
