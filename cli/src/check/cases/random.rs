//! Seeded combinations of shapes, strides, options and values.

use flashcore_reference::Element;
use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};

use super::distributions::{LEADS, few_queries, leading};
use super::steps::step;
use super::{Case, FEW_SMS, case};
use crate::workload::{
    Distribution, Extent, Fp8Use, Layout, Listing, Pattern, Place, Rotation, Slopes, SlotType,
    Tree, Workload, cached, dense, packed,
};

/// The seeds below this are part of the covering subset.
const QUICK_SEEDS: u64 = 24;

/// The one case that belongs to `seed`.
pub fn random(seed: u64) -> Case {
    let mut dice = Dice(SmallRng::seed_from_u64(seed));
    let workload = dice.sequences();
    let workload = dice.heads_and_dims(workload);
    let workload = dice.score_options(workload);
    let workload = dice.launch_options(workload).seed(seed);
    let sms = dice.maybe(0.5, |_| FEW_SMS);
    let workload =
        Workload { values: dice.maybe(0.5, Dice::values).unwrap_or(workload.values), ..workload };
    Case { sms, ..case(format!("random/{seed:04}"), workload) }.quick_if(seed < QUICK_SEEDS)
}

/// The one case with gradients that belongs to `seed`.
pub fn random_gradients(seed: u64) -> Case {
    let mut dice = Dice(SmallRng::seed_from_u64(!seed));
    let workload = dice.training_sequences();
    let workload = dice.heads_and_dims(workload);
    let workload = dice.score_options(workload);
    let workload = Workload {
        dropout: dice.maybe(0.2, |dice| dice.pick(&[0.1, 0.5])),
        dlse: seed % 3 == 1,
        deterministic: dice.0.random_bool(0.3),
        dout_layout: dice.maybe(0.2, |dice| dice.pick(&[Layout::Transposed, Layout::Misaligned])),
        ..dice.launch_options(workload).seed(seed).backward()
    };
    let bias_gradient = workload.bias.is_some() && workload.sm_margin.is_none();
    let workload = Workload { bias_gradient, ..workload };
    let (name, sms) = (format!("random-gradients/{seed:04}"), dice.maybe(0.5, |_| FEW_SMS));
    Case { sms, ..case(name, workload) }.quick_if(seed < QUICK_SEEDS / 4)
}

/// The one case with gradients, on values far from unit normal, that belongs to `seed`.
pub fn random_values(seed: u64) -> Case {
    let mut dice = Dice(SmallRng::seed_from_u64(seed | 1 << 63));
    let shape = few_queries(dice.0.random_range(130..=300));
    let workload = dice.heads_and_dims(shape.clone()).heads(shape.heads, shape.kv_heads);
    // Leads are measured at the default scale.
    let workload = Workload { scale: None, ..dice.score_options(workload) };
    let workload = dice.launch_options(workload).values(dice.values()).seed(seed).backward();
    case(format!("random-values/{seed:04}"), workload).quick_if(seed < QUICK_SEEDS / 8)
}

/// The one step of a serving engine that belongs to `seed`.
pub fn random_step(seed: u64) -> Case {
    let mut dice = Dice(SmallRng::seed_from_u64(seed | 1 << 62));
    let workload = dice.requests();
    let workload = dice.heads_and_dims(workload);
    let workload = dice.score_options(workload);
    let workload = dice.launch_options(workload).seed(seed);
    let workload = dice.step_options(workload);
    let sms = dice.maybe(0.5, |_| FEW_SMS);
    let workload = match dice.maybe(0.3, |dice| dice.pick(&[Fp8Use::Cache, Fp8Use::All])) {
        Some(usage) => {
            let [dim, dim_v] = [workload.dim, workload.dim_v].map(|dim| dim.next_multiple_of(16));
            workload.dims(dim, dim_v).fp8(usage)
        }
        None => workload,
    };
    Case { sms, ..case(format!("random-steps/{seed:04}"), workload) }
        .quick_if(seed < QUICK_SEEDS / 2)
}

