//! Steps of a serving engine: prefill chunks and decodes of very different lengths in one call.

use super::{Case, Tier, Trial, case};
use crate::workload::Distribution::Dominant;
use crate::workload::{
    Extent, Layout, Place, Rotation, SlotType, Tree, Workload, cached, dense, packed,
};

const QUERIES: [usize; 5] = [70, 1, 0, 3, 1];

pub fn all() -> Vec<Case> {
    [schedules(), caches(), writes(), masks()].concat()
}

/// Packed queries on caches that hold these many keys, with room for as many more as queries.
pub fn step(queries: &[usize], keys: &[usize]) -> Workload {
    let slots = queries.iter().zip(keys).map(|(queries, keys)| queries + keys).max();
    cached(0, slots.unwrap_or(0).max(1), keys).packed_queries(queries).heads(4, 2).causal()
}

fn mixed() -> Workload {
    step(&QUERIES, &[150, 260, 40, 3, 0])
}

fn one_giant() -> Workload {
    step(&[1, 1, 30, 0, 1], &[17, 2500, 200, 90, 0]).heads(4, 1)
}

/// 4,096 requests, of which one in `live` has queries, and a third of those have no keys.
fn crowd(live: usize, most_keys: usize) -> Workload {
    let queries = |request: usize| if request % live == live - 1 { 1 + request % 5 / 4 } else { 0 };
    let keys = |request: usize| (request % 3).min(1) * (1 + request * 37 % most_keys);
    let [queries, keys] = [&queries as &dyn Fn(usize) -> usize, &keys]
        .map(|of| (0..4096).map(of).collect::<Vec<_>>());
    step(&queries, &keys).heads(2, 1).dim(8)
}

#[rustfmt::skip]
fn schedules() -> Vec<Case> {
    let log_uniform: Vec<usize> = (0..48).map(|request| (1 << (request * 7 % 15)) + request).collect();
    let chunks: Vec<usize> = (0..48).map(|request| if request % 19 == 4 { 700 } else { 1 }).collect();
    let mut among_thousands = crowd(64, 14);
    (among_thousands.seq_k, among_thousands.used_k.as_mut().expect("it is a cache")[2047]) = (2100, 2100);
    let invariant = |name, workload| case(name, workload).trial(Trial::BatchInvariant);
    let growing = |name, queries| {
        let cache = cached(queries, 8192, &[9, 700, 3000]).heads(8, 2).pages(16);
        case(name, cache.write_cache(SlotType::I64)).trial(Trial::Replayed { growth: 1500 })
    };
    vec![
        case("chunks-and-decodes", mixed()),
        case("one-giant", one_giant().pages(16)).trial(Trial::Repeated),
        case("one-giant-dense-queries", cached(2, 3000, &[5, 3000, 0]).heads(8, 1).causal().sinks()),
        case("one-giant-packed-keys", packed(&[1, 30, 1], &[2500, 40, 9]).heads(4, 1).dims(192, 128)).tier(Tier::Full),
        case("one-giant-in-a-window", one_giant().window(1100, 0).softcap(30.0)).tier(Tier::Full),
        case("one-giant-with-a-dominant-key", one_giant().values(Dominant(Place::Middle, 24.0))).tier(Tier::Full),
        case("all-empty", cached(0, 3000, &[0, 9, 0]).packed_queries(&[1, 0, 2])),
        case("sm-margin", one_giant().sm_margin(2)),
        case("sm-margin-prefill", dense(2, 300, 300).dim(192).causal().sm_margin(1)).tier(Tier::Full),
        case("4096-requests", crowd(64, 14)),
        case("4096-requests-and-a-giant", among_thousands.pages(700)).tier(Tier::Huge),
        case("4096-requests-on-pages-of-1", crowd(2, 60).pages(1)).tier(Tier::Huge),
        case("log-uniform", step(&chunks, &log_uniform).heads(8, 1).dim(64).pages(16)).tier(Tier::Huge),
        case("graph", step(&[1, 40, 1], &[9, 700, 2000]).pages(1).append_packed(&[1, 40, 1])).trial(Trial::Replayed { growth: 0 }),
        growing("graph-as-lengths-grow", 1),
        growing("graph-of-two-queries-as-lengths-grow", 2),
        invariant("fixed-splits", step(&[70, 1, 3], &[150, 600, 300]).pages(16).splits(3)),
        invariant("fixed-splits-packed-keys", packed(&[1, 200, 3], &[600, 200, 300]).heads(4, 1).causal().splits(2)).tier(Tier::Full),
        invariant("unsplit", step(&[1, 140, 3], &[1500, 300, 9]).dim(128).splits(1)).tier(Tier::Full),
    ]
}

