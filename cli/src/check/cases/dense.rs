//! Sequences of equal length: shapes, scales, views and ways to launch.

use flashcore_reference::Element;

use super::{Case, Tier, Trial, case};
use crate::workload::{Extent, Layout, Workload, cached, dense};

#[rustfmt::skip]
pub fn shapes() -> Vec<Case> {
    let small = || dense(1, 512, 512).heads(8, 8);
    vec![
        case("full", dense(2, 150, 200)),
        case("causal", dense(1, 300, 300).causal()),
        case("causal-few-queries", dense(2, 70, 333).causal()),
        case("causal-few-keys", dense(2, 333, 70).causal()),
        case("top-left-few-queries", dense(2, 70, 333).causal().top_left()),
        case("top-left-few-keys", dense(2, 333, 70).causal().top_left()),
        case("grouped-heads", dense(2, 50, 140).heads(6, 2).causal()),
        case("one-kv-head", dense(1, 33, 140).heads(8, 1)),
        case("more-heads-than-tile-rows", dense(1, 2, 140).heads(71, 1).causal()),
        case("small", small()).only(Element::F16).trial(Trial::AllClose(1e-3)).tier(Tier::Full),
        case("small-causal", small().causal()).only(Element::F16).trial(Trial::AllClose(1e-3)).tier(Tier::Full),
        case("many-tiles", dense(5, 2100, 2100).heads(12, 4).dim(128).causal()).tier(Tier::Huge),
        case("keys-beyond-l2", dense(3, 4096, 4096).heads(13, 13).dim(128).causal()).tier(Tier::Huge),
        case("262144-tokens", dense(1, 262_144, 262_144).heads(1, 1).causal()).tier(Tier::Huge),
        case("262144-keys", dense(1, 3, 262_144).heads(4, 1).dim(128)).tier(Tier::Huge),
    ]
}

pub fn dims() -> Vec<Case> {
    let shape = || dense(1, 130, 170).causal();
    let equal = (8..=256).step_by(8).map(|dim| {
        case(dim.to_string(), shape().dim(dim)).quick_if([8, 72, 104, 136, 248].contains(&dim))
    });
    let unequal = [(192, 128), (64, 128), (128, 64), (40, 256), (256, 8)].map(|(dim, dim_v)| {
        case(format!("{dim}-on-{dim_v}"), shape().dims(dim, dim_v)).quick_if(dim + dim_v > 290)
    });
    equal.chain(unequal).collect()
}

pub fn scales() -> Vec<Case> {
    let scaled = |scale| dense(1, 70, 200).scale(scale);
    vec![
        case("one", scaled(1.0)),
        case("tiny", scaled(1e-30).causal()),
        case("small", scaled(1e-12).causal()),
        case("large", scaled(30.0).causal()),
        case("huge", scaled(1e6).causal()),
        case("negative", scaled(-0.3)),
    ]
}

pub fn views() -> Vec<Case> {
    let view = |name, workload: Workload, layout| {
        case(name, workload.layout(layout)).trial(Trial::AsContiguous)
    };
    let shape = || dense(2, 90, 90).heads(4, 2).causal();
    let modified = || shape().mask(Extent::Full).bias(Extent::Heads);
    vec![
        view("transposed", shape(), Layout::Transposed),
        view("batch-innermost", shape(), Layout::BatchInnermost),
        view("fused-qkv", shape(), Layout::Fused),
        view("padded", shape().dim(72), Layout::Padded),
        view("broadcast-batch", shape(), Layout::Broadcast(0)),
        view("broadcast-rows", shape(), Layout::Broadcast(1)),
        view("broadcast-heads", shape(), Layout::Broadcast(2)),
        view("transposed-pages", cached(3, 192, &[170, 33]).pages(32), Layout::Transposed),
        view("padded-split", shape().splits(2), Layout::Padded),
        view("padded-mask-and-bias", modified(), Layout::Padded),
        case("one-element-in", shape().layout(Layout::Misaligned))
            .trial(Trial::AsContiguousOrRefused),
    ]
}

pub fn launches() -> Vec<Case> {
    let prefill = || dense(2, 200, 200).causal();
    let decode = || cached(1, 1024, &[1, 126, 500]).heads(8, 2).dim(128).causal();
    vec![
        case("repeated", prefill()).trial(Trial::Repeated),
        case("repeated-split", decode().splits(3)).trial(Trial::Repeated),
        case("repeated-large", dense(4, 1500, 1500).heads(16, 16).dim(128).causal())
            .trial(Trial::Repeated)
            .tier(Tier::Huge),
        case("side-stream", prefill()).trial(Trial::SideStream),
        case("graph", prefill()).trial(Trial::Replayed { growth: 0 }),
        case("graph-decode", decode()).trial(Trial::Replayed { growth: 129 }),
        case("graph-decode-append", decode().pages(16).append(1))
            .trial(Trial::Replayed { growth: 1 }),
    ]
}
