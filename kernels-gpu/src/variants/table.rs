//! The table of shipped variants.

use super::{
    Ampere, AmpereTile, BackwardTile, Element, Fp8Step, Hopper, HopperFp8, HopperTile, Kernel,
    Lean, Scores, Target, Tiled, TwoPassTile, Variant, Wide, WideTile,
};

/// Every variant that the library ships.
pub fn shipped() -> impl Iterator<Item = Variant> {
    let hopper = HOPPER.iter().map(|&config| Kernel::Hopper(config));
    let hopper = hopper.chain(HOPPER_FP8.iter().map(|&config| Kernel::HopperFp8(config)));
    let ampere = AMPERE.iter().map(|&config| Kernel::Ampere(config));
    let hopper =
        hopper.chain(HOPPER_BACKWARD.iter().map(|&tile| Kernel::HopperBackward(HopperTile(tile))));
    let hopper =
        hopper.chain(TWO_PASS.iter().map(|&tile| Kernel::TwoPassBackward(TwoPassTile(tile))));
    let hopper =
        hopper.chain(WIDE_BACKWARD.iter().map(|&tile| Kernel::WideBackward(WideTile(tile))));
    let ampere =
        ampere.chain(AMPERE_BACKWARD.iter().map(|&tile| Kernel::AmpereBackward(AmpereTile(tile))));
    let ampere = ampere.chain([Kernel::BiasGradient, Kernel::BiasSum]);
    let hopper = hopper.chain(WIDE.iter().map(|&config| Kernel::Wide(config)));
    let hopper = hopper.chain(SHORT.iter().map(|&config| Kernel::Ampere(config)));
    let lean = |scores| LEAN.iter().map(move |&config| Kernel::Lean(Lean { scores, ..config }));
    let hopper = hopper.chain(lean(Scores::Plain)).chain(lean(Scores::General));
    let hopper = hopper.chain([Kernel::Quantize]);
    let helpers = [
        Kernel::Combine,
        Kernel::Merge,
        Kernel::Append,
        Kernel::BackwardPrepare,
        Kernel::BackwardFinish,
    ];
    let sm_90a = hopper.chain(helpers).flat_map(|kernel| in_both_types(Target::Sm90a, kernel));
    let sm_80 = ampere.chain(helpers).flat_map(|kernel| in_both_types(Target::Sm80, kernel));
    let untyped = [
        (Target::Sm90a, Kernel::Clear),
        (Target::Sm90a, Kernel::Balance),
        (Target::Sm80, Kernel::Balance),
        (Target::Sm90a, Kernel::BlockMask),
        (Target::Sm80, Kernel::BlockMask),
    ];
    let untyped = untyped.map(|(target, kernel)| Variant { target, element: UNTYPED, kernel });
    sm_90a.chain(untyped).chain(sm_80).chain(tiled())
}

/// The element of a kernel that reads none, and so serves both types.
pub const UNTYPED: Element = Element::F16;

/// The ladder at both dims, and the tile sweep.
fn tiled() -> impl Iterator<Item = Variant> {
    let rungs = [64, 128].into_iter().flat_map(Tiled::ladder).map(|(_, config)| config);
    rungs.chain(Tiled::tile_sweep(64)).map(Tiled::variant)
}

fn in_both_types(target: Target, kernel: Kernel) -> [Variant; 2] {
    [Element::F16, Element::Bf16].map(|element| Variant { target, element, kernel })
}

/// A plain kernel with two stages, and one warpgroup for each row group.
pub(super) const fn hopper(dim: u32, block_m: u32, block_n: u32, early_keys: u32) -> Hopper {
    Hopper {
        dim_qk: dim,
        dim_v: dim,
        block_m,
        block_n,
        stages: 2,
        key_groups: 1,
        cluster_blocks: 1,
        early_keys,
        q_in_registers: false,
        fp8_stages: 0,
        scores: Scores::Plain,
        listed: false,
    }
}

