//! The kernel that joins finished results over separate sets of keys, by their LSE.

use crate::abi::{Merge, View};
use crate::attention::{Partial, RowTotal, sweep_number};
use crate::isa::global::Word;
use crate::isa::math::unpack;
use crate::isa::{Half, thread};

/// The body of the kernel.
///
/// # Safety
/// The addresses in `params` must be valid for its sizes.
pub unsafe fn run<E: Half>(Merge { outs, lses, output, sweep }: &Merge) {
    thread::allow_next_kernel();
    thread::wait_for_earlier_kernels();
    let number = sweep_number();
    if number < sweep.count {
        let place = sweep.locate(number);
        let parts: [_; Merge::MAX_PARTS] =
            core::array::from_fn(|nth| load::<E>(&outs[nth], &lses[nth], place));
        // SAFETY: the vector is within the output, and no other thread has its number.
        unsafe { Partial::join(parts).store::<E>(None, output, place) }
    }
}

/// One part's result. An LSE is a total whose sum is 1, or if it is infinite, marks an empty row.
fn load<E: Half>(out: &View, lse: &View, place: [u32; 4]) -> Partial {
    let [entry, row, head, _] = place;
    if out.address == 0 {
        return Partial::empty(1.0);
    }
    // SAFETY: the place is within each part.
    let (lse, pairs) = unsafe {
        (f32::load(lse.at(entry, row, head)), <[u32; 2]>::load(out.vector_at::<[u32; 2]>(place)))
    };
    let [[a, b], [c, d]] = pairs.map(unpack::<E>);
    let total = RowTotal { reference: lse, sum: 1.0, unit: 1.0 };
    if lse.is_infinite() { Partial::empty(1.0) } else { Partial { total, out: [a, b, c, d] } }
}
