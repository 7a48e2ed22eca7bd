//! Gradients and dropout.

use flashcore_reference::Element;

use super::faults::{every_third_row, fill};
use super::{Case, Tier, Trial, case};
use crate::workload::{Extent, Layout, Slopes, Workload, cached, dense, packed};

#[rustfmt::skip]
pub fn dropout() -> Vec<Case> {
    vec![
        case("full", dense(2, 70, 200).dropout(0.1)),
        case("most-with-rows-without-keys", dense(1, 70, 10).causal().dropout(0.8)),
        case("most-with-an-empty-split", dense(1, 70, 40).splits(2).dropout(0.8)),
        case("nearly-all", dense(1, 70, 400).dropout(0.99)),
        case("grouped-heads", dense(2, 9, 140).heads(10, 2).causal().dropout(0.5)),
        case("window", dense(1, 300, 330).heads(1, 1).window(37, 5).dropout(0.3)),
        case("packed", packed(&[70, 0, 3], &[41, 5, 130]).sinks().dropout(0.3)),
        case("split", cached(3, 500, &[500, 131]).left_padding(&[3, 0]).splits(3).dropout(0.3)),
        case("pages", cached(3, 300, &[299, 131]).pages(16).window(99, 0).dropout(0.3)),
        case("graph", dense(1, 70, 200).dropout(0.3)).trial(Trial::Replayed { growth: 0 }),
    ]
}

pub fn gradients() -> Vec<Case> {
    let all = [
        shapes(),
        few_kv_heads(),
        long_heads(),
        wide_heads(),
        short_sequences(),
        options(),
        through_the_lse(),
        views(),
        launches(),
        faults(),
    ]
    .into_iter()
    .flatten();
    all.map(|case| Case { workload: case.workload.backward(), ..case }).collect()
}

#[rustfmt::skip]
fn shapes() -> Vec<Case> {
    let dims = [(8, 8), (40, 40), (72, 72), (96, 96), (136, 136), (192, 128), (248, 248), (64, 128), (256, 8)];
    let mut cases = vec![
        case("full", dense(2, 100, 150)),
        case("causal", dense(1, 270, 270).causal()),
        case("causal-few-queries", dense(1, 70, 333).causal()).tier(Tier::Full),
        case("causal-few-keys", dense(1, 333, 70).causal()),
        case("top-left-few-queries", dense(1, 70, 333).causal().top_left()),
        case("top-left-few-keys", dense(1, 333, 70).causal().top_left()).tier(Tier::Full),
        case("grouped-heads", dense(2, 50, 140).heads(6, 2).causal()),
        case("28-heads-on-4", dense(1, 20, 70).heads(28, 4).causal()).tier(Tier::Full),
        case("window", dense(1, 400, 450).heads(1, 1).window(70, 20)),
        case("causal-window", dense(1, 600, 600).heads(1, 1).window(130, 0)).tier(Tier::Full),
        case("packed", packed(&[130, 0, 1, 64, 9], &[70, 5, 200, 64, 0]).heads(2, 1).causal()),
        case("nan-beyond-used-lengths", cached(20, 200, &[32, 130, 0, 199])),
        case("left-padding", cached(40, 200, &[200, 150]).left_padding(&[131, 3]).causal()),
        case("many-tiles", dense(5, 2100, 2100).heads(12, 4).dim(128).causal()).tier(Tier::Huge),
        case("65536-tokens", dense(1, 65_536, 65_536).heads(1, 1).causal()).tier(Tier::Huge),
        case("batch-beyond-grid-limit", dense(65_536, 2, 3).heads(1, 1).dim(8)).only(Element::F16).tier(Tier::Huge),
    ];
    cases.extend(dims.map(|(dim, dim_v)| {
        let workload = dense(1, 70, 140).heads(1, 1).dims(dim, dim_v).causal();
        case(format!("dim-{dim}-on-{dim_v}"), workload).quick_if([40, 192].contains(&dim))
    }));
    cases
}

/// The case as it is, and deterministic with its repeats. The covering subset takes what `quick` says.
fn in_both_orders(name: String, workload: Workload, quick: [bool; 2]) -> [Case; 2] {
    let ordered = case(format!("{name}-deterministic"), workload.clone().deterministic());
    [case(name, workload).quick_if(quick[0]), ordered.trial(Trial::Repeated).quick_if(quick[1])]
}

fn huge(cases: [Case; 2]) -> [Case; 2] {
    cases.map(|case| case.tier(Tier::Huge))
}

