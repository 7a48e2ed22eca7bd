//! What PyTorch says about one tensor.

use flashcore::{DType, RawTensor};
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyTuple;

use crate::errors::{OrRaise, public_name};
use crate::{dlpack, torch};

pub const MAX_RANK: usize = 4;
/// The bytes that kernels move at once.
const VECTOR_BYTES: usize = 16;

#[derive(Clone, Copy, PartialEq)]
pub enum Place {
    Cpu,
    Gpu(i32),
}

impl Place {
    /// What `Tensor.get_device` returns.
    pub fn index(self) -> i32 {
        match self {
            Self::Cpu => -1,
            Self::Gpu(index) => index,
        }
    }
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

    pub fn shape(&self) -> &[usize] {
        &self.shape[..self.rank]
    }

    pub fn strides(&self) -> &[usize] {
        &self.strides[..self.rank]
    }

    pub fn as_raw(&self, dtype: DType) -> PyResult<RawTensor> {
        RawTensor::new(self.address, dtype, self.shape(), self.strides()).or_raise()
    }

    /// Whether rows can be moved [`VECTOR_BYTES`] at a time.
    pub fn has_aligned_rows(&self, dtype: DType) -> bool {
        let is_whole_vectors =
            |elements: usize| (elements * dtype.bytes()).is_multiple_of(VECTOR_BYTES);
        let mut axes = self.shape().iter().zip(self.strides());
        let Some((&dim, &dim_stride)) = axes.next_back() else { return false };
        let rows_start_on_vectors = self.address.is_multiple_of(VECTOR_BYTES as u64)
            && axes.all(|(&size, &stride)| size == 1 || is_whole_vectors(stride));
        is_whole_vectors(dim)
            && ((dim_stride == 1 && rows_start_on_vectors) || self.shape().contains(&0))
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
        let py = tensor.py();
        if !tensor.is_instance(torch::TENSOR.get(py)?)? {
            let message = format!("{name} must be a torch.Tensor, not {}", tensor.get_type());
            return Err(PyTypeError::new_err(message));
        }
        let shape = tensor.getattr(intern!(py, "shape"))?.cast_into::<PyTuple>()?;
        if shape.len() > MAX_RANK {
            return Err(PyValueError::new_err(format!("{name} has too many dims: {shape}")));
        }
        let dtype = tensor.getattr(intern!(py, "dtype"))?;
        Ok(Self {
            place: place(name, tensor)?,
            dtype: library_type(&dtype)?,
            address: tensor.call_method0(intern!(py, "data_ptr"))?.extract()?,
            rank: shape.len(),
            shape: integers(&shape)?,
            strides: integers(&tensor.call_method0(intern!(py, "stride"))?.cast_into()?)?,
        })
    }
}

fn place(name: &str, tensor: &Bound<PyAny>) -> PyResult<Place> {
    let py = tensor.py();
    if tensor.getattr(intern!(py, "is_cuda"))?.is_truthy()? {
        return Ok(Place::Gpu(tensor.call_method0(intern!(py, "get_device"))?.extract()?));
    }
    if tensor.getattr(intern!(py, "is_cpu"))?.is_truthy()? {
        return Ok(Place::Cpu);
    }
    let place = tensor.getattr("device")?;
    Err(PyValueError::new_err(format!("{name} is on {place}, and FlashCore runs on NVIDIA GPUs")))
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

/// PyTorch's object for `dtype`.
pub fn torch_type(py: Python<'_>, dtype: DType) -> PyResult<&Bound<'_, PyAny>> {
    let known = torch_types(py)?.iter().find(|known| known.dtype == dtype);
    Ok(known
        .ok_or_else(|| PyTypeError::new_err(format!("PyTorch has no {dtype}")))?
        .object
        .bind(py))
}

/// The library's type for one of PyTorch's, if it has one.
pub fn library_type(object: &Bound<PyAny>) -> PyResult<Option<DType>> {
    Ok(torch_types(object.py())?.iter().find(|t| t.object.is(object)).map(|t| t.dtype))
}

fn torch_types(py: Python<'_>) -> PyResult<&[TorchType]> {
    static TYPES: PyOnceLock<Vec<TorchType>> = PyOnceLock::new();
    let spellings = [
        (DType::F16, "float16", ".half()"),
        (DType::Bf16, "bfloat16", ".bfloat16()"),
        (DType::E4m3, "float8_e4m3fn", ".to(torch.float8_e4m3fn)"),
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
