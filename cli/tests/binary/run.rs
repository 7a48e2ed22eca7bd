//! `flashcore run` on good input: every flag and every tensor reaches the kernel.

use flashcore_reference::Element::{Bf16, F16};
use flashcore_reference::{Accuracy, Alignment, Dropout, Problem, Serving, Tensor};
use safetensors::Dtype;

use crate::files::{Folder, Input, normal};

fn grouped() -> Problem {
    normal(F16, [2, 21, 4, 40], [2, 37, 2, 40])
}

#[track_caller]
fn assert_run(input: &Input, flags: &str, problem: &Problem) -> Folder {
    let folder = Folder::new(&input.bytes());
    folder.run(&format!("--device sim {flags}")).exits_with(0);
    folder.assert_solves(problem);
    folder
}

#[test]
fn each_flag_changes_the_result_as_it_should() {
    let causal = Problem { window_right: Some(0), ..grouped() };
    for (flags, problem) in [
        ("", grouped()),
        ("--causal", causal.clone()),
        ("--causal --window-right 5", causal.clone()),
        ("--causal --align top-left", Problem { alignment: Alignment::TopLeft, ..causal }),
        ("--scale -2e-1", Problem { scale: Some(-0.2), ..grouped() }),
        ("--softcap 1.5", Problem { softcap: Some(1.5), ..grouped() }),
        (
            "--window-left 9 --window-right 2",
            Problem { window_left: Some(9), window_right: Some(2), ..grouped() },
        ),
    ] {
        assert_run(&Input::of(&problem), flags, &problem);
    }
}

#[test]
fn slopes_sinks_a_mask_and_a_bias_of_either_type_apply() {
    let (slopes, sinks) = ([0.5, 0.25, 0.125, 0.0], [2.0, -1.0, 0.0, 4.0]);
    let mask =
        Tensor::from_fn([1, 1, 21, 37], |[_, _, i, j]| f32::from((i + j) % 3 != 0 && i != 5));
    let bias = Tensor::normal([2, 1, 1, 37], Bf16, 4);
    let problem = Problem {
        slopes: Some(Tensor::new([1, 1, 1, 4], slopes.into())),
        sinks: Some(sinks.into()),
        mask: Some(mask.clone()),
        bias: Some(bias.clone()),
        ..normal(Bf16, [2, 21, 4, 40], [2, 37, 2, 40])
    };
    let input = Input::of(&problem)
        .floats("alibi_slopes", &[4], &slopes)
        .floats("sinks", &[4], &sinks)
        .with("mask", Dtype::BOOL, &[21, 37], mask.period().iter().map(|&x| x as u8).collect());
    assert_run(&input.clone().floats("bias", &bias.shape(), bias.period()), "", &problem);
    assert_run(&input.halves("bias", Bf16, &bias.shape(), bias.period()), "", &problem);
}

#[test]
fn a_block_mask_applies_as_bools_and_as_tiles() {
    let is_kept = |query: usize, key: usize| key < 128 && !(query + key).is_multiple_of(3);
    let mask = Tensor::from_fn([1, 1, 5, 140], |[_, _, i, j]| is_kept(i, j).into());
    let bools = mask.period().iter().map(|&x| x as u8).collect();
    let problem = Problem { mask: Some(mask), ..normal(F16, [1, 5, 1, 40], [1, 140, 1, 40]) };
    let input = Input::of(&problem);
    assert_run(&input.clone().with("block_mask", Dtype::BOOL, &[5, 140], bools), "", &problem);

    let tile = (0..128 * 128).map(|at| is_kept(at / 128, at % 128).into()).collect();
    let input = input.with("partial_tiles", Dtype::BOOL, &[1, 128, 128], tile);
    assert_run(&input.clone().integers("tiles", &[1, 2], &[0, -1]), "", &problem);
    let wild = Folder::new(&input.integers("tiles", &[1, 2], &[0, 1]).bytes());
    wild.run("--device sim").refuses(&["element 1 of `tiles` is 1"]);
}

