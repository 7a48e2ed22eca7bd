//! The cases of one kernel, forced by name, with lengths taken from its own tile.

use flashcore_kernels::variants::Scores;
use flashcore_reference::{Element, Problem};

use super::distributions::{VALUE_ROW, few_queries, leading};
use super::faults::late_peaks;
use super::{Case, Tier, Trial, block_masks, case, lean};
use crate::kernels::KernelInfo;
use crate::workload::Distribution::{Aligned, HeavyTails, Normal};
use crate::workload::{
    Chosen, Extent, Fp8Use, Latent, Layout, Place, Slopes, Tree, Workload, cached, dense, packed,
};

/// Every case of `kernel`. One of them is part of the covering subset.
pub fn for_kernel(kernel: &KernelInfo) -> Vec<Case> {
    let cases = match kernel.lean_round {
        Some(round) => lean::for_kernel(kernel, round),
        None => of_any_queries(kernel),
    };
    let force = |(nth, case): (usize, Case)| {
        // Only `narrow` leaves columns of the tile empty.
        let vector = if kernel.fp8.is_some() { 16 } else { 8 };
        let shrink = if case.name == "narrow" { vector } else { 0 };
        let mut workload = case.workload.dims(kernel.dim - shrink, kernel.dim_v - shrink);
        if kernel.is_latent {
            let has_qv = nth % 2 == 1 && kernel.dim > kernel.dim_v;
            workload = workload.latent(if has_qv { Latent::Qv } else { Latent::View });
            if workload.layout == Layout::SideBySide {
                workload.layout = Layout::Transposed;
            }
        }
        let workload = kernel.with_own_modifier(workload);
        let backward = kernel.is_backward || workload.backward;
        Case {
            name: format!("kernels/{}/{}", kernel.name, case.name),
            workload: Workload { backward, fp8: kernel.fp8, ..workload.element(kernel.element) },
            kernel: Some(kernel.name.clone()),
            ..case
        }
    };
    let cases = cases.into_iter().enumerate().map(force);
    cases.flat_map(|case| around_rounded_output(kernel, case)).collect()
}

fn of_any_queries(kernel: &KernelInfo) -> Vec<Case> {
    let (m, n) = (kernel.block_m, kernel.block_n);
    // Two tiles of queries for one block, a tail on both axes, and whole and masked key blocks.
    let covering = dense(1, m + 1, 3 * n + 5).heads(1, 1).causal().splits(1);
    // Likewise with the axes exchanged: a backward kernel holds keys while queries pass.
    let transposed = dense(1, n + m + 5, n + 1).heads(1, 1).causal();
    let covering = if kernel.is_backward { transposed } else { covering };
    let mut cases = vec![Case { sms: Some(1), ..case("covering", covering) }];
    let others = [edges(kernel), options(kernel), key_lists(kernel), distributions(kernel)];
    cases.extend(others.into_iter().flatten().map(|case| case.tier(Tier::Full)));
    cases
}

/// Where one key has all of each row's weight, dQ and dK are about 0, and show how dropout's multiple
/// of its value row was rounded. Twice the row is exact, so only that is held to float64 itself.
fn around_rounded_output(kernel: &KernelInfo, case: Case) -> Vec<Case> {
    let Workload { seq_q, seq_k, backward, values, .. } = case.workload;
    let is_lone = seq_q.min(seq_k) == 1 || !matches!(values, Normal | HeavyTails);
    if !(kernel.scores == Scores::Dropout && backward && is_lone) {
        return vec![case];
    }
    let (name, workload) = (format!("{}-half", case.name), case.workload.clone().dropout(0.5));
    vec![Case { name, workload, ..case.clone() }, case.trial(Trial::GivenOutput)]
}