/// Too few blocks of keys to fill a card, so that several CTAs add up one key's gradient.
#[rustfmt::skip]
fn few_kv_heads() -> Vec<Case> {
    let mut cases = Vec::new();
    for (heads, kv_heads) in [(4, 1), (14, 2), (32, 1)] {
        let name = |layout| format!("{heads}-heads-on-{kv_heads}-{layout}");
        let seq_q = 1200 / heads;
        let of = |workload: Workload| workload.heads(heads, kv_heads);
        let ragged = packed(&[seq_q, 0, 3], &[140, 9, 70]).sinks().causal();
        let long = dense(1, 2100, 2100).dim(128).causal();
        cases.extend(in_both_orders(name("dense"), of(dense(1, seq_q, 140)), [heads == 14, heads == 4]));
        cases.extend(in_both_orders(name("packed"), of(ragged), [heads == 32, false]));
        cases.extend(huge(in_both_orders(name("long"), of(long), [false; 2])));
    }
    cases.extend(in_both_orders("many-queries-on-few-keys".into(), dense(1, 1100, 77).heads(1, 1), [true, false]));
    cases.extend(in_both_orders("4-heads-on-1-window".into(), dense(1, 400, 400).heads(4, 1).window(70, 9).dropout(0.2), [false; 2]));
    cases
}

#[rustfmt::skip]
fn long_heads() -> Vec<Case> {
    let mut cases = Vec::new();
    for (dim, dim_v) in [(160, 160), (192, 192), (192, 128), (256, 256)] {
        let name = |layout| format!("dim-{dim}-on-{dim_v}-{layout}");
        let of = |workload: Workload| workload.dims(dim, dim_v);
        let ragged = packed(&[130, 0, 9], &[150, 5, 70]).heads(2, 1).causal();
        let long = dense(2, 1100, 1100).heads(8, 2).causal();
        cases.extend(in_both_orders(name("dense"), of(dense(1, 130, 200).heads(2, 1)), [dim == 160, false]));
        cases.extend(in_both_orders(name("packed"), of(ragged), [dim_v == 192, false]));
        cases.extend(huge(in_both_orders(name("long"), of(long), [false; 2])));
    }
    cases
}

/// Head dims from 264 to 512.
#[rustfmt::skip]
fn wide_heads() -> Vec<Case> {
    let shape = || dense(1, 70, 90).heads(1, 1).dim(512);
    let ragged = || packed(&[70, 0, 3, 9], &[40, 5, 70, 0]).heads(2, 1).dim(264).spare_rows(7).causal();
    let quick = [
        case("packed-with-sinks", ragged().sinks().dlse()).only(Element::F16),
        case("window-with-modifiers", dense(1, 40, 150).heads(1, 1).dims(320, 392).window(37, 5).softcap(5.0).mask(Extent::Shared).dropout(0.2)).only(Element::Bf16),
    ];
    let full = [
        case("grouped-heads", shape().heads(4, 2).causal()),
        case("rows-without-keys", dense(1, 150, 70).heads(1, 1).dim(512).causal()),
        case("keys-without-queries", dense(1, 10, 200).heads(1, 1).dim(512).causal().top_left()),
        case("window", dense(1, 300, 330).heads(1, 1).dim(384).window(70, 20)),
        case("nan-beyond-used-lengths", cached(20, 150, &[32, 130, 0]).heads(1, 1).dim(512).left_padding(&[3, 70, 0])),
        case("dim-512-on-64", shape().dims(512, 64).causal()),
        case("dim-40-on-504", shape().dims(40, 504).causal()),
        case("transposed", shape().heads(2, 1).layout(Layout::Transposed)),
        case("dout-one-element-in", shape().dout_layout(Layout::Misaligned)),
        case("negative-scale", shape().scale(-0.05)),
        case("large-scale", shape().scale(1.0).causal()),
        case("all-together", ragged().window(50, 9).softcap(5.0).alibi(Slopes::PerHead).sinks().mask(Extent::Shared).bias(Extent::Keys).dropout(0.1)),
        case("shared-keys", dense(1, 300, 70).heads(4, 1).dim(512).deterministic()).trial(Trial::Repeated),
        case("no-keys", dense(2, 70, 0).dim(512)),
    ];
    let huge = [
        case("long", dense(2, 2100, 2100).heads(8, 2).dim(512).causal().deterministic()).trial(Trial::Repeated),
        case("one-long-head", dense(2, 4500, 4500).heads(1, 1).dim(512)),
        case("long-packed", packed(&[1500, 7, 900], &[1500, 300, 1000]).heads(8, 1).dim(448).causal().softcap(30.0)),
    ];
    let all = quick.into_iter().chain(full.map(|case| case.tier(Tier::Full))).chain(huge.map(|case| case.tier(Tier::Huge)));
    all.map(|case| Case { name: format!("wide-{}", case.name), ..case }).collect()
}

