//! Wild lengths, indices and page numbers in all but the first sequence.

use super::{Case, Trial, case};
use crate::workload::{Extent, Inputs, Layout, Rotation, Tree, Workload, cached, packed};

const WILD: [i32; 4] = [i32::MAX, -1, i32::MIN, 100_000];

pub fn all() -> Vec<Case> {
    [reads(), lone_queries(), appends(), steps()].concat()
}

fn wild(name: &str, workload: Workload, spoil: fn(&mut Inputs)) -> Case {
    case(name, workload).trial(Trial::OutOfRange(spoil))
}

fn cache() -> Workload {
    cached(2, 160, &[100; 5]).heads(4, 2).causal()
}

#[rustfmt::skip]
fn reads() -> Vec<Case> {
    vec![
        wild("used", cache(), spoil_used),
        wild("used-split", cache().splits(2), spoil_used),
        wild("used-with-bias", cache().bias(Extent::Full), spoil_used),
        wild("used-on-pages", cache().pages(16), spoil_used),
        wild("left-padding", cache().left_padding(&[3; 5]), spoil_padding),
        wild("cache-index", cache().indexed_cache(), spoil_entries),
        wild("page-numbers", cache().pages(16), spoil_pages),
        wild("key-starts", packed(&[3; 5], &[40; 5]), |i| spoil(&mut i.problem.keys.starts)),
        wild("query-starts", packed(&[3; 5], &[40; 5]), overrun_query_starts),
    ]
}

/// Hopper runs these on another kernel.
#[rustfmt::skip]
fn lone_queries() -> Vec<Case> {
    let cache = || cached(1, 640, &[400; 5]).heads(4, 2).causal();
    vec![
        wild("used-in-a-decode", cache(), spoil_used),
        wild("used-in-a-paged-decode", cache().pages(16).window(200, 0), spoil_used),
        wild("left-padding-in-a-decode", cache().left_padding(&[3; 5]), spoil_padding),
        wild("cache-index-in-a-decode", cache().indexed_cache(), spoil_entries),
        wild("page-numbers-in-a-decode", cache().pages(16), spoil_pages),
    ]
}

#[rustfmt::skip]
fn appends() -> Vec<Case> {
    vec![
        wild("used-on-append", cache().append(2).rotary(Rotation::Halves(32)), spoil_used),
        wild("used-on-append-to-pages", cache().pages(16).append(2), spoil_used),
        wild("cache-index-on-append", cache().indexed_cache().append(2), spoil_entries),
        wild("table-row-on-append", cache().indexed_cache().pages(16).append(2), spoil_entries),
        wild("page-numbers-on-append", cache().pages(16).append(2), spoil_pages),
        wild("one-page-too-far-on-append", cached(2, 32, &[15; 2]).pages(16).append(2), |i| {
            page_table(i)[1][1] = i.problem.k.shape()[0] as i32;
        }),
        wild("idle-request-on-append", cached(1, 16, &[3, 0]).pages(16).append(1), |i| page_table(i)[1][0] = -1)
            .edit(|p| p.page_table = Some(vec![vec![0], vec![1]])),
    ]
}

#[rustfmt::skip]
fn steps() -> Vec<Case> {
    let lengths = [3, 1, 2, 1, 2];
    let step = || cache().packed_queries(&lengths).pages(1).append_packed(&lengths);
    // Sequences that may be this long are split on the device, by their lengths.
    let long = || cached(2, 2100, &[1100; 5]).heads(2, 1).dim(16).causal();
    vec![
        wild("used-on-pages-of-1", cache().pages(1), spoil_used),
        wild("page-numbers-on-pages-of-1", cache().pages(1), spoil_pages),
        wild("used-in-chunks-with-a-tree", cache().chunk(48).tree(Tree::PerSequence(2)), spoil_used),
        wild("used-among-long-caches", long(), spoil_used),
        wild("query-starts-among-long-caches", long().packed_queries(&lengths), overrun_query_starts),
        wild("used-on-packed-append", step(), spoil_used),
        wild("page-numbers-on-packed-append", step().layout(Layout::SideBySide), spoil_pages),
        wild("new-starts", step(), |i| overrun(&mut i.serving.new_starts)),
        wild("rotary-starts", step().rotary(Rotation::Halves(32)).own_rotary_starts(), |i| spoil(&mut i.serving.rotary_starts)),
        // These are clamped to a sequence's own rows, so every sequence has a right result.
        case("used-queries", long().packed_queries(&lengths).used_queries(&lengths)).edit(|p| spoil(&mut p.queries.used)),
    ]
}

fn spoil(numbers: &mut Option<Vec<i32>>) {
    let numbers = numbers.as_mut().expect("the workload has this array");
    let last_four = numbers.len() - WILD.len();
    numbers[last_four..].copy_from_slice(&WILD);
}

fn spoil_used(inputs: &mut Inputs) {
    spoil(&mut inputs.problem.keys.used);
}

fn spoil_padding(inputs: &mut Inputs) {
    spoil(&mut inputs.problem.keys.left_padding);
}

fn spoil_entries(inputs: &mut Inputs) {
    spoil(&mut inputs.problem.keys.entry_of);
}

fn spoil_pages(inputs: &mut Inputs) {
    page_table(inputs)[1..].iter_mut().zip(WILD).for_each(|(pages, wild)| pages.fill(wild));
}

fn overrun_query_starts(inputs: &mut Inputs) {
    overrun(&mut inputs.problem.queries.starts);
}

/// Rows find their sequence by bisection, so the first keeps its own only while the order holds.
fn overrun(starts: &mut Option<Vec<i32>>) {
    starts.as_mut().expect("the workload is packed")[2..].fill(100_000);
}

fn page_table(inputs: &mut Inputs) -> &mut [Vec<i32>] {
    inputs.problem.page_table.as_mut().expect("the workload is paged")
}
