//! Hopper's asynchronous matrix products. All 128 threads of a warpgroup must call each together.

use core::arch::asm;

use super::{Format, Stored, ordering};

ordering! {
    /// Orders this warp's earlier register accesses before the products that follow.
    pub fn fence() = "wgmma.fence.sync.aligned;";
    /// Closes a group of products.
    pub fn commit() = "wgmma.commit_group.sync.aligned;";
    /// Waits until all but the latest `PENDING` groups have finished.
    pub fn wait<const PENDING>() = "wgmma.wait_group.sync.aligned {};";
}

/// Emits nothing, but keeps the compiler from moving the making or the use of `value` past a wait.
pub fn pin(value: &mut f32) {
    // SAFETY: the text is a comment.
    unsafe { asm!("/* {} */", inout(reg32) * value, options(nostack)) }
}

/// A matrix in shared memory, in rows of 128 swizzled bytes.
#[derive(Clone, Copy)]
pub struct Descriptor {
    /// The address and the leading offset, in units of 16 bytes.
    low: u32,
    /// Always [`Self::LAYOUT`].
    high: u32,
}

impl Descriptor {
    /// 128-byte swizzle, and 1,024 bytes from one group of eight rows to the next.
    const LAYOUT: u32 = 1 << 30 | 1024 >> 4;

    /// A matrix at `address`. A transposed one continues `panel_bytes` on after each 64 columns.
    pub fn new(mut address: u32, panel_bytes: u32) -> Self {
        // Otherwise LLVM computes each of a fixed tile's descriptors once, and holds them all.
        // SAFETY: the text is a comment.
        unsafe { asm!("/* {} */", inout(reg32) address, options(nomem, nostack)) }
        // No address has its top bit set, but ptxas would set a constant anew for every product.
        let high = Self::LAYOUT | address >> 31;
        Self { low: ((address & 0x3ffff) >> 4) + ((panel_bytes >> 4) << 16), high }
    }

    /// The matrix that starts `bytes` further on.
    pub fn advance(self, bytes: u32) -> Self {
        Self { low: self.low + (bytes >> 4), ..self }
    }

    fn bits(self) -> u64 {
        (self.high as u64) << 32 | self.low as u64
    }
}

/// The left operand of a product: 64 rows by [`Stored::DEPTH`].
#[derive(Clone, Copy)]
pub enum Left {
    /// This thread's part of it.
    Registers([u32; 4]),
    /// All of it.
    Shared(Descriptor),
}

/// Expands to the placeholders of one more block of accumulator registers.
macro_rules! block_placeholders {
    ($block:literal) => {
        ", {}, {}, {}, {}, {}, {}, {}, {}"
    };
}

/// One instruction, for an accumulator of blocks 0 and `$block`s.
macro_rules! instruction {
    ($d:ident, $columns:literal, [$($block:literal)*], $depth_and_types:literal, $access:ident, $tail:literal, $($operands:tt)*) => {
        asm!(
            concat!(
                "wgmma.mma_async.sync.aligned.m64n", $columns, $depth_and_types,
                " {{{}, {}, {}, {}, {}, {}, {}, {}", $(block_placeholders!($block),)* "}}, ", $tail
            ),
            $access(reg32) $d[0][0], $access(reg32) $d[0][1], $access(reg32) $d[0][2], $access(reg32) $d[0][3],
            $access(reg32) $d[0][4], $access(reg32) $d[0][5], $access(reg32) $d[0][6], $access(reg32) $d[0][7],
            $(
                $access(reg32) $d[$block][0], $access(reg32) $d[$block][1],
                $access(reg32) $d[$block][2], $access(reg32) $d[$block][3],
                $access(reg32) $d[$block][4], $access(reg32) $d[$block][5],
                $access(reg32) $d[$block][6], $access(reg32) $d[$block][7],
            )*
            $($operands)*,
            options(nostack),
        )
    };
}

