//! Reads PyTorch's tensors as the library's.

use flashcore::{DType, RawTensor, Workspace};
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyTuple;

use crate::device::Device;
use crate::errors::{LayoutError, OrRaise, public_name};
use crate::mirror::Mirror;

/// The types that Q, K, V and the output may have.
const ELEMENTS: &[DType] = &[DType::F16, DType::Bf16];
/// The bytes that kernels move at once.
const VECTOR_BYTES: usize = 16;
const MAX_RANK: usize = 4;

/// The tensors of one call, which must all be where the first is.
pub struct Tensors<'a, 'py> {
    first: &'a Bound<'py, PyAny>,
    place: Bound<'py, PyAny>,
    element: DType,
    mirror: Option<Mirror<'a>>,
    workspace: Option<Bound<'py, PyAny>>,
}

impl<'a, 'py> Tensors<'a, 'py> {
    pub fn new(device: &'a Device, name: &str, first: &'a Bound<'py, PyAny>) -> PyResult<Self> {
        let place = first.getattr(intern!(first.py(), "device"))?;
        if device.is_simulated && !first.getattr("is_cpu")?.is_truthy()? {
            return Err(PyValueError::new_err(format!("{name} is on {place}, and has no data")));
        }
        Ok(Self {
            first,
            place,
            element: dtype_among(name, first, ELEMENTS)?,
            mirror: device.is_simulated.then(|| Mirror::new(&device.inner)),
            workspace: None,
        })
    }

    /// The type of the first tensor.
    pub fn element(&self) -> DType {
        self.element
    }

    /// Describes a tensor that may have any of `dtypes`.
    pub fn read(
        &mut self,
        name: &str,
        tensor: &Bound<PyAny>,
        dtypes: &[DType],
    ) -> PyResult<RawTensor> {
        let raw = self.describe(name, tensor, dtypes)?;
        self.on_device(raw)
    }

    /// Describes queries, keys, values or partial outputs, or raises [`LayoutError`].
    pub fn read_rows(&mut self, name: &str, tensor: &Bound<PyAny>) -> PyResult<RawTensor> {
        self.aligned(name, self.describe(name, tensor, &[self.element])?)
    }

    /// As [`read_rows`](Self::read_rows), for the first tensor or one that was allocated like it,
    /// whose type and device need no second look.
    pub fn read_trusted_rows(&mut self, name: &str, tensor: &Bound<PyAny>) -> PyResult<RawTensor> {
        self.aligned(name, layout(name, tensor, self.element)?)
    }

    /// Takes a workspace from PyTorch's allocator. That can have it back as soon as the launch is
    /// queued, since it reuses memory only for later work on the same stream.
    pub fn allocate_workspace(&mut self, bytes: usize) -> PyResult<Workspace> {
        if bytes == 0 {
            return Ok(Workspace::default());
        }
        let length = bytes.div_ceil(self.element.bytes());
        let tensor = self.first.call_method1(intern!(self.first.py(), "new_empty"), (length,))?;
        let raw = RawTensor::contiguous(address(&tensor)?, self.element, &[length]).or_raise()?;
        self.workspace = Some(tensor);
        Ok(Workspace::new(self.on_device(raw)?.address(), bytes))
    }

    /// Ends the call, once it has been launched.
    pub fn finish(self) -> PyResult<()> {
        self.mirror.map_or(Ok(()), Mirror::write_back).or_raise()
    }

    fn describe(&self, name: &str, tensor: &Bound<PyAny>, dtypes: &[DType]) -> PyResult<RawTensor> {
        let dtype = dtype_among(name, tensor, dtypes)?;
        let place = tensor.getattr(intern!(tensor.py(), "device"))?;
        if !place.eq(&self.place)? {
            let (name, wanted) = (public_name(name), &self.place);
            let message = format!("{name} is on {place}; move it to {wanted}, where the rest are");
            return Err(PyValueError::new_err(message));
        }
        layout(name, tensor, dtype)
    }

