//! The kernel that joins finished results over separate sets of keys, by their LSE.

use crate::abi::{Merge, View};
use crate::attention::{Partial, RowTotal, sweep_number};
use crate::isa::global::Word;
use crate::isa::math::unpack;
use crate::isa::{Half, thread};
use crate::tile::unrolled;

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
        // All loads start before any is needed.
        let parts: [Part; Merge::MAX_PARTS] =
            unrolled(|nth| Part::load(&outs[nth], &lses[nth], place));
        let parts: [_; Merge::MAX_PARTS] = unrolled(|nth| parts[nth].unpacked::<E>());
        // SAFETY: the vector is within the output, and no other thread has its number.
        unsafe { Partial::join(parts).store::<E>(None, output, place) }
    }
}

/// One vector of one part's result.
#[derive(Clone, Copy)]
struct Part {
    lse: f32,
    pairs: [u32; 4],
}

impl Part {
    fn load(out: &View, lse: &View, place @ [entry, row, head, _]: [u32; 4]) -> Self {
        if out.address == 0 {
            return Self { lse: f32::NEG_INFINITY, pairs: [0; 4] };
        }
        let (lse, pairs) = (lse.at(entry, row, head), out.vector_at::<[u32; 4]>(place));
        // SAFETY: the place is within each part.
        unsafe { Self { lse: f32::load(lse), pairs: Word::load(pairs) } }
    }

    /// An LSE is a total whose sum is 1, or if it is infinite, marks an empty row.
    fn unpacked<E: Half>(&self) -> Partial {
        let out = unrolled(|column| unpack::<E>(self.pairs[column / 2])[column % 2]);
        let total = RowTotal { reference: self.lse, sum: 1.0, unit: 1.0 };
        if self.lse.is_infinite() { Partial::empty(1.0) } else { Partial { total, out } }
    }
}
