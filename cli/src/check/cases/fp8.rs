//! FP8: a cache that is held to the 16-bit bound, and products that are held to their own.

use flashcore_reference::{Element, Fp8, Problem, Tensor};
use itertools::iproduct;

use super::distributions::{few_queries, leading};
use super::faults::{late_peaks, plant_nans};
use super::steps::step;
use super::{Case, Tier, Trial, case};
use crate::workload::Distribution::{Aligned, Dominant, HeavyTails, OutlierChannels, Sink};
use crate::workload::Fp8Use::{All, Cache, Quantize};
use crate::workload::{Extent, Layout, Place, Rotation, SlotType, cached, dense, packed};

/// The relative RMS error on unit normal inputs.
const ON_NORMAL: Trial = Trial::RelativeRms(0.03);
/// The same where nothing cancels: in a mean of positive values, or the value of one key.
const ON_POSITIVE: Trial = Trial::RelativeRms(0.005);

const LONG: usize = 131_072;

/// Every case with an e4m3 cache, and with e4m3 queries too. The covering subset takes them in turn.
pub fn all() -> Vec<Case> {
    let either = [options(), writes(), values()].concat();
    let in_turn = iproduct!(either.into_iter().zip(0..), [("cache", Cache, 0), ("all", All, 1)])
        .map(|((case, nth), (name, usage, turn))| {
            let tier = if nth % 2 == turn { case.tier } else { case.tier.max(Tier::Full) };
            let (name, workload) = (format!("{name}/{}", case.name), case.workload.fp8(usage));
            Case { name, workload, tier, ..case }
        });
    in_turn.chain(accuracy()).chain(quantized()).collect()
}

#[rustfmt::skip]
fn options() -> Vec<Case> {
    let mixed = || step(&[70, 1, 0, 3], &[150, 260, 40, 3]).dim(128);
    vec![
        case("decode", cached(1, 300, &[300, 129, 0]).heads(8, 2).dim(128).pages(16)),
        case("prefill", dense(2, 150, 270).causal().sinks()),
        case("split", mixed().pages(1).splits(3)),
        case("packed", packed(&[40, 0, 19], &[200, 5, 150]).heads(4, 2).dims(192, 128).causal()),
        case("bias-and-mask", dense(2, 40, 100).bias(Extent::Heads).mask(Extent::Keys)).tier(Tier::Full),
        case("softcap-in-a-window", mixed().softcap(30.0).window(100, 0).dim(256)).tier(Tier::Full),
        case("dim-16", mixed().dim(16).layout(Layout::Padded)).tier(Tier::Full),
        case("dim-80", mixed().dims(80, 48).layout(Layout::SideBySide)).tier(Tier::Full),
        case("indexed", cached(3, 200, &[200, 70]).indexed_cache().left_padding(&[9, 0])).tier(Tier::Full),
        case("one-giant", step(&[1, 1, 30], &[17, 2500, 200]).heads(4, 1).pages(16)).trial(Trial::Repeated).tier(Tier::Full),
        case("no-keys", dense(1, 5, 0)).tier(Tier::Full),
        case("graph", mixed().pages(16).append_packed(&[70, 1, 0, 3])).trial(Trial::Replayed { growth: 0 }),
    ]
}

#[rustfmt::skip]
fn writes() -> Vec<Case> {
    let decode = || cached(2, 80, &[78, 0, 33]).heads(4, 2).causal();
    vec![
        case("append-rotary", decode().append(2).rotary(Rotation::Halves(32))),
        case("write-cache", decode().pages(16).write_cache(SlotType::I32).layout(Layout::SideBySide)),
        case("append", decode().pages(5).append_packed(&[2, 7, 0])).tier(Tier::Full),
        case("append-interleaved", decode().append(2).rotary(Rotation::Interleaved(64))).tier(Tier::Full),
    ]
}

/// Peaked inputs, and the ends of the format.
#[rustfmt::skip]
fn values() -> Vec<Case> {
    let shape = || few_queries(270).heads(2, 2).dim(128);
    let peaked = [
        ("last-key-leads-by-5", leading(Place::Last, 5.0)),
        ("middle-keys-lead-by-14", leading(Place::Middle, 14.0)),
        ("last-key-leads-by-40", leading(Place::Last, 40.0)),
        ("sink", Sink(8.0)),
        ("heavy-tails", HeavyTails),
        ("outlier-channels", OutlierChannels),
        ("q-is-3k", Aligned(3.0)),
    ];
    let peaked = peaked.map(|(name, values)| case(name, shape().values(values)).quick_if(name.contains("14")));
    let others = [
        case("late-peaks", dense(1, 64, 600).heads(1, 1).splits(1)).edit(late_peaks),
        case("every-number", dense(1, 4, 4).heads(1, 1).window(0, 0)).edit(every_number).trial(Trial::AllClose(0.008)),
        case("nan-in-visible-input", dense(4, 3, 200)).edit(plant_nans).trial(Trial::NanSpreads),
    ];
    peaked.into_iter().chain(others).collect()
}

