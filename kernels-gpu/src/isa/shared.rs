//! Shared memory.

use core::arch::asm;

use super::pure;
use super::word::Word;

/// Declares the symbol behind [`dynamic_shared_mem`]; once in each PTX module.
#[macro_export]
macro_rules! declare_dynamic_shared_mem {
    () => {
        core::arch::global_asm!(".extern .shared .align 1024 .b8 dynamic_shared_mem[];");
    };
}

pure! {
    /// The start of the block's dynamic shared memory, a multiple of 1,024.
    pub fn dynamic_shared_mem() -> u32 = "mov.u32 {}, dynamic_shared_mem;";
}

/// Loads up to 16 bytes.
///
/// # Safety
/// They must be aligned, and no other thread may be writing them.
pub unsafe fn load<W: Word>(address: u32) -> W {
    // SAFETY: the caller's promise is the same.
    unsafe { W::load_shared(address) }
}

/// Stores up to 16 bytes.
///
/// # Safety
/// They must be aligned, and no other thread may be accessing them.
pub unsafe fn store<W: Word>(address: u32, value: W) {
    // SAFETY: the caller's promise is the same.
    unsafe { value.store_shared(address) }
}

/// Loads four 8×8 matrices of 16-bit elements. Lane `8 * m + r` gives the address of row `r` of
/// matrix `m`; lane `4 * r + c` gets pair `c` of row `r` of each. The whole warp must call it.
///
/// # Safety
/// As for [`load`], in every lane.
pub unsafe fn load_matrices(row_address: u32) -> [u32; 4] {
    let (a, b, c, d);
    // SAFETY: the caller vouches for the address.
    unsafe {
        asm!("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {{{}, {}, {}, {}}}, [{}];",
            lateout(reg32) a, lateout(reg32) b, lateout(reg32) c, lateout(reg32) d,
            in(reg32) row_address, options(nostack));
    }
    [a, b, c, d]
}

/// [`load_matrices`], but lane `4 * c + r` gets pair `r` of *column* `c` of each matrix.
///
/// # Safety
/// As for that function.
pub unsafe fn load_matrices_transposed(row_address: u32) -> [u32; 4] {
    let (a, b, c, d);
    // SAFETY: the caller vouches for the address.
    unsafe {
        asm!("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {{{}, {}, {}, {}}}, [{}];",
            lateout(reg32) a, lateout(reg32) b, lateout(reg32) c, lateout(reg32) d,
            in(reg32) row_address, options(nostack));
    }
    [a, b, c, d]
}

/// The reverse of [`load_matrices`], on Hopper.
///
/// # Safety
/// As for [`store`], in every lane.
pub unsafe fn store_matrices(row_address: u32, [a, b, c, d]: [u32; 4]) {
    // SAFETY: the caller vouches for the address.
    unsafe {
        asm!("stmatrix.sync.aligned.m8n8.x4.shared.b16 [{}], {{{}, {}, {}, {}}};",
            in(reg32) row_address, in(reg32) a, in(reg32) b, in(reg32) c, in(reg32) d, options(nostack));
    }
}
