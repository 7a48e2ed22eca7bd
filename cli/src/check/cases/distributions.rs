//! Values that are far from unit normal, in both passes.
//!
//! The accuracy bound follows the unfused computation's worst row. A fault in rows that one key
//! dominates, where that computation is almost exact, therefore shows only if every row is such.

use flashcore_reference::Element;
use itertools::iproduct;

use super::{Case, Tier, Trial, case};
use crate::workload::Distribution::{Aligned, Dominant, HeavyTails, OutlierChannels, Rivals, Sink};
use crate::workload::Place::{First, Last, Middle};
use crate::workload::{Distribution, Extent, Place, Slopes, Workload, cached, dense, packed};

/// These lie on both sides of each weight at which a kernel changes its reference score.
pub const LEADS: [f32; 10] = [2.0, 5.0, 8.0, 11.0, 14.0, 18.0, 24.0, 29.0, 40.0, 60.0];

/// With this lead the other keys' weights are lost in rounding, and the output is one value row.
pub const VALUE_ROW: (Distribution, Trial) = (Dominant(Last, 24.0), Trial::AllClose(1e-5));

/// Each kind of distribution, by name.
const KINDS: [(&str, Distribution); 7] = [
    ("dominant-middle", Rivals(Middle, 14.0)),
    ("dominant-last", Dominant(Last, 24.0)),
    ("sink", Sink(8.0)),
    ("heavy-tails", HeavyTails),
    ("outlier-channels", OutlierChannels),
    ("q-is-k", Aligned(1.0)),
    ("q-is-3k", Aligned(3.0)),
];

/// Every case runs both passes, and holds each to its bound.
pub fn all() -> Vec<Case> {
    let all = [leads(), kinds(), others()].into_iter().flatten();
    all.map(|case| Case { workload: case.workload.backward(), ..case }).collect()
}

/// Four heads of a few queries: enough rows for the unfused computation's worst to be typical.
pub fn few_queries(seq_k: usize) -> Workload {
    dense(1, 40, seq_k).heads(4, 4).splits(1)
}

/// Every query has a key at `place` that leads by this much.
///
/// Where the other keys' weight is about a rounding step, that key's gradient is a single sum of
/// rounding errors, in a kernel as in the unfused computation. It takes many such keys for the
/// largest error of the one to say anything about the other.
pub fn leading(place: Place, lead: f32) -> Distribution {
    if (6.0..20.0).contains(&lead) { Rivals(place, lead) } else { Dominant(place, lead) }
}

fn leads() -> Vec<Case> {
    let places = [("first", First), ("middle", Middle), ("last", Last)];
    let of = |((name, place), lead)| {
        let workload = few_queries(270).values(leading(place, lead));
        case(format!("{name}-key-leads-by-{lead}"), workload).quick_if(lead == 18.0)
    };
    iproduct!(places, LEADS).map(of).collect()
}

/// Each kind on each way that a row's weights are made and put together.
fn kinds() -> Vec<Case> {
    let paths = [
        ("plain", few_queries(270).dim(128)),
        ("causal", dense(1, 150, 150).splits(1).causal()),
        ("split", few_queries(520).splits(2)),
        ("general", few_queries(150).bias(Extent::Shared)),
        ("general-split", few_queries(270).softcap(50.0).splits(2)),
        ("alibi-and-sinks", few_queries(150).alibi(Slopes::PerHead).sinks()),
        ("decode", cached(4, 300, &[300, 270]).heads(16, 2).dim(128)),
        ("packed", packed(&[40, 19], &[200, 150]).heads(4, 2).dims(192, 128)),
    ];
    let mut cases = Vec::new();
    for ((i, (kind, values)), (j, (path, workload))) in
        iproduct!(KINDS.into_iter().enumerate(), paths.iter().enumerate())
    {
        let case = case(format!("{kind}-{path}"), workload.clone().values(values));
        cases.push(case.quick_if(j == (i + 2) % paths.len()));
    }
    cases
}

#[rustfmt::skip]
fn others() -> Vec<Case> {
    let (dominant, is_value_row) = VALUE_ROW;
    let one_head = dense(1, 64, 1024).heads(1, 1);
    let long = || dense(1, 4096, 4096).splits(1).values(Aligned(3.0));
    vec![
        case("output-is-the-last-value-row", one_head.clone().splits(1).values(dominant)).only(Element::Bf16).trial(is_value_row.clone()),
        case("output-is-the-last-value-row-split", one_head.splits(2).values(dominant)).trial(is_value_row).tier(Tier::Full),
        case("q-is-minus-3k", dense(1, 150, 150).splits(1).values(Aligned(-3.0))).tier(Tier::Full),
        case("q-is-3k-4096-tokens", long()).tier(Tier::Huge),
        case("q-is-3k-4096-tokens-causal", long().causal()).tier(Tier::Huge),
        case("q-is-2k-4096-tokens-dim-128", long().dim(128).values(Aligned(2.0))).tier(Tier::Huge),
        case("sink-4096-tokens", long().causal().values(Sink(12.0))).tier(Tier::Huge),
    ]
}
