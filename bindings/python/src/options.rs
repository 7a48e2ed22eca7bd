//! Reads the records of `_options.py`.

use flashcore::{Alignment, Attention, DType, RawTensor, RotaryLayout};
use pyo3::exceptions::{PyOverflowError, PyTypeError, PyValueError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyString;

use crate::errors::{OrRaise, public_name};
use crate::tensors::Tensors;

/// A record's field, by a name that Python has to hash only once.
macro_rules! field {
    ($record:expr, $name:expr) => {
        Field::of($record, $name, intern!($record.py(), $name))?
    };
}

struct Field<'py> {
    name: &'static str,
    value: Bound<'py, PyAny>,
}

impl<'py> Field<'py> {
    fn of(
        record: &Bound<'py, PyAny>,
        name: &'static str,
        key: &Bound<'py, PyString>,
    ) -> PyResult<Self> {
        Ok(Self { name, value: record.getattr(key)? })
    }

    fn scalar<T: FromPyObjectOwned<'py>>(self) -> PyResult<T> {
        self.value.extract::<T>().map_err(|error| {
            let (error, name): (PyErr, _) = (error.into(), public_name(self.name));
            let (py, value) = (self.value.py(), &self.value);
            if error.is_instance_of::<PyOverflowError>(py) {
                PyValueError::new_err(format!("{name} is {value}, which is out of range"))
            } else {
                PyTypeError::new_err(format!("{name} is {value:?}: {}", error.value(py)))
            }
        })
    }

    fn tensor(self, tensors: &mut Tensors, dtypes: &[DType]) -> PyResult<Option<RawTensor>> {
        (!self.value.is_none()).then(|| tensors.read(self.name, &self.value, dtypes)).transpose()
    }
}

/// Python's `Options`.
pub struct Options {
    heads_first: bool,
    scale: Option<f32>,
    causal: bool,
    top_left: bool,
    window_left: Option<usize>,
    window_right: Option<usize>,
    softcap: Option<f32>,
    dropout_p: f32,
    deterministic: bool,
    max_seqlen_q: Option<usize>,
    max_seqlen_k: Option<usize>,
    splits: Option<usize>,
    alibi_slopes: Option<RawTensor>,
    sinks: Option<RawTensor>,
    mask: Option<RawTensor>,
    bias: Option<RawTensor>,
    cu_seqlens_q: Option<RawTensor>,
    cu_seqlens_k: Option<RawTensor>,
    seqused_k: Option<RawTensor>,
    block_table: Option<RawTensor>,
    cache_batch_idx: Option<RawTensor>,
    left_padding: Option<RawTensor>,
    dropout_state: Option<RawTensor>,
}

impl Options {
    pub fn read(record: &Bound<PyAny>, tensors: &mut Tensors) -> PyResult<Self> {
        let bias_types = [DType::F32, tensors.element()];
        Ok(Self {
            heads_first: field!(record, "heads_first").scalar()?,
            scale: field!(record, "scale").scalar()?,
            causal: field!(record, "causal").scalar()?,
            top_left: field!(record, "top_left").scalar()?,
            window_left: field!(record, "window_left").scalar()?,
            window_right: field!(record, "window_right").scalar()?,
            softcap: field!(record, "softcap").scalar()?,
            dropout_p: field!(record, "dropout_p").scalar()?,
            deterministic: field!(record, "deterministic").scalar()?,
            max_seqlen_q: field!(record, "max_seqlen_q").scalar()?,
            max_seqlen_k: field!(record, "max_seqlen_k").scalar()?,
            splits: field!(record, "splits").scalar()?,
            alibi_slopes: field!(record, "alibi_slopes").tensor(tensors, &[DType::F32])?,
            sinks: field!(record, "sinks").tensor(tensors, &[DType::F32])?,
            mask: field!(record, "mask").tensor(tensors, &[DType::Bool])?,
            bias: field!(record, "bias").tensor(tensors, &bias_types)?,
            cu_seqlens_q: field!(record, "cu_seqlens_q").tensor(tensors, &[DType::I32])?,
            cu_seqlens_k: field!(record, "cu_seqlens_k").tensor(tensors, &[DType::I32])?,
            seqused_k: field!(record, "seqused_k").tensor(tensors, &[DType::I32])?,
            block_table: field!(record, "block_table").tensor(tensors, &[DType::I32])?,
            cache_batch_idx: field!(record, "cache_batch_idx").tensor(tensors, &[DType::I32])?,
            left_padding: field!(record, "left_padding").tensor(tensors, &[DType::I32])?,
            dropout_state: field!(record, "dropout_state").tensor(tensors, &[DType::I64])?,
        })
    }