/// The one case with a mask of empty, full and partial tiles that belongs to `seed`. Every other
/// one has gradients.
pub fn random_masks(seed: u64) -> Case {
    use Extent::{Full, Heads, Keys, Shared};
    let mut dice = Dice(SmallRng::seed_from_u64(seed | 1 << 61));
    let backward = seed.is_multiple_of(2);
    let workload = match (dice.0.random_range(0..3), backward) {
        (0, true) => dice.training_sequences(),
        (0, false) => dice.sequences(),
        _ => dense(dice.0.random_range(1..=2), 1 + dice.length(400), 1 + dice.length(520)),
    };
    let workload = dice.heads_and_dims(workload);
    let with_options = dice.maybe(0.4, |dice| dice.score_options(workload.clone()));
    let workload = Workload {
        listing: dice.maybe(0.85, |dice| dice.pick(&[Listing::FromDense, Listing::FromTiles])),
        deterministic: dice.0.random_bool(0.3),
        backward,
        ..dice.launch_options(with_options.unwrap_or(workload)).seed(seed)
    };
    let workload =
        workload.mask(dice.pick(&[Full, Full, Heads, Shared, Keys])).pattern(Pattern::Random);
    let (name, sms) = (format!("random-masks/{seed:04}"), dice.maybe(0.5, |_| FEW_SMS));
    Case { sms, ..case(name, workload) }.quick_if(seed < QUICK_SEEDS / 6)
}

struct Dice(SmallRng);

impl Dice {
    fn sequences(&mut self) -> Workload {
        let batch = self.0.random_range(1..=3);
        let most_queries = self.pick(&[1, 4, 16, 70, 200]);
        let (seq_q, seq_k) = (self.length(most_queries).max(1), self.length(450).max(1));
        match self.0.random_range(0..4) {
            0 => dense(batch, seq_q, seq_k),
            1 => packed(&self.lengths(batch, most_queries), &self.lengths(batch, seq_k)),
            2 => {
                let queries = self.lengths(batch, most_queries);
                let cache = self.cache(batch, 0, seq_k, 0);
                cache.packed_queries(&queries)
            }
            _ if self.0.random() => self.cache(batch, seq_q, seq_k, 0),
            _ => self.cache(batch, seq_q, seq_k, seq_q).append(seq_q),
        }
    }

    fn requests(&mut self) -> Workload {
        let batch = self.0.random_range(1..=5);
        let mut lengths = |choices: &[usize]| -> Vec<usize> {
            let length = |dice: &mut Self| {
                let most = dice.pick(choices);
                dice.length(most)
            };
            (0..batch).map(|_| length(self)).collect()
        };
        let (queries, keys) = (lengths(&[1, 2, 4, 16, 80]), lengths(&[20, 150, 150, 400, 1800]));
        let workload = step(&queries, &keys);
        let workload = match self.0.random_range(0..4) {
            0 => workload.append_packed(&queries),
            1 => workload.write_cache(self.pick(&[SlotType::I32, SlotType::I64])),
            2 => Workload { packed_q: None, ..workload.used_queries(&queries) },
            _ => workload
                .used_queries(&queries.iter().map(|&most| self.length(most)).collect::<Vec<_>>()),
        };
        match self.maybe(0.8, |dice| dice.pick(&[1, 1, 2, 5, 8, 16, 24, 64, 100])) {
            Some(page_size) => workload.pages(page_size),
            None => workload,
        }
    }

    fn step_options(&mut self, workload: Workload) -> Workload {
        let tree = |dice: &mut Self| {
            let side = dice.0.random_range(1..=20);
            dice.pick(&[Tree::Shared(side), Tree::PerSequence(side)])
        };
        let prime = self
            .maybe(if workload.seq_q > 4 { 0.0 } else { 0.5 }, |dice| dice.pick(&[3, 11, 29, 71]));
        Workload {
            heads: prime.map_or(workload.heads, |ratio| ratio * workload.kv_heads),
            chunk: self.maybe(0.3, |dice| 1 + dice.length(300)),
            tree: self.maybe(0.25, tree),
            sm_margin: self.maybe(0.25, |dice| dice.0.random_range(1..FEW_SMS as usize)),
            own_rotary_starts: workload.rotary.is_some() && self.0.random(),
            layout: self.pick(&[workload.layout, workload.layout, Layout::SideBySide]),
            ..workload
        }
    }

    fn training_sequences(&mut self) -> Workload {
        let batch = self.0.random_range(1..=3);
        let (seq_q, seq_k) = (self.length(200).max(1), self.length(350).max(1));
        match self.0.random_range(0..5) {
            0 | 1 => dense(batch, seq_q, seq_k),
            2 => cached(seq_q, seq_k, &self.lengths(batch, seq_k)),
            _ => packed(&self.lengths(batch, 200), &self.lengths(batch, 350))
                .spare_rows(self.pick(&[0, 0, 7])),
        }
    }

