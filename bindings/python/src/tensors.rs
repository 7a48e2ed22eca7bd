//! Reads PyTorch's tensors as the library's.

use flashcore::{DType, RawTensor, Workspace};
use pyo3::exceptions::PyValueError;
use pyo3::intern;
use pyo3::prelude::*;

use crate::device::Device;
use crate::errors::{LayoutError, OrRaise, public_name};
use crate::mirror::Mirror;
use crate::view::{Place, View};

/// The types that Q, K, V and the output may have.
const ELEMENTS: &[DType] = &[DType::F16, DType::Bf16];
/// The bytes that kernels move at once.
const VECTOR_BYTES: usize = 16;

/// The tensors of one call, which must all be where the first is.
pub struct Tensors<'a, 'py> {
    first: &'a Bound<'py, PyAny>,
    first_view: View,
    element: DType,
    mirror: Option<Mirror<'a>>,
    workspace: Option<Bound<'py, PyAny>>,
}

impl<'a, 'py> Tensors<'a, 'py> {
    pub fn new(device: &'a Device, name: &str, first: &'a Bound<'py, PyAny>) -> PyResult<Self> {
        let view = View::of(name, first)?;
        if device.is_simulated && view.place != Place::Cpu {
            let place = first.getattr("device")?;
            return Err(PyValueError::new_err(format!("{name} is on {place}, and has no data")));
        }
        Ok(Self {
            first,
            first_view: view,
            element: view.dtype_among(name, first, ELEMENTS)?,
            mirror: device.is_simulated.then(|| Mirror::new(&device.inner)),
            workspace: None,
        })
    }

    pub fn py(&self) -> Python<'py> {
        self.first.py()
    }

    pub fn first_view(&self) -> &View {
        &self.first_view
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

    /// Takes a workspace from PyTorch's allocator. That can have it back as soon as the launch is
    /// queued, since it reuses memory only for later work on the same stream.
    pub fn allocate_workspace(&mut self, bytes: usize) -> PyResult<Workspace> {
        if bytes == 0 {
            return Ok(Workspace::default());
        }
        let length = bytes.div_ceil(self.element.bytes());
        let tensor = self.first.call_method1(intern!(self.first.py(), "new_empty"), (length,))?;
        let raw = View::of("workspace", &tensor)?.as_raw(self.element)?;
        self.workspace = Some(tensor);
        Ok(Workspace::new(self.on_device(raw)?.address(), bytes))
    }

    /// Ends the call, once it has been launched.
    pub fn finish(self) -> PyResult<()> {
        self.mirror.map_or(Ok(()), Mirror::write_back).or_raise()
    }

    fn describe(&self, name: &str, tensor: &Bound<PyAny>, dtypes: &[DType]) -> PyResult<RawTensor> {
        let view = if tensor.is(self.first) { self.first_view } else { View::of(name, tensor)? };
        let dtype = view.dtype_among(name, tensor, dtypes)?;
        if view.place != self.first_view.place {
            let name = public_name(name);
            let (place, wanted) = (tensor.getattr("device")?, self.first.getattr("device")?);
            let message = format!("{name} is on {place}; move it to {wanted}, where the rest are");
            return Err(PyValueError::new_err(message));
        }
        view.as_raw(dtype)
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
    Ok(is_aligned(&View::of("an input", tensor)?.as_raw(DType::F16)?))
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
