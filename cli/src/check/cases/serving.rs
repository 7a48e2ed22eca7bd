//! What serving needs, one option at a time.

use flashcore_reference::Problem;

use super::{Case, Tier, Trial, case};
use crate::workload::{Extent, Layout, Rotation, Slopes, Workload, cached, dense, packed};

/// A few queries for each of four sequences, against caches that range from empty to full.
fn decode(seq_q: usize) -> Workload {
    cached(seq_q, 384, &[384, 0, 129, 17]).heads(8, 2).causal()
}

pub fn windows() -> Vec<Case> {
    let long = || dense(1, 400, 400).heads(1, 1);
    vec![
        case("causal", long().window(100, 0)),
        case("both-sides", long().window(37, 150)),
        case("left-only", long().window(128, None)),
        case("right-only", long().window(None, 65)),
        case("diagonal", long().window(0, 0)),
        case("wider-than-any-sequence", dense(1, 70, 150).window(1 << 31, 1 << 31)),
        case("few-queries", dense(1, 20, 700).window(130, 3)),
        case("top-left-past-the-keys", dense(1, 400, 100).window(30, 10).top_left()),
        case("decode", decode(2).window(60, 0)),
        case("long", dense(1, 16_384, 16_384).dim(128).window(1024, 0)).tier(Tier::Huge),
    ]
}

pub fn modifiers() -> Vec<Case> {
    // An odd row length misaligns the rows of masks and biases.
    let shape = || dense(2, 70, 151);
    let everything = shape().heads(4, 2).causal().softcap(5.0).alibi(Slopes::PerHead).sinks();
    vec![
        case("softcap", shape().softcap(1.5).causal()),
        case("softcap-50", shape().softcap(50.0).scale(1.0)),
        case("alibi", shape().heads(4, 2).alibi(Slopes::PerHead)),
        case("alibi-causal", shape().alibi(Slopes::PerSequenceAndHead).causal()),
        case("alibi-top-left", shape().alibi(Slopes::PerHead).top_left()),
        case("sinks", shape().heads(4, 2).sinks()),
        case("sinks-without-keys", dense(1, 150, 70).sinks().causal()),
        case("mask", shape().heads(4, 2).mask(Extent::Full)),
        case("mask-of-keys", shape().mask(Extent::Keys).causal()),
        case("mask-of-queries", shape().mask(Extent::Queries)),
        case("mask-aligned", dense(1, 128, 256).mask(Extent::Shared)),
        case("bias", shape().heads(4, 2).bias(Extent::Full)),
        case("bias-of-keys", shape().bias(Extent::Keys)),
        case("bias-aligned", dense(1, 128, 256).bias(Extent::Heads)),
        case("f32-bias", shape().f32_bias(Extent::Heads).causal()),
        case("f32-bias-of-queries", shape().f32_bias(Extent::Queries)),
        case("all", everything.mask(Extent::Shared).bias(Extent::Heads)),
    ]
}

pub fn packed_batches() -> Vec<Case> {
    let lengths = [129, 1, 0, 200, 64];
    let many: Vec<usize> = (0..70).map(|sequence| sequence * 7 % 5).collect();
    let mixed: Vec<usize> = (0..40).map(|sequence| 64 + sequence * sequence * 37 % 4000).collect();
    vec![
        case("self", packed(&lengths, &lengths).causal()),
        case("cross", packed(&lengths, &[3, 260, 40, 0, 129]).heads(3, 1)),
        case("cross-causal", packed(&lengths, &[3, 260, 40, 0, 129]).causal()),
        case("more-sequences-than-lanes", packed(&many, &many).heads(2, 1).dim(16).causal()),
        case("all-empty", packed(&[0, 0], &[0, 0])),
        case("used", packed(&[70, 5, 9], &[200, 140, 30]).used(&[131, 0, 30]).causal()),
        case("on-pages", decode(0).packed_queries(&[40, 1, 0, 3]).pages(32)),
        case("with-bias", packed(&[70, 5], &[33, 140]).bias(Extent::Full)),
        case("mixed", packed(&mixed, &mixed).heads(8, 2).dim(128).causal()).tier(Tier::Huge),
    ]
}

