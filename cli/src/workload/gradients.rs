//! The gradients of a workload: on a device, and in float64.

use anyhow::{Result, bail, ensure};
use flashcore::{DType, Device, Gradients};
use flashcore_reference::{
    Accuracy, Element, ExpectedGradients, GradientRow, Problem, Row, Tensor,
};
use itertools::{Itertools, izip};

use super::Workload;
use super::generate::{Inputs, unused_keys, unused_queries};
use super::layout::{Geometry, Role};
use super::operands::{Operands, dtype};
use super::placed::{POISON, Placed};

/// However long the rows are, a sample has about this many.
const FEWEST_ROWS: usize = 48;

/// Of a sample's dK and dV, about this many rows are compared.
const MOST_KEYS: usize = 2000;

/// Float64's gradients, and that of the bias if it is wanted.
pub struct GradientOracle {
    expected: ExpectedGradients,
    dbias: Option<Vec<GradientRow>>,
    /// The queries whose `dout` may be other than 0.
    rows: Vec<Row>,
    key_step: usize,
}

/// The gradients on a device, poisoned until a call writes them.
pub struct GradientOutputs {
    pub views: Gradients,
    element: Element,
    f32_bias: bool,
    /// In the order of [`ExpectedGradients::named`], and then that of the bias.
    placed: Vec<(&'static str, Placed)>,
}

/// The bytes of each gradient, in row-major order.
pub struct GradientResults<'a> {
    outputs: &'a GradientOutputs,
    bytes: Vec<Vec<u8>>,
}

impl GradientOracle {
    /// Takes all rows if their forward pass takes at most `multiplications`. Otherwise, since one
    /// key's gradient depends on every query, it sets `dout` and `dlse` to 0 in all but a sample of rows.
    pub fn new(
        workload: &Workload,
        problem: &Problem,
        inputs: &mut Inputs,
        multiplications: usize,
    ) -> Option<Self> {
        let dout = inputs.dout.as_mut()?;
        let longest = (0..problem.batch()).map(|sequence| problem.seq_k(sequence)).max();
        let row_cost = longest.unwrap_or(0) * (problem.k.shape()[3] + problem.v.shape()[3]);
        let affordable = (multiplications / row_cost.max(1)).max(FEWEST_ROWS);
        let mut rows: Vec<Row> = problem.rows().collect();
        let mut key_step = 1;
        if rows.len() > affordable {
            let step = prime_from(rows.len().div_ceil(affordable));
            *dout = thinned(dout, step);
            inputs.dlse = inputs.dlse.as_ref().map(|dlse| thinned(dlse, step));
            rows.retain(|&row| dout.row(problem.query_index(row)).iter().any(|&x| x != 0.0));
            let [entries, keys, kv_heads, _] = problem.k.shape();
            key_step = prime_from(entries * keys * kv_heads / MOST_KEYS);
        }
        let dlse = inputs.dlse.clone().unwrap_or_else(|| Tensor::filled([1; 4], 0.0));
        Some(Self::of_rows(problem, [dout, &dlse], (rows, key_step), workload.bias_gradient))
    }

    /// What float64 makes of the rounded output, whose rows `out` gives. `inputs` are as
    /// [`new`](Self::new) left them.
    ///
    /// The output enters only through `dO·O`, and a change in that acts as a `dlse` does.
    pub fn given_output(
        &self,
        problem: &Problem,
        inputs: &Inputs,
        out: impl Fn([usize; 3]) -> Vec<f32>,
    ) -> Self {
        let dout = inputs.dout.as_ref().expect("the workload has gradients");
        let [entries, rows, heads, _] = dout.shape();
        let given = |index| inputs.dlse.as_ref().map_or(0.0, |dlse| dlse.at(index));
        let mut dlse = Tensor::from_fn([entries, rows, heads, 1], given);
        for exact in problem.expect_rows(&self.rows) {
            let index = problem.query_index(exact.row);
            let terms = izip!(dout.row(index), exact.out, out(index));
            let change =
                terms.map(|(&dout, exact, out)| f64::from(dout) * (exact - f64::from(out)));
            dlse.row_mut(index)[0] += change.sum::<f64>() as f32;
        }
        let sample = (self.rows.clone(), self.key_step);
        Self::of_rows(problem, [dout, &dlse], sample, self.dbias.is_some())
    }

    fn of_rows(
        problem: &Problem,
        [dout, dlse]: [&Tensor; 2],
        (rows, key_step): (Vec<Row>, usize),
        has_dbias: bool,
    ) -> Self {
        let dbias = has_dbias.then(|| problem.expect_bias_gradient(dout, dlse, &rows));
        let expected = problem.expect_gradients_with_dlse(dout, dlse, &rows, key_step);
        Self { expected, dbias, rows, key_step }
    }

    /// Compares with `read(gradient, index)`, where gradients are numbered from dQ on.
    pub fn compare(
        &self,
        problem: &Problem,
        read: impl Fn(usize, [usize; 3]) -> Result<Vec<f32>>,
    ) -> Result<Accuracy> {
        let mut accuracy = Accuracy::default();
        let named = self
            .expected
            .named()
            .into_iter()
            .filter(|(name, rows)| *name != "dsinks" || !rows.is_empty());
        for (gradient, (name, rows)) in
            named.chain([("dbias", self.dbias.as_deref().unwrap_or_default())]).enumerate()
        {
            let actual: Vec<_> = rows.iter().map(|row| read(gradient, row.index)).try_collect()?;
            problem.compare_gradient(name, rows, &actual, &mut accuracy);
        }
        Ok(accuracy)
    }
}

