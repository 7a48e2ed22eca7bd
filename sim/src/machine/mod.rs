//! The state of a running block, and the rules that hold whatever the instruction.

mod barriers;
mod block;
mod clock;
mod mbarriers;
mod multiprocessor;
mod random;
mod registers;
mod shared;
mod spaces;
mod step;
mod traffic;
mod warp;

pub use barriers::Gate;
pub use block::Block;
pub use clock::Access;
pub use multiprocessor::Multiprocessor;
pub use registers::{Predicate, Register, Registers, Role, SINK, Slot, ZERO};
pub use shared::{CHUNK_BYTES, SHARED_START, SharedMemory, Value};
pub use spaces::Space;
pub use step::{Flow, Step, Wait};
pub use traffic::{SECTOR_BYTES, count_sectors, count_wavefronts};
pub use warp::{PendingStore, WARPS_PER_GROUP};

/// Sets a vector to `length` copies of `value`, in the memory that it already has.
fn refill<T: Clone>(vector: &mut Vec<T>, length: usize, value: T) {
    vector.clear();
    vector.resize(length, value);
}