pub fn caches() -> Vec<Case> {
    let tokens = (1..=16).map(|seq_q| {
        case(format!("{seq_q}-tokens"), decode(seq_q).dim(128)).quick_if(seq_q % 15 == 1)
    });
    let pages = [16, 32, 48, 64, 80, 128, 256, 272].map(|size| {
        case(format!("pages-of-{size}"), decode(3).pages(size))
            .quick_if([16, 48, 256].contains(&size))
    });
    let others = [
        case("prefill", cached(150, 300, &[300, 131]).causal()),
        case("prefill-on-pages", cached(150, 300, &[300, 131]).pages(16).causal()),
        case("left-padding", decode(2).left_padding(&[131, 0, 129, 1])),
        case("indexed", decode(2).indexed_cache()),
        case("unused-pages-are-minus-one", decode(1).pages(16)).edit(forget_unused_pages),
        case("long", cached(1, 32_768, &[32_768, 9, 20_001]).heads(8, 2).dim(128).pages(16))
            .tier(Tier::Huge),
    ];
    tokens.chain(pages).chain(others).collect()
}

fn forget_unused_pages(problem: &mut Problem) {
    for sequence in 0..problem.batch() {
        let used = problem.seq_k(sequence).div_ceil(problem.k.shape()[1]);
        problem.page_table.as_mut().expect("the workload is paged")[sequence][used..].fill(-1);
    }
}

pub fn splits() -> Vec<Case> {
    vec![
        case("two", decode(1).splits(2)),
        case("more-than-key-blocks", decode(4).splits(7)),
        case("more-than-lanes", cached(1, 5000, &[5000]).heads(2, 1).splits(37)),
        case("prefill", dense(1, 150, 500).causal().splits(3)),
        case("with-sinks", decode(2).sinks().splits(3)),
        case("with-window", decode(2).window(200, 0).splits(3)),
        case("packed", packed(&[3, 0, 70], &[400, 10, 129]).causal().splits(2)),
        case("batch-invariant-unsplit", decode(2).splits(1)).trial(Trial::BatchInvariant),
        case("batch-invariant", decode(1).splits(3)).trial(Trial::BatchInvariant),
        case("batch-invariant-large", cached(40, 2048, &[1500; 48]).heads(8, 2).dim(128).splits(2))
            .trial(Trial::BatchInvariant)
            .tier(Tier::Huge),
        case("merge-two", dense(2, 33, 200).dim(72)).trial(Trial::Merged(&[0, 77, 200])),
        case("merge-with-empty-parts", cached(3, 200, &[200, 0, 60]))
            .trial(Trial::Merged(&[0, 0, 50, 130, 200])),
    ]
}

pub fn appends() -> Vec<Case> {
    let step = |rows| cached(rows, 288, &[250, 0, 127, 15]).heads(4, 2).append(rows);
    vec![
        case("one", step(1)),
        case("several", step(20).causal().dims(96, 40)),
        case("to-the-last-slot", step(38).causal()),
        case("on-pages", step(20).causal().pages(16)),
        case("indexed-and-padded", step(3).indexed_cache().left_padding(&[130, 0, 127, 1])),
        case("transposed", step(3).layout(Layout::Transposed)),
        case("rotary", step(5).causal().rotary(Rotation::Halves(64))),
        case("rotary-interleaved", step(5).causal().rotary(Rotation::Interleaved(64))),
        case("rotary-partial", step(5).causal().dim(128).rotary(Rotation::Halves(48))),
        case("rotary-unordered", step(5).rotary(Rotation::Interleaved(32))),
        case(
            "rotary-padded",
            step(2).causal().left_padding(&[9, 0, 3, 1]).rotary(Rotation::Halves(32)),
        ),
    ]
}
