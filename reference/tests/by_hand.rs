//! The reference against values that can be worked out on paper.

use flashcore_reference::{
    Actual, Alignment, Append, Bound, Element, Expected, Place, Problem, Rotary, Row, Serving,
    Tensor, write_cache,
};

/// All scores are 0 and each value is its key's number, so an output is the mean visible key.
fn counting(seq_q: usize, seq_k: usize) -> Problem {
    let zeros = |rows| Tensor::filled([1, rows, 1, 4], 0.0);
    let v = Tensor::from_fn([1, seq_k, 1, 1], |[_, key, _, _]| key as f32);
    Problem::new(Element::F16, zeros(seq_q), zeros(seq_k), v)
}

fn all_rows(problem: &Problem) -> Vec<Expected> {
    problem.expect_rows(&problem.rows().collect::<Vec<_>>())
}

#[track_caller]
fn assert_rows(problem: &Problem, outputs_and_denominators: &[(f64, f64)]) {
    let rows = all_rows(problem);
    assert_eq!(rows.len(), outputs_and_denominators.len());
    for (got, (out, denominator)) in rows.iter().zip(outputs_and_denominators) {
        assert!((got.out[0] - out).abs() < 1e-6, "{got:?} should give {out}");
        assert!((got.lse.exp() - denominator).abs() < 1e-6, "{got:?} should sum to {denominator}");
    }
}

fn row_of(values: &[f32]) -> Tensor {
    Tensor::new([1, 1, 1, values.len()], values.to_vec())
}

#[test]
fn causal_in_both_alignments() {
    let causal = Problem { window_right: Some(0), ..counting(2, 5) };
    assert_rows(&causal, &[(1.5, 4.0), (2.0, 5.0)]);
    assert_rows(&Problem { alignment: Alignment::TopLeft, ..causal }, &[(0.0, 1.0), (0.5, 2.0)]);
}

#[test]
fn a_window_keeps_both_of_its_ends() {
    let problem = Problem { window_left: Some(2), window_right: Some(1), ..counting(2, 6) };
    assert_rows(&problem, &[(3.5, 4.0), (4.0, 3.0)]);
}

#[test]
fn a_row_without_keys_is_zero_and_a_sink_joins_the_denominator() {
    let problem = Problem { window_right: Some(0), ..counting(3, 2) };
    assert_rows(&problem, &[(0.0, 0.0), (0.0, 1.0), (0.5, 2.0)]);
    let sunk = Problem { sinks: Some(vec![2f32.ln()]), ..problem };
    assert_rows(&sunk, &[(0.0, 2.0), (0.0, 3.0), (0.25, 4.0)]);
}

#[test]
fn modifiers_apply_in_order() {
    let problem = Problem {
        q: Tensor::filled([1, 1, 1, 4], 1.0),
        k: Tensor::filled([1, 3, 1, 4], 1.0),
        softcap: Some(4.0),
        slopes: Some(row_of(&[0.25])),
        bias: Some(row_of(&[1.0, 0.0, -1.0])),
        mask: Some(row_of(&[1.0, 0.0, 1.0])),
        ..counting(1, 3)
    };
    let capped = 4.0 * 0.5f64.tanh();
    let (first, last) = ((capped - 0.5 + 1.0).exp(), (capped - 1.0).exp());
    assert_rows(&problem, &[(2.0 * last / (first + last), first + last)]);
}

#[test]
fn query_heads_share_kv_heads_in_runs() {
    let v = Tensor::from_fn([1, 1, 2, 1], |[_, _, head, _]| head as f32);
    let zeros = |heads| Tensor::filled([1, 1, heads, 4], 0.0);
    let problem = Problem::new(Element::F16, zeros(4), zeros(2), v);
    assert_rows(&problem, &[(0.0, 1.0), (0.0, 1.0), (1.0, 1.0), (1.0, 1.0)]);
}

#[test]
fn packed_sequences_see_only_their_own_keys() {
    let mut problem = counting(2, 8);
    problem.queries.starts = Some(vec![0, 1, 1, 2]);
    problem.keys.starts = Some(vec![0, 3, 3, 8]);
    assert_rows(&problem, &[(1.0, 3.0), (5.0, 5.0)]);
    problem.keys.used = Some(vec![1, 0, 2]);
    assert_rows(&problem, &[(0.0, 1.0), (3.5, 2.0)]);
}

