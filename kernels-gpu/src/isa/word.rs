//! Loads and stores of up to 16 bytes.

use core::arch::asm;

/// What one instruction can load or store. Every address must be aligned to the size of `Self`.
pub trait Word: Copy {
    /// Loads from global memory.
    ///
    /// # Safety
    /// `address` must be readable.
    unsafe fn load(address: u64) -> Self;

    /// Loads through the read-only cache, as CUDA C++ does for a `const __restrict__` pointer.
    ///
    /// # Safety
    /// `address` must be readable, and nothing may write it while the kernel runs.
    unsafe fn load_read_only(address: u64) -> Self;

    /// Stores to global memory.
    ///
    /// # Safety
    /// `address` must be this thread's to write.
    unsafe fn store(self, address: u64);

    /// Loads from shared memory.
    ///
    /// # Safety
    /// No other thread may be writing `address`.
    unsafe fn load_shared(address: u32) -> Self;

    /// Stores to shared memory.
    ///
    /// # Safety
    /// No other thread may be accessing `address`.
    unsafe fn store_shared(self, address: u32);
}

macro_rules! load {
    ($name:ident($address:ty, $address_class:ident) = $text:expr, [$($option:ident),*], $class:ident, $pattern:tt = $($part:ident),+) => {
        unsafe fn $name(address: $address) -> Self {
            $(let $part;)+
            // SAFETY: the caller vouches for the address.
            unsafe { asm!($text, $(lateout($class) $part,)+ address = in($address_class) address, options($($option),*)) }
            $pattern
        }
    };
}

macro_rules! store {
    ($name:ident($address:ty, $address_class:ident) = $text:expr, $class:ident, $pattern:tt = $($part:ident),+) => {
        unsafe fn $name(self, address: $address) {
            let $pattern = self;
            // SAFETY: the caller vouches for the address.
            unsafe { asm!($text, $(in($class) $part,)+ address = in($address_class) address, options(nostack)) }
        }
    };
}

macro_rules! words {
    ($($type:ty: $suffix:literal, $class:ident, $operands:literal, $pattern:tt = $($part:ident),+;)*) => {$(
        impl Word for $type {
            load!(load(u64, reg64) = concat!("ld.global.", $suffix, " ", $operands, ", [{address}];"),
                [pure, readonly, nostack], $class, $pattern = $($part),+);
            load!(load_read_only(u64, reg64) = concat!("ld.global.nc.", $suffix, " ", $operands, ", [{address}];"),
                [pure, readonly, nostack], $class, $pattern = $($part),+);
            load!(load_shared(u32, reg32) = concat!("ld.shared.", $suffix, " ", $operands, ", [{address}];"),
                [nostack], $class, $pattern = $($part),+);
            store!(store(u64, reg64) = concat!("st.global.", $suffix, " [{address}], ", $operands, ";"),
                $class, $pattern = $($part),+);
            store!(store_shared(u32, reg32) = concat!("st.shared.", $suffix, " [{address}], ", $operands, ";"),
                $class, $pattern = $($part),+);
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
