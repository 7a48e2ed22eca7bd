//! A decoded kernel, and running its grid.

use crate::{Counters, LaunchError, Memory, ParseError};

/// One kernel of a PTX module, decoded once and run any number of times.
#[derive(Debug)]
pub struct Kernel {
    name: String,
}

/// The arguments of one launch.
#[derive(Clone, Copy)]
#[non_exhaustive]
pub struct Launch<'a> {
    /// Blocks along x, y and z.
    pub grid: [u32; 3],
    /// Threads of a block along x, y and z.
    pub block: [u32; 3],
    /// Dynamic shared memory of a block.
    pub shared_bytes: u32,
    /// All parameters, each at its own alignment.
    pub parameters: &'a [u8],
    /// Chooses the order in which warps take turns.
    pub seed: u64,
    /// Called with the blocks finished and the blocks in all, from any thread.
    pub progress: Option<&'a (dyn Fn(u64, u64) + Sync)>,
}

impl<'a> Launch<'a> {
    /// A launch with seed 0 that reports no progress.
    pub fn new(grid: [u32; 3], block: [u32; 3], shared_bytes: u32, parameters: &'a [u8]) -> Self {
        Self {
            grid,
            block,
            shared_bytes,
            parameters,
            seed: 0,
            progress: None,
        }
    }
}

impl Kernel {
    /// Decodes the `.entry` called `name` in the module `ptx`.
    pub fn parse(_ptx: &str, name: &str) -> Result<Self, ParseError> {
        Ok(Self {
            name: name.to_owned(),
        })
    }

    /// The name of the entry.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Runs every block of the grid, on all cores.
    pub fn launch(&self, _memory: &mut Memory, _launch: &Launch) -> Result<Counters, LaunchError> {
        Err(LaunchError::Invalid(
            "the interpreter is not written yet".into(),
        ))
    }
}
