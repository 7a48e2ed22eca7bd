//! Faults planted in a real kernel's PTX are found. Instructions are picked by pattern, so that
//! these tests outlive a recompilation.

use std::fs;

use flashcore::unstable::Catalog;
use regex_lite::{Captures, Regex};
use tempfile::TempDir;

use crate::{Finished, flashcore_in};

/// A folder of kernels that holds one shipped kernel, edited.
struct Mutant {
    name: &'static str,
    folder: TempDir,
}

impl Mutant {
    /// Edits the first plain f16 kernel of dim 64 in `family`.
    fn new(family: &str, edit: impl FnOnce(&str) -> String) -> Self {
        let prefix = format!("{family}_f16_d64");
        let is_plain = |name: &str| !name.contains("general") && !name.contains("dropout");
        Self::of_first(|name| name.starts_with(&prefix) && is_plain(name), edit)
    }

    fn of_first(suits: impl Fn(&str) -> bool, edit: impl FnOnce(&str) -> String) -> Self {
        let mut kernels = Catalog::shipped().kernels().iter();
        let kernel = kernels.find(|kernel| suits(&kernel.name)).expect("such a kernel ships");
        let ptx = kernel.ptx().unwrap();
        let edited = edit(&ptx);
        assert!(edited != ptx, "the pattern matches nothing in {}", kernel.name);

        let entry = serde_json::json!({
            "name": kernel.name, "variant": kernel.variant, "sha256": kernel.sha256,
            "registers": kernel.registers, "spill_bytes": 0, "stack_bytes": 0,
        });
        let folder = tempfile::tempdir().unwrap();
        let write = |name: &str, text: &str| fs::write(folder.path().join(name), text).unwrap();
        let header = serde_json::json!({ "format": 2, "layout": flashcore_kernels::LAYOUT });
        write("manifest.jsonl", &format!("{header}\n{entry}\n"));
        write(&format!("{}.ptx", kernel.name), &edited);
        Self { name: &kernel.name, folder }
    }

    fn flashcore(&self, arguments: &str) -> Finished {
        let flags = format!("--device sim --kernels . --kernel {}", self.name);
        flashcore_in(self.folder.path(), &format!("{arguments} {flags}"))
    }

    /// The covering case fails for one of these causes.
    #[track_caller]
    fn assert_caught(&self, causes: &[&str]) {
        self.assert_caught_by("/covering", causes);
    }

    /// `case` fails for one of these causes, and the check goes on to another.
    #[track_caller]
    fn assert_caught_by(&self, case: &str, causes: &[&str]) {
        let report = self
            .flashcore(&format!("check {case} /no-queries/f16-all --full --json"))
            .exits_with(1)
            .json();
        assert_eq!(
            (&report["total"]["failed"], &report["total"]["passed"]),
            (&1.into(), &1.into())
        );
        let failure = &report["failures"][0];
        assert_eq!(failure["kernel"], self.name);
        assert!(
            causes.iter().any(|cause| failure["cause"].to_string().contains(cause)),
            "{failure}"
        );
    }
}

const FAMILIES: [&str; 2] = ["hopper", "ampere"];

/// How the simulator reports a read that nothing orders after the write.
const UNORDERED: &[&str] = &["in flight", "race", "nobody wrote"];

fn regex(pattern: &str) -> Regex {
    Regex::new(pattern).unwrap()
}

/// Turns each choice between a score and -inf into the score.
fn drop_mask(ptx: &str) -> String {
    let choice = regex(r"selp\.f32\s+(%\w+), (?:(%\w+), 0fFF800000|0fFF800000, (%\w+)), %\w+;");
    choice.replace_all(ptx, "mov.b32 $1, $2$3;").into_owned()
}

