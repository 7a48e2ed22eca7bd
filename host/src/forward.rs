//! Running the forward pass: on raw memory, and on top of that, on tensors.

use std::ffi::c_void;

use crate::plan::ForwardPlan;
use crate::{Attention, DType, Device, RawTensor, Result, Tensor, Workspace, validate};

/// The result of attention.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Output {
    /// The weighted values: shaped as `q` is, with the last dimension of `v`.
    pub out: Tensor,
    /// The natural log of each softmax denominator: `f32`, `[batch, heads, seq_q]`, or
    /// `[heads, total_q]` when the queries are packed.
    pub lse: Tensor,
}

impl Attention<'_, Tensor> {
    /// Allocates the result, and queues its computation on the device of `q`.
    pub fn forward(&self) -> Result<Output> {
        let plan = self.plan_on_own_device()?;
        let has_unwritten_rows = plan.forward.request.problem.queries.may_leave_rows_out();
        let allocate = if has_unwritten_rows { Tensor::zeros } else { Tensor::unwritten };
        let out = allocate(plan.device, plan.forward.request.results.dtype, plan.out_shape())?;
        let lse = allocate(plan.device, DType::F32, plan.lse_shape())?;
        self.run(&plan, &out, Some(&lse))?;
        Ok(Output { out, lse })
    }

    /// As [`forward`](Self::forward), into tensors that share no element with an input.
    ///
    /// `out` is aligned as `q` is. `lse` may have any strides, or be left out.
    pub fn forward_into(&self, out: &Tensor, lse: Option<&Tensor>) -> Result<()> {
        let plan = self.plan_on_own_device()?;
        plan.device.check_holds("out", out)?;
        lse.map_or(Ok(()), |lse| plan.device.check_holds("lse", lse))?;
        self.run(&plan, out, lse)
    }

    fn plan_on_own_device(&self) -> Result<Plan<'_>> {
        let device = self.q.device();
        self.tensors().try_for_each(|(name, tensor)| device.check_holds(name, tensor))?;
        self.plan(device)
    }

    fn run(&self, plan: &Plan, out: &Tensor, lse: Option<&Tensor>) -> Result<()> {
        plan.device.lend_workspace(plan.workspace_bytes(), |workspace, stream| {
            // SAFETY: every tensor lies within an allocation of this device, and an allocation is
            // freed only after the work on this stream has finished.
            unsafe { plan.launch(out.as_raw(), lse.map(Tensor::as_raw), workspace, stream) }
        })
    }
}

impl<T: AsRef<RawTensor>> Attention<'_, T> {
    /// Checks the call and chooses its kernels, without touching the device or its memory.
    pub fn plan<'d>(&self, device: &'d Device) -> Result<Plan<'d>> {
        let request = validate::forward(&self.to_raw())?;
        let forced = self.settings.kernel.map(|name| device.kernels.named(name)).transpose()?;
        let forward = ForwardPlan::new(request, device.machine, &device.kernels, forced)?;
        Ok(Plan { device, forward })
    }
}

/// A checked [`Attention`] call with its kernels chosen, ready to launch any number of times.
pub struct Plan<'d> {
    device: &'d Device,
    forward: ForwardPlan<'d>,
}

impl<'d> Plan<'d> {
    /// The shape of the output.
    pub fn out_shape(&self) -> &[usize] {
        &self.forward.request.results.out_shape
    }

    /// The shape of the LSE.
    pub fn lse_shape(&self) -> &[usize] {
        &self.forward.request.results.lse_shape
    }

    /// The workspace that a launch needs: at most 16 bytes, unless keys may be split or are rotated.
    /// [`quantize`](Attention::quantize) adds a byte for each element of Q, K and V, and `e4m3`
    /// queries that are widened add two for each of theirs.
    /// Unless [`splits`](Attention::splits) are fixed, a dense mask may add about an eighth of its size.
    pub fn workspace_bytes(&self) -> usize {
        self.forward.workspace_bytes()
    }

    /// The name of the kernel that computes attention. An empty problem needs none.
    pub fn kernel_name(&self) -> Option<&'d str> {
        self.forward.choice().map(|choice| &*choice.kernel.name)
    }

    /// The number of parts that each query's keys are split into. Where the device splits each
    /// sequence by its real length, this is what the host would choose for the longest possible.
    pub fn splits(&self) -> usize {
        self.forward.choice().map_or(1, |choice| choice.splits as usize)
    }

    /// Queues the call on `stream`, a `CUstream` or `cudaStream_t`; null is the default stream,
    /// which is a green context's if one is current. See [`Device::for_stream`].
    ///
    /// This neither allocates device memory nor synchronises, so a CUDA graph can capture it. The
    /// thread's current context is left as it was. The simulator ignores the stream, and has
    /// finished when this returns.
    ///
    /// # Safety
    /// - Every tensor, and the workspace, describes memory of the plan's device that stays
    ///   allocated until the work has finished. The [`Device`] lives as long, and as long as any
    ///   graph that captured the work.
    /// - Until then nothing else writes that memory, or reads the outputs and the workspace, which
    ///   overlap neither each other nor an input.
    /// - `stream` is null, or a live stream of the device's primary context or of a green context.
    pub unsafe fn launch(
        &self,
        out: &RawTensor,
        lse: Option<&RawTensor>,
        workspace: Workspace,
        stream: *mut c_void,
    ) -> Result<()> {
        let output = self.forward.request.results.check(out, lse)?;
        let problem = &self.forward.request.problem;
        let inputs = [problem.q, problem.k, problem.v, problem.qv];
        validate::not_in_place("out", Some(out), inputs.map(|input| input.address))?;
        validate::workspace(workspace, self.workspace_bytes())?;
        let launches = self.forward.launches(output, workspace.address);
        // SAFETY: the launches touch only the memory that the caller vouches for.
        unsafe { self.device.executor.run(&launches, stream) }
    }
}

impl std::fmt::Debug for Plan<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Plan")
            .field("kernel", &self.kernel_name())
            .field("splits", &self.splits())
            .field("workspace_bytes", &self.workspace_bytes())
            .finish_non_exhaustive()
    }
}