    fn aligned(&mut self, name: &str, raw: RawTensor) -> PyResult<RawTensor> {
        if !is_aligned(&raw) {
            return Err(LayoutError::new_err(format!("{name} is not aligned")));
        }
        self.on_device(raw)
    }

    fn on_device(&mut self, raw: RawTensor) -> PyResult<RawTensor> {
        match &mut self.mirror {
            // SAFETY: a simulated device takes only CPU tensors. The caller of the native function
            // keeps its arguments alive until it returns, and `self` keeps the workspace.
            Some(mirror) => unsafe { mirror.upload(&raw) }.or_raise(),
            None => Ok(raw),
        }
    }
}

/// Whether the kernels can use a tensor of queries, keys, values or outputs as it is.
#[pyfunction]
pub fn has_aligned_rows(tensor: &Bound<PyAny>) -> PyResult<bool> {
    // Both element types have this size, and the launch refuses any other by the argument's name.
    Ok(is_aligned(&layout("an input", tensor, DType::F16)?))
}

fn is_aligned(raw: &RawTensor) -> bool {
    let is_whole_vectors =
        |elements: usize| (elements * raw.dtype().bytes()).is_multiple_of(VECTOR_BYTES);
    let mut axes = raw.shape().iter().zip(raw.strides());
    let Some((&dim, &dim_stride)) = axes.next_back() else { return false };
    let rows_start_on_vectors = raw.address().is_multiple_of(VECTOR_BYTES as u64)
        && axes.all(|(&size, &stride)| size == 1 || is_whole_vectors(stride));
    is_whole_vectors(dim)
        && (raw.shape().contains(&0) || (dim_stride == 1 && rows_start_on_vectors))
}

fn layout(name: &str, tensor: &Bound<PyAny>, dtype: DType) -> PyResult<RawTensor> {
    let py = tensor.py();
    let shape = tensor.getattr(intern!(py, "shape"))?.cast_into::<PyTuple>()?;
    let strides = tensor.call_method0(intern!(py, "stride"))?.cast_into::<PyTuple>()?;
    let rank = shape.len();
    if rank > MAX_RANK {
        let name = public_name(name);
        return Err(PyValueError::new_err(format!("{name} has too many dims: {shape}")));
    }
    let (shape, strides) = (integers(&shape)?, integers(&strides)?);
    RawTensor::new(address(tensor)?, dtype, &shape[..rank], &strides[..rank]).or_raise()
}

fn integers(tuple: &Bound<PyTuple>) -> PyResult<[usize; MAX_RANK]> {
    let mut integers = [0; MAX_RANK];
    for (integer, item) in integers.iter_mut().zip(tuple.iter_borrowed()) {
        *integer = item.extract()?;
    }
    Ok(integers)
}

fn address(tensor: &Bound<PyAny>) -> PyResult<u64> {
    tensor.call_method0(intern!(tensor.py(), "data_ptr"))?.extract()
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

fn dtype_among(name: &str, tensor: &Bound<PyAny>, dtypes: &[DType]) -> PyResult<DType> {
    let (py, name) = (tensor.py(), public_name(name));
    let not_a_tensor = || {
        PyTypeError::new_err(format!("{name} must be a torch.Tensor, not {}", tensor.get_type()))
    };
    let given = tensor.getattr(intern!(py, "dtype")).map_err(|_| not_a_tensor())?;
    let allowed = torch_types(py)?.iter().filter(|known| dtypes.contains(&known.dtype));
    if let Some(known) = allowed.clone().find(|known| known.object.is(&given)) {
        return Ok(known.dtype);
    }
    if !tensor.is_instance(&py.import("torch")?.getattr("Tensor")?)? {
        return Err(not_a_tensor());
    }
    let choices: Vec<_> = allowed.map(|t| format!("{} with {}", t.object, t.conversion)).collect();
    Err(PyTypeError::new_err(format!("{name} is {given}; make it {}", choices.join(", or "))))
}
