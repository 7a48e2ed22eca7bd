//! Reads the keywords that `_options.py` declares, and passes each to the builder.

use flashcore::{Alignment, Attention, BlockMask, DType, RawTensor};
use pyo3::exceptions::{PyOverflowError, PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyFloat, PyInt, PyString};

use crate::block_mask;
use crate::errors::public_name;
use crate::tensors::Tensors;
use crate::view::library_type;

pub type Call<'a> = Attention<'a, RawTensor>;

/// The one option that the builder lacks. It says how to read the rows, so options are read first.
const HEADS_FIRST: &str = "heads_first";
/// The one option that is rows, and so is read after [`HEADS_FIRST`].
const QV: &str = "qv";
/// The one option that is more than one tensor.
const BLOCK_MASK: &str = "block_mask";

/// Makes the record, its reader, its way into the builder and the list that Python checks on import.
///
/// `values` and `tensors` go to the builder's method of the same name; a tensor comes with the
/// types that it may have, given that of Q. Each of the `others` says what is done with it.
macro_rules! options {
    (
        values { $($value:ident: $value_type:ty,)* }
        tensors($element:ident) { $($tensor:ident: $dtypes:expr,)* }
        others($call:ident) { $($other:ident: $other_type:ty => $apply:expr,)* }
    ) => {
        #[derive(Default)]
        pub struct Options {
            $($value: Option<$value_type>,)*
            $($tensor: Option<RawTensor>,)*
            $($other: Option<$other_type>,)*
            qv: Option<RawTensor>,
            block_mask: Option<BlockMask<RawTensor>>,
        }

        impl Options {
            fn set(&mut self, name: &str, to: &Bound<PyAny>, tensors: &mut Tensors) -> PyResult<()> {
                let $element = tensors.element();
                match name {
                    $(stringify!($value) => self.$value = scalar(name, to)?,)*
                    $(stringify!($other) => self.$other = scalar(name, to)?,)*
                    $(stringify!($tensor) => self.$tensor = tensor(name, to, &$dtypes, tensors)?,)*
                    HEADS_FIRST => tensors.heads_first = scalar(name, to)? == Some(true),
                    BLOCK_MASK => self.block_mask = block_mask::read(to, tensors)?,
                    _ => return Err(PyTypeError::new_err(format!("there is no option {name}"))),
                }
                Ok(())
            }

            pub fn apply<'a>(&'a self, mut $call: Call<'a>) -> Call<'a> {
                $(if let Some(value) = self.$value { $call = $call.$value(value); })*
                $(if let Some(tensor) = &self.$tensor { $call = $call.$tensor(tensor); })*
                $(if let Some($other) = &self.$other { $call = $apply; })*
                $call.qv(&self.qv).block_mask(&self.block_mask)
            }
        }

        #[pyfunction]
        pub fn option_names() -> Vec<&'static str> {
            vec![HEADS_FIRST, QV, BLOCK_MASK, $(stringify!($value),)* $(stringify!($tensor),)* $(stringify!($other),)*]
        }
    };
}

options! {
    values {
        scale: f32,
        causal: bool,
        alignment: Alignment,
        softcap: f32,
        max_seqlen_q: usize,
        max_seqlen_k: usize,
        splits: usize,
        deterministic: bool,
        attention_chunk: usize,
        sm_margin: usize,
        out_dtype: DType,
        quantize: bool,
    }
    tensors(element) {
        q_descale: [DType::F32],
        k_descale: [DType::F32],
        v_descale: [DType::F32],
        alibi_slopes: [DType::F32],
        sinks: [DType::F32],
        mask: [DType::Bool],
        bias: [DType::F32, element],
        cu_seqlens_q: [DType::I32],
        cu_seqlens_k: [DType::I32],
        seqused_k: [DType::I32],
        block_table: [DType::I32],
        cache_batch_idx: [DType::I32],
        left_padding: [DType::I32],
        dropout_state: [DType::I64],
        seqused_q: [DType::I32],
        tree_mask: [DType::Bool],
        cu_seqlens_k_new: [DType::I32],
        rotary_seqlens: [DType::I32],
        key_indices: [DType::I32],
    }
    others(call) {
        window: Window => call.window(window.left, window.right),
        dropout: f32 => call.dropout(*dropout, 0, 0),
        kernel: String => call.kernel(kernel.as_str()),
        backward_kernel: String => call.backward_kernel(backward_kernel.as_str()),
    }
}

