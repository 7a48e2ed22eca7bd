//! What can be said against a variant before it is compiled.

use core::fmt;

use super::{Ampere, Element, Hopper, Kernel, ROW_GROUP, Target, Variant};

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

impl Variant {
    /// Checks the rules of its family, then the budgets of shared memory, threads and registers.
    pub fn check_budgets(&self) -> Result<(), Refusal> {
        self.broken_rule().map_or(Ok(()), |rule| Err(Refusal::Rule(rule)))?;
        let resources = self.resources();
        let (needed, available) = (self.tile_registers(), self.available_registers());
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

    fn broken_rule(&self) -> Option<&'static str> {
        let of_family = match self.kernel {
            Kernel::Hopper(config @ Hopper { dim_qk, dim_v, block_m, block_n, stages, .. }) => {
                broken_tile_rule(block_m, [block_n, dim_qk, dim_v], stages).or(config.broken_rule())
            }
            Kernel::Ampere(Ampere { dim_qk, dim_v, block_m, block_n, .. }) => {
                broken_tile_rule(block_m, [block_n, dim_qk, dim_v], 1)
            }
            Kernel::AmpereBackward(tile) => {
                tile.keys_in_registers.then_some("only `hopper` keeps keys in registers")
            }
            Kernel::Tiled(_) if self.element != Element::F16 => Some("the element must be f16"),
            Kernel::Tiled(config) => config.broken_rule(),
            _ => None,
        };
        of_family.or_else(|| match self.resources() {
            bounds if !(1..=32).contains(&bounds.min_blocks_per_sm) => {
                Some("the blocks on an SM must be from 1 to 32")
            }
            bounds if bounds.max_registers.is_some_and(|cap| !(24..=255).contains(&cap)) => {
                Some("max_registers must be from 24 to 255")
            }
            _ => None,
        })
    }

    /// The registers of a thread that hold scores, weights and output.
    fn tile_registers(&self) -> u32 {
        match self.kernel {
            Kernel::Hopper(config) => (config.block_n + config.dim_v) / 2 + config.block_n / 4,
            Kernel::Ampere(config) => config.strips() * (config.block_n + config.dim_v) / 2,
            Kernel::Tiled(config) => config.accumulator_registers(),
            _ => 0,
        }
    }

    fn available_registers(&self) -> u32 {
        let resources = self.resources();
        let share = match self.kernel {
            Kernel::Hopper(c) => c.registers()[1],
            _ => REGISTERS_PER_SM / (resources.threads * resources.min_blocks_per_sm),
        };
        (share / 8 * 8).min(resources.max_registers.unwrap_or(MOST_REGISTERS))
    }
}

fn broken_tile_rule(block_m: u32, widths: [u32; 3], stages: u32) -> Option<&'static str> {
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
