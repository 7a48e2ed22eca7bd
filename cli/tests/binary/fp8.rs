//! `flashcore run` on files with FP8 tensors.

use flashcore_reference::Element::F16;
use flashcore_reference::{Fp8, Problem, Serving, Tensor, write_cache};
use safetensors::Dtype;

use crate::files::{Folder, Input, normal};

const DESCALES: [f32; 2] = [0.7, 1.5];

/// Two pages of ten rows, which hold e4m3 numbers.
fn on_fp8_cache() -> (Problem, Input) {
    let mut problem = normal(F16, [1, 3, 4, 32], [2, 10, 2, 32]);
    (problem.k, problem.v) = (problem.k.map(Fp8::round), problem.v.map(Fp8::round));
    problem.page_table = Some(vec![vec![1, 0]]);
    let input = with_e4m3(with_e4m3(Input::of(&problem), "k", &problem.k), "v", &problem.v);
    (problem, input.integers("block_table", &[1, 2], &[1, 0]))
}

fn with_e4m3(input: Input, name: &str, tensor: &Tensor) -> Input {
    input.with(name, Dtype::F8_E4M3, &tensor.shape(), Fp8::encode(tensor.period()))
}

fn run(input: &Input, flags: &str) -> Folder {
    let folder = Folder::new(&input.bytes());
    folder.run(&format!("--device sim {flags}")).exits_with(0);
    folder
}

#[test]
fn tokens_are_quantised_into_their_slots_and_the_cache_comes_back() {
    let (mut problem, input) = on_fp8_cache();
    let (new, slots) = (Tensor::normal([1, 3, 2, 32], F16, 7), [4, -1, 17]);
    let input = input
        .halves("k_new", F16, &[3, 2, 32], new.period())
        .halves("v_new", F16, &[3, 2, 32], new.period())
        .with("slots", Dtype::I64, &[3], slots.map(i64::to_le_bytes).concat())
        .floats("v_descale", &[2], &DESCALES);
    let values = Tensor::from_fn(new.shape(), |at| Fp8::round(new.at(at) / DESCALES[at[2]]));
    write_cache(&mut problem.k, &new.map(Fp8::round), &slots);
    write_cache(&mut problem.v, &values, &slots);
    let (mut serving, mut fp8) = (Serving::default(), Fp8::default());
    fp8.v_descale = Some(Tensor::new([1, 1, 1, 2], DESCALES.into()));
    serving.fp8 = Some(fp8);

    let folder = run(&input, "");
    folder.assert_solves_in(&serving, &problem);
    assert_eq!(folder.result("v").1, Fp8::encode(problem.v.period()));
}

#[test]
fn quantize_gives_what_fp8_tensors_of_the_same_values_give() {
    let wide = normal(F16, [1, 9, 2, 64], [1, 30, 2, 64]);
    let [q, k, v] = [&wide.q, &wide.k, &wide.v].map(|tensor| tensor.map(Fp8::round));
    let narrow = with_e4m3(with_e4m3(with_e4m3(Input::default(), "q", &q), "k", &k), "v", &v);
    let quantized = run(&Input::of(&Problem::new(F16, q, k, v)), "--quantize");
    assert_eq!(quantized.result("out"), run(&narrow, "--out-dtype f16").result("out"));
}

#[test]
fn what_fp8_lacks_is_refused_by_name() {
    let (problem, paged) = on_fp8_cache();
    let wide = || Input::of(&normal(F16, [1, 3, 4, 32], [1, 8, 2, 32]));
    let cache = || wide().zeros("k", Dtype::F8_E4M3, &[1, 8, 2, 32]);
    let both = cache().zeros("v", Dtype::F8_E4M3, &[1, 8, 2, 32]);
    let dout = |input: Input| input.zeros("dout", Dtype::F16, &problem.q.shape());
    for (input, flags, causes) in [
        (dout(both), "", ["`k`", "no backward pass"]),
        (dout(wide()), "--quantize", ["`quantize`", "no backward pass"]),
        (wide(), "--quantize --arch sm_80", ["`quantize`", "sm_80"]),
        (paged, "--quantize", ["`quantize`", "already"]),
        (cache(), "", ["`v`", "e4m3"]),
        (wide().floats("k_descale", &[2], &DESCALES), "", ["`k_descale`", "e4m3"]),
    ] {
        Folder::new(&input.bytes()).run(&format!("--device sim {flags}")).refuses(&causes);
    }
}
