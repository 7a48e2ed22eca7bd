//! Control over unrolling, which LLVM and ptxas otherwise each do as they see fit.

use super::pure;

/// Keeps ptxas from unrolling any loop of the PTX module.
#[macro_export]
macro_rules! keep_loops_rolled {
    () => {
        core::arch::global_asm!(".pragma \"nounroll\";");
    };
}

pure! {
    /// `count`, hidden from LLVM, which thus cannot unroll a loop that runs this often.
    pub fn opaque(count: u32) -> u32 = "mov.u32 {}, {};";
}