impl Options {
    /// Only the keywords that were given cost any time.
    pub fn read(&mut self, keywords: &Bound<PyDict>, tensors: &mut Tensors) -> PyResult<()> {
        let mut qv = None;
        for (name, value) in keywords {
            match name.cast::<PyString>()?.to_str()? {
                QV => qv = (!value.is_none()).then_some(value),
                name => self.set(name, &value, tensors)?,
            }
        }
        self.qv = qv.map(|qv| tensors.read_rows(QV, &qv)).transpose()?;
        Ok(())
    }

    /// Whether the caller has asked for rows of the results to be skipped.
    pub fn skips_queries(&self) -> bool {
        self.seqused_q.is_some()
    }

    pub fn bias(&self) -> Option<&RawTensor> {
        self.bias.as_ref()
    }

    pub fn sinks(&self) -> Option<&RawTensor> {
        self.sinks.as_ref()
    }
}

fn tensor(
    name: &str,
    value: &Bound<PyAny>,
    dtypes: &[DType],
    tensors: &mut Tensors,
) -> PyResult<Option<RawTensor>> {
    (!value.is_none()).then(|| tensors.read(name, value, dtypes)).transpose()
}

fn scalar<T: Scalar>(name: &str, value: &Bound<PyAny>) -> PyResult<Option<T>> {
    (!value.is_none()).then(|| T::read(value)).transpose().map_err(|error| {
        let (py, name) = (value.py(), public_name(name));
        if error.is_instance_of::<PyOverflowError>(py) {
            PyValueError::new_err(format!("{name} is {value}, which is out of range"))
        } else {
            PyErr::from_type(
                error.get_type(py),
                format!("{name} is {value:?}: {}", error.value(py)),
            )
        }
    })
}

/// An option that is no tensor.
trait Scalar: Sized {
    fn read(value: &Bound<PyAny>) -> PyResult<Self>;
}

impl Scalar for bool {
    fn read(value: &Bound<PyAny>) -> PyResult<Self> {
        value.is_truthy()
    }
}

impl Scalar for usize {
    fn read(value: &Bound<PyAny>) -> PyResult<Self> {
        value.extract()
    }
}

impl Scalar for String {
    fn read(value: &Bound<PyAny>) -> PyResult<Self> {
        value.extract()
    }
}

impl Scalar for f32 {
    /// Python converts anything else, since a tensor could need a gradient.
    fn read(value: &Bound<PyAny>) -> PyResult<Self> {
        if value.is_instance_of::<PyFloat>() || value.is_instance_of::<PyInt>() {
            return value.extract();
        }
        Err(PyTypeError::new_err("it must be a float"))
    }
}

impl Scalar for DType {
    fn read(value: &Bound<PyAny>) -> PyResult<Self> {
        library_type(value)?.ok_or_else(|| PyTypeError::new_err("it must be float16 or bfloat16"))
    }
}

impl Scalar for Alignment {
    fn read(value: &Bound<PyAny>) -> PyResult<Self> {
        match value.cast::<PyString>()?.to_str()? {
            "bottom_right" => Ok(Self::BottomRight),
            "top_left" => Ok(Self::TopLeft),
            _ => Err(PyValueError::new_err("it must be 'bottom_right' or 'top_left'")),
        }
    }
}

struct Window {
    left: Option<usize>,
    right: Option<usize>,
}

impl Scalar for Window {
    /// A side that is negative or `None` is unbounded.
    fn read(value: &Bound<PyAny>) -> PyResult<Self> {
        let (left, right): (Option<isize>, Option<isize>) = value.extract()?;
        let [left, right] = [left, right].map(|side| usize::try_from(side?).ok());
        Ok(Self { left, right })
    }
}
