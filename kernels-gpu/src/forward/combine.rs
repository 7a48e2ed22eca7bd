//! The kernel that finishes a forward pass whose keys were split.
//!
//! In decoding there are few rows and the whole call takes microseconds, so what counts is how
//! often a thread waits for memory. A team of lanes shares out the splits of each vector of the
//! output: up to 128 splits are read in one wait, and then joined by shuffles.

use crate::abi::{Combine, Problem};
use crate::attention::{Partial, RowTotal};
use crate::isa::global::Word;
use crate::isa::{Half, thread, warp};
use crate::variants::Resources;

/// The body of the kernel.
///
/// # Safety
/// The addresses in `params` must be valid for its sizes, and the grid must have a team of threads
/// for each vector.
pub unsafe fn run<E: Half>(params: &Combine) {
    let Combine { problem, output, sweep, team_bits, .. } = params;
    thread::allow_next_kernel();

    // Neighbouring lanes read neighbouring vectors, so a team's members are spread over the warp.
    let teams = 32 >> team_bits;
    let warp =
        thread::block_idx_x() * (Resources::SWEEP.threads / 32) + thread::thread_idx_x() / 32;
    let (member, number) =
        (warp::lane_id() >> (5 - team_bits), warp * teams + (warp::lane_id() & (teams - 1)));
    // Lanes past the end repeat the last vector, since shuffles need the whole warp.
    let place @ [_, row, head, _] = sweep.locate(number.min(sweep.count - 1));

    thread::wait_for_earlier_kernels();
    let sink = problem.sink(head);
    let is_live = number < sweep.count && is_in_a_sequence(problem, row);
    let mut joined = join_own_splits(params, place, member);
    let mut distance = teams;
    while distance < 32 {
        joined = Partial::join([joined, joined.of_other_lane(distance)]);
        distance *= 2;
    }
    if is_live && member == 0 {
        // SAFETY: the vector is within the output, and its team has one first member.
        unsafe { joined.store::<E>(sink, output, place) }
    }
}

/// Whether the forward kernel wrote this row.
fn is_in_a_sequence(Problem { queries, batch, .. }: &Problem, row: u32) -> bool {
    queries.starts == 0 || (queries.packed_start(0)..queries.packed_start(*batch)).contains(&row)
}

/// Joins the splits that fall to one `member` of a team.
fn join_own_splits(params: &Combine, place: [u32; 4], member: u32) -> Partial {
    const AT_ONCE: usize = Combine::SPLITS_AT_ONCE as usize;
    let mut parts = [Partial::empty(params.unit); AT_ONCE + 1];
    let mut first = 0;
    loop {
        for nth in 0..AT_ONCE {
            parts[nth] = load(params, place, first + ((nth as u32) << params.team_bits) + member);
        }
        parts[AT_ONCE] = Partial::join(parts);
        first += Combine::SPLITS_AT_ONCE << params.team_bits;
        if first >= params.splits {
            return parts[AT_ONCE];
        }
    }
}

/// One split's result; past the last split, an empty one. No branch keeps the loads apart.
fn load(&Combine { partial, splits, unit, .. }: &Combine, place: [u32; 4], split: u32) -> Partial {
    let [entry, row, head, _] = place;
    let read = split.min(splits - 1) as u64;
    // SAFETY: the place and the split are within the partial results.
    let ([reference, sum], out) = unsafe {
        (
            <[f32; 2]>::load(partial.lse.at(entry, row, head) + read * partial.lse_split_stride),
            <[f32; 4]>::load(
                partial.out.vector_at::<[f32; 4]>(place) + read * partial.out_split_stride,
            ),
        )
    };
    if split < splits {
        Partial { total: RowTotal { reference, sum, unit }, out }
    } else {
        Partial::empty(unit)
    }
}