    pub fn apply<'a>(&'a self, attention: Attention<'a, RawTensor>) -> Attention<'a, RawTensor> {
        attention
            .scale(self.scale)
            .causal(self.causal)
            .alignment(if self.top_left { Alignment::TopLeft } else { Alignment::BottomRight })
            .window(self.window_left, self.window_right)
            .softcap(self.softcap)
            .max_seqlen_q(self.max_seqlen_q)
            .max_seqlen_k(self.max_seqlen_k)
            .splits(self.splits)
            .alibi_slopes(&self.alibi_slopes)
            .sinks(&self.sinks)
            .mask(&self.mask)
            .bias(&self.bias)
            .cu_seqlens_q(&self.cu_seqlens_q)
            .cu_seqlens_k(&self.cu_seqlens_k)
            .seqused_k(&self.seqused_k)
            .block_table(&self.block_table)
            .cache_batch_idx(&self.cache_batch_idx)
            .left_padding(&self.left_padding)
            .dropout(self.dropout_p, 0, 0)
            .dropout_state(&self.dropout_state)
            .deterministic(self.deterministic)
    }

    /// Rows as `[batch, seq, heads, dim]`. The library refuses other ranks with `heads_first`.
    pub fn in_library_order(&self, rows: RawTensor) -> PyResult<RawTensor> {
        if self.heads_first { with_heads_last(rows) } else { Ok(rows) }
    }
}

/// `[batch, heads, seq, dim]` as `[batch, seq, heads, dim]`. Other ranks stay as they are.
pub fn with_heads_last(rows: RawTensor) -> PyResult<RawTensor> {
    let (&[b, h, s, d], &[b_stride, h_stride, s_stride, d_stride]) = (rows.shape(), rows.strides())
    else {
        return Ok(rows);
    };
    let strides = [b_stride, s_stride, h_stride, d_stride];
    RawTensor::new(rows.address(), rows.dtype(), &[b, s, h, d], &strides).or_raise()
}

/// Python's `Append`.
pub struct Append {
    k_new: RawTensor,
    v_new: RawTensor,
    rotary: Option<(RawTensor, RawTensor)>,
    rotary_interleaved: bool,
}

impl Append {
    pub fn read(record: &Bound<PyAny>, tensors: &mut Tensors) -> PyResult<Self> {
        let element = [tensors.element()];
        let cos = field!(record, "rotary_cos").tensor(tensors, &element)?;
        let sin = field!(record, "rotary_sin").tensor(tensors, &element)?;
        Ok(Self {
            k_new: tensors.read_rows("the new k", &field!(record, "k_new").value)?,
            v_new: tensors.read_rows("the new v", &field!(record, "v_new").value)?,
            rotary: cos.zip(sin),
            rotary_interleaved: field!(record, "rotary_interleaved").scalar()?,
        })
    }

    pub fn apply<'a>(&'a self, attention: Attention<'a, RawTensor>) -> Attention<'a, RawTensor> {
        let attention = attention.append(&self.k_new, &self.v_new);
        match &self.rotary {
            Some((cos, sin)) if self.rotary_interleaved => {
                attention.rotary(cos, sin, RotaryLayout::Interleaved)
            }
            Some((cos, sin)) => attention.rotary(cos, sin, RotaryLayout::Halves),
            None => attention,
        }
    }
}
