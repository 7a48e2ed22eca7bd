//! Input files for `run`, and its results.

use std::collections::BTreeMap;
use std::fs;
use std::process::Command;

use flashcore_reference::{Actual, Bound, Element, Problem, Serving, Tensor};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use tempfile::TempDir;

use crate::{Finished, command, finish, flashcore_in};

/// The tensors of an input file.
#[derive(Clone, Default)]
pub struct Input(BTreeMap<String, (Dtype, Vec<usize>, Vec<u8>)>);

impl Input {
    /// Q, K and V of `problem`; those that are packed lose their first axis.
    pub fn of(problem: &Problem) -> Self {
        let first_axis = |starts: &Option<Vec<i32>>| usize::from(starts.is_some());
        let (of_q, of_k) = (first_axis(&problem.queries.starts), first_axis(&problem.keys.starts));
        let tensors = [("q", &problem.q, of_q), ("k", &problem.k, of_k), ("v", &problem.v, of_k)];
        tensors.into_iter().fold(Self::default(), |input, (name, tensor, first_axis)| {
            input.halves(name, problem.element, &tensor.shape()[first_axis..], tensor.period())
        })
    }

    pub fn with(mut self, name: &str, dtype: Dtype, shape: &[usize], bytes: Vec<u8>) -> Self {
        self.0.insert(name.to_owned(), (dtype, shape.to_vec(), bytes));
        self
    }

    pub fn without(mut self, name: &str) -> Self {
        self.0.remove(name);
        self
    }

    pub fn zeros(self, name: &str, dtype: Dtype, shape: &[usize]) -> Self {
        let bytes = shape.iter().product::<usize>() * dtype.bitsize() / 8;
        self.with(name, dtype, shape, vec![0; bytes])
    }

    pub fn halves(self, name: &str, element: Element, shape: &[usize], values: &[f32]) -> Self {
        let dtype = if element == Element::F16 { Dtype::F16 } else { Dtype::BF16 };
        self.with(name, dtype, shape, element.encode(values))
    }

    pub fn floats(self, name: &str, shape: &[usize], values: &[f32]) -> Self {
        self.with(name, Dtype::F32, shape, values.iter().flat_map(|x| x.to_le_bytes()).collect())
    }

    pub fn integers(self, name: &str, shape: &[usize], values: &[i32]) -> Self {
        self.with(name, Dtype::I32, shape, values.iter().flat_map(|x| x.to_le_bytes()).collect())
    }

    /// The file, with the metadata that PyTorch users' files have.
    pub fn bytes(&self) -> Vec<u8> {
        let views = self.0.iter().map(|(name, (dtype, shape, bytes))| {
            (name, TensorView::new(*dtype, shape.clone(), bytes).unwrap())
        });
        safetensors::serialize(views, Some([("format".into(), "pt".into())].into())).unwrap()
    }
}

/// A folder that holds the file `in`, and after a run the file `out`.
pub struct Folder(pub TempDir);

impl Folder {
    pub fn new(input: &[u8]) -> Self {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("in"), input).unwrap();
        Self(folder)
    }

    pub fn run(&self, flags: &str) -> Finished {
        flashcore_in(self.0.path(), &format!("run in -o out {flags}"))
    }

    /// Runs in the simulator, under a limit in the words of the shell's `ulimit`.
    pub fn run_with_limit(&self, limit: &str) -> Finished {
        let script =
            format!("ulimit -c 0 && ulimit {limit} && exec \"$0\" run in -o out --device sim");
        let mut shell = Command::new("sh");
        shell.args(["-c", &script]).arg(command("").get_program()).current_dir(self.0.path());
        finish(&mut shell)
    }

    pub fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.0.path().join(name)).unwrap()
    }

    pub fn file_count(&self) -> usize {
        fs::read_dir(self.0.path()).unwrap().count()
    }

    /// The shape and the bytes of a tensor of `out`.
    pub fn result(&self, name: &str) -> (Vec<usize>, Vec<u8>) {
        let bytes = self.read("out");
        let view = SafeTensors::deserialize(&bytes).unwrap().tensor(name).unwrap();
        (view.shape().to_vec(), view.data().to_vec())
    }

    /// Every row of `out` is within the accuracy bound of float64's answer to `problem`.
    #[track_caller]
    pub fn assert_solves(&self, problem: &Problem) {
        self.assert_solves_in(&Serving::default(), problem);
    }

    #[track_caller]
    pub fn assert_solves_in(&self, serving: &Serving, problem: &Problem) {
        let ([entries, rows, heads, _], dim_v) = (problem.q.shape(), problem.v.shape()[3]);
        let ((out_shape, out), (lse_shape, lse)) = (self.result("out"), self.result("lse"));
        let first_axis = usize::from(problem.queries.starts.is_some());
        assert_eq!(out_shape, [entries, rows, heads, dim_v][first_axis..]);
        assert_eq!(lse_shape, [entries, heads, rows][first_axis..]);

        let out = Tensor::new([entries, rows, heads, dim_v], problem.element.decode(&out));
        let lse = lse.as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes)).collect();
        let lse = Tensor::new([1, entries, heads, rows], lse);
        let read = |&row| {
            let index @ [entry, row, head] = problem.query_index(row);
            Actual { out: out.row(index).to_vec(), lse: lse.at([0, entry, head, row]) }
        };
        let rows: Vec<_> = problem.rows().collect();
        let actual: Vec<_> = rows.iter().map(read).collect();
        let expected: Vec<_> = rows.iter().map(|&row| problem.expect_in(serving, row)).collect();
        let accuracy = problem.compare(&expected, &actual, Bound::Unfused);
        assert_eq!(accuracy.first_mismatch, None);
    }
}

/// Unit normal Q and K of these shapes, and V shaped as K.
pub fn normal(element: Element, q: [usize; 4], k: [usize; 4]) -> Problem {
    let [q, k, v] =
        [(q, 1), (k, 2), (k, 3)].map(|(shape, seed)| Tensor::normal(shape, element, seed));
    Problem::new(element, q, k, v)
}