/// Sequences of 8 to 64 tokens, whose keys fit one block.
#[rustfmt::skip]
fn short_sequences() -> Vec<Case> {
    let lengths = |count: usize| (0..count).map(|sequence| 8 + sequence * 23 % 57).collect::<Vec<_>>();
    let mixed = |count| packed(&lengths(count), &lengths(count));
    let mut one_long = lengths(9);
    one_long[4] = 300;
    let few = [
        ("dense", dense(9, 33, 33).heads(2, 1), [false, true]),
        ("packed", mixed(9).causal().spare_rows(5), [true, false]),
        ("packed-without-hints", Workload { length_hints: false, ..mixed(9) }, [false; 2]),
        ("packed-beside-a-long-one", packed(&one_long, &one_long).causal(), [false; 2]),
        ("with-every-option", mixed(9).heads(4, 2).softcap(5.0).sinks().bias(Extent::Full).dropout(0.1), [false; 2]),
        ("with-used-lengths", cached(20, 64, &[64, 0, 9, 33]).left_padding(&[3, 0, 9, 1]).causal(), [false; 2]),
        ("300-of-8", dense(300, 8, 8).heads(1, 1).causal(), [false; 2]),
        ("200-packed", mixed(200).heads(1, 1).causal(), [false; 2]),
    ];
    let many = [
        ("700-of-16", dense(700, 16, 16).heads(4, 4)),
        ("400-of-49", dense(400, 49, 49).heads(6, 6).dim(32).bias(Extent::Heads)),
        ("300-of-64", dense(300, 64, 64).heads(8, 2).dim(128).causal()),
        ("600-packed", mixed(600).heads(4, 2).dim(128).causal()),
    ];
    let of = |name, workload, quick| in_both_orders(format!("short-{name}"), workload, quick);
    let few = few.map(|(name, workload, quick)| of(name, workload, quick));
    let many = many.map(|(name, workload)| huge(of(name, workload, [false; 2])));
    few.into_iter().chain(many).flatten().collect()
}

#[rustfmt::skip]
fn options() -> Vec<Case> {
    let shape = || dense(1, 70, 150);
    let ragged = || packed(&[70, 3], &[40, 130]).heads(4, 2);
    vec![
        case("softcap", shape().softcap(2.0).causal()),
        case("alibi", dense(2, 70, 150).alibi(Slopes::PerSequenceAndHead)),
        case("sinks", ragged().sinks().causal()),
        case("mask", shape().heads(4, 2).mask(Extent::Full)),
        case("aligned-mask-and-bias", dense(1, 128, 256).mask(Extent::Shared).bias(Extent::Heads)).tier(Tier::Full),
        case("padding-mask", dense(2, 70, 150).mask(Extent::Keys)).tier(Tier::Full),
        case("bias", shape().bias(Extent::Heads)),
        case("f32-bias", ragged().f32_bias(Extent::Full)),
        case("dropout", dense(2, 70, 150).heads(4, 2).dropout(0.25)),
        case("dropout-window", dense(1, 300, 330).heads(1, 1).window(37, 5).dropout(0.5)),
        case("zero-scale", shape().scale(0.0).causal()),
        case("negative-scale", shape().scale(-0.125).causal()),
        case("large-scale", shape().scale(1.0).causal()).tier(Tier::Full),
        case("all-together", ragged().window(50, 9).softcap(5.0).alibi(Slopes::PerHead).sinks().mask(Extent::Shared).bias(Extent::Keys).dropout(0.1)),
    ]
}

#[rustfmt::skip]
fn through_the_lse() -> Vec<Case> {
    let ragged = || packed(&[70, 0, 3, 9], &[40, 5, 130, 0]).heads(4, 2).spare_rows(7).causal();
    let cases = [
        case("dense", dense(2, 70, 150).heads(4, 2)),
        case("rows-without-keys", dense(1, 150, 70).causal()).tier(Tier::Full),
        case("rows-with-only-a-sink", dense(2, 150, 70).causal().sinks()).tier(Tier::Full),
        case("packed", ragged()).tier(Tier::Full),
        case("no-keys-but-sinks", dense(2, 70, 0).sinks()),
        case("packed-with-sinks", ragged().sinks()),
        case("softcap-and-dropout", dense(1, 70, 150).softcap(2.0).dropout(0.3)),
        case("short", dense(9, 20, 20).heads(4, 2).causal().sinks()).tier(Tier::Full),
        case("deterministic", dense(1, 130, 300).dims(192, 128).deterministic()).tier(Tier::Full),
        case("many-tiles", dense(2, 2100, 2100).heads(12, 4).dim(128).causal()).tier(Tier::Huge),
    ];
    cases.map(|case| Case { name: format!("dlse-{}", case.name), workload: case.workload.dlse(), ..case }).into()
}

