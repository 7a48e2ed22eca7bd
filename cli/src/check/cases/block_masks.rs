//! Masks that hide whole tiles, as block masks and as tensors.

use super::{Case, Tier, Trial, case};
use crate::kernels::KernelInfo;
use crate::workload::Distribution::{Aligned, HeavyTails};
use crate::workload::Listing::{FromDense, FromTiles, FromWildTiles, Spoilt};
use crate::workload::Pattern::{Blocks, Documents, Prefix, Random};
use crate::workload::{Extent, Layout, Listing, Slopes, Workload, cached, dense, packed};

/// The cases of the forward pass, and those of the backward pass, which check both.
#[rustfmt::skip]
pub fn all() -> Vec<Case> {
    let cache = || listed(cached(3, 600, &[600, 131]).heads(4, 1).causal(), Extent::Full);
    let long = || dense(2, 4100, 4100).heads(6, 2).dim(128).mask(Extent::Shared);
    let forward = [
        case("decode", cache()),
        case("split", cache().splits(3)).tier(Tier::Full),
        case("pages", cache().pages(24)),
        case("padding", dense(3, 70, 500).mask(Extent::Keys).pattern(Random).listed(FromDense)),
        case("repeated", ragged()).trial(Trial::Repeated).tier(Tier::Full),
    ];
    let both = [
        case("ragged", ragged()),
        case("from-dense", ragged().listed(FromDense).layout(Layout::Padded)).tier(Tier::Full),
        case("whole-tiles", square(384).pattern(Blocks).listed(FromTiles)).tier(Tier::Full),
        case("documents", square(520).pattern(Documents).listed(FromDense).dim(128)),
        case("prefix", square(300).pattern(Prefix).listed(FromDense)).tier(Tier::Full),
        case("nothing-kept", ragged()).edit(|p| p.mask = p.mask.as_ref().map(|mask| mask.map(|_| 0.0))),
        case("all-kept", ragged()).edit(|p| p.mask = p.mask.as_ref().map(|mask| mask.map(|_| 1.0))).tier(Tier::Full),
        case("grouped-heads", listed(dense(2, 130, 260).heads(4, 2), Extent::Full)).tier(Tier::Full),
        case("causal-window", ragged().window(150, 0).sinks()).tier(Tier::Full),
        case("packed", listed(packed(&[130, 0, 9], &[270, 5, 140]).heads(2, 1), Extent::Full)).tier(Tier::Full),
        case("with-every-modifier", ragged().softcap(5.0).alibi(Slopes::PerHead).bias(Extent::Heads).dropout(0.1)).tier(Tier::Full),
        case("deterministic", ragged().deterministic()).trial(Trial::Repeated),
        case("dim-256", ragged().dim(256)).tier(Tier::Full),
        case("heavy-tails", ragged().values(HeavyTails)).tier(Tier::Full),
        case("q-is-3k", listed(square(300), Extent::Shared).values(Aligned(3.0))).tier(Tier::Full),
        case("long", long().pattern(Random).listed(FromDense)).tier(Tier::Huge),
        case("long-deterministic", long().pattern(Random).listed(FromDense).deterministic()).trial(Trial::Repeated).tier(Tier::Huge),
        case("long-as-tensor", long().pattern(Random)).tier(Tier::Huge),
        case("long-documents-as-tensor", long().pattern(Documents)).tier(Tier::Huge),
    ];
    let gradients = both.clone().map(|case| Case {
        name: format!("gradients-{}", case.name),
        workload: case.workload.backward(),
        ..case
    });
    let both = both.map(|case| Case { tier: case.tier.max(Tier::Full), ..case });
    [&forward[..], &both, &gradients].concat()
}

/// Tile numbers and whole lists that are out of range.
///
/// None is deterministic: with its storage overwritten, a block may wait for a turn that never comes.
#[rustfmt::skip]
pub fn malformed() -> Vec<Case> {
    let spoilt = |name: &str, workload: Workload, one_in| {
        case(format!("block-lists-{name}"), workload.listed(Spoilt(one_in))).trial(Trial::WithinBounds)
    };
    let grouped = || listed(dense(2, 130, 260).heads(4, 2), Extent::Full).backward();
    vec![
        case("tile-numbers", ragged().listed(FromWildTiles).backward()),
        spoilt("all-wild", ragged().backward(), 1),
        spoilt("partly-wild", grouped(), 4).tier(Tier::Full),
        spoilt("on-split-pages", listed(cached(3, 600, &[600, 131]).pages(16).splits(2), Extent::Full), 2),
    ]
}

/// Those of a kernel that walks lists of tiles.
pub fn for_kernel(kernel: &KernelInfo) -> Vec<Case> {
    let mut cases = vec![
        case("block-mask", ragged()),
        case("block-mask-causal", listed(dense(2, 200, 400).heads(4, 2).causal(), Extent::Full)),
        case("block-mask-documents", square(520).pattern(Documents).listed(FromDense)),
        case("block-mask-as-tensor", Workload { listing: None, ..ragged() }),
    ];
    if kernel.is_backward {
        cases.push(case("block-mask-deterministic", ragged().deterministic()));
    }
    cases
}

fn listed(workload: Workload, extent: Extent) -> Workload {
    workload.mask(extent).pattern(Random).listed(Listing::FromTiles)
}

fn square(seq: usize) -> Workload {
    dense(1, seq, seq).heads(1, 1).mask(Extent::Shared)
}

/// Three rows of four tiles for each of two heads, with a tail on both axes.
fn ragged() -> Workload {
    listed(dense(1, 270, 400), Extent::Heads)
}