#[test]
fn packed_sequences_run_and_rows_after_the_last_are_zero() {
    let mut problem =
        Problem { window_right: Some(0), ..normal(F16, [1, 3, 9, 64], [1, 8, 3, 64]) };
    let (queries, keys) = ([0, 1, 1, 2], [0, 3, 3, 8]);
    (problem.queries.starts, problem.keys.starts) = (Some(queries.into()), Some(keys.into()));
    let input = Input::of(&problem).integers("cu_seqlens_q", &[4], &queries);
    let folder = assert_run(&input.integers("cu_seqlens_k", &[4], &keys), "--causal", &problem);
    assert_eq!(folder.result("out").1[2 * 9 * 64 * 2..], [0; 9 * 64 * 2]);
}

#[test]
fn a_paged_cache_runs_with_anything_in_the_unused_part_of_its_table() {
    let mut problem = normal(F16, [2, 1, 4, 64], [4, 16, 2, 64]);
    let (table, used) = ([3, 0, 2, 1, -1, -1], [41, 16]);
    problem.page_table = Some(table.chunks(3).map(<[i32]>::to_vec).collect());
    problem.keys.used = Some(used.into());
    let input = Input::of(&problem).integers("block_table", &[2, 3], &table);
    assert_run(&input.integers("seqused_k", &[2], &used), "", &problem);
}

#[test]
fn heads_first_files_give_the_same_bits_in_their_own_order() {
    let swap = |tensor: &Tensor| {
        let [batch, rows, heads, dim] = tensor.shape();
        Tensor::from_fn([batch, heads, rows, dim], |[b, h, s, d]| tensor.at([b, s, h, d]))
    };
    let problem = grouped();
    let usual = assert_run(&Input::of(&problem), "", &problem);
    let swapped = Problem::new(F16, swap(&problem.q), swap(&problem.k), swap(&problem.v));
    let folder = Folder::new(&Input::of(&swapped).bytes());
    folder.run("--device sim --layout bhsd").exits_with(0);

    let out = swap(&Tensor::new(problem.q.shape(), F16.decode(&usual.result("out").1)));
    assert_eq!(folder.result("out"), (out.shape().into(), F16.encode(out.period())));
    assert_eq!(folder.result("lse"), usual.result("lse"));
}

#[test]
fn qv_and_key_indices_apply() {
    let mut problem = normal(F16, [1, 2, 3, 48], [1, 9, 1, 48]);
    problem.v = Tensor::from_fn([1, 9, 1, 32], |at| problem.k.at(at));
    let lists = [8, -1, 2, 0, 9, 5];
    let mut input = Input::of(&problem).integers("key_indices", &[1, 2, 3], &lists);
    for (name, whole, columns) in
        [("qv", &problem.q, 0..32), ("q", &problem.q, 32..48), ("k", &problem.k, 32..48)]
    {
        let [batch, rows, heads, _] = whole.shape();
        let part = whole.row_indices().flat_map(|row| whole.row(row)[columns.clone()].to_vec());
        let part: Vec<f32> = part.collect();
        input = input.halves(name, F16, &[batch, rows, heads, columns.len()], &part);
    }
    let mut serving = Serving::default();
    serving.key_indices = Some(Tensor::new([1, 2, 1, 3], lists.map(|key| key as f32).into()));
    let folder = Folder::new(&input.bytes());
    folder.run("--device sim").exits_with(0);
    folder.assert_solves_in(&serving, &problem);
}

#[test]
fn a_kernel_can_be_forced() {
    let mut kernels = flashcore::unstable::Catalog::shipped().kernels().iter();
    let kernel = kernels.find(|kernel| kernel.name.starts_with("hopper_f16_d256")).unwrap();
    assert_run(&Input::of(&grouped()), &format!("--kernel {}", kernel.name), &grouped());
}

#[test]
fn empty_problems_succeed() {
    for (batch, seq_q, seq_k) in [(0, 3, 3), (2, 0, 3), (2, 3, 0)] {
        let problem = normal(F16, [batch, seq_q, 2, 64], [batch, seq_k, 2, 64]);
        assert_run(&Input::of(&problem), "", &problem);
    }
}

#[cfg(target_os = "linux")]
#[test]
fn empty_tensors_cost_nothing_whatever_their_batch() {
    const BATCH: usize = 1 << 28;
    let of = |q: &[usize], k: &[usize]| {
        Input::default().zeros("q", Dtype::F16, q).zeros("k", Dtype::F16, k).zeros(
            "v",
            Dtype::F16,
            k,
        )
    };
    let (no_rows, no_heads) = ([BATCH, 0, 2, 64], [BATCH, 1, 0, 64]);
    for (input, shape) in [
        (of(&no_rows, &no_rows), no_rows),
        (of(&no_rows, &no_rows).zeros("dout", Dtype::F16, &no_rows), no_rows),
        (of(&no_rows, &[1, 16, 2, 64]).zeros("block_table", Dtype::I32, &[BATCH, 0]), no_rows),
        (of(&no_heads, &no_heads), no_heads),
    ] {
        let folder = Folder::new(&input.bytes());
        folder.run_with_limit("-v 2000000").exits_with(0);
        assert_eq!(folder.result("out"), (shape.into(), vec![]));
    }
}

