//! Typed tiles in registers and shared memory, and the products and pipelines between them.
//!
//! Nothing here knows of attention. A tile's shape is part of its type, in blocks of 16.

mod barriers;
mod chain;
mod cluster;
mod copy;
mod dump;
mod fp8;
mod gather;
mod handover;
mod mailbox;
mod parcel;
mod pipeline;
mod product;
mod registers;
mod rescale;
mod shared;
mod team;
mod turns;
mod warp_product;
mod widen;

pub use barriers::Barrier;
pub use chain::{Link, chained_product};
pub use cluster::{Announcer, Cluster};
pub use copy::Copier;
pub use dump::{DUMP_COLUMN_BYTES, Outbox, flush_outboxes};
pub use fp8::Rounded;
pub use handover::Handover;
pub use mailbox::{Mailbox, WorkItem};
pub use parcel::Parcel;
pub use pipeline::{Empty, Full, Patch, Ring, RowBuffer};
pub use product::{InFlight, InOrder, Lease, LeftOperand, RowGroup};
pub use registers::{
    Accumulator, Operand, Place, Rows, per_row, quad_reduce, quad_transpose, warp_sum,
};
pub use shared::{Arena, Buffer, SharedTile};
pub use team::Team;
pub use turns::Turns;
pub use warp_product::{
    SharedStrip, Strip, TransposedStrip, add_product, add_product_transposed,
    add_product_transposed_from,
};
pub use widen::{narrow_scaled, widen};

use core::mem::{ManuallyDrop, MaybeUninit};
use core::ops::IndexMut;
use core::ptr;

use crate::isa::wgmma::{self, Descriptor, Left};
use crate::isa::{Stored, thread, warp};

/// The length of one side of a tile.
///
/// As a type rather than a number, it can size an array from within a kernel's configuration.
pub trait Extent: Copy {
    /// The length in blocks of 16.
    const BLOCKS: usize;
    /// The length in elements.
    const LEN: u32 = 16 * Self::BLOCKS as u32;

    /// One `T` for each block.
    type Array<T: Copy>: Copy + IndexMut<usize, Output = T>;

    /// An array that holds `value` throughout.
    fn splat<T: Copy>(value: T) -> Self::Array<T>;

    /// [`wgmma::multiply`] at this width.
    ///
    /// # Safety
    /// As for that function.
    unsafe fn wgmma<E: Stored, const A_BY_DEPTH: u32, const B_BY_DEPTH: u32>(
        d: &mut Self::Array<[f32; 8]>,
        a: Left,
        b: Descriptor,
        accumulate: bool,
    );
}

/// `16 * N` elements.
#[derive(Clone, Copy)]
pub struct Blocks<const N: usize>;

impl<const N: usize> Extent for Blocks<N> {
    const BLOCKS: usize = N;
    type Array<T: Copy> = [T; N];

    fn splat<T: Copy>(value: T) -> [T; N] {
        [value; N]
    }

    unsafe fn wgmma<E: Stored, const A_BY_DEPTH: u32, const B_BY_DEPTH: u32>(
        d: &mut [[f32; 8]; N],
        a: Left,
        b: Descriptor,
        accumulate: bool,
    ) {
        // SAFETY: the caller's promise is the same.
        unsafe { wgmma::multiply::<E, N, A_BY_DEPTH, B_BY_DEPTH>(d, a, b, accumulate) }
    }
}

/// `array::from_fn`, in a form that always unrolls, and so leaves no stack frame.
pub fn unrolled<T, const N: usize>(mut value: impl FnMut(usize) -> T) -> [T; N] {
    let mut array = [const { MaybeUninit::uninit() }; N];
    for i in 0..N {
        array[i].write(value(i));
    }
    // SAFETY: every element has been written.
    unsafe { array.as_ptr().cast::<[T; N]>().read() }
}

/// Calls `visit` with each index, and the elements of `a` and `b` there. Unlike a loop over their
/// iterators, it always unrolls.
pub fn unrolled_zip<A, B, const N: usize>(
    a: [A; N],
    b: [B; N],
    mut visit: impl FnMut(usize, A, B),
) {
    let (a, b) = (ManuallyDrop::new(a), ManuallyDrop::new(b));
    for i in 0..N {
        // SAFETY: each element is moved out once, and the arrays are not dropped.
        unsafe { visit(i, ptr::read(&a[i]), ptr::read(&b[i])) }
    }
}

/// `value`, which all lanes of the warp must agree on, in a form that lets ptxas keep it and what
/// follows from it in uniform registers.
pub fn uniform(value: u32) -> u32 {
    warp::warp_shuffle_idx(value, 0)
}

/// `value`, which ptxas must compute here, and not only where it is used. The whole warp must call it.
pub fn settled(value: u32) -> u32 {
    warp::warp_shuffle_xor(value, 0)
}

/// This warp's index in its block. The whole warp must call it.
pub fn warp_index() -> u32 {
    uniform(thread::thread_idx_x() / 32)
}