#[rustfmt::skip]
const HOPPER: &[Hopper] = &[
    // Enough queries to fill the card.
    Hopper { stages: 4, ..hopper(64, 256, 64, 0) },
    Hopper { stages: 3, ..hopper(64, 192, 128, 8) },
    hopper(64, 128, 128, 32),
    hopper(96, 192, 96, 0),
    hopper(96, 128, 128, 32),
    hopper(128, 128, 128, 64),
    Hopper { dim_v: 128, ..hopper(192, 128, 128, 16) },
    hopper(192, 128, 96, 16),
    hopper(256, 128, 64, 32),
    // Long sequences, where fewer reads from L2 leave power for a higher clock, and dims
    // whose rows the copy engine is slow on.
    Hopper { cluster_blocks: 2, ..hopper(96, 192, 96, 0) },
    Hopper { cluster_blocks: 2, ..hopper(128, 128, 128, 64) },
    Hopper { cluster_blocks: 2, ..hopper(160, 128, 96, 32) },
    Hopper { cluster_blocks: 2, dim_v: 128, ..hopper(192, 128, 128, 16) },
    Hopper { cluster_blocks: 2, ..hopper(192, 128, 96, 16) },
    Hopper { cluster_blocks: 2, ..hopper(256, 128, 64, 32) },
    // Small problems and decode.
    Hopper { stages: 8, key_groups: 2, q_in_registers: true, ..hopper(64, 64, 64, 32) },
    Hopper { stages: 4, key_groups: 2, q_in_registers: true, ..hopper(128, 64, 64, 32) },
    Hopper { stages: 3, ..hopper(128, 64, 128, 64) },
    Hopper { stages: 4, ..hopper(192, 64, 64, 48) },
    Hopper { stages: 3, ..hopper(256, 64, 64, 48) },
    // Decode with more than 64 rows to a KV head.
    Hopper { stages: 5, ..hopper(128, 128, 64, 32) },
    // An e4m3 cache: for prefill, for decode, and for general scores.
    Hopper { fp8_stages: 8, ..hopper(64, 128, 128, 32) },
    Hopper { fp8_stages: 2, ..hopper(128, 128, 128, 32) },
    Hopper { fp8_stages: 7, stages: 4, key_groups: 2, q_in_registers: true, ..hopper(64, 64, 96, 48) },
    Hopper { fp8_stages: 4, q_in_registers: true, ..hopper(128, 64, 96, 48) },
    Hopper { fp8_stages: 2, ..hopper(192, 64, 80, 48) },
    Hopper { fp8_stages: 2, ..hopper(256, 64, 64, 48) },
    Hopper { fp8_stages: 3, scores: Scores::General, ..hopper(128, 128, 64, 0) },
    Hopper { fp8_stages: 2, scores: Scores::General, ..hopper(256, 64, 48, 0) },
    // One score modifier alone.
    Hopper { stages: 3, scores: Scores::Softcap, ..hopper(128, 192, 64, 0) },
    Hopper { scores: Scores::Softcap, ..hopper(256, 128, 64, 32) },
    Hopper { scores: Scores::Alibi, ..hopper(128, 128, 128, 64) },
    Hopper { scores: Scores::Dropout, ..hopper(64, 128, 128, 32) },
    Hopper { stages: 4, scores: Scores::Bias, ..hopper(64, 192, 64, 0) },
    Hopper { stages: 8, key_groups: 2, q_in_registers: true, scores: Scores::Bias, ..hopper(64, 64, 64, 32) },
    // Score modifiers and unusual scales.
    Hopper { stages: 3, scores: Scores::General, ..hopper(64, 192, 64, 0) },
    Hopper { scores: Scores::General, ..hopper(128, 128, 96, 0) },
    Hopper { scores: Scores::General, ..hopper(256, 128, 48, 0) },
    // Block masks.
    Hopper { listed: true, ..hopper(64, 128, 128, 32) },
    Hopper { listed: true, ..hopper(128, 128, 128, 64) },
    Hopper { listed: true, ..hopper(256, 128, 64, 32) },
    Hopper { listed: true, scores: Scores::General, stages: 4, ..hopper(128, 128, 64, 0) },
];

/// A kernel for e4m3 that multiplies by all of V at once, one step after another.
const fn fp8(dim: u32, block_m: u32, block_n: u32, stages: u32) -> HopperFp8 {
    HopperFp8 {
        dim_qk: dim,
        dim_v: dim,
        block_m,
        block_n,
        stages,
        transposed_stages: 3,
        part_v: dim,
        looks_ahead: false,
        early_keys: 0,
        turns_at: None,
    }
}

#[rustfmt::skip]
const HOPPER_FP8: &[HopperFp8] = &[
    // Enough queries to fill the card.
    HopperFp8 { turns_at: Some(Fp8Step::Products), ..fp8(64, 256, 96, 3) },
    HopperFp8 { looks_ahead: true, early_keys: 96, ..fp8(128, 128, 128, 3) },
    HopperFp8 { transposed_stages: 2, part_v: 64, turns_at: Some(Fp8Step::Weights), ..fp8(256, 128, 128, 2) },
    // Small problems and decode.
    HopperFp8 { looks_ahead: true, ..fp8(128, 64, 128, 4) },
];

