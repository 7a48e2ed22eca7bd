//! The launch that adds keys and values to a cache, and the rotated or widened queries that it leaves.

use flashcore_kernels::abi::{Append, View};

use super::launch::{Launch, Parameters};
use crate::kernels::Kernel;

const VECTOR_BYTES: u64 = 2 * Append::VECTOR as u64;

pub(super) fn threads(append: &Append) -> u64 {
    [append.keys, append.values, append.queries].iter().map(|sweep| u64::from(sweep.count)).sum()
}

pub(super) fn workspace_bytes(append: &Append) -> u64 {
    u64::from(append.queries.count) * VECTOR_BYTES
}

/// The queries that attention is to read: the caller's, or else their copy at `address`.
pub(super) fn queries(Append { problem, queries, .. }: &Append, address: u64) -> View {
    if queries.count == 0 {
        return problem.q;
    }
    let head_bytes = u64::from(queries.vectors.get()) * VECTOR_BYTES;
    super::contiguous(address, queries.rows.get(), queries.heads.get(), head_bytes)
}

pub(crate) fn launch(kernel: &Kernel, append: Append) -> Launch<'_> {
    Launch::of_threads(kernel, threads(&append), Parameters::Append(append))
}