/// The instruction whose shape is `$N` blocks wide. An instruction names every register, so each
/// width is a text of its own.
macro_rules! by_width {
    ($N:ident, $d:ident, $arguments:tt) => {
        by_width!(@ $N, $d, $arguments, [], 16 1 32 2 48 3 64 4 80 5 96 6 112 7 128 8
            144 9 160 10 176 11 192 12 208 13 224 14 240 15 256 16)
    };
    (@ $N:ident, $d:ident, ($($arguments:tt)*), [$($block:literal)*], $columns:literal $blocks:literal $($wider:literal)*) => {
        if const { $N == $blocks } {
            instruction!($d, $columns, [$($block)*], $($arguments)*)
        } else {
            by_width!(@ $N, $d, ($($arguments)*), [$($block)* $blocks], $($wider)*)
        }
    };
    (@ $N:ident, $d:ident, $arguments:tt, $blocks:tt,) => {
        const { assert!($N <= 16, "a product is at most 256 columns wide") }
    };
}

/// Starts `d = a * b`, or with `accumulate`, `d += a * b`.
///
/// `d` is this thread's part of `N` blocks of 16 columns. `b` is stored with one row for each of
/// those columns, or if `B_BY_DEPTH` is 1, with one row for each of the 16 terms of the sum.
/// `A_BY_DEPTH` says the same of an `a` in shared memory. Only 16-bit types can be stored so.
///
/// # Safety
/// Until the product has been waited for, nothing may change `a` or `b`, and nothing but further
/// products of the same shape may touch `d`.
pub unsafe fn multiply<E: Stored, const N: usize, const A_BY_DEPTH: u32, const B_BY_DEPTH: u32>(
    d: &mut [[f32; 8]; N],
    a: Left,
    b: Descriptor,
    accumulate: bool,
) {
    const { assert!(E::BYTES == 2 || A_BY_DEPTH + B_BY_DEPTH == 0, "bytes cannot be transposed") }
    macro_rules! by_left {
        (e4m3, $access:ident, $keep:literal) => {
            match a {
                Left::Shared(a) => by_width!(N, d, ("k32.f32.e4m3.e4m3", $access, "{}, {}, {}, 1, 1;",
                    in(reg64) a.bits(), in(reg64) b.bits(), const $keep)),
                Left::Registers(a) => by_width!(N, d, ("k32.f32.e4m3.e4m3", $access, "{{{}, {}, {}, {}}}, {}, {}, 1, 1;",
                    in(reg32) a[0], in(reg32) a[1], in(reg32) a[2], in(reg32) a[3], in(reg64) b.bits(), const $keep)),
            }
        };
        ($type:literal, $access:ident, $keep:literal) => {
            match a {
                Left::Shared(a) => by_width!(N, d, ($type, $access, "{}, {}, {}, 1, 1, {}, {};",
                    in(reg64) a.bits(), in(reg64) b.bits(), const $keep, const A_BY_DEPTH, const B_BY_DEPTH)),
                Left::Registers(a) => by_width!(N, d, ($type, $access, "{{{}, {}, {}, {}}}, {}, {}, 1, 1, {};",
                    in(reg32) a[0], in(reg32) a[1], in(reg32) a[2], in(reg32) a[3],
                    in(reg64) b.bits(), const $keep, const B_BY_DEPTH)),
            }
        };
    }
    // SAFETY: the caller keeps the operands as they are until the wait.
    unsafe {
        match (E::FORMAT, accumulate) {
            (Format::F16, false) => by_left!("k16.f32.f16.f16", out, 0),
            (Format::F16, true) => by_left!("k16.f32.f16.f16", inout, 1),
            (Format::Bf16, false) => by_left!("k16.f32.bf16.bf16", out, 0),
            (Format::Bf16, true) => by_left!("k16.f32.bf16.bf16", inout, 1),
            (Format::E4m3, false) => by_left!(e4m3, out, 0),
            (Format::E4m3, true) => by_left!(e4m3, inout, 1),
        }
    }
}
