//! The cases of a `lean` kernel, which takes only decodes of one query.

use itertools::iproduct;

use super::distributions::{VALUE_ROW, leading};
use super::faults::{every_third_row, late_peaks};
use super::{Case, Tier, Trial, case};
use crate::kernels::KernelInfo;
use crate::workload::Distribution::{Aligned, HeavyTails, OutlierChannels, Sink};
use crate::workload::{Extent, Layout, Place, Slopes, Workload, cached, dense};

/// Every case of `kernel`, whose CTAs each take a `round` of keys at once. The first is the covering one.
pub fn for_kernel(kernel: &KernelInfo, round: usize) -> Vec<Case> {
    let (n, all) = (kernel.block_n, round * kernel.cluster_blocks as usize);
    // One CTA's work, and that of a cluster in which some warps have a second block.
    let covering = cached(1, all + n + 5, &[n + 1, all + n + 5]).heads(3, 1).splits(1);
    let modifiers = if kernel.modifies_scores { modifiers(n, all) } else { vec![] };
    let others = [edges(n, round, all), options(n, all), modifiers, distributions(round, all)];
    let others = others.into_iter().flatten();
    [case("covering", covering)].into_iter().chain(others.map(|it| it.tier(Tier::Full))).collect()
}

/// Lengths around a block, a CTA's keys and a cluster's, with heads around a tile's rows.
fn edges(n: usize, round: usize, all: usize) -> Vec<Case> {
    let near = [1, 16, n, round, all, 2 * all].into_iter().flat_map(|edge| edge - 1..=edge + 1);
    let lengths: Vec<usize> = near.collect();
    let of = |(heads, splits)| {
        let workload = cached(1, 2 * all + 1, &lengths).heads(heads, 1).splits(splits);
        case(format!("{heads}-heads-in-{splits}"), workload)
    };
    iproduct!([1, 7, 8, 9, 16, 17], [1, 3]).map(of).collect()
}

fn cache(n: usize, all: usize) -> Workload {
    let slots = (2 * all).next_multiple_of(256);
    cached(1, slots, &[all + 21, 0, n + 1, slots - 1]).heads(6, 2).causal().splits(1)
}

fn options(n: usize, all: usize) -> Vec<Case> {
    let cache = || cache(n, all);
    vec![
        case("narrow", cache()),
        case("known-lengths", dense(2, 1, all + 9).heads(4, 2).splits(1)),
        case("71-heads", cache().heads(71, 1)),
        case("padded", cache().layout(Layout::Padded)).trial(Trial::AsContiguous),
        case("top-left", cache().top_left().window(None, n + 2)),
        case("window", cache().window(all + 2, 0)),
        case("sinks", cache().sinks()),
        case("sinks-split", cache().sinks().splits(2)),
        case("append", cache().append(1)),
        case("left-padding", cache().left_padding(&[19, 0, n + 1, all + 3])),
        case("left-padding-in-a-window", cache().left_padding(&[all, 0, 3, 7]).window(all + 2, 0)),
        case("indexed-cache", cache().indexed_cache().append(1)),
        case("indexed-pages", cache().indexed_cache().pages(16)),
        case("small-pages", cache().pages(16)),
        case("pages-of-48-in-a-window", cache().pages(48).window(all + 2, 0).splits(2)),
        case("large-pages", cache().pages(256).layout(Layout::SideBySide)),
        // In a grid of several waves, one CTA takes several rounds of keys alone.
        Case {
            sms: Some(8),
            ..case("crowded", Workload { splits: None, ..cache().heads(16, 16) })
        },
        case("repeated", cache()).trial(Trial::Repeated),
        case("batch-invariant", cache()).trial(Trial::BatchInvariant),
    ]
}

#[rustfmt::skip]
fn modifiers(n: usize, all: usize) -> Vec<Case> {
    let cache = || cache(n, all);
    let unaligned = || dense(3, 1, all + 9).heads(22, 2).splits(1);
    vec![
        case("softcap", cache().softcap(5.0)),
        case("alibi", cache().alibi(Slopes::PerSequenceAndHead).window(all + 2, 0)),
        case("alibi-top-left", cache().alibi(Slopes::PerHead).top_left().window(None, n + 2)),
        case("alibi-bias", cache().alibi(Slopes::PerHead).bias(Extent::Keys).left_padding(&[3, 0, 1, n])),
        case("bias-of-an-indexed-cache", cache().bias(Extent::Full).indexed_cache().append(1)),
        case("bias-in-a-window", cache().bias(Extent::Full).window(all + 2, 0)),
        case("mask-in-a-paged-window", cache().mask(Extent::Full).window(all + 2, 0).pages(16)),
        case("bias", cache().bias(Extent::Full).splits(2)),
        case("unaligned-bias", unaligned().bias(Extent::Heads)),
        case("mask", cache().mask(Extent::Full).sinks()),
        case("padding-mask", cache().mask(Extent::Keys).pages(16)),
        case("unaligned-padding-mask", unaligned().mask(Extent::Keys)),
        case("mask-after-left-padding", cache().mask(Extent::Keys).left_padding(&[19, 0, 1, 3])),
        case("all-modifiers", cache().softcap(5.0).bias(Extent::Keys).mask(Extent::Heads)),
        case("mask-hides-whole-rows", cache().mask(Extent::Full))
            .edit(|p| every_third_row(&mut p.mask, 0.0)),
        case("bias-hides-whole-rows", cache().bias(Extent::Full))
            .edit(|p| every_third_row(&mut p.bias, f32::NEG_INFINITY)),
        case("most-negative-bias", cache().f32_bias(Extent::Full).splits(2))
            .edit(|p| every_third_row(&mut p.bias, f32::MIN)),
        case("negative-scale", cache().scale(-0.1)),
    ]
}

/// Values far from unit normal, in both passes.
fn distributions(round: usize, all: usize) -> Vec<Case> {
    // Enough rows for the unfused computation's worst to be typical.
    let shape = || dense(20, 1, round + 37).heads(8, 8).splits(1);
    let both_passes = |values| shape().values(values).backward();
    let (dominant, is_value_row) = VALUE_ROW;
    vec![
        case("value-row", shape().values(dominant)).trial(is_value_row),
        case("late-peaks", dense(2, 1, 2 * all + 600).heads(8, 1).splits(1)).edit(late_peaks),
        case("values-dominant", both_passes(leading(Place::Last, 18.0))),
        case("values-sink", both_passes(Sink(8.0))),
        case("values-q-is-3k", both_passes(Aligned(3.0))),
        case("values-heavy-tails", both_passes(HeavyTails)),
        case("values-outlier-channels", both_passes(OutlierChannels)),
    ]
}
