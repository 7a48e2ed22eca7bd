//! What PyTorch says about one tensor.

use flashcore::{DType, RawTensor};
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyTuple, PyType};

use crate::dlpack;
use crate::errors::{OrRaise, public_name};

pub const MAX_RANK: usize = 4;

#[derive(Clone, Copy, PartialEq)]
pub enum Place {
    Cpu,
    Gpu(i32),
    Elsewhere,
}

#[derive(Clone, Copy)]
pub struct View {
    pub place: Place,
    /// `None` for a type that the library lacks.
    pub dtype: Option<DType>,
    pub address: u64,
    pub rank: usize,
    pub shape: [usize; MAX_RANK],
    pub strides: [usize; MAX_RANK],
}

impl View {
    pub fn of(name: &str, tensor: &Bound<PyAny>) -> PyResult<Self> {
        dlpack::view(tensor).map_or_else(|| Self::from_attributes(public_name(name), tensor), Ok)
    }

    pub fn as_raw(&self, dtype: DType) -> PyResult<RawTensor> {
        let (shape, strides) = (&self.shape[..self.rank], &self.strides[..self.rank]);
        RawTensor::new(self.address, dtype, shape, strides).or_raise()
    }

    /// The type of `tensor`, which this describes, or an error that says how to convert it.
    pub fn dtype_among(
        &self,
        name: &str,
        tensor: &Bound<PyAny>,
        dtypes: &[DType],
    ) -> PyResult<DType> {
        if let Some(dtype) = self.dtype.filter(|dtype| dtypes.contains(dtype)) {
            return Ok(dtype);
        }
        let (name, given) = (public_name(name), tensor.getattr("dtype")?);
        let allowed =
            torch_types(tensor.py())?.iter().filter(|known| dtypes.contains(&known.dtype));
        let choices: Vec<_> =
            allowed.map(|t| format!("{} with {}", t.object, t.conversion)).collect();
        Err(PyTypeError::new_err(format!("{name} is {given}; make it {}", choices.join(", or "))))
    }

    /// The slower way, which serves every PyTorch and every subclass.
    fn from_attributes(name: &str, tensor: &Bound<PyAny>) -> PyResult<Self> {
        static CLASS: PyOnceLock<Py<PyType>> = PyOnceLock::new();
        let py = tensor.py();
        if !tensor.is_instance(CLASS.import(py, "torch", "Tensor")?)? {
            let message = format!("{name} must be a torch.Tensor, not {}", tensor.get_type());
            return Err(PyTypeError::new_err(message));
        }
        let shape = tensor.getattr(intern!(py, "shape"))?.cast_into::<PyTuple>()?;
        if shape.len() > MAX_RANK {
            return Err(PyValueError::new_err(format!("{name} has too many dims: {shape}")));
        }
        let dtype = tensor.getattr(intern!(py, "dtype"))?;
        Ok(Self {
            place: place(tensor)?,
            dtype: torch_types(py)?.iter().find(|t| t.object.is(&dtype)).map(|t| t.dtype),
            address: tensor.call_method0(intern!(py, "data_ptr"))?.extract()?,
            rank: shape.len(),
            shape: integers(&shape)?,
            strides: integers(&tensor.call_method0(intern!(py, "stride"))?.cast_into()?)?,
        })
    }
}

fn place(tensor: &Bound<PyAny>) -> PyResult<Place> {
    let py = tensor.py();
    if tensor.getattr(intern!(py, "is_cuda"))?.is_truthy()? {
        return Ok(Place::Gpu(tensor.call_method0(intern!(py, "get_device"))?.extract()?));
    }
    let is_cpu = tensor.getattr(intern!(py, "is_cpu"))?.is_truthy()?;
    Ok(if is_cpu { Place::Cpu } else { Place::Elsewhere })
}

fn integers(tuple: &Bound<PyTuple>) -> PyResult<[usize; MAX_RANK]> {
    let mut integers = [0; MAX_RANK];
    for (integer, item) in integers.iter_mut().zip(tuple.iter_borrowed()) {
        *integer = item.extract()?;
    }
    Ok(integers)
}

/// A type of the library, and how PyTorch spells it.
struct TorchType {
    dtype: DType,
    object: Py<PyAny>,
    conversion: &'static str,
}

fn torch_types(py: Python<'_>) -> PyResult<&[TorchType]> {
    static TYPES: PyOnceLock<Vec<TorchType>> = PyOnceLock::new();
    let spellings = [
        (DType::F16, "float16", ".half()"),
        (DType::Bf16, "bfloat16", ".bfloat16()"),
        (DType::F32, "float32", ".float()"),
        (DType::I32, "int32", ".int()"),
        (DType::I64, "int64", ".long()"),
        (DType::Bool, "bool", ".bool()"),
    ];
    let look_up = |(dtype, name, conversion): (DType, &str, &'static str)| {
        Ok(TorchType { dtype, object: py.import("torch")?.getattr(name)?.unbind(), conversion })
    };
    TYPES.get_or_try_init(py, || spellings.into_iter().map(look_up).collect()).map(Vec::as_slice)
}
