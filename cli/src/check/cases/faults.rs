//! Inputs that have broken other attention libraries, each named by its fault.

use flashcore_reference::{Element, Problem, Tensor};

use super::{Case, Tier, Trial, case};
use crate::workload::{Extent, Layout, cached, dense, packed};

#[rustfmt::skip]
pub fn all() -> Vec<Case> {
    let one_head = |seq_q, seq_k| dense(1, seq_q, seq_k).heads(1, 1);
    vec![
        case("rows-without-keys", one_head(34, 1).causal()).edit(|p| fill(p, 0.0, 0.0, 1.0)),
        case("rows-without-keys-split", dense(1, 300, 140).causal().splits(2)),
        case("diagonal-bottom-right", one_head(2, 5).causal()),
        case("diagonal-top-left", one_head(2, 5).causal().top_left()),
        case("mask-hides-whole-rows", dense(1, 70, 200).mask(Extent::Shared))
            .edit(|p| every_third_row(&mut p.mask, 0.0)),
        case("bias-hides-whole-rows", dense(1, 70, 200).bias(Extent::Shared))
            .edit(|p| every_third_row(&mut p.bias, f32::NEG_INFINITY)),
        case("most-negative-bias", dense(1, 70, 200).f32_bias(Extent::Shared).splits(1))
            .edit(|p| every_third_row(&mut p.bias, f32::MIN)),
        case("most-negative-bias-split", dense(1, 7, 300).f32_bias(Extent::Shared).splits(2))
            .edit(|p| every_third_row(&mut p.bias, f32::MIN)),
        case("most-negative-bias-after-hidden-keys", dense(1, 400, 400).window(32, 0).f32_bias(Extent::Shared).splits(1))
            .edit(|p| every_third_row(&mut p.bias, f32::MIN)),
        case("residue-overflows-exp", one_head(1, 1)).only(Element::Bf16)
            .edit(|p| fill(p, 133_120.0, 133_120.0, 133_120.0)),
        case("residue-overflows-exp-many-keys", one_head(70, 300)).only(Element::Bf16)
            .edit(|p| fill(p, 133_120.0, 133_120.0, 133_120.0)),
        case("zero-scale-times-infinity", dense(1, 150, 150).causal().scale(0.0)),
        case("negative-scale-times-infinity", dense(1, 150, 150).causal().scale(-0.125)),
        case("finite-initial-maximum", one_head(1, 1).dim(128)).edit(|p| fill(p, 1.0, -4096.0, 1.0)),
        case("sum-overflows-f16", one_head(3, 1024).splits(1)).only(Element::F16)
            .edit(|p| fill(p, 0.0, 0.0, 1000.0)),
        case("maximum-keeps-rising", one_head(70, 600).splits(1)).edit(rising_scores),
        case("late-peak-overflows-weights", dense(1, 70, 900).splits(1)).edit(late_peaks),
        case("late-peak-in-a-neighbour", packed(&[5, 9, 20], &[600; 3]).heads(1, 1).splits(1))
            .edit(late_peaks).trial(Trial::BatchInvariant),
        case("peaked-after-peaked", packed(&[70, 9, 130, 20], &[900, 600, 700, 400]).heads(2, 1).scale(0.5).splits(1))
            .trial(Trial::BatchInvariant),
        case("nan-beyond-used-lengths", cached(5, 128, &[32, 64, 96, 48])),
        case("nan-in-visible-input", dense(4, 70, 200)).edit(plant_nans).trial(Trial::NanSpreads),
        case("nan-in-visible-input-split", dense(4, 3, 300).splits(2)).edit(plant_nans).trial(Trial::NanSpreads),
        case("no-keys", dense(2, 70, 0)),
        case("no-keys-but-sinks", dense(2, 70, 0).sinks()),
        case("no-queries", dense(2, 0, 70)),
        case("no-batch", dense(0, 70, 70)),
        case("empty-packed-sequence", packed(&[1, 0, 1], &[3, 0, 5]).heads(9, 3).causal()),
        case("40-heads-on-8", dense(1, 15, 70).heads(40, 8).causal()),
        case("28-heads-on-4", dense(1, 20, 70).heads(28, 4).causal()),
        case("batch-beyond-grid-limit", dense(65_536, 2, 3).heads(1, 1).dim(8)).tier(Tier::Huge),
        case("heads-beyond-grid-limit", dense(1, 2, 3).heads(65_536, 65_536).dim(8)).tier(Tier::Huge),
        case("offsets-beyond-32-bits", cached(1, 64, &[9, 20, 31, 63]).indexed_cache().append(1).layout(Layout::FarApart))
            .edit(spare_entry_first).only(Element::F16).tier(Tier::Huge),
        case("largest-dim-fits-shared-memory", dense(1, 130, 130).heads(1, 1).dim(256).causal()),
    ]
}

pub fn fill(problem: &mut Problem, q: f32, k: f32, v: f32) {
    for (tensor, value) in [(&mut problem.q, q), (&mut problem.k, k), (&mut problem.v, v)] {
        *tensor = Tensor::filled(tensor.shape(), value);
    }
}

pub fn every_third_row(scores: &mut Option<Tensor>, value: f32) {
    let scores = scores.as_mut().expect("the workload has this tensor");
    for index in scores.row_indices().step_by(3) {
        scores.row_mut(index).fill(value);
    }
}

/// Every block of keys holds a new maximum, so whatever was summed before must be rescaled.
fn rising_scores(problem: &mut Problem) {
    problem.q = problem.q.map(f32::abs);
    problem.k = Tensor::from_fn(problem.k.shape(), |[_, key, _, _]| (key / 16) as f32 / 32.0);
}

/// A few long keys, far apart. In some rows each outweighs all before it by a little, in others by
/// more than half precision holds, or even `f32`; the remaining rows hardly notice it.
pub fn late_peaks(problem: &mut Problem) {
    let length = |key| match key % 600 {
        200 => 4.0,
        350 => 12.0,
        550 => 64.0,
        _ => 1.0,
    };
    let (k, element) = (&problem.k, problem.element);
    let stretch =
        |index: [usize; 4]| element.round(f64::from(k.at(index)) * length(index[1])) as f32;
    problem.k = Tensor::from_fn(k.shape(), stretch);
}

/// One NaN in each of Q, K and V, each in a sequence of its own. The last sequence has none.
pub fn plant_nans(problem: &mut Problem) {
    problem.q.row_mut([0, 1, 0])[5] = f32::NAN;
    problem.k.row_mut([1, 150, 1])[9] = f32::NAN;
    problem.v.row_mut([2, 3, 0])[60] = f32::NAN;
}

/// Leaves out entry 0, which is where an offset that wraps at 2³² would land.
fn spare_entry_first(problem: &mut Problem) {
    problem.keys.entry_of = Some((1..=problem.batch() as i32).collect());
    problem.k = Tensor::normal(problem.k.shape(), problem.element, 1);
    problem.v = Tensor::normal(problem.v.shape(), problem.element, 2);
}