/// The figures that the manual promises.
#[rustfmt::skip]
fn accuracy() -> Vec<Case> {
    let row = |keys| dense(1, 4, keys).heads(1, 1).splits(1).fp8(All);
    let mean = |name, keys| case(name, row(keys)).edit(mean_of_positive_values).trial(ON_POSITIVE);
    let needle = |place| row(LONG).values(Dominant(place, 32.0));
    let normal = iproduct!([64, 128, 256], [("full", None), ("causal", Some(0))]).map(|(dim, (mask, right))| {
        let workload = dense(1, 130, 700).heads(1, 1).dim(dim).window(None, right).fp8(All);
        case(format!("all/rms-dim-{dim}-{mask}"), workload).trial(ON_NORMAL).quick_if((dim, right) == (128, None))
    });
    let others = [
        case("cache/queries-beyond-f16", dense(1, 70, 150).heads(2, 1).fp8(Cache)).edit(queries_beyond_f16).only(Element::Bf16),
        case("cache/queries-beyond-f16-dim-256", dense(1, 70, 70).heads(1, 1).dim(256).fp8(Cache)).edit(queries_beyond_f16).only(Element::Bf16).tier(Tier::Full),
        case("all/rms-131072-keys", dense(1, 64, LONG).heads(1, 1).dim(128).splits(1).fp8(All)).trial(ON_NORMAL).tier(Tier::Huge),
        mean("all/mean-of-16384", 16_384).only(Element::F16),
        mean("all/mean-of-131072", LONG).tier(Tier::Huge),
        case("all/mean-of-131072-dim-128", row(LONG).dim(128)).edit(mean_of_positive_values).trial(ON_POSITIVE).tier(Tier::Huge),
        case("all/mean-of-131072-dim-256", row(LONG).dim(256)).edit(mean_of_positive_values).trial(ON_POSITIVE).tier(Tier::Huge),
        case("all/weighted-mean-of-131072", row(LONG).dim(128)).edit(|p| p.v = p.v.map(f32::abs)).trial(ON_POSITIVE).tier(Tier::Huge),
        case("all/tail-behind-a-sink", row(16_384).values(Sink(13.0))).edit(|p| p.v = p.v.map(f32::abs)).trial(ON_POSITIVE).only(Element::Bf16),
        case("all/needle-first-of-131072", needle(Place::First)).trial(ON_POSITIVE).tier(Tier::Huge),
        case("all/needle-amid-131072", needle(Place::Middle).dim(128)).trial(ON_POSITIVE).tier(Tier::Huge),
        case("all/needle-last-of-131072", needle(Place::Last).splits(7)).trial(ON_POSITIVE).tier(Tier::Huge),
        case("cache/mean-of-131072", row(LONG).fp8(Cache)).edit(mean_of_positive_values).trial(ON_POSITIVE).tier(Tier::Huge),
        case("cache/needle-amid-131072", needle(Place::Middle).dim(128).fp8(Cache)).trial(ON_POSITIVE).tier(Tier::Huge),
    ];
    normal.chain(others).collect()
}

/// Calls that quantise their own inputs. The poison in unused rows must not reach a scale.
#[rustfmt::skip]
fn quantized() -> Vec<Case> {
    let grouped = || dense(2, 70, 300).heads(6, 2);
    let cases = [
        case("sizes-far-apart", grouped().causal()).edit(sizes_far_apart).trial(ON_NORMAL),
        case("packed", packed(&[40, 0, 19], &[200, 5, 150]).dims(80, 48).spare_rows(3)),
        case("used", cached(9, 200, &[200, 70, 0]).left_padding(&[9, 0, 0]).used_queries(&[9, 4, 1])),
        case("transposed", grouped().dim(256).layout(Layout::Transposed).splits(2)).tier(Tier::Full),
        case("padded", grouped().dim(16).layout(Layout::Padded).softcap(30.0)).tier(Tier::Full),
        case("broadcast", grouped().dim(128).layout(Layout::Broadcast(0))).tier(Tier::Full),
        case("zeros", grouped()).edit(|p| p.k = p.k.map(|_| 0.0)).tier(Tier::Full),
        case("no-keys", dense(1, 5, 0)).tier(Tier::Full),
        case("nan-in-visible-input", dense(4, 3, 200)).edit(plant_nans).trial(Trial::NanSpreads).tier(Tier::Full),
        case("graph", grouped()).trial(Trial::Replayed { growth: 0 }),
        case("131072-keys", dense(1, 64, LONG).heads(1, 1).dim(128)).trial(ON_NORMAL).tier(Tier::Huge),
    ];
    let named = |case: Case| Case { name: format!("quantize/{}", case.name), workload: case.workload.fp8(Quantize), ..case };
    cases.map(named).into()
}

/// No one scale would suit two sequences, or two KV heads. The scores stay as they were.
fn sizes_far_apart(problem: &mut Problem) {
    let kv_heads = problem.k.shape()[2];
    for (tensor, sign) in [(&mut problem.q, -1), (&mut problem.k, 1)] {
        let heads = tensor.shape()[2];
        *tensor = Tensor::from_fn(tensor.shape(), |at @ [sequence, _, head, _]| {
            let size = if (sequence + head * kv_heads / heads).is_multiple_of(2) { 9 } else { -9 };
            tensor.at(at) * 2f32.powi(sign * size)
        });
    }
}

/// Some rows are tiny. In others, a huge element meets only zeros, and the rest must stay exact.
fn queries_beyond_f16(Problem { q, k, .. }: &mut Problem) {
    *k = Tensor::from_fn(k.shape(), |at @ [.., column]| if column == 9 { 0.0 } else { k.at(at) });
    *q = Tensor::from_fn(q.shape(), |at @ [_, row, _, column]| match row % 3 {
        0 => q.at(at) * 2f32.powi(-120),
        1 if column == 9 => 2f32.powi(24),
        _ => q.at(at),
    });
}

fn mean_of_positive_values(problem: &mut Problem) {
    (problem.q, problem.v) = (problem.q.map(|_| 0.0), problem.v.map(f32::abs));
}

/// Each query sees one key, and their four values hold every e4m3 number.
fn every_number(problem: &mut Problem) {
    let numbers = Fp8::decode(&Vec::from_iter(0..=u8::MAX));
    let numbers = numbers.into_iter().map(|number| if number.is_nan() { 1.0 } else { number });
    problem.v = Tensor::new(problem.v.shape(), numbers.collect());
}
