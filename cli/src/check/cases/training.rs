//! Gradients and dropout.

use flashcore_reference::Element;

use super::faults::{every_third_row, fill};
use super::{Case, Tier, Trial, case};
use crate::workload::{Extent, Layout, Slopes, cached, dense, packed};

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
    let all = [shapes(), options(), through_the_lse(), views(), launches(), faults()]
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
        case("no-keys-but-sinks", dense(2, 70, 0).sinks()),
        case("packed", ragged()).tier(Tier::Full),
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
