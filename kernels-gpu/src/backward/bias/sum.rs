//! The kernel that adds up the parts of a bias's gradient, where several CTAs or warps share an element.

use crate::abi::BiasSum;
use crate::attention::sweep_number;
use crate::isa::Half;
use crate::isa::global::Word;
use crate::tile::unrolled;

/// The parts that a thread loads before it waits for the first.
const AT_ONCE: usize = 8;

/// The kernel.
///
/// # Safety
/// `params` must describe valid memory, and the grid have a thread for each element.
pub unsafe fn run<E: Half>(BiasSum { from, to, elements, parts }: &BiasSum) {
    if sweep_number() >= elements.count {
        return;
    }
    let element = elements.locate(sweep_number());
    let (mut sum, mut first) = (0.0, 0);
    while first < parts.count {
        let loaded: [f32; AT_ONCE] = unrolled(|nth| {
            let part = parts.locate((first + nth as u32).min(parts.count - 1));
            // SAFETY: the element has this part.
            unsafe { f32::load(from.at(unrolled(|axis| element[axis] + part[axis]))) }
        });
        for nth in 0..AT_ONCE {
            sum += if first + (nth as u32) < parts.count { loaded[nth] } else { 0.0 };
        }
        first += AT_ONCE as u32;
    }
    // SAFETY: the element is this thread's alone.
    unsafe { to.store::<E>(to.view.at(element), sum) }
}