/// Lengths around the tile's edges. The two element types share the product of query and key
/// lengths between them, and the masks take turns.
fn edges(kernel: &KernelInfo) -> Vec<Case> {
    let (m, n) = (kernel.block_m, kernel.block_n);
    let (queries, keys) = match kernel.is_backward {
        true => (around(&[m], 3 * m + 5), around(&[n], 2 * n + 5)),
        false => (around(&[m], 1023), around(&[n, 2 * n], 1023)),
    };
    let mut cases = Vec::new();
    let mut add = |seq_q, seq_k, mask: usize| {
        let shape = dense(1, seq_q, seq_k).splits(1);
        let (name, workload): (_, Workload) = match mask % 3 {
            0 => ("full", shape),
            1 => ("causal", shape.causal()),
            _ => ("top-left", shape.causal().top_left()),
        };
        let sms = (cases.len() % 2 == 1).then_some(few_sms(kernel));
        cases.push(Case { sms, ..case(format!("{seq_q}x{seq_k}-{name}"), workload) });
    };
    for (i, &seq_q) in queries.iter().enumerate() {
        add(seq_q, seq_q, 1);
        for (j, &seq_k) in keys.iter().enumerate() {
            if (i + j) % 2 == usize::from(kernel.element == Element::Bf16) {
                add(seq_q, seq_k, if seq_q == seq_k { 0 } else { i + j / 2 });
            }
        }
    }
    cases
}

/// Two clusters, or two lone blocks, and one SM over.
fn few_sms(kernel: &KernelInfo) -> u32 {
    2 * kernel.cluster_blocks + 1
}

fn around(edges: &[usize], longest: usize) -> Vec<usize> {
    let near = edges.iter().chain(&[64]).flat_map(|&edge| edge - 1..=edge + 1);
    let mut lengths: Vec<usize> = near.chain([1, longest]).collect();
    lengths.sort_unstable();
    lengths.dedup();
    lengths
}

/// Each option whose code depends on the tile.
fn options(kernel: &KernelInfo) -> Vec<Case> {
    let (m, n) = (kernel.block_m, kernel.block_n);
    let shape = || dense(2, m + 7, 2 * n + 9).splits(1);
    let cache = || cached(m / 4 + 1, 6 * n, &[6 * n, 0, n + 1, 2 * n - 1]).heads(4, 1).causal();
    let mut cases = vec![
        case("narrow", shape().causal()),
        case("grouped-heads", shape().heads(6, 2).causal()),
        case("padded", shape().layout(Layout::Padded)),
        case("window", dense(1, 3 * m, 3 * m + n).window(n + 1, 3).splits(1)),
        case("used-queries", shape().used_queries(&[m + 1, 3]).causal()),
        case("sinks", shape().sinks()),
        case("packed", packed(&[m + 1, 0, 1, m], &[n - 1, 5, 3 * n, n]).causal().splits(1)),
        case("left-padding", cache().left_padding(&[n + 3, 0, 1, 0]).splits(1)),
    ];
    if kernel.fp8 == Some(Fp8Use::All) {
        // Warpgroups may take turns in long tiles alone.
        let mixed = packed(&[m, 70, m], &[1600, 200, 1700]).heads(1, 1).causal().splits(1);
        cases.push(Case { sms: Some(1), ..case("long-and-short-tiles", mixed) });
    }
    if kernel.is_backward {
        cases.extend([
            case("deterministic", shape().heads(2, 1).causal().deterministic()),
            case(
                "deterministic-window",
                dense(1, 3 * n, 3 * n).heads(1, 1).window(n + 1, 3).deterministic(),
            ),
        ]);
    } else if kernel.pages_and_splits {
        cases.extend([
            case("small-pages", cache().pages(16).splits(1)),
            case("large-pages", cache().pages(256).splits(1)),
            case("pages-of-1", cache().pages(1).splits(1)),
            case("pages-of-5-side-by-side", cache().pages(5).layout(Layout::SideBySide)),
            case("71-heads", cached(3, 2 * n, &[n + 1, 2 * n]).heads(71, 1).causal().splits(1)),
            case("one-giant", cached(2, 2500, &[9, 2500, 0]).heads(4, 1).causal()),
            case("split", cache().splits(3)),
            case("late-peaks", dense(1, m, 600).heads(1, 1).splits(1)).edit(late_peaks),
        ]);
    }
    if kernel.modifies_scores {
        cases.extend([
            case("softcap-alibi", shape().softcap(2.0).alibi(Slopes::PerHead).causal()),
            case("mask-bias", shape().heads(4, 2).mask(Extent::Full).bias(Extent::Heads)),
            case("sparse-mask", dense(32, 3, 192).heads(1, 1).mask(Extent::Keys).splits(1))
                .edit(hide_one_key_a_row),
            case("f32-bias-split", cache().f32_bias(Extent::Full).splits(2)),
            case("dropout", shape().heads(4, 2).causal().dropout(0.3)),
            case("negative-scale", shape().scale(-0.1).causal()),
        ]);
    }
    if kernel.scores == Scores::Bias {
        let aligned = |seq_k| dense(2, m + 7, seq_k).heads(4, 2).splits(1);
        cases.extend([
            case("aligned-tail", aligned(2 * n + 24).causal()),
            case("aligned-odd-window", aligned(4 * n).window(n + 3, 5)),
            case("unaligned-bias", aligned(3 * n).layout(Layout::Padded))
                .trial(Trial::AsContiguous),
            case("bias-of-keys", aligned(3 * n).bias(Extent::Keys)),
            case("bias-of-queries", aligned(n + 8).bias(Extent::Queries)),
            case("f32-bias", aligned(2 * n + 8).f32_bias(Extent::Heads)),
        ]);
    }
    if kernel.is_listed {
        cases.extend(block_masks::for_kernel(kernel));
    }
    if kernel.takes_chunks {
        cases.push(case("chunks", dense(1, 2 * m, 2 * m + n).heads(1, 1).chunk(n + 9).splits(1)));
    }
    if kernel.modifies_scores && !kernel.is_backward {
        cases.push(case("tree", cache().tree(Tree::PerSequence(m / 4))));
    }
    cases.into_iter().map(|case| Case { sms: Some(few_sms(kernel)), ..case }).collect()
}

