//! Which entry of the tuning tables speaks for a problem.

use flashcore_kernels::abi::Window;
use flashcore_kernels::variants::Scores;

use super::needs::Needs;
use super::workload::Workload;
use crate::kernels::{Kernels, Tuned};
use crate::tuning::TunedShape;

/// An entry reaches to shapes whose heads, queries and keys are each within this factor of its own.
const REACH: f32 = 2.0;

/// The nearest entry for this kind of card, these dims and this mask, and what it was measured on.
pub(super) fn nearest<'d>(
    needs: &Needs,
    load: &Workload,
    kernels: &'d Kernels,
) -> Option<(&'d Tuned, Workload)> {
    let Window { left, right, .. } = load.window;
    let has_window = left < Window::UNBOUNDED || (1..Window::UNBOUNDED).contains(&right);
    if load.is_ragged || load.has_key_lists || has_window || needs.scores != Scores::Plain {
        return None;
    }
    let dims = (needs.dim_qk, needs.dim_v);
    let within_reach = |tuned: &'d Tuned| {
        let shape = &tuned.entry.shape;
        if (shape.dim, shape.dim_v) != dims || tuned.machine != needs.machine {
            return None;
        }
        let measured = workload(shape);
        Some((distance(load, &measured)?, (tuned, measured)))
    };
    let nearest = kernels.tuned().filter_map(within_reach).min_by(|a, b| a.0.total_cmp(&b.0));
    nearest.map(|(_, found)| found)
}

fn workload(shape: &TunedShape) -> Workload {
    let right = if shape.causal { 0 } else { Window::UNBOUNDED };
    Workload {
        sequences: shape.batch,
        heads: shape.heads,
        head_ratio: shape.heads / shape.kv_heads,
        queries: shape.seq_q,
        keys: shape.seq_k,
        longest: (shape.seq_q, shape.seq_k),
        window: Window { right, ..Window::ALL },
        is_ragged: false,
        has_packed_queries: false,
        has_key_lists: false,
    }
}

/// The product of the factors by which two workloads differ, if they are within reach.
fn distance(a: &Workload, b: &Workload) -> Option<f32> {
    let factor = |size: fn(&Workload) -> f32| (size(a) / size(b)).max(size(b) / size(a));
    let factors = [
        factor(|load| load.sequences as f32 * load.heads as f32),
        factor(|load| load.queries as f32),
        factor(|load| load.keys as f32),
    ];
    let is_near = a.is_uneven() == b.is_uneven() && factors.iter().all(|&factor| factor <= REACH);
    is_near.then(|| factors.iter().product::<f32>() * factor(|load| load.head_ratio as f32))
}
