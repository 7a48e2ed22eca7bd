//! The class that stands for a device in Python.

use std::path::PathBuf;
use std::sync::Arc;

use pyo3::prelude::*;
use pyo3::types::PyList;

use crate::errors::OrRaise;

/// A GPU or the simulator, with what the tests and benchmarks may force on it.
#[pyclass(frozen, module = "flashcore._native")]
#[derive(Clone)]
pub struct Device {
    pub inner: flashcore::Device,
    pub is_simulated: bool,
    pub forced_kernel: Option<String>,
    pub forced_backward_kernel: Option<String>,
    /// Each call adds the name of its kernel.
    log: Option<Arc<Py<PyList>>>,
}

#[pymethods]
impl Device {
    #[staticmethod]
    fn gpu(index: u32) -> PyResult<Self> {
        let inner = flashcore::Device::gpu(index).or_raise()?;
        Ok(Self::new(inner, false))
    }

    #[staticmethod]
    fn simulator(arch: &str) -> PyResult<Self> {
        let inner = flashcore::Device::simulator(arch.parse().or_raise()?);
        Ok(Self::new(inner, true))
    }

    fn with_arch(&self, arch: &str) -> PyResult<Self> {
        let inner = self.inner.with_arch(arch.parse().or_raise()?).or_raise()?;
        Ok(Self { inner, ..self.clone() })
    }

    fn with_kernels(&self, folder: PathBuf) -> PyResult<Self> {
        // SAFETY: whoever names a folder of kernels trusts it, as they do a module they import.
        let inner = unsafe { self.inner.with_kernels(folder) }.or_raise()?;
        Ok(Self { inner, ..self.clone() })
    }

    fn with_tuning(&self, py: Python, table: PathBuf) -> PyResult<Self> {
        let (inner, warnings) = flashcore::unstable::with_tuning(&self.inner, &table).or_raise()?;
        for warning in warnings {
            py.import("warnings")?.call_method1("warn", (warning,))?;
        }
        Ok(Self { inner, ..self.clone() })
    }

    fn forcing(&self, kernel: Option<String>, backward_kernel: Option<String>) -> Self {
        Self { forced_kernel: kernel, forced_backward_kernel: backward_kernel, ..self.clone() }
    }

    fn with_log(&self, names: Py<PyList>) -> Self {
        Self { log: Some(Arc::new(names)), ..self.clone() }
    }

    fn kernel_names(&self) -> Vec<&str> {
        self.inner.kernel_names().collect()
    }

    fn backward_kernel_names(&self) -> Vec<&str> {
        self.inner.backward_kernel_names().collect()
    }

    fn all_kernel_names(&self) -> Vec<&str> {
        flashcore::unstable::runnable_names(&self.inner).collect()
    }

    fn load(&self, name: &str) -> PyResult<()> {
        flashcore::unstable::load(&self.inner, name).or_raise()
    }
}

impl Device {
    fn new(inner: flashcore::Device, is_simulated: bool) -> Self {
        Self { inner, is_simulated, forced_kernel: None, forced_backward_kernel: None, log: None }
    }

    /// Notes that a call has launched `kernel`.
    pub fn record(&self, py: Python, kernel: Option<&str>) -> PyResult<()> {
        self.log.as_ref().zip(kernel).map_or(Ok(()), |(log, kernel)| log.bind(py).append(kernel))
    }
}