/// Lists that end within a block and with one, over each kind of cache.
fn key_lists(kernel: &KernelInfo) -> Vec<Case> {
    let n = kernel.block_n;
    let cache = |count| {
        cached(3, 5 * n, &[5 * n, 0, 9]).heads(6, 2).chosen(Chosen::AndStrays(count)).splits(1)
    };
    let cases = [
        case("chosen", dense(2, 3, 300).heads(70, 1).chosen(Chosen::Keys(3 * n)).splits(1)),
        case("chosen-pages", cache(2 * n + 1).pages(16).causal()),
        case("chosen-window", cache(n - 1).window(2 * n, 0).left_padding(&[7, 0, 1]).sinks()),
        case("chosen-split", cache(7 * n + 5).pages(5).splits(3)),
        case("chosen-packed", packed(&[2, 0, 3], &[n, 5, 200]).chosen(Chosen::AndStrays(n))),
    ];
    let cases = cases.into_iter().filter(|_| kernel.takes_key_lists);
    cases.map(|case| Case { sms: Some(few_sms(kernel)), ..case }).collect()
}

/// Values far from unit normal. Gradients magnify a forward kernel's errors, so they are checked
/// too, except after the kernels that are only for reading.
fn distributions(kernel: &KernelInfo) -> Vec<Case> {
    // A third block follows another also where two warpgroups take the blocks in turn.
    let shape = few_queries(2 * kernel.block_n + 5);
    let (dominant, is_value_row) = VALUE_ROW;
    // A stored row times its scale must be rounded. A rounded weight would cost far more.
    let is_value_row = if kernel.fp8.is_some() { Trial::AllClose(0.004) } else { is_value_row };
    let backward = kernel.pages_and_splits && kernel.fp8.is_none() && kernel.dim <= 512;
    let both_passes = Workload { backward, ..shape.clone() };
    // A softcap takes the lead away, and dropout scales the row.
    let keeps_row = !matches!(kernel.scores, Scores::Softcap | Scores::Dropout);
    let is_value_row = if keeps_row { is_value_row } else { Trial::Once };
    vec![
        case("value-row", shape.heads(1, 1).values(dominant)).trial(is_value_row),
        case("values-dominant", both_passes.clone().values(leading(Place::Last, 18.0))),
        case("values-q-is-3k", both_passes.clone().values(Aligned(3.0))),
        case("values-heavy-tails", both_passes.values(HeavyTails)),
    ]
}

/// A block of keys then has one hidden key or none, at a place that varies with the sequence.
fn hide_one_key_a_row(problem: &mut Problem) {
    let mask = problem.mask.as_mut().expect("the workload has a mask");
    for (nth, index) in mask.row_indices().enumerate() {
        let row = mask.row_mut(index);
        row.fill(1.0);
        row[nth * 37 % row.len()] = 0.0;
    }
}
