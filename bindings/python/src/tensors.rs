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

/// The types that the output may have, and Q, K and V unless they are FP8.
const ELEMENTS: &[DType] = &[DType::F16, DType::Bf16];

/// One of PyTorch's tensors.
pub type Tensor<'py> = Bound<'py, PyAny>;

/// The tensors of one call, which must all be where the first is.
pub struct Tensors<'a, 'py> {
    first: &'a Tensor<'py>,
    first_view: View,
    element: DType,
    /// Whether rows may be e4m3 too.
    takes_fp8: bool,
    device: Bound<'py, Device>,
    /// PyTorch's current stream on that device.
    stream: usize,
    /// The call has not been through PyTorch's dispatcher, so what needs that is refused.
    is_direct: bool,
    /// Rows are given, and are returned, as `[batch, heads, seq, dim]`.
    pub heads_first: bool,
    /// The kernels will skip some rows, so fresh results are filled with zeros.
    pub clears_results: bool,
    is_recording: bool,
    needs_gradient: bool,
    mirror: Option<Mirror>,
    workspace: Option<Tensor<'py>>,
}

/// What a call's queries, keys and values may be.
#[derive(Clone, Copy, PartialEq)]
enum Rows {
    Halves,
    HalvesOrFp8,
    Absent,
}

impl<'a, 'py> Tensors<'a, 'py> {
    /// `devices` maps what `Tensor.get_device` returns to a [`Device`].
    pub fn new(
        devices: &Bound<'py, PyAny>,
        is_direct: bool,
        name: &str,
        first: &'a Tensor<'py>,
    ) -> PyResult<Self> {
        Self::open(devices, is_direct, (name, first), Rows::Halves)
    }

    /// As [`new`](Self::new), for a call whose rows may be e4m3.
    pub fn taking_fp8(
        devices: &Bound<'py, PyAny>,
        is_direct: bool,
        name: &str,
        first: &'a Tensor<'py>,
    ) -> PyResult<Self> {
        Self::open(devices, is_direct, (name, first), Rows::HalvesOrFp8)
    }

    /// For a call that has no queries, keys or values, whose `first` tensor may be of any type.
    pub fn without_rows(
        devices: &Bound<'py, PyAny>,
        first: (&str, &'a Tensor<'py>),
    ) -> PyResult<Self> {
        Self::open(devices, false, first, Rows::Absent)
    }

    fn open(
        devices: &Bound<'py, PyAny>,
        is_direct: bool,
        (name, first): (&str, &'a Tensor<'py>),
        rows: Rows,
    ) -> PyResult<Self> {
        let py = first.py();
        let view = view(name, first, is_direct)?;
        let device = devices.get_item(view.place.index())?.cast_into::<Device>()?;
        let Device { inner, is_simulated, .. } = device.get();
        Ok(Self {
            first,
            first_view: view,
            element: match (view.dtype, rows) {
                (Some(DType::E4m3), Rows::HalvesOrFp8) | (_, Rows::Absent) => DType::Bf16,
                _ => view.dtype_among(name, first, ELEMENTS)?,
            },
            takes_fp8: rows == Rows::HalvesOrFp8,
            is_direct,
            heads_first: false,
            clears_results: false,
            is_recording: is_direct && torch::IS_GRAD_ENABLED.get(py)?.call0()?.is_truthy()?,
            needs_gradient: false,
            mirror: is_simulated.then(|| Mirror::new(inner.clone())),
            workspace: None,
            stream: match view.place {
                Place::Cpu => 0,
                Place::Gpu(index) => {
                    torch::CURRENT_STREAM.call(index.into_pyobject(py)?.as_any())?.extract()?
                }
            },
            device,
        })
    }

