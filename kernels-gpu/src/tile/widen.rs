//! Between e4m3 and the 16-bit types, which hold every e4m3 number exactly.

use super::{Extent, SharedTile, unrolled};
use crate::abi::round_to_e4m3;
use crate::isa::fp8::{pack_e4m3, widen_e4m3};
use crate::isa::math::{fma_pairs, pack, permute_bytes, unpack};
use crate::isa::warp::lane_id;
use crate::isa::{F16, Half, Stored, shared};
use crate::variants::Element;

/// Eight numbers, given as pairs of `E`, after `scale`, as the nearest e4m3. Saturates.
pub fn narrow_scaled<E: Half>(pairs: [u32; 4], scale: impl Fn(f32) -> f32) -> [u32; 2] {
    unrolled(|word| {
        narrow_four(unrolled(|at| scale(unpack::<E>(pairs[2 * word + at / 2])[at % 2])))
    })
}

fn narrow_four(values: [f32; 4]) -> u32 {
    if cfg!(target_feature = "sm_90") {
        return pack_e4m3(values);
    }
    u32::from_le_bytes(unrolled(|at| round_to_e4m3(values[at])))
}

/// Eight numbers of e4m3, as pairs of `E`.
pub fn widen<E: Half>([low, high]: [u32; 2]) -> [u32; 4] {
    let ([a, b], [c, d]) = (widen_four::<E>(low), widen_four::<E>(high));
    [a, b, c, d]
}

fn widen_four<E: Half>(word: u32) -> [u32; 2] {
    if !cfg!(target_feature = "sm_90") {
        // Each byte, and above it its sign.
        return unrolled(|at| widen_by_bits::<E>(permute_bytes(word, 0, [0x9180, 0xb3a2][at])));
    }
    let pairs = widen_e4m3(word);
    match E::ELEMENT {
        Element::F16 => pairs,
        Element::Bf16 => unrolled(|at| pack::<E>(unpack::<F16>(pairs[at]))),
    }
}

/// For cards with no instruction for it. The `pair` is two bytes, each extended by its sign.
///
/// Moved under the exponent and the fraction of `E`, the bits are the number, times a power of two,
/// whether it is normal or not. Only NaN comes out wrong, as 480. So a product is made that
/// overflows for that alone, and 0 times it is added.
fn widen_by_bits<E: Half>(pair: u32) -> u32 {
    let (shift, rebias, overflows_past_468) = match E::ELEMENT {
        Element::F16 => (7, 0x5c00, 0x5860),
        Element::Bf16 => (4, 0x7b80, 0x7b0c),
    };
    let both = |half: u32| half << 16 | half;
    let times = |pair, factor| fma_pairs::<E>(pair, both(factor), both(0x8000));
    let value = times(pair << shift & both(0x8000 | 0x7f << shift), rebias);
    fma_pairs::<E>(times(value, overflows_past_468), 0, value)
}

impl<E: Half, R: Extent, C: Extent> SharedTile<E, R, C> {
    /// The warps that [widen](Self::widen_from) a tile together.
    pub const WIDENING_WARPS: u32 = 2;

    /// Fills the `nth` 8 of every 16 rows with the numbers of `narrow`. The whole warp must call it.
    ///
    /// # Safety
    /// No other warp may be accessing these rows, or writing `narrow`.
    pub unsafe fn widen_from<N: Stored>(self, narrow: SharedTile<N, R, C>, nth: u32) {
        /// How many loads are under way while a piece is converted.
        const AHEAD: usize = 3;
        const { assert!(N::BYTES == 1, "the numbers are e4m3") };
        // No `const` block, which would also fail kernels that never get here. The build refuses a panic path.
        assert!(
            C::BLOCKS % 4 == 0 && R::BLOCKS * C::BLOCKS / 4 >= AHEAD,
            "a warp takes whole panels"
        );
        // Eight lanes have a piece in each of eight rows, which the swizzle puts in different banks.
        let (row, column) = (8 * nth + lane_id() % 8, lane_id() / 8 * 16);
        let from = narrow.in_each_block(row, column);
        let (to_low, to_high) =
            (self.in_each_block(row, column), self.in_each_block(row, column + 8));
        let corner = |step: usize| (step % R::BLOCKS, step / R::BLOCKS * 4);
        // SAFETY: the piece is within the tile, which nobody writes.
        let load = |step| unsafe { shared::load::<[u32; 4]>(from(corner(step).0, corner(step).1)) };

        let steps = R::BLOCKS * C::BLOCKS / 4;
        let mut loaded: [_; AHEAD] = unrolled(load);
        for step in 0..steps {
            let ([a, b, c, d], (down, across)) = (loaded[step % AHEAD], corner(step));
            let (low, high) = (widen::<E>([a, b]), widen::<E>([c, d]));
            if step + AHEAD < steps {
                loaded[step % AHEAD] = load(step + AHEAD);
            }
            // SAFETY: the caller vouches for the rows, and each lane has pieces of its own.
            unsafe {
                shared::store(to_low(down, across), low);
                shared::store(to_high(down, across), high);
            }
        }
    }
}
