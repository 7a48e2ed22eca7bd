//! Reads PyTorch's tensors as the library's, and allocates the results.

use std::borrow::Cow;
use std::ffi::c_void;

use flashcore::{DType, RawTensor, Workspace};
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::intern;
use pyo3::prelude::*;

use crate::device::Device;
use crate::errors::{LayoutError, OrRaise, public_name};
use crate::mirror::Mirror;
use crate::view::{Place, View};
use crate::{allocate, torch};

/// The types that Q, K, V and the output may have.
const ELEMENTS: &[DType] = &[DType::F16, DType::Bf16];
/// The bytes that kernels move at once.
const VECTOR_BYTES: usize = 16;

/// One of PyTorch's tensors.
pub type Tensor<'py> = Bound<'py, PyAny>;

/// The tensors of one call, which must all be where the first is.
pub struct Tensors<'a, 'py> {
    first: &'a Tensor<'py>,
    first_view: View,
    element: DType,
    device: Bound<'py, Device>,
    /// PyTorch's current stream on that device.
    stream: usize,
    /// The call has not been through PyTorch's dispatcher, so what needs that is refused.
    is_direct: bool,
    is_recording: bool,
    needs_gradient: bool,
    mirror: Option<Mirror>,
    workspace: Option<Tensor<'py>>,
}

impl<'a, 'py> Tensors<'a, 'py> {
    /// `devices` maps what `Tensor.get_device` returns to a [`Device`].
    pub fn new(
        devices: &Bound<'py, PyAny>,
        is_direct: bool,
        name: &str,
        first: &'a Tensor<'py>,
    ) -> PyResult<Self> {
        let view = view(name, first, is_direct)?;
        let device = devices.get_item(view.place.index())?.cast_into::<Device>()?;
        let Device { inner, is_simulated, .. } = device.get();
        Ok(Self {
            first,
            first_view: view,
            element: view.dtype_among(name, first, ELEMENTS)?,
            is_direct,
            is_recording: is_direct
                && torch::IS_GRAD_ENABLED.get(first.py())?.call0()?.extract()?,
            needs_gradient: false,
            mirror: is_simulated.then(|| Mirror::new(inner.clone())),
            workspace: None,
            stream: match view.place {
                Place::Cpu => 0,
                Place::Gpu(index) => {
                    torch::CURRENT_STREAM.get(first.py())?.call1((index,))?.extract()?
                }
            },
            device,
        })
    }