#[test]
fn caches_are_found_by_entry_padding_and_page() {
    let k = Tensor::filled([3, 4, 1, 4], 0.0);
    let v = Tensor::from_fn([3, 4, 1, 1], |[entry, slot, _, _]| (10 * entry + slot) as f32);
    let mut problem = Problem { k, v, ..counting(1, 0) };
    problem.keys.entry_of = Some(vec![1]);
    problem.keys.used = Some(vec![3]);
    problem.keys.left_padding = Some(vec![1]);
    assert_rows(&problem, &[(11.5, 2.0)]);

    problem.keys.left_padding = None;
    problem.keys.used = Some(vec![5]);
    problem.page_table = Some(vec![vec![1, 1], vec![2, 0]]);
    assert_rows(&problem, &[(86.0 / 5.0, 5.0)]);
}

#[test]
fn appending_rotates_by_slot_and_leaves_other_slots() {
    let quarter_turn_at_1 = |interleaved| Rotary {
        cos: Tensor::new([1, 1, 2, 2], vec![1.0, 1.0, 0.0, 0.0]),
        sin: Tensor::new([1, 1, 2, 2], vec![0.0, 0.0, 1.0, 1.0]),
        interleaved,
    };
    let ramp = row_of(&[1.0, 2.0, 3.0, 4.0]);
    let mut problem = Problem { q: ramp.clone(), ..counting(1, 3) };
    problem.keys.used = Some(vec![1]);
    for (interleaved, rotated) in [(false, [-3.0, -4.0, 1.0, 2.0]), (true, [-2.0, 1.0, -4.0, 3.0])]
    {
        let rotary = Some(quarter_turn_at_1(interleaved));
        let next = problem.after(&Append { k: ramp.clone(), v: row_of(&[7.0]), rotary });
        assert_eq!(next.k.row([0, 1, 0]), rotated);
        assert_eq!(next.q.row([0, 0, 0]), rotated);
        assert_eq!(next.v.period(), [0.0, 7.0, 2.0]);
        assert_eq!(next.seq_k(0), 2);
    }
}

#[test]
fn a_new_row_with_no_place_in_the_cache_is_dropped() {
    let cache = |columns| Tensor::filled([2, 2, 1, columns], 0.0);
    let new = Append {
        k: Tensor::filled([1, 2, 1, 4], 1.0),
        v: Tensor::new([1, 2, 1, 1], vec![7.0, 8.0]),
        rotary: None,
    };
    for (used, entry, pages, values) in [
        (1, 1, None, [0.0, 0.0, 0.0, 7.0]),
        (-1, 0, None, [0.0; 4]),
        (i32::MAX, 0, None, [0.0; 4]),
        (0, -1, None, [0.0; 4]),
        (0, 2, None, [0.0; 4]),
        (1, 0, Some([1, 0]), [8.0, 0.0, 0.0, 7.0]),
        (1, 0, Some([1, -1]), [0.0, 0.0, 0.0, 7.0]),
        (1, 0, Some([2, 0]), [8.0, 0.0, 0.0, 0.0]),
        (3, 0, Some([1, 0]), [0.0, 7.0, 0.0, 0.0]),
        (0, 1, Some([1, 0]), [0.0; 4]),
    ] {
        let mut problem = Problem { k: cache(4), v: cache(1), ..counting(2, 0) };
        (problem.keys.used, problem.keys.entry_of) = (Some(vec![used]), Some(vec![entry]));
        problem.page_table = pages.map(|pages| vec![pages.into()]);
        let v = problem.after(&new).v;
        let written: Vec<f32> = v.row_indices().map(|index| v.row(index)[0]).collect();
        assert_eq!(written, values, "{used} used of entry {entry}, on {pages:?}");
    }
}

/// The mean and the number of the keys that each query sees in a step.
fn seen(problem: &Problem, serving: &Serving) -> Vec<(f64, f64)> {
    let rows = problem.rows().map(|row| problem.expect_in(serving, row));
    rows.map(|row| ((row.out[0] * 1e6).round() / 1e6, row.lse.exp().round())).collect()
}

#[test]
fn a_query_sees_only_the_chunk_of_its_position() {
    let mut serving = Serving::default();
    serving.chunk = Some(3);
    assert_eq!(seen(&counting(3, 5), &serving), [(1.0, 3.0), (3.5, 2.0), (3.5, 2.0)]);
    let causal = Problem { window_right: Some(0), ..counting(3, 5) };
    assert_eq!(seen(&causal, &serving), [(1.0, 3.0), (3.0, 1.0), (3.5, 2.0)]);
    assert_eq!(seen(&counting(3, 2), &serving), [(0.0, 0.0), (0.5, 2.0), (0.5, 2.0)]);
}

