//! Counts instructions by kind.

use std::collections::BTreeMap;
use std::fmt;

use serde::Serialize;

use super::listing::{Instruction, Listing};

/// How often each kind of instruction occurs in the text.
#[derive(Serialize)]
pub struct Mix(pub BTreeMap<String, u64>);

/// What a main loop does.
#[derive(Serialize)]
pub struct LoopMix {
    pub every_trip: Mix,
    pub some_trips: Mix,
}

impl LoopMix {
    /// Counts the opcodes in the main loop of `listing`.
    pub fn of(listing: &Listing) -> Self {
        let main_loop = listing.main_loop();
        Self {
            every_trip: Mix::of_opcodes(&main_loop.every_trip),
            some_trips: Mix::of_opcodes(&main_loop.some_trips),
        }
    }
}

impl Mix {
    /// Counts opcodes, with only the qualifiers that change their cost.
    fn of_opcodes(instructions: &[&Instruction]) -> Self {
        instructions.iter().map(|instruction| short_opcode(instruction)).collect()
    }

    /// Counts SASS loads by their source, and by the bytes that a thread gets.
    pub fn of_loads(instructions: &[Instruction]) -> Self {
        instructions.iter().filter_map(load_width).collect()
    }

    /// The number of instructions.
    pub fn total(&self) -> u64 {
        self.0.values().sum()
    }

    /// The kinds with their counts, the most frequent first.
    pub fn ranked(&self) -> Vec<String> {
        let mut kinds: Vec<_> = self.0.iter().collect();
        kinds.sort_by_key(|(_, count)| std::cmp::Reverse(**count));
        kinds.iter().map(|(kind, count)| format!("{kind} ×{count}")).collect()
    }
}

impl FromIterator<String> for Mix {
    fn from_iter<I: IntoIterator<Item = String>>(kinds: I) -> Self {
        let mut counts = BTreeMap::new();
        kinds.into_iter().for_each(|kind| *counts.entry(kind).or_default() += 1);
        Self(counts)
    }
}

impl fmt::Display for Mix {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.ranked().join(", "))
    }
}

fn short_opcode(instruction: &Instruction) -> String {
    let root = instruction.root();
    let mut qualifiers = instruction.opcode.split('.').skip(1);
    let kept = match root {
        "ld" | "st" => qualifiers.find(|q| {
            ["global", "shared", "local", "param"].iter().any(|space| q.starts_with(space))
        }),
        "cp" | "mbarrier" | "wgmma" | "MUFU" | "WARPGROUP" => qualifiers.next(),
        "add" | "sub" | "mul" | "fma" | "max" | "min" => qualifiers.last(),
        _ => None,
    };
    kept.map_or_else(|| root.to_owned(), |qualifier| format!("{root}.{qualifier}"))
}

fn load_width(instruction: &Instruction) -> Option<String> {
    let source = match instruction.root() {
        "UTMALDG" | "UBLKCP" => return Some("TMA".into()),
        "LDG" => "global",
        "LDGSTS" => "cp.async",
        "LDS" => "shared",
        "LDSM" => "ldmatrix",
        "LDL" => "local",
        "LD" => "generic",
        _ => return None,
    };
    // `LDSM` ends in a count of matrices, of which each thread gets four bytes.
    let bytes = instruction.opcode.split('.').find_map(|qualifier| match qualifier {
        "U8" | "S8" => Some(1),
        "U16" | "S16" => Some(2),
        "64" | "2" => Some(8),
        "128" | "4" => Some(16),
        _ => None,
    });
    Some(format!("{source} {} B", bytes.unwrap_or(4)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn loads_are_counted_by_source_and_width() {
        let sass = "LDG.E.U16.CONSTANT R0, [R2.64]; LDG.E.LTC128B R0, [R2.64]; LDS.64 R0, [R2];
            LDGSTS.E.BYPASS.LTC128B.128 [R1], [R2.64]; LDSM.16.MT88.4 R4, [R1]; LDSM.16.M88.4 R4, [R1];
            LDSM.16.M88 R4, [R1]; UTMALDG.4D [UR8], [UR4]; STS.128 [R1], R4; LDC R1, c[0x0][0x28];";
        assert_eq!(
            Mix::of_loads(&Listing::parse(sass).instructions).to_string(),
            "ldmatrix 16 B ×2, TMA ×1, cp.async 16 B ×1, global 2 B ×1, global 4 B ×1, \
             ldmatrix 4 B ×1, shared 8 B ×1"
        );
    }

    #[test]
    fn opcodes_keep_the_qualifiers_that_matter() {
        let listing = Listing::parse(
            "fma.rn.f32 a, a, a, a; fma.rn.ftz.f32 a, a, a, a; ld.volatile.shared.b32 a, [b];
             { wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {a, b}, c; } cvt.rn.f16x2.f32 a, b, c;",
        );
        let mix = Mix::of_opcodes(&listing.instructions.iter().collect::<Vec<_>>());
        assert_eq!(mix.to_string(), "fma.f32 ×2, cvt ×1, ld.shared ×1, wgmma.mma_async ×1");
        assert_eq!(mix.total(), 5);
    }
}
