//! The forward kernels, and the small ones that run before and after them.

pub mod ampere;
pub mod append;
pub mod combine;
pub mod hopper;
pub mod merge;
pub mod tiled;

use crate::isa::thread;
use crate::variants::Resources;

/// This thread's number in the grid of a kernel that goes over a [`Sweep`](crate::abi::Sweep).
fn sweep_number() -> u32 {
    thread::block_idx_x() * Resources::SWEEP.threads + thread::thread_idx_x()
}
