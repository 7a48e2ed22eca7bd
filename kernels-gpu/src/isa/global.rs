//! Global memory.

use core::arch::asm;

/// What one instruction can load or store.
pub trait Word: Copy {
    /// # Safety
    /// `address` must be readable, and aligned to the size of `Self`.
    unsafe fn load(address: u64) -> Self;

    /// # Safety
    /// `address` must be this thread's to write, and aligned to the size of `Self`.
    unsafe fn store(self, address: u64);
}

macro_rules! words {
    ($($type:ty: $suffix:literal, $class:ident, $operands:literal, $pattern:tt = $($part:ident),+;)*) => {$(
        impl Word for $type {
            unsafe fn load(address: u64) -> Self {
                $(let $part;)+
                // SAFETY: the caller vouches for the address.
                unsafe {
                    asm!(concat!("ld.global.", $suffix, " ", $operands, ", [{address}];"),
                        $(lateout($class) $part,)+ address = in(reg64) address, options(pure, readonly, nostack));
                }
                $pattern
            }

            unsafe fn store(self, address: u64) {
                let $pattern = self;
                // SAFETY: the caller vouches for the address.
                unsafe {
                    asm!(concat!("st.global.", $suffix, " [{address}], ", $operands, ";"),
                        $(in($class) $part,)+ address = in(reg64) address, options(nostack));
                }
            }
        }
    )*};
}

words! {
    u8: "u8", reg16, "{}", a = a;
    u16: "b16", reg16, "{}", a = a;
    u32: "b32", reg32, "{}", a = a;
    i32: "b32", reg32, "{}", a = a;
    f32: "f32", reg32, "{}", a = a;
    [u32; 2]: "v2.b32", reg32, "{{{}, {}}}", [a, b] = a, b;
    [f32; 2]: "v2.f32", reg32, "{{{}, {}}}", [a, b] = a, b;
    [u32; 4]: "v4.b32", reg32, "{{{}, {}, {}, {}}}", [a, b, c, d] = a, b, c, d;
    [f32; 4]: "v4.f32", reg32, "{{{}, {}, {}, {}}}", [a, b, c, d] = a, b, c, d;
}

/// Adds to a `u32` atomically, and returns what it held before.
///
/// # Safety
/// `address` must be that of a `u32` which is only accessed atomically.
pub unsafe fn fetch_add(address: u64, amount: u32) -> u32 {
    let before;
    // SAFETY: the caller vouches for the address.
    unsafe {
        asm!("atom.global.add.u32 {}, [{}], {};",
            lateout(reg32) before, in(reg64) address, in(reg32) amount, options(nostack));
    }
    before
}

/// Starts bringing the cache line at `address` into L2.
///
/// # Safety
/// `address` must be readable.
pub unsafe fn prefetch(address: u64) {
    // SAFETY: the caller vouches for the address.
    unsafe { asm!("prefetch.global.L2 [{}];", in(reg64) address, options(nostack)) }
}
