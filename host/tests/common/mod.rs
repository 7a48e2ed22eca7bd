//! From the reference's problems to tensors, and back.

use flashcore::{DType, Device, Output, Tensor};
use flashcore_reference::{self as reference, Actual, Bound, Element, Problem};

/// Runs each test in the simulator, and with `--ignored` on a GPU.
macro_rules! on_both_devices {
    ($($test:ident),* $(,)?) => {
        mod simulator {$(
            #[test]
            fn $test() {
                super::$test(&super::Device::simulator(super::Arch::Sm90a));
            }
        )*}

        mod gpu {$(
            #[test]
            #[ignore = "needs a GPU"]
            fn $test() {
                super::$test(&super::Device::gpu(0).unwrap());
            }
        )*}
    };
}
pub(crate) use on_both_devices;

pub fn random(element: Element, q: [usize; 4], k: [usize; 4]) -> Problem {
    let normal = |shape, seed| reference::Tensor::normal(shape, element, seed);
    Problem::new(element, normal(q, 1), normal(k, 2), normal(k, 3))
}

pub fn bytes(element: Element, tensor: &reference::Tensor) -> Vec<u8> {
    tensor.row_indices().flat_map(|index| element.encode(tensor.row(index))).collect()
}

pub fn upload(device: &Device, element: Element, tensor: &reference::Tensor) -> Tensor {
    let dtype = if element == Element::F16 { DType::F16 } else { DType::Bf16 };
    Tensor::from_bytes(device, dtype, &bytes(element, tensor), &tensor.shape()).unwrap()
}

pub fn inputs(device: &Device, problem: &Problem) -> [Tensor; 3] {
    [&problem.q, &problem.k, &problem.v].map(|tensor| upload(device, problem.element, tensor))
}

pub fn vector<T: flashcore::Element>(device: &Device, values: &[T]) -> Tensor {
    Tensor::from_slice(device, values, &[values.len()]).unwrap()
}

#[track_caller]
pub fn assert_accurate(problem: &Problem, Output { out, lse, .. }: &Output) {
    let rows: Vec<_> = problem.rows().collect();
    let rank = lse.shape().len();
    let lse = lse.transpose(rank - 2, rank - 1).unwrap().to_vec::<f32>().unwrap();
    let out = problem.element.decode(&out.to_bytes().unwrap());
    let ([_, queries, heads, _], dim) = (problem.q.shape(), problem.v.shape()[3]);
    let actual = rows.iter().map(|&row| {
        let [entry, query, head] = problem.query_index(row);
        let at = (entry * queries + query) * heads + head;
        Actual { out: out[at * dim..][..dim].to_vec(), lse: lse[at] }
    });
    let accuracy =
        problem.compare(&problem.expect_rows(&rows), &actual.collect::<Vec<_>>(), Bound::Unfused);
    assert_eq!(accuracy.mismatches, 0, "{accuracy:?}");
}
