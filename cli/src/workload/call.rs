//! A planned call on a workload's tensors.

use std::ffi::c_void;

use anyhow::Result;
use flashcore::{DType, Device, Plan, Workspace};

use super::layout::Geometry;
use super::placed::Placed;
use super::{Operands, Outputs, Results};

/// A plan with a poisoned, guarded workspace. It keeps its tensors alive.
pub struct Call<'a> {
    pub plan: Plan<'a>,
    device: &'a Device,
    outputs: &'a Outputs,
    storage: Placed,
    workspace: Workspace,
}

impl<'a> Call<'a> {
    pub fn new(
        device: &'a Device,
        operands: &'a Operands,
        outputs: &'a Outputs,
        kernel: Option<&str>,
    ) -> Result<Self> {
        let plan = operands.attention().kernel(kernel).plan(device)?;
        let bytes = plan.workspace_bytes();
        let storage = Placed::guarded(device, DType::Bool, Geometry::contiguous([1, 1, 1, bytes]))?;
        let workspace = Workspace::new(storage.view(&[3])?.as_raw().address(), bytes);
        Ok(Self { plan, device, outputs, storage, workspace })
    }

    /// Runs on the default stream, and waits.
    pub fn run(&self) -> Result<()> {
        // SAFETY: the default stream orders this with all other uses of the tensors, and the wait
        // below ends it while they are still borrowed.
        unsafe { self.enqueue(std::ptr::null_mut()) }?;
        Ok(self.device.synchronize()?)
    }

    /// Queues the call on `stream`.
    ///
    /// # Safety
    /// `stream` is a live stream of the device. Until the work, and every replay of it, has
    /// finished, this call lives and nothing else touches its tensors.
    pub unsafe fn enqueue(&self, stream: *mut c_void) -> flashcore::Result<()> {
        let (out, lse) = (self.outputs.out.as_raw(), self.outputs.lse.as_raw());
        // SAFETY: `self` borrows or owns every tensor, each has storage of its own, and the caller
        // vouches for the rest.
        unsafe { self.plan.launch(out, Some(lse), self.workspace, stream) }
    }

    /// Reads the outputs back, and poisons them and the workspace for the next run.
    pub fn take_results(&self) -> Result<Results> {
        let results = self.outputs.read()?;
        self.storage.read("workspace")?;
        self.storage.poison()?;
        self.outputs.poison()?;
        Ok(results)
    }
}
