//! A planned call on a workload's tensors.

use std::ffi::c_void;

use anyhow::Result;
use flashcore::{BackwardPlan, CacheWrite, DType, Device, Plan, Workspace};

use super::layout::Geometry;
use super::placed::Placed;
use super::{GradientOutputs, Operands, Outputs, Results};

/// A plan with a poisoned, guarded workspace. It keeps its tensors alive.
pub struct Call<'a> {
    pass: Pass<'a>,
    device: &'a Device,
    outputs: &'a Outputs,
    storage: Placed,
    workspace: Workspace,
}

enum Pass<'a> {
    Forward(Box<Plan<'a>>, Option<CacheWrite<'a>>),
    Backward(Box<BackwardPlan<'a>>, &'a GradientOutputs),
}

impl<'a> Call<'a> {
    /// The forward pass, after any write to the cache.
    pub fn new(
        device: &'a Device,
        operands: &'a Operands,
        outputs: &'a Outputs,
        kernel: Option<&str>,
    ) -> Result<Self> {
        let plan = operands.attention().kernel(kernel).plan(device)?;
        let bytes = plan.workspace_bytes();
        Self::with_workspace(
            device,
            outputs,
            bytes,
            Pass::Forward(plan.into(), operands.cache_write()),
        )
    }

    /// The backward pass, which reads what a forward pass has left in `outputs`.
    pub fn backward(
        device: &'a Device,
        operands: &'a Operands,
        (outputs, gradients): (&'a Outputs, &'a GradientOutputs),
        kernel: Option<&str>,
    ) -> Result<Self> {
        let attention = operands.attention().backward_kernel(kernel);
        let plan =
            attention.plan_backward(device, &outputs.out, &outputs.lse, operands.view("dout"))?;
        let bytes = plan.workspace_bytes();
        Self::with_workspace(device, outputs, bytes, Pass::Backward(plan.into(), gradients))
    }

    fn with_workspace(
        device: &'a Device,
        outputs: &'a Outputs,
        bytes: usize,
        pass: Pass<'a>,
    ) -> Result<Self> {
        let storage = Placed::guarded(device, DType::Bool, Geometry::contiguous([1, 1, 1, bytes]))?;
        let workspace = Workspace::new(storage.view(&[3])?.as_raw().address(), bytes);
        Ok(Self { pass, device, outputs, storage, workspace })
    }

    /// None if the problem is empty.
    pub fn kernel_name(&self) -> Option<&str> {
        match &self.pass {
            Pass::Forward(plan, _) => plan.kernel_name(),
            Pass::Backward(plan, _) => Some(plan.kernel_name()),
        }
    }

    pub fn splits(&self) -> usize {
        match &self.pass {
            Pass::Forward(plan, _) => plan.splits(),
            Pass::Backward(..) => 1,
        }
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
        unsafe {
            match &self.pass {
                Pass::Forward(plan, write) => {
                    write.iter().try_for_each(|write| write.run_raw(self.device, stream))?;
                    plan.launch(out, Some(lse), self.workspace, stream)
                }
                Pass::Backward(plan, gradients) => {
                    plan.launch(&gradients.views, self.workspace, stream)
                }
            }
        }
    }

    /// Reads the outputs back, and poisons them and the workspace for the next run.
    pub fn take_results(&self) -> Result<Results> {
        let results = self.outputs.read()?;
        self.renew_workspace()?;
        self.outputs.poison()?;
        Ok(results)
    }

    /// Poisons the workspace. Fails if anything around it was overwritten.
    pub fn renew_workspace(&self) -> Result<()> {
        self.storage.read("workspace")?;
        self.storage.poison()
    }
}