    pub fn device(&self) -> Bound<'py, Device> {
        self.device.clone()
    }

    /// The call's 16-bit type: that of the first tensor, unless that is e4m3.
    pub fn element(&self) -> DType {
        self.element
    }

    /// If the first tensor is e4m3, this makes the 16-bit type f16 where `find` says so, and not bf16.
    pub fn choose_element(
        &mut self,
        find: impl FnOnce() -> PyResult<Option<DType>>,
    ) -> PyResult<()> {
        if self.first_view.dtype == Some(DType::E4m3) && find()? == Some(DType::F16) {
            self.element = DType::F16;
        }
        Ok(())
    }

    /// Whether autograd has to record the call, for the sake of any tensor that has been read.
    pub fn needs_gradient(&self) -> bool {
        self.needs_gradient
    }

    /// Describes a tensor that may have any of `dtypes`.
    pub fn read(&mut self, name: &str, tensor: &Tensor, dtypes: &[DType]) -> PyResult<RawTensor> {
        let (view, dtype) = self.describe(name, tensor, dtypes)?;
        self.on_device(&view, dtype)
    }

    /// Describes queries, keys, values or outputs in the library's order of axes, or raises
    /// [`LayoutError`].
    pub fn read_rows(&mut self, name: &str, tensor: &Tensor) -> PyResult<RawTensor> {
        let view = self.view_of(name, tensor)?;
        if self.takes_fp8 && view.dtype.is_none() {
            refuse_bytes(name, tensor)?;
        }
        let is_fp8 = self.takes_fp8 && view.dtype == Some(DType::E4m3);
        let dtype = if is_fp8 { DType::E4m3 } else { self.element };
        self.admit(name, tensor, &view, &[dtype])?;
        self.aligned_rows(name, view, dtype)
    }

    /// As [`read_rows`](Self::read_rows), for rows that may have any strides.
    pub fn read_loose_rows(&mut self, name: &str, tensor: &Tensor) -> PyResult<RawTensor> {
        let (view, _) = self.describe(name, tensor, &[self.element])?;
        self.rows(view, self.element)
    }

    /// Rows of length `dim` for each of those of `model`, which has been read. If they are as long
    /// as its own, they are laid out as `torch.empty_like` does it.
    pub fn allocate_rows(
        &mut self,
        model: &Tensor<'py>,
        dim: usize,
    ) -> PyResult<(Tensor<'py>, RawTensor)> {
        let view = if model.is(self.first) { self.first_view } else { View::of("rows", model)? };
        let fresh = match view.shape() {
            [leading @ .., own] if *own != dim => {
                let shape = [leading, &[dim]].concat();
                allocate::contiguous(model.py(), view.place, self.element, &shape)?
            }
            _ => allocate::empty_like(model, &view, self.element)?,
        };
        let raw = self.aligned_rows("a result", self.result(&fresh)?, self.element)?;
        Ok((fresh, raw))
    }

    /// A contiguous tensor.
    pub fn allocate(
        &mut self,
        dtype: DType,
        shape: &[usize],
    ) -> PyResult<(Tensor<'py>, RawTensor)> {
        let fresh = allocate::contiguous(self.first.py(), self.first_view.place, dtype, shape)?;
        let raw = self.on_device(&self.result(&fresh)?, dtype)?;
        Ok((fresh, raw))
    }

    /// PyTorch's allocator can have the workspace back as soon as the launch is queued, since it
    /// reuses memory only for later work on the same stream.
    pub fn allocate_workspace(&mut self, bytes: usize) -> PyResult<Workspace> {
        if bytes == 0 {
            return Ok(Workspace::default());
        }
        let (dtype, place) = (self.element, self.first_view.place);
        let shape = [bytes.div_ceil(dtype.bytes())];
        let tensor = allocate::contiguous(self.first.py(), place, dtype, &shape)?;
        let raw = self.on_device(&View::of("the workspace", &tensor)?, dtype)?;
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

    fn result(&self, fresh: &Tensor) -> PyResult<View> {
        if self.clears_results {
            fresh.call_method0(intern!(fresh.py(), "zero_"))?;
        }
        View::of("a result", fresh)
    }

    fn describe(
        &mut self,
        name: &str,
        tensor: &Tensor,
        dtypes: &[DType],
    ) -> PyResult<(View, DType)> {
        let view = self.view_of(name, tensor)?;
        Ok((view, self.admit(name, tensor, &view, dtypes)?))
    }

    fn view_of(&self, name: &str, tensor: &Tensor) -> PyResult<View> {
        if tensor.is(self.first) { Ok(self.first_view) } else { view(name, tensor, self.is_direct) }
    }

    /// Checks a tensor's type, which it returns, and its place.
    fn admit(
        &mut self,
        name: &str,
        tensor: &Tensor,
        view: &View,
        dtypes: &[DType],
    ) -> PyResult<DType> {
        let dtype = view.dtype_among(name, tensor, dtypes)?;
        if view.place != self.first_view.place {
            let name = public_name(name);
            let (place, wanted) = (tensor.getattr("device")?, self.first.getattr("device")?);
            let message = format!("{name} is on {place}; move it to {wanted}, where the rest are");
            return Err(PyValueError::new_err(message));
        }
        if self.is_recording && !self.needs_gradient {
            self.needs_gradient =
                tensor.getattr(intern!(tensor.py(), "requires_grad"))?.is_truthy()?;
        }
        Ok(dtype)
    }

    fn aligned_rows(&mut self, name: &str, view: View, dtype: DType) -> PyResult<RawTensor> {
        if !view.has_aligned_rows(dtype) {
            return Err(LayoutError::new_err(format!("{name} is not aligned")));
        }
        self.rows(view, dtype)
    }

    fn rows(&mut self, mut view: View, dtype: DType) -> PyResult<RawTensor> {
        if self.heads_first {
            if view.rank != 4 {
                return Err(PyValueError::new_err("heads_first is for tensors of four dims"));
            }
            view.shape.swap(1, 2);
            view.strides.swap(1, 2);
        }
        self.on_device(&view, dtype)
    }

    fn on_device(&mut self, view: &View, dtype: DType) -> PyResult<RawTensor> {
        let raw = view.as_raw(dtype)?;
        match &mut self.mirror {
            // SAFETY: only CPU tensors have a simulated device. The native function keeps its
            // arguments and its results alive until it returns, and `self` keeps the workspace.
            Some(mirror) => unsafe { mirror.upload(&raw) }.or_raise(),
            None => Ok(raw),
        }
    }
}

