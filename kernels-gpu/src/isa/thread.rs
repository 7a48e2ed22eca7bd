//! Where a thread is, and what holds for its whole block or grid.

use super::{ordering, pure};

/// This thread's index in its block.
pub fn thread_idx_x() -> u32 {
    let index;
    // Not `pure`: LLVM would hoist all that follows from it out of the main loop, however many
    // registers that takes. ptxas weighs the cost.
    // SAFETY: the instruction touches only registers.
    unsafe {
        core::arch::asm!("mov.u32 {}, %tid.x;", lateout(reg32) index, options(nomem, nostack))
    }
    index
}

pure! {
    /// This block's index in the grid.
    pub fn block_idx_x() -> u32 = "mov.u32 {}, %ctaid.x;";
    /// The number of blocks in the grid.
    pub fn grid_dim_x() -> u32 = "mov.u32 {}, %nctaid.x;";
}

ordering! {
    /// Waits for every thread of the block, and orders their memory accesses.
    pub fn sync_threads() = "bar.sync 0;";
    /// Waits until the kernels before this one in the stream have finished. A kernel that may be
    /// launched early, which takes Hopper, must call this before it writes global memory, or
    /// relies on what it reads there.
    pub fn wait_for_earlier_kernels() = "griddepcontrol.wait;" if "sm_90";
    /// Orders this thread's accesses with the whole card's, and so drops what L1 has kept.
    pub fn device_fence() = "fence.acq_rel.gpu;";
    /// Lets the next kernel in the stream start, as far as its own wait.
    pub fn allow_next_kernel() = "griddepcontrol.launch_dependents;" if "sm_90";
    /// Gives up all but `COUNT` registers a thread. The whole warpgroup must call it.
    pub fn shrink_registers<const COUNT>() = "setmaxnreg.dec.sync.aligned.u32 {};";
    /// Waits until each thread can have `COUNT` registers. The whole warpgroup must call it.
    pub fn grow_registers<const COUNT>() = "setmaxnreg.inc.sync.aligned.u32 {};";
}

/// Aborts the kernel.
pub fn trap() -> ! {
    // SAFETY: the instruction does not return.
    unsafe { core::arch::asm!("trap;", options(noreturn)) }
}

/// The generic address of the first parameter of the kernel `$name`, which CUDA C++ gives through
/// `__grid_constant__`. Rust's `&` would give the address of a copy.
#[macro_export]
macro_rules! parameter_address {
    ($name:ident) => {{
        let address: u64;
        // SAFETY: the instruction only converts an address.
        unsafe {
            core::arch::asm!(
                concat!("cvta.param.u64 {}, ", stringify!($name), "_param_0;"),
                out(reg64) address,
                options(pure, nomem, nostack),
            );
        }
        address
    }};
}
