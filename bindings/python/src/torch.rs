//! PyTorch's classes and functions, each looked up once.

use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

/// An attribute of the module `torch`, by its dotted path.
pub struct Attribute {
    path: &'static str,
    found: PyOnceLock<Py<PyAny>>,
}

impl Attribute {
    const fn new(path: &'static str) -> Self {
        Self { path, found: PyOnceLock::new() }
    }

    pub fn get<'py>(&self, py: Python<'py>) -> PyResult<&Bound<'py, PyAny>> {
        let look_up = || {
            let root = py.import("torch")?.into_any();
            self.path.split('.').try_fold(root, |parent, name| parent.getattr(name))
        };
        Ok(self.found.get_or_try_init(py, || look_up().map(Bound::unbind))?.bind(py))
    }

    /// Calls this with one argument. Under the stable ABI, `call1` would build a tuple for it.
    pub fn call<'py>(&self, argument: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        let (py, end) = (argument.py(), std::ptr::null_mut::<ffi::PyObject>());
        let function = self.get(py)?.as_ptr();
        // SAFETY: both objects are live, the list ends with null, and the result is ours or null.
        unsafe {
            let result = ffi::PyObject_CallFunctionObjArgs(function, argument.as_ptr(), end);
            Bound::from_owned_ptr_or_err(py, result)
        }
    }

    /// Whether this is the class of `object` itself, and not a base of it.
    pub fn is_class_of(&self, object: &Bound<PyAny>) -> PyResult<bool> {
        Ok(self.get(object.py())?.as_ptr() == object.get_type_ptr().cast())
    }
}

pub static TENSOR: Attribute = Attribute::new("Tensor");
pub static PARAMETER: Attribute = Attribute::new("nn.Parameter");
pub static IS_NEG: Attribute = Attribute::new("Tensor.is_neg");
pub static IS_GRAD_ENABLED: Attribute = Attribute::new("is_grad_enabled");
pub static IS_DETERMINISTIC: Attribute = Attribute::new("_C._get_deterministic_algorithms");
pub static INCREMENT_VERSION: Attribute = Attribute::new("_C._increment_version");

pub static EMPTY_LIKE: Attribute = Attribute::new("empty_like");
pub static EMPTY_STRIDED: Attribute = Attribute::new("empty_strided");

// What code from `torch.compile` uses. The public functions each cost as much as a launch.
pub static EMPTY_ON_CPU: Attribute = Attribute::new("_C._dynamo.guards._empty_strided_cpu");
pub static EMPTY_ON_GPU: Attribute = Attribute::new("_C._dynamo.guards._empty_strided_cuda");
pub static CURRENT_GPU: Attribute = Attribute::new("_C._cuda_getDevice");
pub static GPU_COUNT: Attribute = Attribute::new("_C._cuda_getDeviceCount");
pub static CURRENT_STREAM: Attribute = Attribute::new("_C._cuda_getCurrentRawStream");
