//! `flashcore run` on a step of a serving engine.

use flashcore_reference::Element::F16;
use flashcore_reference::{Append, Problem, Rotary, Serving, Tensor, write_cache};
use safetensors::Dtype;

use crate::files::{Folder, Input, normal};

const STARTS: [i32; 3] = [0, 4, 5];

/// Four queries and one, on two caches of three pages of five rows.
fn step() -> (Problem, Input) {
    let mut problem = normal(F16, [1, 5, 6, 16], [6, 5, 2, 16]);
    let (table, used) = ([3, 0, 2, 1, 5, 4], [9, 14]);
    problem.page_table = Some(table.chunks(3).map(<[i32]>::to_vec).collect());
    (problem.queries.starts, problem.keys.used) = (Some(STARTS.into()), Some(used.into()));
    let input = Input::of(&problem).integers("cu_seqlens_q", &[3], &STARTS);
    (problem, input.integers("block_table", &[2, 3], &table).integers("seqused_k", &[2], &used))
}

/// A new key and value for each query.
fn with_new_rows(input: Input) -> (Input, [Tensor; 2]) {
    let [k, v] = [7, 8].map(|seed| Tensor::normal([1, 5, 2, 16], F16, seed));
    let input = input.halves("k_new", F16, &[5, 2, 16], k.period());
    (input.halves("v_new", F16, &[5, 2, 16], v.period()), [k, v])
}

fn run(input: &Input, flags: &str) -> Folder {
    let folder = Folder::new(&input.bytes());
    folder.run(&format!("--device sim {flags}")).exits_with(0);
    folder
}

fn stored(tensor: &Tensor) -> (Vec<usize>, Vec<u8>) {
    (tensor.shape().into(), F16.encode(tensor.period()))
}

#[test]
fn used_queries_chunks_and_a_tree_mask_apply() {
    let (mut problem, input) = step();
    problem.queries.used = Some(vec![3, 1]);
    let tree = [1, 0, 0, 1, 1, 0, 1, 0, 1];
    let mut serving = Serving::default();
    serving.chunk = Some(5);
    serving.tree_mask = Some(Tensor::new([1, 1, 3, 3], tree.map(f32::from).into()));
    let input = input.integers("seqused_q", &[2], &[3, 1]).with(
        "tree_mask",
        Dtype::BOOL,
        &[3, 3],
        tree.into(),
    );
    run(&input, "--chunk 5 --splits 2 --sm-margin 4").assert_solves_in(&serving, &problem);
}

#[test]
fn packed_rows_are_rotated_and_appended_and_the_cache_comes_back() {
    let (problem, input) = step();
    let problem = Problem { window_right: Some(0), ..problem };
    let (input, [k, v]) = with_new_rows(input);
    // Quarter turns, so that the keys are exact.
    let turn = |parity| {
        Tensor::from_fn([1, 1, 15, 8], |[_, _, position, pair]| {
            f32::from((position + pair) % 2 == parity)
        })
    };
    let (cos, sin) = (turn(0), turn(1));
    let input = input
        .halves("rotary_cos", F16, &[15, 8], cos.period())
        .halves("rotary_sin", F16, &[15, 8], sin.period())
        .integers("rotary_seqlens", &[2], &[2, 7])
        .integers("cu_seqlens_k_new", &[3], &STARTS);
    let mut serving = Serving::default();
    (serving.new_starts, serving.rotary_starts) = (Some(STARTS.into()), Some(vec![2, 7]));
    for (flag, interleaved) in [("", false), ("--rotary-interleaved", true)] {
        let rotary = Some(Rotary { cos: cos.clone(), sin: sin.clone(), interleaved });
        let after = problem.after_in(&serving, &Append { k: k.clone(), v: v.clone(), rotary });
        let folder = run(&input, &format!("--causal {flag}"));
        folder.assert_solves(&after);
        assert_eq!([folder.result("k"), folder.result("v")], [&after.k, &after.v].map(stored));
    }
}

#[test]
fn tokens_are_written_to_their_slots_of_a_cache_with_k_and_v_side_by_side() {
    let joined = |problem: &Problem| {
        Tensor::from_fn([6, 2, 5, 32], |[page, head, row, column]| {
            [&problem.k, &problem.v][column / 16].at([page, row, head, column % 16])
        })
    };
    let (mut problem, input) = step();
    let (input, [k, v]) = with_new_rows(input.without("k").without("v"));
    let slots = [0, 1, -1, 3, 23];
    let input = input.halves("kv", F16, &[6, 2, 5, 32], joined(&problem).period()).with(
        "slots",
        Dtype::I64,
        &[5],
        slots.map(i64::to_le_bytes).concat(),
    );
    write_cache(&mut problem.k, &k, &slots);
    write_cache(&mut problem.v, &v, &slots);
    let folder = run(&input, "");
    folder.assert_solves(&problem);
    assert_eq!(folder.result("kv"), stored(&joined(&problem)));
}

#[test]
fn a_step_that_is_incomplete_or_out_of_range_is_refused() {
    let plain = || step().1;
    let new = || with_new_rows(plain()).0;
    let appending = || new().integers("cu_seqlens_k_new", &[3], &STARTS);
    let rotating = appending().zeros("rotary_cos", Dtype::F16, &[15, 8]).zeros(
        "rotary_sin",
        Dtype::F16,
        &[15, 8],
    );
    for (input, flags, cause) in [
        (plain().integers("seqused_q", &[2], &[4, 2]), "", "`seqused_q[1]` is 2"),
        (plain().zeros("tree_mask", Dtype::BOOL, &[3, 4]), "", "`tree_mask`"),
        (plain().without("k").zeros("kv", Dtype::F16, &[6, 2, 5, 16]), "", "`kv`"),
        (plain().zeros("slots", Dtype::I32, &[5]), "", "`slots` needs"),
        (new().without("v_new"), "", "`v_new`"),
        (new().integers("slots", &[5], &[0, 1, 2, 3, 30]), "", "30 slots"),
        (new().zeros("slots", Dtype::I32, &[4]), "", "`k_new`"),
        (new().integers("cu_seqlens_k_new", &[3], &[0, 3, 5]), "", "sequence 1 to 16 keys"),
        (
            appending().integers("block_table", &[2, 3], &[3, 0, -1, 1, 5, 4]),
            "",
            "`block_table[0, 2]`",
        ),
        (rotating.integers("rotary_seqlens", &[2], &[12, 0]), "", "`rotary_seqlens[0]` is 12"),
        (appending(), "--rotary-interleaved", "`rotary_cos`"),
        (plain(), "--splits 0", "`splits`"),
        (plain(), "--sm-margin 1000", "`sm_margin`"),
    ] {
        Folder::new(&input.bytes()).run(&format!("--device sim {flags}")).refuses(&[cause]);
    }
}