const fn lean(dim: u32, cluster_blocks: u32) -> Lean {
    Lean {
        dim,
        block_n: 4096 / dim,
        warps: 4,
        blocks_per_sm: 3,
        cluster_blocks,
        scores: Scores::Plain,
    }
}

/// A lone block mostly gets few keys, or is one of many, so at dim 64 it takes less room.
const LEAN: &[Lean] = &[
    Lean { block_n: 32, blocks_per_sm: 4, ..lean(64, 1) },
    lean(64, 2),
    lean(64, 4),
    lean(64, 8),
    lean(128, 1),
    lean(128, 2),
    lean(128, 4),
    lean(128, 8),
];

/// A plain kernel for a lone block, with keys apart from the values.
const fn wide(dim_qk: u32, dim_v: u32) -> Wide {
    Wide {
        dim_qk,
        dim_v,
        latent: false,
        fp8_cache: false,
        cluster_blocks: 1,
        scores: Scores::Plain,
    }
}

const LATENT: Wide = Wide { latent: true, ..wide(576, 512) };

#[rustfmt::skip]
const WIDE: &[Wide] = &[
    // Enough rows for a cluster. A lone block would wait for L2.
    Wide { cluster_blocks: 2, ..wide(384, 384) },
    Wide { cluster_blocks: 2, ..wide(512, 512) },
    // Decode, small pages and chosen keys. Latent attention loads half as much, and needs no cluster.
    wide(256, 256),
    wide(512, 512),
    LATENT,
    Wide { dim_qk: 512, ..LATENT },
    Wide { fp8_cache: true, ..LATENT },
    // Score modifiers and unusual scales.
    Wide { scores: Scores::General, ..wide(576, 512) },
    Wide { scores: Scores::General, ..LATENT },
];

/// A plain kernel, two blocks of which share an SM. A warp with one strip has the registers for Q.
const fn ampere(dim: u32, block_m: u32, block_n: u32) -> Ampere {
    Ampere {
        dim_qk: dim,
        dim_v: dim,
        block_m,
        block_n,
        blocks_per_sm: 2,
        q_in_registers: block_m == 64,
        fp8_cache: false,
        scores: Scores::Plain,
        listed: false,
    }
}

/// Each fits sm_86 and sm_89, and all but the widest fit an A100's SM at least twice.
#[rustfmt::skip]
const AMPERE: &[Ampere] = &[
    // Enough queries to fill the card. From dim 192 on, a warp can hold the output of only one strip.
    ampere(64, 128, 128),
    ampere(96, 128, 64),
    ampere(128, 128, 64),
    Ampere { dim_v: 128, ..ampere(192, 128, 32) },
    ampere(192, 64, 64),
    ampere(256, 64, 32),
    // Small problems, decode, and cards that have room for only one of the tiles above.
    Ampere { blocks_per_sm: 3, q_in_registers: false, ..ampere(64, 64, 128) },
    Ampere { blocks_per_sm: 3, ..ampere(128, 64, 64) },
    // An e4m3 cache.
    Ampere { fp8_cache: true, scores: Scores::General, q_in_registers: false, ..ampere(128, 64, 64) },
    Ampere { fp8_cache: true, scores: Scores::General, q_in_registers: false, ..ampere(256, 64, 32) },
    // Score modifiers and unusual scales.
    Ampere { scores: Scores::General, ..ampere(64, 64, 64) },
    Ampere { scores: Scores::General, q_in_registers: false, ..ampere(128, 64, 64) },
    Ampere { scores: Scores::General, q_in_registers: false, ..ampere(256, 64, 32) },
    // Wide heads and latent attention, whatever their scores.
    Ampere { scores: Scores::General, q_in_registers: false, blocks_per_sm: 1, dim_v: 256, ..ampere(576, 64, 16) },
    // Block masks. On Hopper too, these serve what its own kernels do not.
    Ampere { listed: true, scores: Scores::General, q_in_registers: false, ..ampere(128, 64, 64) },
    Ampere { listed: true, scores: Scores::General, q_in_registers: false, ..ampere(256, 64, 32) },
];

/// For Hopper alone: thousands of short sequences, or of decodes with few keys or with general scores.
#[rustfmt::skip]
const SHORT: &[Ampere] = &[
    Ampere { blocks_per_sm: 16, q_in_registers: true, ..ampere(64, 16, 32) },
    Ampere { blocks_per_sm: 12, q_in_registers: true, ..ampere(128, 16, 32) },
    Ampere { blocks_per_sm: 4, ..ampere(64, 64, 64) },
    Ampere { blocks_per_sm: 3, ..ampere(96, 64, 64) },
    Ampere { blocks_per_sm: 12, q_in_registers: true, scores: Scores::General, ..ampere(64, 16, 32) },
    Ampere { blocks_per_sm: 12, q_in_registers: true, scores: Scores::General, ..ampere(128, 16, 32) },
    Ampere { blocks_per_sm: 3, q_in_registers: false, scores: Scores::General, ..ampere(64, 64, 64) },
];

