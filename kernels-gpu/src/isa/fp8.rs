//! Conversions to and from [`E4m3`](super::E4m3), on sm_89 and later. Values travel in fours, the
//! first in the low byte of a `u32`.

use core::arch::asm;

/// Rounds four numbers. Any beyond ±448, infinities too, becomes that.
pub fn pack_e4m3([a, b, c, d]: [f32; 4]) -> u32 {
    let (low, high) = (narrow_pair(a, b), narrow_pair(c, d));
    let word;
    // Unlike a shift and an `or`, this folds into the second conversion.
    // SAFETY: the instruction touches only registers.
    unsafe {
        asm!("mov.b32 {}, {{{}, {}}};",
            lateout(reg32) word, in(reg16) low, in(reg16) high, options(pure, nomem, nostack));
    }
    word
}

/// The four numbers as two pairs of f16, which hold them exactly.
pub fn widen_e4m3(word: u32) -> [u32; 2] {
    [widen_pair(word as u16), widen_pair((word >> 16) as u16)]
}

fn narrow_pair(low: f32, high: f32) -> u16 {
    let pair;
    // SAFETY: the instruction touches only registers.
    unsafe {
        asm!("cvt.rn.satfinite.e4m3x2.f32 {}, {}, {};",
            lateout(reg16) pair, in(reg32) high, in(reg32) low, options(pure, nomem, nostack));
    }
    pair
}

fn widen_pair(pair: u16) -> u32 {
    let halves;
    // SAFETY: the instruction touches only registers.
    unsafe {
        asm!("cvt.rn.f16x2.e4m3x2 {}, {};", lateout(reg32) halves, in(reg16) pair, options(pure, nomem, nostack));
    }
    halves
}
