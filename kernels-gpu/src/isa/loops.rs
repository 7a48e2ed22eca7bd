//! Control over unrolling, which LLVM and ptxas otherwise each do as they see fit.

/// Keeps ptxas from unrolling any loop of the PTX module.
#[macro_export]
macro_rules! keep_loops_rolled {
    () => {
        core::arch::global_asm!(".pragma \"nounroll\";");
    };
}

/// `value`, of which LLVM then knows nothing. It cannot unroll a loop that runs this often, nor
/// compute what follows from the value any earlier.
pub fn opaque(value: u32) -> u32 {
    let mut bits = f32::from_bits(value);
    super::wgmma::pin(&mut bits);
    bits.to_bits()
}

/// Keeps ptxas from unrolling the loop whose body starts with this.
pub fn keep_rolled() {
    // SAFETY: it is no instruction.
    unsafe { core::arch::asm!(".pragma \"nounroll\";", options(nomem, nostack)) }
}

/// Calls `body` with each number below `count`, a constant, in a loop that is either `rolled` or free to unroll.
#[inline(always)]
pub fn repeat(count: u32, rolled: bool, mut body: impl FnMut(u32)) {
    for nth in 0..if rolled { opaque(count) } else { count } {
        if rolled {
            keep_rolled();
        }
        body(nth);
    }
}
