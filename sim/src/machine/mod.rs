//! The state of a running block, and the rules that hold whatever the instruction.

mod barriers;
mod clock;
mod mbarriers;
mod multiprocessor;
mod registers;
mod shared;
mod spaces;
mod step;
mod traffic;
mod warp;

pub use barriers::Gate;
pub use clock::Access;
pub use multiprocessor::{Block, Multiprocessor};
pub use registers::{Predicate, Register, Registers, Role, SINK, Slot, ZERO};
pub use shared::{CHUNK_BYTES, SHARED_START, SharedMemory, Value};
pub use spaces::Space;
pub use step::{Flow, Step, Wait};
pub use traffic::{SECTOR_BYTES, count_sectors, count_wavefronts};
pub use warp::{PendingStore, WARPS_PER_GROUP};