    fn cache(&mut self, batch: usize, seq_q: usize, most_used: usize, spare: usize) -> Workload {
        let used = self.lengths(batch, most_used);
        let workload = cached(seq_q, most_used + spare, &used);
        if self.0.random() {
            return workload.pages(self.pick(&[16, 32, 48, 64, 128, 256]));
        }
        let padding = |dice: &mut Self| used.iter().map(|&used| dice.length(used)).collect();
        Workload {
            left_padding: self.maybe(0.4, padding),
            indexed_cache: self.0.random(),
            ..workload
        }
    }

    fn heads_and_dims(&mut self, workload: Workload) -> Workload {
        let kv_heads = self.0.random_range(1..=2);
        let ratio = self.pick(if workload.seq_q > 16 { &[1, 2, 3] } else { &[1, 4, 5, 7, 8, 16] });
        let any_dim = |dice: &mut Self| 8 * dice.0.random_range(1..=32);
        let dim = self.maybe(0.5, any_dim).unwrap_or_else(|| self.pick(&[64, 128]));
        let dim_v = self.maybe(0.15, any_dim).unwrap_or(dim);
        let element = self.pick(&[Element::F16, Element::Bf16]);
        workload.heads(kv_heads * ratio, kv_heads).dims(dim, dim_v).element(element)
    }

    fn score_options(&mut self, workload: Workload) -> Workload {
        use Extent::{Full, Heads, Keys, Queries, Shared};
        let extent = |dice: &mut Self| dice.pick(&[Full, Heads, Shared, Keys, Queries]);
        let slopes = |dice: &mut Self| dice.pick(&[Slopes::PerHead, Slopes::PerSequenceAndHead]);
        let reach = |dice: &mut Self| dice.length(260);
        let rotation = |dice: &mut Self| {
            let columns = 16 * dice.0.random_range(1..=workload.dim / 16);
            dice.pick(&[Rotation::Halves(columns), Rotation::Interleaved(columns)])
        };
        let can_rotate = workload.appended.is_some() && workload.dim >= 16;
        let workload = Workload {
            rotary: self.maybe(if can_rotate { 0.6 } else { 0.0 }, rotation),
            scale: self.maybe(0.2, |dice| dice.pick(&[0.0, -0.1, 0.02, 0.5])),
            window_left: self.maybe(0.3, reach),
            window_right: self.maybe(0.4, |_| 0).or_else(|| self.maybe(0.3, reach)),
            softcap: self.maybe(0.15, |dice| dice.pick(&[1.0, 30.0])),
            alibi: self.maybe(0.15, slopes),
            sinks: self.0.random_bool(0.25),
            mask: self.maybe(0.15, extent),
            bias: self.maybe(0.15, extent),
            f32_bias: self.0.random(),
            ..workload
        };
        if self.0.random_bool(0.25) { workload.top_left() } else { workload }
    }

    fn launch_options(&mut self, workload: Workload) -> Workload {
        use Layout::{BatchInnermost, Contiguous, Fused, Padded, Transposed};
        Workload {
            splits: self.maybe(0.5, |dice| dice.0.random_range(1..=5)),
            length_hints: self.0.random(),
            layout: self.pick(&[Contiguous, Transposed, BatchInnermost, Fused, Padded]),
            ..workload
        }
    }

    fn values(&mut self) -> Distribution {
        use Distribution::{Aligned, HeavyTails, OutlierChannels, Sink};
        let (place, lead) =
            (self.pick(&[Place::First, Place::Middle, Place::Last]), self.pick(&LEADS));
        let aligned = Aligned(self.pick(&[-1.0, 0.5, 1.0, 3.0]));
        self.pick(&[leading(place, lead), Sink(lead), HeavyTails, OutlierChannels, aligned])
    }

    /// Up to `most`, and half of the time next to a multiple of 16, where tiles and pages end.
    fn length(&mut self, most: usize) -> usize {
        let any = self.0.random_range(0..=most);
        let near_edge = (any.next_multiple_of(16) + self.0.random_range(0..=2)).saturating_sub(1);
        self.pick(&[any, near_edge.min(most)])
    }

    fn lengths(&mut self, count: usize, most: usize) -> Vec<usize> {
        (0..count).map(|_| self.length(most)).collect()
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        *choices.choose(&mut self.0).expect("there is a choice")
    }

    fn maybe<T>(&mut self, chance: f64, value: impl FnOnce(&mut Self) -> T) -> Option<T> {
        self.0.random_bool(chance).then(|| value(self))
    }
}