#[rustfmt::skip]
fn caches() -> Vec<Case> {
    let pages = [1, 2, 3, 7, 8, 24, 100, 129].map(|size| {
        case(format!("pages-of-{size}"), mixed().pages(size)).quick_if([1, 24].contains(&size))
    });
    let ratios = [3, 7, 13, 29, 71, 127, 128, 257].map(|heads| {
        case(format!("{heads}-heads-a-kv-head"), step(&[3, 1], &[70, 9]).heads(2 * heads, 2)).quick_if(heads == 71)
    });
    let beside = |name, workload: Workload| case(name, workload.layout(Layout::SideBySide)).trial(Trial::AsContiguous);
    let others = [
        beside("side-by-side", mixed().pages(16)),
        beside("side-by-side-on-pages-of-1", mixed().pages(1).dims(192, 128)).tier(Tier::Full),
        case("pages-of-1-narrow-and-split", mixed().pages(1).dims(72, 40).splits(2)).tier(Tier::Full),
        case("pages-of-1-long", cached(1, 20_000, &[20_000, 9]).heads(8, 2).dim(128).pages(1)).tier(Tier::Huge),
        case("used-queries", cached(70, 200, &[200, 9, 130]).used_queries(&[65, 0, 1]).causal()),
        case("used-queries-packed", mixed().used_queries(&[9, 0, 0, 3, 1]).splits(2)).tier(Tier::Full),
        case("used-queries-backward", dense(3, 70, 90).used_queries(&[65, 0, 1]).causal().sinks().backward()),
        case("used-queries-packed-backward", packed(&[70, 9], &[40, 130]).used_queries(&[3, 9]).backward().dlse()).tier(Tier::Full),
    ];
    pages.into_iter().chain(ratios).chain(others).collect()
}

#[rustfmt::skip]
fn writes() -> Vec<Case> {
    let appending = || mixed().append_packed(&QUERIES);
    vec![
        case("write-cache", mixed().pages(16).write_cache(SlotType::I64).layout(Layout::SideBySide)),
        case("write-cache-pages-of-1", mixed().pages(1).dims(96, 40).write_cache(SlotType::I32)),
        case("write-cache-padded", mixed().pages(5).write_cache(SlotType::I32).layout(Layout::Padded)).tier(Tier::Full),
        case("append", appending().pages(1).layout(Layout::SideBySide)),
        case("append-other-counts", mixed().append_packed(&[2, 0, 9, 0, 1]).spare_rows(3)).tier(Tier::Full),
        case("append-dense-rows", mixed().append(1)).tier(Tier::Full),
        case("append-to-dense-queries", cached(3, 100, &[90, 0]).append_packed(&[1, 7])).tier(Tier::Full),
        case("append-rotary", appending().pages(16).rotary(Rotation::Halves(64))).tier(Tier::Full),
        case("append-rotary-own-positions", appending().rotary(Rotation::Interleaved(32)).own_rotary_starts()),
        case("append-rotary-in-chunks", appending().window(None, None).chunk(64).rotary(Rotation::Halves(32))).tier(Tier::Full),
    ]
}

#[rustfmt::skip]
fn masks() -> Vec<Case> {
    let prefill = || dense(1, 400, 400).heads(1, 1);
    let drafts = || cached(7, 300, &[300, 131, 4]).heads(4, 1);
    vec![
        case("chunks", prefill().causal().chunk(100)),
        case("chunks-both-ways", prefill().chunk(128)).tier(Tier::Full),
        case("chunks-of-1", prefill().chunk(1)).tier(Tier::Full),
        case("chunks-in-a-window", prefill().window(40, 9).chunk(150).bias(Extent::Shared)).tier(Tier::Full),
        case("chunks-few-keys", dense(1, 200, 70).chunk(32)),
        case("chunks-top-left", dense(1, 200, 70).chunk(32).top_left()).tier(Tier::Full),
        case("chunks-split", mixed().pages(16).chunk(96).splits(2)).tier(Tier::Full),
        case("chunks-one-giant", one_giant().chunk(1300)),
        case("chunks-of-8192", dense(1, 20_000, 20_000).heads(5, 1).dim(128).causal().chunk(8192)).tier(Tier::Huge),
        case("tree", drafts().causal().tree(Tree::PerSequence(7))),
        case("tree-shared-and-split", drafts().pages(1).tree(Tree::Shared(7)).splits(3)).tier(Tier::Full),
        case("tree-top-left", drafts().top_left().tree(Tree::Shared(7))).tier(Tier::Full),
        case("tree-smaller-than-a-chunk", mixed().tree(Tree::PerSequence(9)).layout(Layout::Padded)),
        case("tree-of-150", cached(150, 300, &[290]).tree(Tree::Shared(150)).mask(Extent::Keys)).tier(Tier::Full),
    ]
}
