//! Joining the results of attention over separate sets of keys.

use std::ffi::c_void;

use flashcore_kernels::{abi, variants};

use crate::error::require;
use crate::plan::{Launch, Parameters};
use crate::validate::{Argument, Results, not_in_place, sweep};
use crate::{DType, Device, Output, RawTensor, Result, Tensor};

/// Joins the results of the same queries over separate sets of keys, by their LSE, into the result
/// over all the keys.
///
/// A part whose LSE is infinite saw no key, and is left out whatever its output holds: FlashCore
/// marks such rows by -∞, and flash-attn by +∞. Sinks belong in one part only.
#[derive(Debug)]
#[must_use = "nothing is computed before it is run"]
pub struct Merge<'a, T = Tensor> {
    parts: &'a [(&'a T, &'a T)],
}

impl<'a, T> Merge<'a, T> {
    /// Takes one to eight pairs of an output and its LSE, shaped as in an [`Output`], and aligned
    /// as for [`forward_into`](crate::Attention::forward_into).
    pub fn new(parts: &'a [(&'a T, &'a T)]) -> Self {
        Self { parts }
    }

    fn first(&self) -> Result<(&'a T, &'a T)> {
        let (count, most) = (self.parts.len(), abi::Merge::MAX_PARTS);
        require!(count > 0, "parts", "is empty");
        require!(count <= most, Unsupported("parts"), "has {count} parts; merge {most} at a time");
        Ok(self.parts[0])
    }
}

impl Merge<'_, Tensor> {
    /// Allocates the result, and queues its computation on the device of the parts.
    pub fn run(&self) -> Result<Output> {
        let (out, lse) = self.first()?;
        let out = Tensor::unwritten(out.device(), out.dtype(), out.shape())?;
        let lse = Tensor::unwritten(out.device(), DType::F32, lse.shape())?;
        self.run_into(&out, Some(&lse))?;
        Ok(Output { out, lse })
    }

    /// As [`run`](Self::run), into tensors that share no element with a part.
    pub fn run_into(&self, out: &Tensor, lse: Option<&Tensor>) -> Result<()> {
        let device = self.first()?.0.device();
        let inputs = self.parts.iter().flat_map(|&(out, lse)| [("parts", out), ("parts", lse)]);
        let mut tensors = inputs.chain([("out", out)]).chain(lse.map(|lse| ("lse", lse)));
        tensors.try_for_each(|(name, tensor)| device.check_holds(name, tensor))?;
        device.executor.on_default_stream(Box::new(|stream| {
            // SAFETY: every tensor lies within an allocation of this device, and an allocation is
            // freed only after the work on this stream has finished.
            unsafe { self.run_raw(device, out.as_raw(), lse.map(Tensor::as_raw), stream) }
        }))
    }
}

impl<T: AsRef<RawTensor>> Merge<'_, T> {
    /// Queues the merge on `stream`, as [`Plan::launch`](crate::Plan::launch) queues attention.
    ///
    /// # Safety
    /// As for [`Plan::launch`](crate::Plan::launch).
    pub unsafe fn run_raw(
        &self,
        device: &Device,
        out: &RawTensor,
        lse: Option<&RawTensor>,
        stream: *mut c_void,
    ) -> Result<()> {
        let (element, merge) = self.validate(out, lse)?;
        if merge.sweep.count == 0 {
            return Ok(());
        }
        let kernel = device.machine.find(&device.kernels, variants::Kernel::Merge, element)?;
        let launch = Launch::of_threads(kernel, merge.sweep.count.into(), Parameters::Merge(merge));
        // SAFETY: the launch touches only the memory that the caller vouches for.
        unsafe { device.executor.run(&[launch], stream) }
    }

    fn validate(
        &self,
        out: &RawTensor,
        lse: Option<&RawTensor>,
    ) -> Result<(variants::Element, abi::Merge)> {
        let first = Argument::new("parts.out", self.first()?.0.as_ref());
        let element = first.element()?;
        let rows = first.rows(first.tensor.dtype(), first.tensor.shape().len() == 3)?;
        let results = Results::new(first.tensor, rows.dim, first.tensor.dtype());
        let vectors = [rows.entries, rows.rows, rows.heads, rows.dim / abi::Merge::VECTOR];
        let mut merge = abi::Merge { sweep: sweep(first.name, vectors)?, ..Default::default() };
        for (at, &(out, lse)) in self.parts.iter().enumerate() {
            merge.outs[at] = results.out_view(Argument::new("parts.out", out.as_ref()))?;
            merge.lses[at] = results.lse_view(Argument::new("parts.lse", lse.as_ref()))?;
        }
        merge.output = results.check(out, lse)?;
        not_in_place("out", Some(out), merge.outs.map(|view| view.address))?;
        not_in_place("lse", lse, merge.lses.map(|view| view.address))?;
        Ok((element, merge))
    }
}
