//! What the criterion benchmarks share: problems on a device, with a check of their results.

use flashcore::unstable::Stream;
use flashcore::{Attention, DType, Device, Plan, Result, Tensor, Workspace};
use flashcore_reference::{self as reference, Actual, Bound, Element, Row};

const CHECKED_ROWS: usize = 8;

/// The GPU; or `None`, after saying that `skipped` is not measured.
pub fn gpu_or_skip(skipped: &str) -> Option<Device> {
    Device::gpu(0).inspect_err(|error| println!("skipped {skipped}: {error}")).ok()
}

/// The sizes of an fp16 problem.
#[derive(Clone, Copy, Debug)]
pub struct Shape {
    /// The number of sequences.
    pub batch: usize,
    /// The queries of each.
    pub seq_q: usize,
    /// The keys of each.
    pub seq_k: usize,
    /// The number of query heads.
    pub heads: usize,
    /// The number of key and value heads.
    pub kv_heads: usize,
    /// The length of a query, a key and a value.
    pub dim: usize,
    /// Whether a query sees only the keys up to its own.
    pub causal: bool,
}

impl Shape {
    /// A problem that takes a few microseconds.
    pub const SMALL: Self =
        Self { batch: 1, seq_q: 512, seq_k: 512, heads: 8, kv_heads: 8, dim: 64, causal: false };

    /// One token against a cache that is ten times a Hopper card's L2.
    pub const DECODE: Self = Self {
        batch: 1,
        seq_q: 1,
        seq_k: 131_072,
        heads: 32,
        kv_heads: 8,
        dim: 128,
        causal: false,
    };

    /// The multiplications and additions of both products.
    pub fn flops(&self) -> u64 {
        let full = 4 * self.batch * self.heads * self.seq_q * self.seq_k * self.dim;
        (if self.causal { full / 2 } else { full }) as u64
    }
}

/// Unit normal inputs on a device, and room for the results.
pub struct Workload {
    problem: reference::Problem,
    inputs: [Tensor; 3],
    out: Tensor,
    lse: Tensor,
    workspace: Tensor,
}

impl Workload {
    /// Uploads a problem of this shape.
    pub fn new(device: &Device, shape: Shape) -> Result<Self> {
        let Shape { batch, seq_q, seq_k, heads, kv_heads, dim, causal } = shape;
        let (q_shape, kv_shape) = ([batch, seq_q, heads, dim], [batch, seq_k, kv_heads, dim]);
        let normal = |shape, seed| reference::Tensor::normal(shape, Element::F16, seed);
        let [q, k, v] = [normal(q_shape, 0), normal(kv_shape, 1), normal(kv_shape, 2)];
        let inputs = [upload(device, &q)?, upload(device, &k)?, upload(device, &v)?];
        let workspace_bytes = attention(&inputs, causal).plan(device)?.workspace_bytes();
        let problem = reference::Problem::new(Element::F16, q, k, v);
        let workload = Self {
            problem: reference::Problem { window_right: causal.then_some(0), ..problem },
            inputs,
            out: Tensor::zeros(device, DType::F16, &q_shape)?,
            lse: Tensor::zeros(device, DType::F32, &[batch, heads, seq_q])?,
            workspace: Tensor::zeros(device, DType::Bool, &[workspace_bytes])?,
        };
        device.synchronize().map(|()| workload)
    }

    /// Validates the call and chooses its kernels.
    pub fn plan(&self) -> Result<Plan<'_>> {
        attention(&self.inputs, self.problem.window_right.is_some()).plan(self.out.device())
    }

    /// Plans the call and queues it.
    ///
    /// # Safety
    /// `stream` is of the same device. The workload outlives the work, and any graph of it.
    pub unsafe fn launch(&self, stream: &Stream) -> Result<()> {
        let workspace =
            Workspace::new(self.workspace.as_raw().address(), self.workspace.shape()[0]);
        let (out, lse) = (self.out.as_raw(), Some(self.lse.as_raw()));
        // SAFETY: the tensors are separate allocations, which the caller keeps.
        unsafe { self.plan()?.launch(out, lse, workspace, stream.as_raw()) }
    }

    /// Compares rows from the first to the last with float64, once launches have finished.
    ///
    /// # Panics
    /// If one is outside the accuracy bound.
    pub fn check(&self) -> Result<()> {
        let [batch, seq_q, heads, _] = self.problem.q.shape();
        let spread = |step: usize, size: usize| step * (size - 1) / (CHECKED_ROWS - 1);
        let row = |step| Row {
            sequence: spread(step, batch),
            query: spread(step, seq_q),
            head: spread(step, heads),
        };
        let rows: Vec<_> = (0..CHECKED_ROWS).map(row).collect();
        let actual = rows.iter().map(|&row| self.download(row)).collect::<Result<Vec<_>>>()?;
        let accuracy =
            self.problem.compare(&self.problem.expect_rows(&rows), &actual, Bound::Unfused);
        assert_eq!(accuracy.first_mismatch, None, "the timed kernel is wrong");
        Ok(())
    }

    fn download(&self, Row { sequence, query, head }: Row) -> Result<Actual> {
        let out = self.out.narrow(0, sequence, 1)?.narrow(1, query, 1)?.narrow(2, head, 1)?;
        let lse = self.lse.narrow(0, sequence, 1)?.narrow(1, head, 1)?.narrow(2, query, 1)?;
        Ok(Actual { out: Element::F16.decode(&out.to_bytes()?), lse: lse.to_vec()?[0] })
    }
}

fn attention([q, k, v]: &[Tensor; 3], causal: bool) -> Attention<'_> {
    Attention::new(q, k, v).causal(causal)
}

fn upload(device: &Device, tensor: &reference::Tensor) -> Result<Tensor> {
    let (shape, period) = (tensor.shape(), Element::F16.encode(tensor.period()));
    let length = shape.iter().product::<usize>() * DType::F16.bytes();
    let bytes = period.repeat(length.div_ceil(period.len()));
    Tensor::from_bytes(device, DType::F16, &bytes[..length], &shape)
}