/// A plain backward kernel with eight warps and two stages.
const fn backward(dim: u32, block_m: u32, block_n: u32) -> BackwardTile {
    BackwardTile {
        dim_qk: dim,
        dim_v: dim,
        block_m,
        part_m: block_m,
        block_n,
        warps: 8,
        stages: 2,
        keys_in_registers: false,
        scores: Scores::Plain,
        listed: false,
    }
}

/// The same for general scores, which need the registers of half a block's.
const fn general(plain: BackwardTile) -> BackwardTile {
    BackwardTile {
        scores: Scores::General,
        part_m: plain.part_m / 2,
        stages: 2 * plain.stages,
        ..plain
    }
}

#[rustfmt::skip]
const HOPPER_BACKWARD: &[BackwardTile] = &[
    BackwardTile { part_m: 64, stages: 4, keys_in_registers: true, ..backward(64, 128, 128) },
    backward(96, 64, 128),
    backward(128, 64, 128),
    BackwardTile { dim_v: 128, ..backward(256, 64, 64) },
    backward(256, 64, 64),
    BackwardTile { scores: Scores::Softcap, ..backward(128, 64, 128) },
    BackwardTile { scores: Scores::Alibi, ..backward(128, 64, 128) },
    BackwardTile { scores: Scores::Dropout, part_m: 64, stages: 4, ..backward(64, 128, 128) },
    general(backward(64, 128, 128)),
    general(backward(128, 64, 128)),
    general(backward(256, 64, 64)),
    // Block masks.
    BackwardTile { listed: true, part_m: 64, stages: 4, keys_in_registers: true, ..backward(64, 128, 128) },
    BackwardTile { listed: true, ..backward(128, 64, 128) },
    BackwardTile { listed: true, ..backward(256, 64, 64) },
    BackwardTile { listed: true, ..general(backward(128, 64, 128)) },
];

#[rustfmt::skip]
const TWO_PASS: &[BackwardTile] = &[
    BackwardTile { stages: 3, keys_in_registers: true, ..backward(160, 64, 64) },
    BackwardTile { stages: 4, keys_in_registers: true, dim_v: 128, ..backward(192, 64, 64) },
    BackwardTile { stages: 3, keys_in_registers: true, ..backward(192, 64, 64) },
    backward(256, 64, 64),
];

#[rustfmt::skip]
const WIDE_BACKWARD: &[BackwardTile] = &[
    BackwardTile { stages: 11, ..backward(512, 64, 64) },
    BackwardTile { stages: 11, scores: Scores::General, ..backward(512, 64, 64) },
];

#[rustfmt::skip]
const AMPERE_BACKWARD: &[BackwardTile] = &[
    BackwardTile { warps: 4, part_m: 32, ..backward(64, 64, 128) },
    BackwardTile { warps: 4, stages: 1, ..backward(128, 64, 64) },
    BackwardTile { stages: 1, ..backward(256, 64, 64) },
    // Short sequences, on Hopper too.
    BackwardTile { warps: 1, stages: 1, ..backward(64, 16, 16) },
    BackwardTile { warps: 2, stages: 1, ..backward(64, 32, 32) },
    BackwardTile { warps: 4, stages: 1, ..backward(64, 64, 64) },
    BackwardTile { warps: 1, stages: 1, ..backward(128, 16, 16) },
    // For the 99 KB of sm_86 and sm_89.
    BackwardTile { part_m: 16, stages: 1, ..backward(256, 64, 64) },
    // Score modifiers, dropout and unusual scales.
    BackwardTile { scores: Scores::General, warps: 4, part_m: 32, ..backward(64, 64, 64) },
    BackwardTile { scores: Scores::General, warps: 4, part_m: 16, ..backward(128, 64, 64) },
    BackwardTile { scores: Scores::General, part_m: 16, stages: 1, ..backward(256, 64, 64) },
    // Block masks.
    BackwardTile { listed: true, scores: Scores::General, warps: 4, part_m: 16, ..backward(128, 64, 64) },
    BackwardTile { listed: true, scores: Scores::General, part_m: 16, stages: 1, ..backward(256, 64, 64) },
];
