//! The reference's gradients against finite differences of its output, and its dropout mask.

use flashcore_reference::{
    Accuracy, Dropout, Element, Expected, GradientRow, Problem, Row, Tensor,
};

fn normal(shape: [usize; 4], seed: u64) -> Tensor {
    Tensor::normal(shape, Element::F16, seed)
}

fn with_every_option() -> (Problem, Tensor) {
    let (q, k, v) = (normal([2, 5, 4, 3], 0), normal([2, 6, 2, 3], 1), normal([2, 6, 2, 2], 2));
    let problem = Problem {
        window_left: Some(3),
        window_right: Some(1),
        softcap: Some(1.5),
        slopes: Some(normal([1, 1, 2, 4], 3)),
        bias: Some(normal([1, 4, 5, 6], 4)),
        mask: Some(normal([2, 1, 5, 6], 5).map(|x| (x > -1.0).into())),
        sinks: Some(vec![0.5, -1.0, 2.0, 0.0]),
        dropout: Some(Dropout { probability: 0.25, seed: 7, offset: 9 }),
        ..Problem::new(Element::F16, q, k, v)
    };
    (problem, normal([2, 5, 4, 2], 6))
}

fn loss(problem: &Problem, dout: &Tensor, dlse: &Tensor) -> f64 {
    let of_row = |row| -> f64 {
        let (Expected { out, lse, .. }, index) = (problem.expect(row), problem.query_index(row));
        let results = out.into_iter().chain(lse.is_finite().then_some(lse));
        let gradients = dout.row(index).iter().chain(dlse.row(index));
        results.zip(gradients).map(|(result, &gradient)| result * f64::from(gradient)).sum()
    };
    problem.rows().map(of_row).sum()
}

#[test]
fn gradients_equal_finite_differences() {
    let (problem, dout) = with_every_option();
    let gradients = problem.expect_gradients(&dout, &problem.rows().collect::<Vec<_>>(), 1);
    assert_eq!(gradients.named().map(|(_, rows)| rows.len()), [40, 24, 24, 1]);
    assert_slopes(&problem, &gradients.named(), |moved| {
        loss(moved, &dout, &Tensor::filled([1; 4], 0.0))
    });
}

#[test]
fn the_lse_has_a_gradient_with_sinks_empty_rows_and_packed_sequences() {
    let (dense, dout) = with_every_option();
    // The first two queries of sequence 0 see no key, nor does any of sequence 1.
    let mut packed = Problem { window_right: Some(0), mask: None, ..dense.clone() };
    (packed.queries.starts, packed.keys.starts) = (Some(vec![0, 4, 5]), Some(vec![0, 2, 2]));
    let dlse = normal([2, 5, 4, 1], 8);
    for problem in [dense, Problem { sinks: None, ..packed.clone() }, packed] {
        let rows: Vec<_> = problem.rows().collect();
        let gradients = problem.expect_gradients_with_dlse(&dout, &dlse, &rows, 1);
        assert_slopes(&problem, &gradients.named(), |moved| loss(moved, &dout, &dlse));
    }
}

#[test]
fn a_bias_has_a_gradient_along_whichever_axes_it_is_broadcast() {
    let ((problem, dout), dlse) = (with_every_option(), normal([2, 5, 4, 1], 8));
    for shape in [[2, 4, 5, 6], [1, 4, 5, 6], [2, 1, 1, 6], [1, 4, 5, 1], [1; 4]] {
        let problem = Problem { bias: Some(normal(shape, 4)), ..problem.clone() };
        let rows = problem.expect_bias_gradient(&dout, &dlse, &problem.rows().collect::<Vec<_>>());
        assert_eq!(rows.len(), shape[..3].iter().product());
        assert_slopes(&problem, &[("dbias", &rows)], |moved| loss(moved, &dout, &dlse));
    }
}

#[track_caller]
fn assert_slopes(
    problem: &Problem,
    gradients: &[(&str, &[GradientRow])],
    loss: impl Fn(&Problem) -> f64,
) {
    const STEP: f32 = 1.0 / 1024.0;
    for &(name, rows) in gradients {
        for (row, column) in rows.iter().flat_map(|row| (0..row.exact.len()).map(move |c| (row, c)))
        {
            let moved_by = |step| {
                let mut moved = problem.clone();
                let values = match name {
                    "dq" => moved.q.row_mut(row.index),
                    "dk" => moved.k.row_mut(row.index),
                    "dv" => moved.v.row_mut(row.index),
                    "dbias" => moved.bias.as_mut().unwrap().row_mut(row.index),
                    _ => moved.sinks.as_mut().unwrap(),
                };
                values[column] += step;
                loss(&moved)
            };
            let slope = (moved_by(STEP) - moved_by(-STEP)) / f64::from(2.0 * STEP);
            assert!((slope - row.exact[column]).abs() < 1e-5, "{name}: {slope} in {row:?}");
            assert!((slope - row.unfused[column]).abs() < 2e-2, "{name}: {slope} in {row:?}");
        }
    }
}

#[test]
fn the_bound_passes_rounding_and_fails_a_small_error() {
    let (problem, dout) = with_every_option();
    let dk = problem.expect_gradients(&dout, &problem.rows().collect::<Vec<_>>(), 1).dk;
    let mismatches = |change: fn(f64) -> f64| {
        let changed =
            |row: &[f64]| row.iter().map(|&x| Element::F16.round(change(x)) as f32).collect();
        let actual: Vec<_> = dk.iter().map(|row| changed(&row.exact)).collect();
        let mut accuracy = Accuracy::default();
        problem.compare_gradient("dk", &dk, &actual, &mut accuracy);
        accuracy.mismatches
    };
    assert_eq!(mismatches(|x| x), 0);
    assert!(mismatches(|x| 1.01 * x) > 0);
    assert_eq!(mismatches(|_| f64::NAN), 72);
}

#[test]
fn dropout_keeps_its_share_and_neighbouring_masks_are_independent() {
    const DRAWS: usize = 400 * 400;
    let mask = |seed, offset, [sequence, head, queries, keys]: [usize; 4]| -> Vec<bool> {
        let dropout = Some(Dropout { probability: 0.3, seed, offset });
        let problem = Problem { dropout, ..with_every_option().0 };
        let row = |draw: usize| Row { sequence, query: queries + draw / 400, head };
        (0..DRAWS).map(|draw| problem.dropout_factor(row(draw), keys + draw % 400) > 0.0).collect()
    };
    let assert_rate = |count: usize, rate: f64| {
        let deviation = (rate * (1.0 - rate) / DRAWS as f64).sqrt();
        assert!((count as f64 / DRAWS as f64 - rate).abs() < 4.0 * deviation, "{count} at {rate}");
    };
    let first = mask(0, 0, [0; 4]);
    assert_rate(first.iter().filter(|&&kept| kept).count(), 0.7);
    let shifted = [[1, 0, 0, 0], [0, 1, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1], [0, 0, 0, 8]];
    let reseeded = [(1, 0), (1 << 32, 0), (0, 1), (0, 1 << 32)];
    let others = shifted.map(|shift| mask(0, 0, shift)).into_iter();
    for other in others.chain(reseeded.map(|(seed, offset)| mask(seed, offset, [0; 4]))) {
        assert_rate(first.iter().zip(other).filter(|&(&a, b)| a == b).count(), 0.49 + 0.09);
    }
}
