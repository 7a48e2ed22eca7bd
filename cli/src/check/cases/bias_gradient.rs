//! The gradient of a bias.

use flashcore_reference::Element;

use super::faults::every_third_row;
use super::{Case, Tier, Trial, case};
use crate::workload::Distribution::{Aligned, HeavyTails};
use crate::workload::{Extent, Layout, Slopes, cached, dense, packed};

pub fn bias_gradient() -> Vec<Case> {
    let all = [broadcasts(), options(), sizes()].into_iter().flatten();
    all.map(|case| Case { workload: case.workload.bias_gradient(), ..case }).collect()
}

/// Every set of axes to sum over, dense and packed. A sum over the keys is 0, but for sinks and
/// a gradient of the LSE.
fn broadcasts() -> Vec<Case> {
    let of = |number: u8| {
        let axes = [8, 4, 2, 1].map(|bit| number & bit != 0);
        let name: String = axes
            .iter()
            .zip("bhqk".chars())
            .map(|(&on, axis)| if on { axis } else { '1' })
            .collect();
        let extent = Extent::Axes(axes);
        let even = dense(2, 70, 72).heads(2, 1).sinks().dlse().bias(extent);
        let ragged = packed(&[67, 0, 3], &[41, 5, 70]).sinks().dlse().causal().f32_bias(extent);
        let element =
            if number.count_ones().is_multiple_of(2) { Element::F16 } else { Element::Bf16 };
        [
            case(format!("{name}-dense"), even).only(element).quick_if(number.is_multiple_of(5)),
            case(format!("{name}-packed"), ragged).quick_if(number == 9 || number == 6),
        ]
    };
    (0..16).flat_map(of).collect()
}

#[rustfmt::skip]
fn options() -> Vec<Case> {
    let shape = || dense(3, 40, 90).bias(Extent::Heads);
    let everything = shape().heads(4, 2).window(50, 9).softcap(3.0).alibi(Slopes::PerSequenceAndHead).sinks().mask(Extent::Keys).dropout(0.2).dlse();
    let others = [
        case("softcap", shape().softcap(1.0)),
        case("dropout", shape().dropout(0.5)),
        case("mask", shape().mask(Extent::Full)),
        case("dlse", shape().dlse()),
        case("negative-scale", shape().scale(-0.2).causal().top_left()),
        case("narrow-window", dense(2, 300, 330).heads(1, 1).window(37, 5).bias(Extent::Keys)),
        case("used-lengths", cached(20, 130, &[130, 0, 77]).left_padding(&[66, 0, 3]).used_queries(&[20, 9, 1]).bias(Extent::Heads)),
        case("padded", shape().layout(Layout::Padded)),
        case("loose-dout", shape().dout_layout(Layout::Misaligned)),
        case("heavy-tails", shape().values(HeavyTails)),
        case("q-is-3k", dense(2, 90, 90).bias(Extent::Heads).values(Aligned(3.0))),
        case("hides-whole-rows", shape()).edit(|p| every_third_row(&mut p.bias, f32::NEG_INFINITY)),
        case("most-negative", shape().f32_bias(Extent::Shared)).edit(|p| every_third_row(&mut p.bias, f32::MIN)).trial(Trial::FiniteGradients),
        case("graph", shape().deterministic()).trial(Trial::Replayed { growth: 0 }),
    ];
    let mut cases = vec![case("all-together", everything)];
    cases.extend(others.map(|case| case.tier(Tier::Full)));
    cases
}

#[rustfmt::skip]
fn sizes() -> Vec<Case> {
    vec![
        case("windows-of-49", dense(11, 49, 49).heads(1, 1).dim(32).bias(Extent::Heads)).trial(Trial::Repeated).only(Element::Bf16),
        case("dim-136-on-72", dense(2, 20, 70).heads(1, 1).dims(136, 72).bias(Extent::Heads)).only(Element::F16),
        case("dim-8-on-256", dense(2, 20, 70).heads(1, 1).dims(8, 256).bias(Extent::Heads)).tier(Tier::Full),
        case("one-query-and-key", dense(3, 1, 1).sinks().dlse().bias(Extent::Heads)).tier(Tier::Full),
        case("no-batch", dense(0, 9, 9).bias(Extent::Heads)),
        case("no-keys", dense(2, 9, 0).bias(Extent::Queries)),
        case("no-queries", dense(2, 0, 9).bias(Extent::Keys)),
        case("empty", dense(2, 0, 9).bias(Extent::Heads)),
        case("t5", dense(24, 512, 512).heads(12, 12).bias(Extent::Heads).mask(Extent::Keys)).trial(Trial::Repeated).tier(Tier::Huge),
        case("swin", dense(2000, 49, 49).heads(3, 3).dim(32).bias(Extent::Heads)).trial(Trial::Repeated).tier(Tier::Huge),
    ]
}
