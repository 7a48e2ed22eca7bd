//! The table of shipped variants.

use super::{Element, Hopper, Kernel, Scores, Target, Variant};

/// Every variant that the library ships.
pub fn shipped() -> impl Iterator<Item = Variant> {
    let forward = HOPPER.iter().map(|&config| Kernel::Hopper(config));
    let kernels = forward.chain([Kernel::Combine, Kernel::Merge, Kernel::Append]);
    kernels.flat_map(|kernel| in_both_types(Target::Sm90a, kernel))
}

fn in_both_types(target: Target, kernel: Kernel) -> [Variant; 2] {
    [Element::F16, Element::Bf16].map(|element| Variant { target, element, kernel })
}

/// A plain kernel with two stages, in which several warpgroups take turns.
const fn hopper(dim: u32, block_m: u32, block_n: u32) -> Hopper {
    Hopper {
        dim_qk: dim,
        dim_v: dim,
        block_m,
        block_n,
        stages: 2,
        q_in_registers: false,
        take_turns: block_m > 64,
        scores: Scores::Plain,
    }
}

#[rustfmt::skip]
const HOPPER: &[Hopper] = &[
    // Enough queries to fill the card.
    hopper(64, 192, 128),
    hopper(64, 128, 128),
    hopper(96, 128, 128),
    hopper(128, 128, 128),
    Hopper { dim_v: 128, ..hopper(192, 128, 128) },
    hopper(192, 128, 96),
    hopper(256, 128, 80),
    // Small problems and decode.
    Hopper { stages: 4, ..hopper(64, 64, 128) },
    Hopper { stages: 3, ..hopper(128, 64, 128) },
    Hopper { stages: 3, ..hopper(256, 64, 64) },
    // Score modifiers and unusual scales.
    Hopper { scores: Scores::General, ..hopper(64, 128, 96) },
    Hopper { scores: Scores::General, ..hopper(128, 128, 96) },
    Hopper { scores: Scores::General, ..hopper(256, 128, 48) },
];