    pub fn device(&self) -> Bound<'py, Device> {
        self.device.clone()
    }

    /// The type of the first tensor.
    pub fn element(&self) -> DType {
        self.element
    }

    /// Whether autograd has to record the call, for the sake of any tensor that has been read.
    pub fn needs_gradient(&self) -> bool {
        self.needs_gradient
    }

    /// Describes a tensor that may have any of `dtypes`.
    pub fn read(&mut self, name: &str, tensor: &Tensor, dtypes: &[DType]) -> PyResult<RawTensor> {
        let raw = self.describe(name, tensor, dtypes)?;
        self.on_device(raw)
    }

    /// Describes queries, keys, values or outputs, or raises [`LayoutError`].
    pub fn read_rows(&mut self, name: &str, tensor: &Tensor) -> PyResult<RawTensor> {
        let raw = self.describe(name, tensor, &[self.element])?;
        self.on_device(aligned(name, raw)?)
    }

    /// A tensor for rows, laid out as `torch.empty_like` would for `model`, which was read as `raw`.
    pub fn allocate_like(
        &mut self,
        model: &Tensor<'py>,
        raw: &RawTensor,
    ) -> PyResult<(Tensor<'py>, RawTensor)> {
        let fresh = allocate::empty_like(model, self.first_view.place, raw)?;
        let (tensor, raw) = self.adopt(fresh, raw.dtype())?;
        Ok((tensor, aligned("a result", raw)?))
    }

    /// A contiguous tensor.
    pub fn allocate(
        &mut self,
        dtype: DType,
        shape: &[usize],
    ) -> PyResult<(Tensor<'py>, RawTensor)> {
        let layout = RawTensor::contiguous(0, dtype, shape).or_raise()?;
        self.adopt(allocate::empty(self.first.py(), self.first_view.place, &layout)?, dtype)
    }

    /// PyTorch's allocator can have the workspace back as soon as the launch is queued, since it
    /// reuses memory only for later work on the same stream.
    pub fn allocate_workspace(&mut self, bytes: usize) -> PyResult<Workspace> {
        if bytes == 0 {
            return Ok(Workspace::default());
        }
        let (tensor, raw) = self.allocate(self.element, &[bytes.div_ceil(self.element.bytes())])?;
        self.workspace = Some(tensor);
        Ok(Workspace::new(raw.address(), bytes))
    }

    /// What to plan for: `device`, with the SMs that the current stream can use.
    pub fn for_stream<'d>(&self, device: &'d Device) -> PyResult<Cow<'d, flashcore::Device>> {
        // SAFETY: PyTorch's current stream is live.
        unsafe { device.inner.for_stream(self.stream as *mut c_void) }.or_raise()
    }

    /// Runs `launch` with PyTorch's current stream on the tensors' device, and so ends the call.
    /// `overwritten` are the tensors that it writes and that the caller gave.
    pub fn launch(
        self,
        overwritten: Vec<&Tensor<'py>>,
        launch: impl FnOnce(*mut c_void) -> flashcore::Result<()> + Send,
    ) -> PyResult<()> {
        let (py, stream) = (self.first.py(), self.stream);
        // A launch can wait for the driver's compiler or for room in the queue, so other threads run.
        py.detach(|| launch(stream as *mut c_void)).or_raise()?;
        if !overwritten.is_empty() {
            // Autograd then refuses a backward pass that needs what they held.
            torch::INCREMENT_VERSION.get(py)?.call1((overwritten,))?;
        }
        self.mirror.map_or(Ok(()), Mirror::write_back).or_raise()
    }

    fn describe(&mut self, name: &str, tensor: &Tensor, dtypes: &[DType]) -> PyResult<RawTensor> {
        let is_first = tensor.is(self.first);
        let view = if is_first { self.first_view } else { view(name, tensor, self.is_direct)? };
        let dtype = view.dtype_among(name, tensor, dtypes)?;
        if view.place != self.first_view.place {
            let name = public_name(name);
            let (place, wanted) = (tensor.getattr("device")?, self.first.getattr("device")?);
            let message = format!("{name} is on {place}; move it to {wanted}, where the rest are");
            return Err(PyValueError::new_err(message));
        }
        if self.is_recording && !self.needs_gradient {
            self.needs_gradient =
                tensor.getattr(intern!(tensor.py(), "requires_grad"))?.extract()?;
        }
        view.as_raw(dtype)
    }

    fn adopt(&mut self, fresh: Tensor<'py>, dtype: DType) -> PyResult<(Tensor<'py>, RawTensor)> {
        let raw = self.on_device(View::of("a result", &fresh)?.as_raw(dtype)?)?;
        Ok((fresh, raw))
    }

    fn on_device(&mut self, raw: RawTensor) -> PyResult<RawTensor> {
        match &mut self.mirror {
            // SAFETY: only CPU tensors have a simulated device. The native function keeps its
            // arguments and its results alive until it returns, and `self` keeps the workspace.
            Some(mirror) => unsafe { mirror.upload(&raw) }.or_raise(),
            None => Ok(raw),
        }
    }
}

/// In a direct call, this refuses a tensor whose memory does not simply hold its values: a
/// subclass, a lazy negation, or a wrapper that a transform has left behind.
fn view(name: &str, tensor: &Tensor, is_direct: bool) -> PyResult<View> {
    if !is_direct {
        return View::of(name, tensor);
    }
    let is_plain = (torch::TENSOR.is_class_of(tensor)? || torch::PARAMETER.is_class_of(tensor)?)
        && !torch::IS_NEG.get(tensor.py())?.call1((tensor,))?.is_truthy()?;
    let view = is_plain.then(|| View::of(name, tensor).ok()).flatten();
    view.ok_or_else(|| PyTypeError::new_err(format!("{name} is no plain tensor")))
}

/// Whether the kernels can use a tensor of queries, keys, values or outputs as it is.
#[pyfunction]
pub fn has_aligned_rows(tensor: &Bound<PyAny>) -> PyResult<bool> {
    // Both element types have this size, and the launch refuses any other by the argument's name.
    Ok(is_aligned(&View::of("an input", tensor)?.as_raw(DType::F16)?))
}

fn aligned(name: &str, raw: RawTensor) -> PyResult<RawTensor> {
    if is_aligned(&raw) {
        Ok(raw)
    } else {
        Err(LayoutError::new_err(format!("{name} is not aligned")))
    }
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
