//! Running the backward pass: on raw memory, and on top of that, on tensors.

use std::ffi::c_void;

use crate::{Attention, DType, Device, RawTensor, Result, Tensor, Workspace, plan, validate};

/// The gradients of a loss with respect to the inputs of attention, each shaped as its input is.
/// Rows outside every sequence are zeros.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Gradients<T = Tensor> {
    /// That of the queries.
    pub dq: T,
    /// That of the keys.
    pub dk: T,
    /// That of the values.
    pub dv: T,
    /// That of the [sinks](Attention::sinks), if there are any and it is wanted.
    pub dsinks: Option<T>,
    /// That of the [bias](Attention::bias), with [`bias_gradient`](Attention::bias_gradient). It is
    /// summed over the axes along which the bias has size 1, and has the same bits on every run.
    pub dbias: Option<T>,
}

impl<T> Gradients<T> {
    /// Tensors to write gradients to. The first three are aligned as `q` is.
    pub fn new(dq: T, dk: T, dv: T, dsinks: Option<T>) -> Self {
        Self { dq, dk, dv, dsinks, dbias: None }
    }

    /// Adds a tensor for the gradient of the bias: `f32` or of the type of `q`, with any strides.
    pub fn with_dbias(self, dbias: impl Into<Option<T>>) -> Self {
        Self { dbias: dbias.into(), ..self }
    }

    pub(crate) fn tensors(&self) -> impl Iterator<Item = (&'static str, &T)> {
        let always = [("dq", &self.dq), ("dk", &self.dk), ("dv", &self.dv)];
        let optional = [("dsinks", &self.dsinks), ("dbias", &self.dbias)].into_iter();
        always.into_iter().chain(optional.filter_map(|(name, given)| Some((name, given.as_ref()?))))
    }
}

impl Attention<'_, Tensor> {
    /// Allocates the gradients, and queues their computation on the device of `q`.
    ///
    /// `out` and `lse` are what [`forward`](Self::forward) gave for this same call. `dout` is the
    /// gradient of the loss with respect to `out`, and may have any strides. Caches that are paged,
    /// indexed or appended to have no gradient; nor have ALiBi's slopes.
    pub fn backward(&self, out: &Tensor, lse: &Tensor, dout: &Tensor) -> Result<Gradients> {
        let plan = self.plan_backward_on_own_device(out, lse, dout)?;
        let like = |input: &Tensor| Tensor::unwritten(plan.device, input.dtype(), input.shape());
        let sinks = self.optional.sinks;
        let dsinks = sinks.map(|sinks| Tensor::unwritten(plan.device, DType::F32, sinks.shape()));
        let dbias = self.optional.bias.filter(|_| self.settings.bias_gradient).map(like);
        let gradients =
            Gradients::new(like(self.q)?, like(self.k)?, like(self.v)?, dsinks.transpose()?)
                .with_dbias(dbias.transpose()?);
        plan.run(&gradients)?;
        Ok(gradients)
    }

    /// As [`backward`](Self::backward), into tensors that share no element with an input.
    pub fn backward_into(
        &self,
        out: &Tensor,
        lse: &Tensor,
        dout: &Tensor,
        gradients: &Gradients,
    ) -> Result<()> {
        let plan = self.plan_backward_on_own_device(out, lse, dout)?;
        gradients.tensors().try_for_each(|(name, tensor)| plan.device.check_holds(name, tensor))?;
        plan.run(gradients)
    }

    fn plan_backward_on_own_device(
        &self,
        out: &Tensor,
        lse: &Tensor,
        dout: &Tensor,
    ) -> Result<BackwardPlan<'_>> {
        let device = self.q.device();
        let mut tensors = self.tensors().chain([("out", out), ("lse", lse), ("dout", dout)]);
        tensors.try_for_each(|(name, tensor)| device.check_holds(name, tensor))?;
        self.plan_backward(device, out, lse, dout)
    }
}

impl<T: AsRef<RawTensor>> Attention<'_, T> {
    /// Checks a [backward](Attention::backward) call and chooses its kernels, without touching the
    /// device or its memory.
    pub fn plan_backward<'d>(
        &self,
        device: &'d Device,
        out: &T,
        lse: &T,
        dout: &T,
    ) -> Result<BackwardPlan<'d>> {
        let mut request = validate::backward(&self.to_raw(), [out, lse, dout].map(T::as_ref))?;
        let forward = self.settings.kernel.and_then(|name| device.kernels.named(name).ok());
        request.forward.adopt_scores_of(forward);
        let forced = self.settings.backward_kernel.map(|name| device.kernels.named_backward(name));
        let backward =
            plan::BackwardPlan::new(request, device.machine, &device.kernels, forced.transpose()?)?;
        Ok(BackwardPlan { device, backward })
    }
}

/// A checked backward call with its kernels chosen, ready to launch any number of times.
pub struct BackwardPlan<'d> {
    device: &'d Device,
    backward: plan::BackwardPlan<'d>,
}

impl<'d> BackwardPlan<'d> {
    /// The workspace that a launch needs: usually twice the size of `q`, and at most three times
    /// that of `q`, `k` and `v` together, unless sequences have only a few queries. A `dout` that
    /// is not aligned as `q` is adds its own size, and the gradient of a bias at most about that of
    /// the inputs.
    pub fn workspace_bytes(&self) -> usize {
        self.backward.workspace_bytes()
    }

    /// The name of the kernel that computes the gradients.
    pub fn kernel_name(&self) -> &'d str {
        &self.backward.main().name
    }

    /// Queues the call on `stream`, as [`Plan::launch`](crate::Plan::launch) does.
    ///
    /// # Safety
    /// As for that function, with the gradients as the outputs.
    pub unsafe fn launch<T: AsRef<RawTensor>>(
        &self,
        gradients: &Gradients<T>,
        workspace: Workspace,
        stream: *mut c_void,
    ) -> Result<()> {
        let gradients = self.backward.request.check(gradients)?;
        validate::workspace(workspace, self.workspace_bytes())?;
        let launches = self.backward.launches(gradients, workspace.address);
        // SAFETY: the launches touch only the memory that the caller vouches for.
        unsafe { self.device.executor.run(&launches, stream) }
    }

    fn run(&self, gradients: &Gradients) -> Result<()> {
        self.device.lend_workspace(self.workspace_bytes(), |workspace, stream| {
            // SAFETY: every tensor lies within an allocation of this device, and an allocation is
            // freed only after the work on this stream has finished.
            unsafe { self.launch(gradients, workspace, stream) }
        })
    }
}

impl std::fmt::Debug for BackwardPlan<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("BackwardPlan")
            .field("kernel", &self.kernel_name())
            .field("workspace_bytes", &self.workspace_bytes())
            .finish_non_exhaustive()
    }
}
