//! What planning asks of a family of forward kernels. Each family answers in a file of its own.

use flashcore_kernels::abi::{Forward, Problem};
use flashcore_kernels::variants::{self, Element, Scores};

use super::Machine;
use super::launch::Parameters;
use super::needs::Needs;
use crate::kernels::Kernel;

/// Implemented by a family's configuration.
pub(crate) trait Family {
    /// Its tile and its cost, if it was compiled to this many `registers`.
    fn tile(&self, needs: &Needs, registers: u32) -> Tile;

    /// Names an option that it lacks, if the call has one.
    fn refusal(&self, needs: &Needs) -> Option<&'static str>;

    /// The columns of V that one launch takes, if its tile counts on [two](super::slices).
    fn slice_columns(&self) -> Option<u32> {
        None
    }

    /// Whether dispatch should consider it for a call that it can run.
    fn is_candidate(&self, _: &Needs) -> bool {
        true
    }

    /// Fills in the parts of the problem that depend on the kernel.
    fn prepare(&self, _: &mut Problem) {}

    /// What it is launched with.
    fn parameters(&self, _: Element, forward: Forward) -> Parameters {
        Parameters::Forward(forward)
    }
}

/// The family of a kernel that computes attention, as opposed to gradients or a step before or after.
pub(crate) fn family_of(kernel: &Kernel) -> Option<&dyn Family> {
    use variants::Kernel::*;
    match &kernel.variant.kernel {
        Hopper(config) => Some(config),
        HopperFp8(config) => Some(config),
        Ampere(config) => Some(config),
        Tiled(config) => Some(config),
        Wide(config) => Some(config),
        Lean(config) => Some(config),
        Clear | Balance | BlockMask | Combine | Merge | Append => None,
        Quantize => None,
        HopperBackward(_) | TwoPassBackward(_) | WideBackward(_) | AmpereBackward(_)
        | BackwardPrepare | BackwardFinish => None,
        BiasGradient | BiasSum => None,
    }
}

/// What dispatch knows of a forward kernel, whatever its family.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Tile {
    pub dim_qk: u32,
    pub dim_v: u32,
    pub scores: Scores,
    /// The query rows of a work item, over all its SMs.
    pub block_m: u32,
    pub block_n: u32,
    /// The most query heads that can share a tile.
    pub most_heads: u32,
    pub grid: Grid,
    /// The blocks of keys that it works on side by side.
    pub key_groups: u32,
    /// Whether it can cut a batch of decodes into [runs](super::runs).
    pub takes_runs: bool,
    /// The work items that share an SM at any time.
    pub items_per_sm: u32,
    /// The SMs that share a work item.
    pub sms_per_item: u32,
    /// The time for one block of keys.
    pub cycles_per_block: u32,
    /// The time to start and finish a work item.
    pub cycles_per_item: u32,
}

/// How a kernel's CTAs come by their work.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Grid {
    /// They stay on their SMs, and take item after item.
    Persistent,
    /// Each does one item, and the card hands them out as SMs become free.
    OnePerItem,
    /// Likewise, but only the host can number the items.
    OnePerHostItem,
    /// Likewise, but an item is always one head against all its keys. There is no model of its cost.
    OnePerWholeTile,
}

impl Tile {
    /// The work items that run at once.
    pub fn slots(&self, machine: Machine) -> u32 {
        (machine.sm_count * self.items_per_sm / self.sms_per_item).max(1)
    }
}
