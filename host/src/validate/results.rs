//! The tensors that a call writes.

use arrayvec::ArrayVec;
use flashcore_kernels::abi::{Output, View};

use super::Argument;
use crate::error::require;
use crate::raw::MAX_RANK;
use crate::{DType, RawTensor, Result};

/// What the output and the LSE must look like.
#[derive(Clone, Debug)]
pub(crate) struct Results {
    pub out_shape: ArrayVec<usize, MAX_RANK>,
    pub lse_shape: ArrayVec<usize, MAX_RANK>,
    pub dtype: DType,
}

impl Results {
    /// The results for valid queries `q` and values of length `dim_v`.
    pub fn new(q: &RawTensor, dim_v: u32, dtype: DType) -> Self {
        let rank = q.shape().len();
        let mut lse_shape: ArrayVec<_, _> = q.shape()[..rank - 1].iter().copied().collect();
        let mut out_shape = lse_shape.clone();
        out_shape.push(dim_v as usize);
        lse_shape.swap(rank - 3, rank - 2);
        Self { out_shape, lse_shape, dtype }
    }

    /// Checks tensors that are to be written.
    pub fn check(&self, out: &RawTensor, lse: Option<&RawTensor>) -> Result<Output> {
        let lse =
            lse.map(|lse| self.lse_view(Argument::new("lse", lse).writable()?)).transpose()?;
        let out = self.out_view(Argument::new("out", out).writable()?)?;
        Ok(Output { out, lse: lse.unwrap_or_default() })
    }

    pub fn out_view(&self, out: Argument) -> Result<View> {
        let is_packed = self.is_packed();
        let meaning =
            if is_packed { "[total_q, heads, dim_v]" } else { "[batch, seq_q, heads, dim_v]" };
        Ok(out.shaped(meaning, &self.out_shape)?.rows(self.dtype, is_packed)?.view)
    }

    pub fn lse_view(&self, lse: Argument) -> Result<View> {
        let meaning = if self.is_packed() { "[heads, total_q]" } else { "[batch, heads, seq_q]" };
        let lse = lse.typed(DType::F32)?.shaped(meaning, &self.lse_shape)?;
        let [_, batch_stride, head_stride, row_stride] = lse.strides_bytes();
        Ok(View { address: lse.tensor.address(), batch_stride, row_stride, head_stride })
    }

    fn is_packed(&self) -> bool {
        self.out_shape.len() < MAX_RANK
    }
}

/// Refuses the commonest overlap between an output and an input: being the same tensor.
pub(crate) fn not_in_place(
    name: &'static str,
    output: Option<&RawTensor>,
    inputs: impl IntoIterator<Item = u64>,
) -> Result<()> {
    let written = output.filter(|output| !output.is_empty()).map(RawTensor::address);
    require!(
        inputs.into_iter().all(|address| Some(address) != written),
        name,
        "starts where an input does; give it memory of its own"
    );
    Ok(())
}
