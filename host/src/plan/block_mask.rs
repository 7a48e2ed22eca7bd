//! The launches that make a block mask.

use arrayvec::ArrayVec;
use flashcore_kernels::abi::{BlockMask, MaskBuild, MaskPhase};
use flashcore_kernels::variants::{self, UNTYPED};

use super::Machine;
use super::launch::{Launch, Parameters};
use crate::Result;
use crate::kernels::{Kernel, Kernels};
use crate::validate::{ALIGNMENT, MaskRequest};

/// The making of a block mask, all but the addresses that it writes.
pub(crate) struct MaskPlan<'d> {
    pub request: MaskRequest,
    kernel: &'d Kernel,
}

impl<'d> MaskPlan<'d> {
    pub fn new(request: MaskRequest, machine: Machine, kernels: &'d Kernels) -> Result<Self> {
        Ok(Self { request, kernel: machine.find(kernels, variants::Kernel::BlockMask, UNTYPED)? })
    }

    /// The size of [`MaskBuild::kinds`].
    pub fn kinds_bytes(&self) -> u64 {
        (4 * u64::from(self.request.build.source_tiles.count)).next_multiple_of(ALIGNMENT)
    }

    /// See [`MaskBuild`] for the addresses.
    pub fn launches(
        &self,
        mask: BlockMask,
        kinds: u64,
        found: Option<u64>,
    ) -> ArrayVec<Launch<'d>, 4> {
        let build = MaskBuild { mask, kinds, found: found.unwrap_or(0), ..self.request.build };
        let lines = u64::from(build.planes) * u64::from(mask.by_queries.lines + mask.by_keys.lines);
        let threads = [
            (MaskPhase::Reset, found.is_some().into()),
            (MaskPhase::Pack, u64::from(build.source_tiles.count) * u64::from(BlockMask::TILE)),
            (MaskPhase::List, 32 * lines),
            (MaskPhase::Rank, 32 * lines),
        ];
        let launch = |(phase, threads)| {
            Launch::of_threads(self.kernel, threads, Parameters::Mask(MaskBuild { phase, ..build }))
        };
        threads.into_iter().filter(|&(_, threads)| threads > 0).map(launch).collect()
    }
}