#[test]
fn a_tree_mask_covers_the_keys_of_the_used_queries() {
    let mut serving = Serving::default();
    serving.tree_mask = Some(Tensor::new([1, 1, 2, 2], vec![1.0, 0.0, 0.0, 1.0]));
    let mut problem = counting(3, 5);
    assert_eq!(seen(&problem, &serving), [(1.75, 4.0), (2.0, 4.0), (2.0, 5.0)]);
    problem.queries.used = Some(vec![2]);
    assert_eq!(seen(&problem, &serving), [(1.5, 4.0), (1.75, 4.0)]);
}

#[test]
fn packed_rows_go_to_their_own_caches_and_turn_from_their_own_positions() {
    let ones = |entries, rows| Tensor::filled([entries, rows, 1, 2], 1.0);
    let mut problem = Problem::new(Element::F16, ones(2, 1), ones(2, 3), ones(2, 3));
    problem.keys.used = Some(vec![1, 0]);
    // Position `p` multiplies by `p`.
    let cos = Tensor::from_fn([1, 1, 9, 1], |[_, _, position, _]| position as f32);
    let rotary = Some(Rotary { sin: cos.map(|_| 0.0), cos, interleaved: false });
    let mut serving = Serving::default();
    (serving.new_starts, serving.rotary_starts) = (Some(vec![0, 1, 3]), Some(vec![4, 7]));
    let v = Tensor::from_fn([1, 3, 1, 2], |[_, row, _, _]| 10.0 + row as f32);
    let next = problem.after_in(&serving, &Append { k: ones(1, 3), v, rotary });
    let first_column =
        |of: &Tensor| of.row_indices().map(|index| of.row(index)[0]).collect::<Vec<_>>();
    assert_eq!(first_column(&next.v), [1.0, 10.0, 1.0, 11.0, 12.0, 1.0]);
    assert_eq!(first_column(&next.k), [1.0, 4.0, 1.0, 7.0, 8.0, 1.0]);
    assert_eq!(first_column(&next.q), [4.0, 7.0]);
    assert_eq!(next.keys.used, Some(vec![2, 2]));
}

#[test]
fn tokens_go_to_their_slots_unless_those_are_out_of_range() {
    let mut cache = Tensor::filled([2, 2, 1, 1], 0.0);
    write_cache(&mut cache, &Tensor::new([1, 4, 1, 1], vec![5.0, 6.0, 7.0, 8.0]), &[2, -1, 4, 1]);
    assert_eq!(cache.period(), [0.0, 8.0, 5.0, 0.0]);
}

#[test]
fn a_repeating_tensor_reads_the_same_once_unrolled() {
    let shape = [2, 1100, 2, 72];
    let repeating = Tensor::normal(shape, Element::Bf16, 1);
    let mut unrolled = repeating.clone();
    unrolled.row_mut([0, 0, 0]);
    assert!(repeating.period().len() < unrolled.period().len());
    assert!(repeating.row_indices().all(|index| repeating.row(index) == unrolled.row(index)));
}

#[test]
fn the_bound_passes_a_rounding_step_and_fails_more_or_nan() {
    let problem = counting(1, 4);
    let expected = all_rows(&problem);
    let judge = |out: f32, lse: f32| {
        let accuracy =
            problem.compare(&expected, &[Actual { out: vec![out], lse }], Bound::Unfused);
        accuracy.first_mismatch.map(|mismatch| mismatch.place)
    };
    let (row, step, lse) = (expected[0].row, 1.0 / 1024.0, 4f32.ln());
    assert_eq!(judge(1.5 + step, lse), None);
    assert_eq!(judge(1.5 + 2.0 * step, lse), Some(Place::Out(row, 0)));
    assert_eq!(judge(f32::NAN, lse), Some(Place::Out(row, 0)));
    assert_eq!(judge(1.5, lse + 1e-3), Some(Place::Lse(row)));
    assert_eq!(judge(1.5, f32::NEG_INFINITY), Some(Place::Lse(row)));
}

#[test]
fn an_unfused_overflow_allows_four_steps() {
    let filled = |value| Tensor::filled([1, 1, 1, 128], value);
    let problem = Problem::new(Element::F16, filled(1.0), filled(4096.0), filled(1.0));
    let expected = [problem.expect(Row { sequence: 0, query: 0, head: 0 })];
    assert!(expected[0].unfused[0].is_nan());
    let lse = expected[0].lse as f32;
    let mismatches = |steps: f32| {
        let actual = [Actual { out: vec![1.0 + steps / 1024.0; 128], lse }];
        problem.compare(&expected, &actual, Bound::Unfused).mismatches
    };
    assert_eq!((mismatches(4.0), mismatches(5.0)), (0, 128));
}