/// The length of a row.
pub fn dim_of(rows: &RawTensor) -> usize {
    rows.shape().last().copied().unwrap_or(0)
}

/// In a direct call, this refuses a tensor whose memory does not simply hold its values: a
/// subclass, a lazy negation, or a wrapper that a transform has left behind.
fn view(name: &str, tensor: &Tensor, is_direct: bool) -> PyResult<View> {
    if !is_direct {
        return View::of(name, tensor);
    }
    let is_plain = (torch::TENSOR.is_class_of(tensor)? || torch::PARAMETER.is_class_of(tensor)?)
        && !torch::IS_NEG.call(tensor)?.is_truthy()?;
    let view = is_plain.then(|| View::of(name, tensor).ok()).flatten();
    view.ok_or_else(|| PyTypeError::new_err(format!("{name} is no plain tensor")))
}

/// Serving engines keep an FP8 cache as bytes, which the usual advice to convert would spoil.
fn refuse_bytes(name: &str, tensor: &Tensor) -> PyResult<()> {
    if tensor.getattr("dtype")?.to_string() != "torch.uint8" {
        return Ok(());
    }
    Err(PyTypeError::new_err(format!(
        "{} is torch.uint8; if it holds FP8, pass its .view(torch.float8_e4m3fn)",
        public_name(name)
    )))
}

/// Whether the kernels can use a tensor of queries, keys, values or outputs as it is.
#[pyfunction]
pub fn has_aligned_rows(tensor: &Bound<PyAny>) -> PyResult<bool> {
    let view = View::of("an input", tensor)?;
    // The launch refuses a type of any other size by the argument's name.
    Ok(view.has_aligned_rows(if view.dtype == Some(DType::E4m3) {
        DType::E4m3
    } else {
        DType::F16
    }))
}
