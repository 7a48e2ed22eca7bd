//! The kernel that turns 16-bit Q, K and V into e4m3, with a scale for each sequence and KV head.
//!
//! A scale depends on all of its slice. So a first launch finds each warp's largest element, and a
//! second one writes. That goes backwards, to start on what the first has left in L2.

use crate::abi::{E4M3_MAX, Quantize, Quantized};
use crate::attention::{Span, sweep_number};
use crate::isa::global::Word;
use crate::isa::math::{max, unpack};
use crate::isa::warp::{lane_id, warp_shuffle_xor};
use crate::isa::{Half, thread};
use crate::tile::narrow_scaled;

/// The product of two scales is then a normal number.
const LEAST_DESCALE: f32 = 1.0 / (1u64 << 60) as f32;

/// The body of the kernel.
///
/// # Safety
/// The addresses in `params` must be valid for its sizes.
pub unsafe fn run<E: Half>(params: &Quantize) {
    let Quantize { q, k, v, .. } = params;
    thread::allow_next_kernel();
    thread::wait_for_earlier_kernels();

    let warp = sweep_number() / 32;
    let of_q = if params.writes == 0 { warp } else { (params.warps() - 1).wrapping_sub(warp) };
    let of_k = of_q.wrapping_sub(q.warps);
    let of_v = of_k.wrapping_sub(k.warps);
    if of_q < q.warps {
        Part::numbered(params, q, of_q).run::<E>(params.writes != 0);
    } else if of_k < k.warps {
        Part::numbered(params, k, of_k).run::<E>(params.writes != 0);
    } else if of_v < v.warps {
        Part::numbered(params, v, of_v).run::<E>(params.writes != 0);
    }
}

/// One warp's share of a slice.
struct Part<'a> {
    tensor: &'a Quantized,
    rows: Span,
    kv_head: u32,
    slice: u32,
    nth: u32,
}

impl<'a> Part<'a> {
    fn numbered(Quantize { kv_heads, .. }: &Quantize, tensor: &'a Quantized, warp: u32) -> Self {
        let (rest, kv_head) = kv_heads.div_rem(warp);
        let (sequence, nth) = tensor.parts.div_rem(rest);
        let (rows, slice) = (tensor.sequences.span(sequence), sequence * kv_heads.get() + kv_head);
        Self { tensor, rows, kv_head, slice, nth }
    }

    #[inline(always)]
    fn run<E: Half>(self, writes: bool) {
        if writes { self.write::<E>() } else { self.find_maximum::<E>() }
    }

    #[inline(always)]
    fn find_maximum<E: Half>(&self) {
        let mut largest = 0.0;
        self.for_each_vector(|_, pairs| {
            for &pair in pairs.as_flattened() {
                let [first, second] = unpack::<E>(pair);
                largest = max(largest, max(first.abs(), second.abs()));
            }
        });
        let largest = warp_max(largest);
        if lane_id() == 0 {
            // SAFETY: each part has a maximum of its own.
            unsafe { largest.store(self.maximum(self.nth)) }
        }
    }

    #[inline(always)]
    fn write<E: Half>(&self) {
        let descale = self.descale();
        if self.nth == 0 && lane_id() == 0 {
            // SAFETY: each slice has a scale of its own, and one first part.
            unsafe { descale.store(self.tensor.descales + 4 * self.slice as u64) }
        }
        let scale = 1.0 / descale;
        self.for_each_vector(|place, [low, high]| {
            let narrow = |pairs| narrow_scaled::<E>(pairs, |value| value * scale);
            let ([a, b], [c, d]) = (narrow(low), narrow(high));
            // SAFETY: the copy has the tensor's shape, and no other thread has this place.
            unsafe { [a, b, c, d].store(self.tensor.to.vector_at::<[u32; 4]>(place)) }
        });
    }

    /// The least power of two that brings the slice within range. Scaling is then exact, and e4m3 is
    /// as precise in one binade as in the next.
    #[inline(always)]
    fn descale(&self) -> f32 {
        let (mut largest, mut part) = (0.0, lane_id());
        while part < self.tensor.parts.get() {
            // SAFETY: the first launch wrote the maximum of each part.
            largest = max(largest, unsafe { f32::load(self.maximum(part)) });
            part += 32;
        }
        let least = max(warp_max(largest) / E4M3_MAX, LEAST_DESCALE);
        f32::from_bits((least.to_bits() + 0x007f_ffff) & 0x7f80_0000)
    }

    fn maximum(&self, part: u32) -> u64 {
        self.tensor.maxima + 4 * (self.slice * self.tensor.parts.get() + part) as u64
    }

    /// Visits this thread's vectors, with their places.
    #[inline(always)]
    fn for_each_vector(&self, mut visit: impl FnMut([u32; 4], [[u32; 4]; 2])) {
        let Quantized { from, heads, vectors, parts, .. } = self.tensor;
        let mut number = 32 * self.nth + lane_id();
        while number < self.rows.len * heads.get() * vectors.get() {
            let (rest, vector) = vectors.div_rem(number);
            let (row, head) = heads.div_rem(rest);
            let place =
                [self.rows.entry, self.rows.start + row, self.kv_head * heads.get() + head, vector];
            let address = from.vector_at::<[[u32; 4]; 2]>(place);
            // SAFETY: the vector lies in one of the sequence's rows.
            visit(place, unsafe { [Word::load(address), Word::load(address + 16)] });
            number += 32 * parts.get();
        }
    }
}

/// The largest value of all lanes, for all of them. The whole warp must call it.
fn warp_max(mut value: f32) -> f32 {
    for bit in 0..5 {
        value = max(value, f32::from_bits(warp_shuffle_xor(value.to_bits(), 1 << bit)));
    }
    value
}
