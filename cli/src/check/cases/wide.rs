//! The forward pass at head dims above 256, latent attention, and chosen keys.

use super::steps::step;
use super::{Case, Tier, Trial, case};
use crate::workload::Chosen::{AndStrays, Keys};
use crate::workload::Distribution::{Dominant, HeavyTails, OutlierChannels};
use crate::workload::Fp8Use::Cache;
use crate::workload::Latent::{Qv, View};
use crate::workload::{Extent, Layout, Place, Workload, cached, dense, packed};

pub fn all() -> Vec<Case> {
    [heads(), latent(), chosen()].concat()
}

fn full(name: impl Into<String>, workload: Workload) -> Case {
    case(name, workload).tier(Tier::Full)
}

#[rustfmt::skip]
fn heads() -> Vec<Case> {
    let shape = |dim| dense(1, 70, 150).heads(2, 1).dim(dim).causal();
    let dims = (264..=512).step_by(8).map(|dim| case(format!("dim-{dim}"), shape(dim)).quick_if(dim == 328));
    let others = [
        full("keys-of-64", shape(64).dims(64, 512)),
        full("keys-of-576", shape(576).dims(576, 512)),
        full("values-of-8", shape(512).dims(512, 8)),
        full("window-sinks-softcap", shape(512).window(40, 0).sinks().softcap(5.0)),
        full("mask", shape(512).mask(Extent::Full)),
        full("packed", packed(&[130, 0, 3], &[130, 9, 200]).heads(4, 2).dim(512).causal()),
        full("pages", step(&[70, 1, 3], &[150, 700, 3]).dim(512).pages(16)),
        full("append", cached(2, 200, &[63, 150]).dim(512).append(2).causal()),
        full("transposed", shape(448).layout(Layout::Transposed)).trial(Trial::AsContiguous),
        case("one-long-head", dense(2, 9216, 9216).heads(1, 1).dim(512)).tier(Tier::Huge).trial(Trial::Repeated),
        case("long-grouped", dense(1, 6000, 6000).heads(8, 2).dim(512).causal()).tier(Tier::Huge),
    ];
    dims.chain(others).collect()
}

/// A decode of so many tokens and heads, on DeepSeek's cache.
fn decode(tokens: usize, heads: usize, keys: &[usize]) -> Workload {
    let slots = keys.iter().copied().max().unwrap_or(0);
    cached(tokens, slots, keys).heads(heads, 1).dims(576, 512).latent(View).causal()
}

#[rustfmt::skip]
fn latent() -> Vec<Case> {
    let sizes = itertools::iproduct!([8, 20, 64, 96, 128], 1..=4).map(|(heads, tokens)| {
        let form = if (heads / 4 + tokens) % 2 == 0 { View } else { Qv };
        case(format!("latent-{tokens}-of-{heads}-heads"), decode(tokens, heads, &[130, 0, 3]).pages(64).latent(form))
            .quick_if((heads, tokens) == (20, 2))
    });
    let small = || decode(2, 16, &[200, 65]);
    let ragged: Vec<usize> = (0..90).map(|request| (1 << (request * 5 % 15)) + request).collect();
    let others = [
        full("latent-keys-are-values", small().dim(512)),
        full("latent-of-320", small().dims(320, 256)),
        full("latent-of-320-with-qv", small().dims(320, 256).latent(Qv).softcap(9.0)),
        full("latent-of-96-with-qv", small().dims(96, 64).latent(Qv).heads(4, 2)),
        full("latent-pages-of-1", small().pages(1)),
        full("latent-one-giant", decode(1, 16, &[9, 3000, 200, 0]).pages(64)).trial(Trial::Repeated),
        full("latent-step", step(&[9, 1, 0, 2], &[150, 1500, 3, 70]).heads(16, 1).dims(576, 512).latent(Qv).pages(16)),
        case("latent-fp8", small().pages(64).fp8(Cache)),
        full("latent-fp8-one-giant", decode(1, 128, &[9, 2500, 0]).pages(16).latent(Qv).fp8(Cache)),
        full("latent-fp8-keys-are-values", small().dim(512).pages(1).fp8(Cache)),
        full("latent-dominant", small().values(Dominant(Place::Middle, 24.0))),
        full("latent-outliers", small().values(OutlierChannels)),
        case("latent-many-requests", decode(2, 128, &ragged).pages(64)).tier(Tier::Huge).trial(Trial::Repeated),
        full("latent-graph", decode(1, 32, &[9, 700, 3000]).pages(64).used(&[9, 400, 1000])).trial(Trial::Replayed { growth: 500 }),
    ];
    sizes.chain(others).collect()
}

#[rustfmt::skip]
fn chosen() -> Vec<Case> {
    let small = |count| decode(2, 16, &[300, 0, 65]).chosen(AndStrays(count));
    vec![
        case("chosen", small(70).pages(64)),
        full("chosen-fp8", small(200).pages(64).fp8(Cache)),
        full("chosen-none", small(0)),
        full("chosen-one", small(1).sinks()),
        full("chosen-4096", decode(1, 8, &[5000]).chosen(AndStrays(4096))),
        full("chosen-narrow-heads", dense(2, 5, 90).heads(6, 2).chosen(AndStrays(40)).causal()),
        full("chosen-in-chunks", small(100).chunk(48).softcap(4.0)),
        full("chosen-used-queries", small(64).used_queries(&[1, 2, 0]).indexed_cache()),
        full("chosen-heavy-tails", small(200).values(HeavyTails)),
        case("chosen-prefill", decode(600, 128, &[4000]).chosen(Keys(2048))).tier(Tier::Huge).trial(Trial::Repeated),
    ]
}