#[test]
fn the_simulator_and_unused_tensors_are_mentioned() {
    let folder = Folder::new(&Input::of(&grouped()).zeros("seqused", Dtype::I64, &[2]).bytes());
    let mut command = crate::command("run in -o out");
    command.current_dir(folder.0.path()).env("CUDA_VISIBLE_DEVICES", "");
    let notes = crate::finish(&mut command).exits_with(0).stderr;
    assert!(notes.contains("no GPU") && notes.contains("tensors: seqused"), "{notes}");
    folder.assert_solves(&grouped());
    assert_eq!(folder.file_count(), 2);
}

#[cfg(target_os = "linux")]
#[test]
fn a_run_that_is_killed_while_it_writes_leaves_nothing_behind() {
    let folder = Folder::new(&Input::of(&grouped()).bytes());
    std::fs::write(folder.0.path().join("out"), "earlier").unwrap();
    // Passing this size raises a signal, which ends the process as Ctrl-C does.
    assert_eq!(folder.run_with_limit("-f 1").code, None);
    assert_eq!((folder.read("out"), folder.file_count()), (b"earlier".into(), 2));
}

#[cfg(unix)]
#[test]
fn output_goes_through_a_symbolic_link() {
    let folder = Folder::new(&Input::of(&grouped()).bytes());
    let (link, target) = (folder.0.path().join("out"), folder.0.path().join("target"));
    std::fs::write(&target, "earlier").unwrap();
    std::os::unix::fs::symlink(&target, &link).unwrap();
    folder.run("--device sim").exits_with(0);
    assert!(link.is_symlink());
    folder.assert_solves(&grouped());
}

#[test]
fn dout_and_dlse_give_gradients_with_the_mask_of_the_seed() {
    let sinks = [2.0, -1.0, 0.0, 4.0];
    let dropout = Some(Dropout { probability: 0.25, seed: 7, offset: 0 });
    let bias = Tensor::normal([1, 4, 1, 37], F16, 11);
    let problem =
        Problem { sinks: Some(sinks.into()), dropout, bias: Some(bias.clone()), ..grouped() };
    let dout = Tensor::normal(problem.q.shape(), F16, 9);
    let input = Input::of(&problem).floats("sinks", &[4], &sinks);
    let input = input.halves("dout", F16, &dout.shape(), dout.period());
    let input = input.halves("bias", F16, &bias.shape(), bias.period());
    let as_lse = Tensor::normal([1, 2, 4, 21], F16, 10);
    let input = input.floats("dlse", &[2, 4, 21], as_lse.period());
    let dlse = Tensor::from_fn([2, 21, 4, 1], |[b, s, h, _]| as_lse.at([0, b, h, s]));
    let folder =
        assert_run(&input, "--dropout 0.25 --seed 7 --deterministic --bias-gradient", &problem);

    let rows: Vec<_> = problem.rows().collect();
    let expected = problem.expect_gradients_with_dlse(&dout, &dlse, &rows, 1);
    let dbias = problem.expect_bias_gradient(&dout, &dlse, &rows);
    let mut accuracy = Accuracy::default();
    for (name, rows) in expected.named().into_iter().chain([("dbias", &dbias[..])]) {
        let gradient = match folder.result(name) {
            (shape, bytes) if shape == [4] => {
                let values = bytes.as_chunks().0.iter().copied().map(f32::from_le_bytes);
                Tensor::new([1, 1, 1, 4], values.collect())
            }
            (shape, bytes) => Tensor::new(shape.try_into().unwrap(), F16.decode(&bytes)),
        };
        let actual: Vec<_> = rows.iter().map(|row| gradient.row(row.index).to_vec()).collect();
        problem.compare_gradient(name, rows, &actual, &mut accuracy);
    }
    assert_eq!(accuracy.first_mismatch, None);
}
