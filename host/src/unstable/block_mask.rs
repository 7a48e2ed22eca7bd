//! Making a [`BlockMask`] in memory that another library owns.

use std::ffi::c_void;

use crate::plan::MaskPlan;
use crate::validate::{self, MaskRequest};
use crate::{BlockMask, Device, RawTensor, Result, Workspace};

/// What a block mask is made from.
#[derive(Clone, Copy, Debug)]
pub enum MaskSource<'a> {
    /// As for [`BlockMask::from_dense`].
    Dense(&'a RawTensor),
    /// As for [`BlockMask::from_tiles`].
    Tiles {
        /// `[seq_q, seq_k]`.
        lengths: [usize; 2],
        /// What each tile is.
        tiles: &'a RawTensor,
        /// The partial tiles.
        partial: &'a RawTensor,
    },
}

/// A checked source, ready to be made into a block mask.
///
/// A mask's *storage* is a contiguous vector of `i32`. Its first word counts the partial tiles that
/// were found, and it ends with the room for them. Unused room may be cut off.
pub struct MaskBuild<'d> {
    device: &'d Device,
    plan: MaskPlan<'d>,
}

impl<'d> MaskBuild<'d> {
    /// Checks `source`, without touching the device or its memory.
    pub fn new(device: &'d Device, source: MaskSource) -> Result<Self> {
        let request = match source {
            MaskSource::Dense(mask) => MaskRequest::of_dense(mask)?,
            MaskSource::Tiles { lengths, tiles, partial } => {
                MaskRequest::of_tiles(lengths, tiles, partial)?
            }
        };
        Ok(Self { device, plan: MaskPlan::new(request, device.machine, &device.kernels)? })
    }

    /// The mask's [shape](BlockMask::shape).
    pub fn shape(&self) -> [usize; 4] {
        self.plan.request.layout.shape.map(|size| size as usize)
    }

    /// The most partial tiles that the source can have.
    pub fn most_partial(&self) -> usize {
        self.plan.request.build.source_tiles.count as usize
    }

    /// The length of a storage with room for this many partial tiles.
    pub fn storage_words(&self, partial_tiles: usize) -> usize {
        let slots = partial_tiles.min(self.most_partial()) as u32;
        (self.plan.request.layout.storage_bytes(slots) / 4) as usize
    }

    /// The workspace that a launch needs.
    pub fn workspace_bytes(&self) -> usize {
        self.plan.kinds_bytes() as usize
    }

    /// Queues the work on `stream`, as [`Plan::launch`](crate::Plan::launch) does. A storage with too
    /// little room is good only for its count: the partial tiles that find none are left empty.
    ///
    /// # Safety
    /// As for that function, with `storage` as the output.
    pub unsafe fn launch(
        &self,
        storage: &RawTensor,
        workspace: Workspace,
        stream: *mut c_void,
    ) -> Result<()> {
        let mask = self.plan.request.layout.of_storage(storage)?;
        validate::workspace(workspace, self.workspace_bytes())?;
        let launches = self.plan.launches(mask, workspace.address, Some(storage.address()));
        // SAFETY: the launches touch only the memory that the caller vouches for.
        unsafe { self.device.executor.run(&launches, stream) }
    }
}

/// The mask of this `shape` that a [`MaskBuild`] wrote to `storage`. Whatever that holds, attention
/// touches no other memory for it. A `deterministic` backward pass takes its turns from the lists,
/// though, and may wait for ever on ones that no build wrote.
pub fn block_mask_in<T>(storage: T, shape: [usize; 4]) -> BlockMask<T> {
    BlockMask { storage, shape }
}
