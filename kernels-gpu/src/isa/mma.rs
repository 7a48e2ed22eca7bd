//! Matrix products within a warp, which every card from Ampere on has.

use core::arch::asm;

use super::Half;
use crate::variants::Element;

/// This thread's part of `a * b + c`, where `a` is 16×16, and `b` and `c` are 16×8. The whole warp
/// must call it.
pub fn multiply<E: Half>(a: [u32; 4], b: [u32; 2], c: [f32; 4]) -> [f32; 4] {
    let mut d = c;
    macro_rules! instruction {
        ($type:literal) => {
            asm!(
                concat!(
                    "mma.sync.aligned.m16n8k16.row.col.f32.", $type, ".", $type, ".f32 ",
                    "{{{0}, {1}, {2}, {3}}}, {{{4}, {5}, {6}, {7}}}, {{{8}, {9}}}, {{{0}, {1}, {2}, {3}}};"
                ),
                inout(reg32) d[0], inout(reg32) d[1], inout(reg32) d[2], inout(reg32) d[3],
                in(reg32) a[0], in(reg32) a[1], in(reg32) a[2], in(reg32) a[3],
                in(reg32) b[0], in(reg32) b[1],
                options(nomem, nostack),
            )
        };
    }
    // SAFETY: the instruction touches only registers.
    unsafe {
        match E::ELEMENT {
            Element::F16 => instruction!("f16"),
            Element::Bf16 => instruction!("bf16"),
        }
    }
    d
}