#[rustfmt::skip]
fn views() -> Vec<Case> {
    let shape = || dense(2, 70, 70).heads(2, 1).causal();
    vec![
        case("transposed", shape().layout(Layout::Transposed)),
        case("fused-qkv", shape().layout(Layout::Fused)).tier(Tier::Full),
        case("padded", shape().dim(72).layout(Layout::Padded)),
        case("broadcast-batch", shape().layout(Layout::Broadcast(0))).tier(Tier::Full),
        case("transposed-dout", shape().dout_layout(Layout::Transposed)).tier(Tier::Full),
        case("dout-one-element-in", shape().dout_layout(Layout::Misaligned)),
    ]
}

#[rustfmt::skip]
fn launches() -> Vec<Case> {
    let shape = || dense(1, 130, 300).heads(2, 1).causal();
    let repeated = |name, workload| case(name, workload).trial(Trial::Repeated);
    vec![
        repeated("repeated", shape()).only(Element::F16).tier(Tier::Full),
        repeated("deterministic", shape().deterministic()),
        repeated("deterministic-window", dense(1, 400, 400).heads(1, 1).window(140, 30).deterministic()).only(Element::Bf16).tier(Tier::Full),
        repeated("deterministic-packed", packed(&[130, 0, 70], &[300, 5, 270]).sinks().deterministic()).only(Element::F16).tier(Tier::Full),
        repeated("deterministic-large", dense(1, 256, 5000).heads(4, 1).deterministic()).only(Element::Bf16).tier(Tier::Huge),
        // Enough steps that the block which stores dQ's sums passes two turns on at once.
        Case { sms: Some(2), ..case("long-first-block", dense(1, 500, 250).heads(1, 1).dim(128)) },
        case("graph", shape().deterministic()).trial(Trial::Replayed { growth: 0 }),
    ]
}

/// Inputs that have broken the backward pass of other libraries.
#[rustfmt::skip]
fn faults() -> Vec<Case> {
    let shared = || dense(1, 70, 140).heads(1, 1);
    vec![
        case("mask-hides-whole-rows", shared().mask(Extent::Shared)).edit(|p| every_third_row(&mut p.mask, 0.0)),
        case("bias-hides-whole-rows", shared().bias(Extent::Shared))
            .edit(|p| every_third_row(&mut p.bias, f32::NEG_INFINITY)),
        case("most-negative-bias", shared().f32_bias(Extent::Shared))
            .edit(|p| every_third_row(&mut p.bias, f32::MIN)).trial(Trial::FiniteGradients),
        case("residue-overflows-exp", dense(1, 1, 1).heads(1, 1)).only(Element::Bf16)
            .edit(|p| fill(p, 133_120.0, 133_120.0, 133_120.0)).trial(Trial::FiniteGradients),
        case("padding-keys-score-zero", dense(1, 64, 64).heads(1, 1).mask(Extent::Shared)).edit(|p| {
            (p.q, p.k) = (p.q.map(|_| 4.0), p.k.map(|_| -4.0));
            p.mask = p.mask.as_ref().map(|mask| mask.map(|_| 1.0));
        }),
        case("padding-keys-score-zero-plain", dense(1, 70, 70).heads(1, 1))
            .edit(|p| (p.q, p.k) = (p.q.map(|_| 4.0), p.k.map(|_| -4.0))),
        case("one-key-a-sequence", packed(&[5, 70, 1], &[1, 1, 1])),
        case("rows-after-the-last-sequence", packed(&[30, 41], &[50, 9]).spare_rows(150)),
        case("dout-without-strides", dense(2, 70, 70).causal().dout_layout(Layout::Constant)),
        case("no-keys", dense(2, 70, 0)),
        case("no-keys-but-sinks", dense(2, 70, 0).sinks()),
        case("no-queries", dense(2, 0, 70)),
        case("no-batch", dense(0, 70, 70).sinks()),
    ]
}
