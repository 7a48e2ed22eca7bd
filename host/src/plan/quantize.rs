//! The two launches that turn Q, K and V into e4m3, and the workspace that they fill.

use flashcore_kernels::abi::{Descales, Divisor, Problem, Quantize, Quantized, Sequences, View};
use flashcore_kernels::variants;

use super::launch::{Launch, Parameters};
use super::{LINE_BYTES, Machine};
use crate::Result;
use crate::kernels::{Kernel, Kernels};
use crate::validate::{Request, sweep};

/// A warp should move about this many vectors, to outweigh its start.
const VECTORS_PER_PART: u64 = 32 * 8;
/// Every part reads the maxima of all the others.
const MOST_PARTS: u64 = 1024;
/// A sequence that is longer than this many times the mean gets no more parts for it.
const MOST_TIMES_MEAN: u64 = 8;

pub(super) struct QuantizePlan<'d> {
    kernel: &'d Kernel,
    /// What lies in the workspace is given by its offset there.
    parameters: Quantize,
    pub workspace_bytes: u64,
}

impl<'d> QuantizePlan<'d> {
    /// For a problem that has queries.
    pub fn new(request: &Request, machine: Machine, kernels: &'d Kernels) -> Result<Self> {
        let &Problem { q, k, v, queries, keys, batch, heads, dim_qk, dim_v, .. } = &request.problem;
        let kv_heads = request.problem.head_ratio.quotient(heads);
        let slices = u64::from(batch) * u64::from(kv_heads);
        let mut workspace_bytes = 0;
        let mut reserve = |bytes: u64| {
            let offset = workspace_bytes;
            workspace_bytes += bytes.max(1).next_multiple_of(LINE_BYTES);
            offset
        };
        let mut tensor = |name, from, (sequences, longest): (Sequences, u32), heads, dim: u32| {
            let Sequences { entries, rows, .. } = sequences;
            let all = sweep(name, [entries, rows, heads, dim / Quantize::VECTOR])?;
            let mean = u64::from(all.count) / slices;
            let of_longest = u64::from(longest) * u64::from(heads / kv_heads * all.vectors.get());
            let parts =
                (of_longest.min(MOST_TIMES_MEAN * mean) / VECTORS_PER_PART).clamp(1, MOST_PARTS);
            let warps = sweep(name, [batch, kv_heads, parts as u32, 1])?.count;
            let copy = reserve(u64::from(all.count) * u64::from(Quantize::VECTOR));
            Result::<_>::Ok(Quantized {
                from,
                to: super::contiguous(copy, rows, heads, dim.into()),
                sequences,
                maxima: reserve(4 * u64::from(warps)),
                descales: reserve(4 * slices),
                heads: Divisor::new(heads / kv_heads),
                vectors: all.vectors,
                parts: Divisor::new(parts as u32),
                warps,
            })
        };
        let parameters = Quantize {
            q: tensor("q", q, (queries, request.max_queries), heads, dim_qk)?,
            k: tensor("k", k, (keys, request.max_keys), kv_heads, dim_qk)?,
            v: tensor("v", v, (keys, request.max_keys), kv_heads, dim_v)?,
            kv_heads: Divisor::new(kv_heads),
            writes: 0,
        };
        sweep("q", [parameters.warps(), 32, 1, 1])?;
        let kernel = machine.find(kernels, variants::Kernel::Quantize, request.element)?;
        Ok(Self { kernel, parameters, workspace_bytes })
    }

    /// Also points `problem` to the copies and their scales.
    pub fn launches(&self, problem: &mut Problem, workspace: u64) -> [Launch<'d>; 2] {
        let mut parameters = self.parameters;
        let Quantize { q, k, v, .. } = &mut parameters;
        for Quantized { to, maxima, descales, .. } in [q, k, v] {
            [&mut to.address, maxima, descales].into_iter().for_each(|offset| *offset += workspace);
        }
        let tensors = [parameters.q, parameters.k, parameters.v];
        [problem.q, problem.k, problem.v] = tensors.map(|tensor| tensor.to);
        let batch_stride = 4 * u64::from(parameters.kv_heads.get());
        let [q, k, v] = tensors.map(|tensor| View {
            address: tensor.descales,
            batch_stride,
            row_stride: 0,
            head_stride: 4,
        });
        problem.descales = Descales { q, k, v };
        [0, 1].map(|writes| {
            let launch = Parameters::Quantize(Quantize { writes, ..parameters });
            Launch::of_threads(self.kernel, 32 * u64::from(parameters.warps()), launch)
        })
    }
}
