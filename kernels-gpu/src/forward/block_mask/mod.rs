//! The kernel that makes a [`BlockMask`](crate::abi::BlockMask). Each [phase](MaskPhase) is a launch
//! of its own, since it reads what the whole grid of the one before wrote.

mod lists;
mod pack;

use crate::abi::{MaskBuild, MaskPhase, TileLists};
use crate::attention::sweep_number;
use crate::isa::global::Word;
use crate::isa::thread;

/// The kernel.
///
/// # Safety
/// `params` must describe valid memory, and the grid be what its phase asks for.
pub unsafe fn run(params: &MaskBuild) {
    thread::allow_next_kernel();
    thread::wait_for_earlier_kernels();
    match params.phase {
        // SAFETY: the host set the counter aside for this.
        MaskPhase::Reset if sweep_number() == 0 => unsafe { 0u32.store(params.found) },
        MaskPhase::Reset => {}
        MaskPhase::Pack => pack::run(params),
        MaskPhase::List | MaskPhase::Rank => {
            let (line, of_queries) =
                (sweep_number() / 32, lines_of(params, &params.mask.by_queries));
            if line < of_queries {
                lists::run(params, &params.mask.by_queries, line, false);
            } else if line - of_queries < lines_of(params, &params.mask.by_keys) {
                lists::run(params, &params.mask.by_keys, line - of_queries, true);
            }
        }
    }
}

fn lines_of(params: &MaskBuild, lists: &TileLists) -> u32 {
    params.planes * lists.lines
}
