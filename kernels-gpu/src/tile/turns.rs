//! How warpgroups hand the tensor cores to one another.

use super::Barrier;

/// Lets warpgroups use the tensor cores in rotation, so that one multiplies while the others do
/// their scalar work. Whole warpgroups call its functions.
pub struct Turns {
    group: u32,
    groups: u32,
}

impl Turns {
    /// Joins a rotation in which `group` 0 goes first.
    pub fn join(group: u32, groups: u32) -> Self {
        let turns = Self { group, groups };
        if group == groups - 1 {
            turns.pass();
        }
        turns
    }

    /// Waits for this warpgroup's turn.
    pub fn take(&self) {
        if self.groups > 1 {
            Barrier::Turn(self.group).wait();
        }
    }

    /// Gives the next warpgroup its turn.
    pub fn pass(&self) {
        if self.groups > 1 {
            let next = if self.group == self.groups - 1 { 0 } else { self.group + 1 };
            Barrier::Turn(next).arrive();
        }
    }
}
