//! What can be said against a variant before it is compiled.

use core::fmt;

use super::{AmpereTile, HopperTile, Kernel, ROW_GROUP, Resources, Target, Variant};
use crate::abi::BlockMask;

const MOST_THREADS: u32 = 1024;
const REGISTERS_PER_SM: u32 = 64 * 1024;
const MOST_REGISTERS: u32 = 255;

/// Why a variant cannot be built.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    /// Its parameters break this rule of its family.
    Rule(&'static str),
    /// A block would need this many bytes of shared memory, more than the target has.
    SharedMemory(u32, Target),
    /// A block would have this many threads.
    Threads(u32),
    /// The tiles that a thread holds would alone take more registers than it can have.
    Registers {
        /// For the tiles.
        needed: u32,
        /// Under the launch bounds and the cap.
        available: u32,
    },
}

/// The registers of a thread that computes.
#[derive(Default)]
pub(super) struct Registers {
    /// Those that hold scores, weights and output.
    pub for_tiles: u32,
    /// Those that it has, unless all threads have the same.
    pub per_thread: Option<u32>,
}

impl Variant {
    /// Checks the rules of its family, then the budgets of shared memory, threads and registers.
    pub fn check_budgets(&self) -> Result<(), Refusal> {
        let Registers { for_tiles: needed, per_thread } = self.budget().map_err(Refusal::Rule)?;
        let resources = self.resources();
        self.broken_list_rule().map_or(Ok(()), |rule| Err(Refusal::Rule(rule)))?;
        resources.broken_rule().map_or(Ok(()), |rule| Err(Refusal::Rule(rule)))?;
        let even_share = REGISTERS_PER_SM / (resources.threads * resources.min_blocks_per_sm);
        let available = (per_thread.unwrap_or(even_share) / 8 * 8)
            .min(resources.max_registers.unwrap_or(MOST_REGISTERS));
        if resources.shared_bytes > self.target.shared_bytes_limit() {
            Err(Refusal::SharedMemory(resources.shared_bytes, self.target))
        } else if resources.threads > MOST_THREADS {
            Err(Refusal::Threads(resources.threads))
        } else if needed > available {
            Err(Refusal::Registers { needed, available })
        } else {
            Ok(())
        }
    }

    /// No step of a listed kernel may straddle two of a block mask's tiles.
    fn broken_list_rule(&self) -> Option<&'static str> {
        let (sides, groups) = match self.kernel {
            _ if !self.is_listed() => return None,
            Kernel::Hopper(config) if config.has_fp8_cache() => {
                return Some("a listed kernel takes no FP8");
            }
            Kernel::Hopper(config) => ([config.tile_rows(), config.block_n], config.key_groups),
            Kernel::Ampere(config) => ([config.block_m, config.block_n], 1),
            Kernel::HopperBackward(HopperTile(tile)) | Kernel::AmpereBackward(AmpereTile(tile)) => {
                ([tile.block_m, tile.block_n], 1)
            }
            _ => return None,
        };
        let fits = groups == 1 && sides.iter().all(|&side| BlockMask::TILE.is_multiple_of(side));
        (!fits).then_some("a listed kernel has one key group, and a tile whose sides divide 128")
    }

    /// What its family says of its registers, or else the rule that it breaks.
    fn budget(&self) -> Result<Registers, &'static str> {
        match self.kernel {
            Kernel::Hopper(config) => config.budget(),
            Kernel::HopperFp8(config) => config.budget(),
            Kernel::Ampere(config) => config.budget(),
            Kernel::Tiled(config) => config.budget(self.element),
            Kernel::Wide(config) => config.budget(),
            Kernel::Lean(config) => config.budget(),
            Kernel::AmpereBackward(tile) => {
                tile.broken_rule().map_or(Ok(Registers::default()), Err)
            }
            Kernel::TwoPassBackward(tile) => {
                tile.broken_rule().map_or(Ok(Registers::default()), Err)
            }
            Kernel::WideBackward(tile) => tile.broken_rule().map_or(Ok(Registers::default()), Err),
            Kernel::HopperBackward(_) => Ok(Registers::default()),
            Kernel::Clear
            | Kernel::Balance
            | Kernel::BlockMask
            | Kernel::Combine
            | Kernel::Merge
            | Kernel::Append
            | Kernel::BiasGradient
            | Kernel::BiasSum
            | Kernel::Quantize
            | Kernel::BackwardPrepare
            | Kernel::BackwardFinish => Ok(Registers::default()),
        }
    }
}

impl Resources {
    fn broken_rule(&self) -> Option<&'static str> {
        if !(1..=32).contains(&self.min_blocks_per_sm) {
            Some("the blocks on an SM must be from 1 to 32")
        } else if self.max_registers.is_some_and(|cap| !(24..=255).contains(&cap)) {
            Some("max_registers must be from 24 to 255")
        } else {
            None
        }
    }
}

pub(super) fn broken_tile_rule(
    block_m: u32,
    widths: [u32; 3],
    stages: u32,
) -> Option<&'static str> {
    let is_whole = |size: u32, step| (step..=256).contains(&size) && size.is_multiple_of(step);
    if !is_whole(block_m, ROW_GROUP) {
        Some("block_m must be a multiple of 64, up to 256")
    } else if !widths.into_iter().all(|width| is_whole(width, 16)) {
        Some("block_n and the dims must be multiples of 16, up to 256")
    } else if !(1..=16).contains(&stages) {
        Some("stages must be from 1 to 16")
    } else {
        None
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Rule(rule) => f.write_str(rule),
            Self::SharedMemory(bytes, target) => {
                let (name, limit) = (target.name(), target.shared_bytes_limit());
                write!(f, "needs {bytes} bytes of shared memory, and {name} has {limit}")
            }
            Self::Threads(threads) => {
                write!(f, "needs {threads} threads, and a block has {MOST_THREADS}")
            }
            Self::Registers { needed, available } => {
                write!(f, "needs {needed} registers for its tiles, and a thread has {available}")
            }
        }
    }
}

impl core::error::Error for Refusal {}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::variants::{Tiled, shipped};

    #[test]
    fn every_shipped_variant_is_within_its_budgets() {
        for variant in shipped() {
            assert_eq!(variant.check_budgets(), Ok(()), "{variant}");
        }
    }

    #[test]
    fn refusals_give_the_amount() {
        let [.., (_, top)] = Tiled::ladder(128);
        let refusal = |config: Tiled| config.variant().check_budgets().unwrap_err();
        assert_eq!(
            refusal(Tiled { block_n: 128, ..top }),
            Refusal::SharedMemory(196_608, Target::Sm80)
        );
        assert_eq!(
            refusal(Tiled { min_blocks_per_sm: 3, ..top }),
            Refusal::Registers { needed: 96, available: 80 }
        );
        assert!(matches!(refusal(Tiled { min_blocks_per_sm: 0, ..top }), Refusal::Rule(_)));
    }
}