/// A tensor with one row in `step`, and zeros between. Those rows are scaled up, so that sums over
/// them stay as far above the floor of the accuracy bound as sums over all rows are.
fn thinned(dout: &Tensor, step: usize) -> Tensor {
    let factor = (1 << (step.ilog2() / 2).min(6)) as f32;
    let mut run = Vec::new();
    for index in dout.row_indices().take(3) {
        run.extend(dout.row(index).iter().map(|value| factor * value));
        run.resize(run.len() + (step - 1) * dout.shape()[3], 0.0);
    }
    Tensor::repeating(dout.shape(), run)
}

/// The first odd prime that is at least `least`: a step that falls in with no tile.
fn prime_from(least: usize) -> usize {
    let is_prime = |&number: &usize| (2..=number.isqrt()).all(|factor| number % factor != 0);
    (least.max(3)..).find(is_prime).expect("primes do not run out")
}

impl GradientOutputs {
    pub fn new(device: &Device, operands: &Operands) -> Result<Self> {
        let workload = &operands.workload;
        let mut placed = Vec::new();
        let mut place = |name, input, dtype, geometry| {
            let storage = Placed::guarded(device, dtype, geometry)?;
            let view = storage.view(&[0, 1, 2, 3][4 - operands.view(input).shape().len()..]);
            placed.push((name, storage));
            view
        };
        let [dq, dk, dv] = [("dq", "q"), ("dk", "k"), ("dv", "v")].map(|(name, input)| {
            let geometry = workload.layout.geometry(Role::Other, operands.placed(input).shape());
            place(name, input, dtype(workload.element), geometry)
        });
        let vector = Geometry::contiguous([1, 1, 1, workload.heads]);
        let dsinks = workload.sinks.then(|| place("dsinks", "sinks", DType::F32, vector));
        let dbias = workload.bias_gradient.then(|| {
            let geometry = workload.layout.geometry(Role::Scores, operands.placed("bias").shape());
            place("dbias", "bias", operands.view("bias").dtype(), geometry)
        });
        let views =
            Gradients::new(dq?, dk?, dv?, dsinks.transpose()?).with_dbias(dbias.transpose()?);
        Ok(Self { views, element: workload.element, f32_bias: workload.f32_bias, placed })
    }

    pub fn poison(&self) -> Result<()> {
        self.placed.iter().try_for_each(|(_, placed)| placed.poison())
    }

    /// Reads everything back. Fails if anything around the gradients was overwritten.
    pub fn read(&self) -> Result<GradientResults<'_>> {
        let bytes = self.placed.iter().map(|(name, placed)| placed.read(name)).try_collect()?;
        Ok(GradientResults { outputs: self, bytes })
    }

    /// Reads one row back.
    pub fn read_row(&self, gradient: usize, index: [usize; 3]) -> Result<Vec<f32>> {
        Ok(self.decode(gradient, &self.placed[gradient].1.read_row(index)?))
    }

    fn decode(&self, gradient: usize, bytes: &[u8]) -> Vec<f32> {
        match (self.placed[gradient].0, self.f32_bias) {
            ("dsinks", _) | ("dbias", true) => {
                bytes.as_chunks().0.iter().copied().map(f32::from_le_bytes).collect()
            }
            _ => self.element.decode(bytes),
        }
    }
}

impl GradientResults<'_> {
    pub fn row(&self, gradient: usize, index: [usize; 3]) -> Vec<f32> {
        self.outputs.decode(gradient, self.row_bytes(gradient, index))
    }

    /// Fails unless every value is finite, and 0 in the rows that belong to no sequence.
    pub fn check_complete(&self, problem: &Problem) -> Result<()> {
        for (gradient, name, index) in self.rows() {
            let bytes = self.row_bytes(gradient, index);
            ensure!(
                bytes.iter().any(|&byte| byte != POISON),
                "{name} at {index:?} was not written"
            );
            if let Some((column, value)) =
                self.row(gradient, index).iter().find_position(|x| !x.is_finite())
            {
                bail!("{name} at {index:?}, column {column} is {value}");
            }
        }
        let unused = [unused_queries(problem), unused_keys(problem), unused_keys(problem)];
        for (gradient, unused) in unused.iter().enumerate() {
            let name = self.outputs.placed[gradient].0;
            for &index in unused {
                let is_zero = self.row(gradient, index).iter().all(|&value| value == 0.0);
                ensure!(is_zero, "{name} at {index:?} is in no sequence, but is not 0");
            }
        }
        Ok(())
    }

    /// Fails unless `other` has the same bits, in dQ only if `with_dq`.
    pub fn check_same_bits(&self, other: &Self, with_dq: bool) -> Result<()> {
        let first = usize::from(!with_dq);
        if self.bytes[first..] == other.bytes[first..] {
            return Ok(());
        }
        for (gradient, name, index) in self.rows().filter(|&(gradient, ..)| gradient >= first) {
            let is_same = self.row_bytes(gradient, index) == other.row_bytes(gradient, index);
            ensure!(is_same, "{name} has other bits at {index:?}");
        }
        Ok(())
    }

    fn rows(&self) -> impl Iterator<Item = (usize, &'static str, [usize; 3])> {
        self.outputs.placed.iter().enumerate().flat_map(|(gradient, (name, placed))| {
            let rows = Geometry::contiguous(placed.shape()).rows();
            rows.filter(|_| placed.shape()[3] > 0).map(move |index| (gradient, *name, index))
        })
    }

    fn row_bytes(&self, gradient: usize, index: [usize; 3]) -> &[u8] {
        let (bytes, shape) = (&self.bytes[gradient], self.outputs.placed[gradient].1.shape());
        let width = bytes.len() / shape.iter().product::<usize>();
        &bytes[width * Geometry::contiguous(shape).row_start(index)..][..width * shape[3]]
    }
}
