//! The SM's named barriers. They are numbered here alone, so that no two uses share one.

use crate::isa::barrier;

/// What a named barrier is for. Whole warps must call its functions.
#[derive(Clone, Copy)]
pub enum Barrier {
    /// The warpgroup with this index, below 4, waits for its [turn](super::Turns), and another passes it.
    Turn(u32),
    /// The warps of the warpgroup with this index, below 4, wait for each other.
    Warpgroup(u32),
    /// A scheduler waits until a loader asks for more work.
    MoreWork,
}

impl Barrier {
    /// Arrives, and waits until the others have.
    pub fn wait(self) {
        let (id, threads) = self.id_and_threads();
        barrier::sync(id, threads);
    }

    /// Arrives, and goes on.
    pub fn arrive(self) {
        let (id, threads) = self.id_and_threads();
        barrier::arrive(id, threads);
    }

    /// Barrier 0 is the whole block's.
    fn id_and_threads(self) -> (u32, u32) {
        match self {
            Self::Turn(group) => (1 + group, 2 * 128),
            Self::Warpgroup(group) => (5 + group, 128),
            Self::MoreWork => (15, 2 * 32),
        }
    }
}