/// A power of two that many values are multiplied by, itself or as a copy, is the correction for a new maximum.
fn drop_rescale(ptx: &str) -> String {
    let products: Vec<&str> =
        regex(r"mul(\.rn)?\.f32.*").find_iter(ptx).map(|m| m.as_str()).collect();
    let names =
        |text: &str, register: &str| text.split([' ', ',', ';']).any(|word| word == register);
    let uses = |register: &str| products.iter().filter(|product| names(product, register)).count();
    // The compiler may pack both rows' factors into one register on the way.
    let copy = regex(r"(?:mov\.b\d+|cvt\.u\d+\.u\d+|shl\.b64|or\.b64)\s+(?:\{_, )?(%\w+)(.*);");
    let copies: Vec<_> = copy.captures_iter(ptx).collect();
    let uses_with_copies = |register: &str| -> usize {
        let (mut holders, mut next) = (vec![register], 0);
        while let Some(&holder) = holders.get(next) {
            for copy in copies.iter().filter(|copy| names(&copy[2], holder)) {
                if !holders.contains(&&copy[1]) {
                    holders.push(&copy[1]);
                }
            }
            next += 1;
        }
        holders.into_iter().map(uses).sum()
    };
    let replace = |power: &Captures| match uses_with_copies(&power[1]) {
        8.. => format!("mov.b32 {}, 0f3F800000;", &power[1]),
        _ => power[0].to_owned(),
    };
    regex(r"ex2\.approx\S*\s+(%\w+), %\w+;").replace_all(ptx, replace).into_owned()
}

#[test]
fn dropping_the_causal_mask_is_caught() {
    for family in FAMILIES {
        let mutant = Mutant::new(family, drop_mask);
        mutant.assert_caught(&["expected"]);
        // With no tail to mask, only the causal problem goes wrong.
        mutant.flashcore("bench --heads 1 --seq 768").exits_with(0);
        let causal = mutant.flashcore("bench --heads 1 --seq 768 --causal").exits_with(1);
        assert!(causal.stdout.contains("WRONG"), "{}", causal.stdout);
    }
}

#[test]
fn dropping_the_rescale_is_caught() {
    for family in FAMILIES {
        Mutant::new(family, drop_rescale).assert_caught_by("/late-peaks", &["expected"]);
    }
}

#[test]
fn dropping_the_barrier_wait_before_the_first_product_is_caught() {
    let drop_wait = |ptx: &str| {
        let before_product = &ptx[..ptx.find("wgmma.mma_async").unwrap()];
        let wait = regex(r"mbarrier\.try_wait\S*\s+(%?\w+),[^;]*;");
        let last = wait.captures_iter(before_product).last().unwrap();
        let range = last.get(0).unwrap().range();
        format!("{}setp.eq.u32 {}, 0, 0;{}", &ptx[..range.start], &last[1], &ptx[range.end..])
    };
    Mutant::new("hopper", drop_wait).assert_caught(UNORDERED);
}

#[test]
fn dropping_the_barrier_or_the_wait_after_a_copy_is_caught() {
    for pattern in [r"bar\.sync 0;", r"cp\.async\.wait_group \d+;"] {
        let drop_first = |ptx: &str| regex(pattern).replace(ptx, "").into_owned();
        Mutant::new("ampere", drop_first).assert_caught(UNORDERED);
    }
}

#[test]
fn releasing_a_shared_stage_in_one_block_alone_is_caught() {
    // Both of a warp's arrivals then go to its own block, so the count is still right.
    let stay_home = |ptx: &str| {
        let mapping = regex(r"mapa\S*\s+(%\w+), (%\w+), %\w+;");
        mapping.replace_all(ptx, "mov.b32 $1, $2;").into_owned()
    };
    Mutant::of_first(|name| name.starts_with("hopper_f16") && name.ends_with("_c2"), stay_home)
        .assert_caught(UNORDERED);
}

#[test]
fn dropping_the_wait_for_a_product_is_caught() {
    let drop_wait = |ptx: &str| regex(r"wgmma\.wait_group[^;]*;").replace(ptx, "").into_owned();
    Mutant::new("hopper", drop_wait).assert_caught(&["register in flight"]);
}

#[test]
fn an_output_that_is_never_stored_is_caught() {
    let drop_stores =
        |ptx: &str| regex(r"(@!?%?\w+\s+)?st\.global[^;]*;").replace_all(ptx, "").into_owned();
    Mutant::new("hopper", drop_stores).assert_caught(&["was not written"]);
}
