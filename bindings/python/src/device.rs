//! The class that Python launches through.

use std::path::PathBuf;
use std::sync::Arc;

use pyo3::prelude::*;
use pyo3::types::PyList;

use crate::errors::OrRaise;
use crate::forward::{self, Call};
use crate::{backward, merge, plain};

/// A GPU or the simulator, with what the tests and benchmarks may force on it.
#[pyclass(frozen, module = "flashcore._native")]
#[derive(Clone)]
pub struct Device {
    pub inner: flashcore::Device,
    pub is_simulated: bool,
    pub forced_kernel: Option<String>,
    /// Each call adds the name of its kernel.
    pub log: Option<Arc<Py<PyList>>>,
}

#[pymethods]
impl Device {
    #[staticmethod]
    fn gpu(index: u32) -> PyResult<Self> {
        let inner = flashcore::Device::gpu(index).or_raise()?;
        Ok(Self { inner, is_simulated: false, forced_kernel: None, log: None })
    }

    #[staticmethod]
    fn simulator(arch: &str) -> PyResult<Self> {
        let inner = flashcore::Device::simulator(arch.parse().or_raise()?);
        Ok(Self { inner, is_simulated: true, forced_kernel: None, log: None })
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

    fn with_tuning(&self, table: PathBuf) -> PyResult<Self> {
        Ok(Self { inner: self.inner.with_tuning(table).or_raise()?, ..self.clone() })
    }

    fn with_kernel(&self, name: Option<String>) -> Self {
        Self { forced_kernel: name, ..self.clone() }
    }

    fn with_log(&self, names: Py<PyList>) -> Self {
        Self { log: Some(Arc::new(names)), ..self.clone() }
    }

    fn kernel_names(&self) -> Vec<&str> {
        self.inner.kernel_names().collect()
    }

    #[expect(clippy::too_many_arguments, reason = "positional arguments are the cheapest to pass")]
    fn forward<'py>(
        &self,
        stream: usize,
        q: &Bound<'py, PyAny>,
        k: &Bound<'py, PyAny>,
        v: &Bound<'py, PyAny>,
        out: &Bound<'py, PyAny>,
        lse: Option<&Bound<'py, PyAny>>,
        options: &Bound<'py, PyAny>,
        append: Option<&Bound<'py, PyAny>>,
    ) -> PyResult<()> {
        forward::launch(self, stream, &Call { q, k, v, out, lse, options, append })
    }

    #[expect(clippy::too_many_arguments, reason = "positional arguments are the cheapest to pass")]
    fn plain_forward<'py>(
        &self,
        stream: usize,
        q: &Bound<'py, PyAny>,
        k: &Bound<'py, PyAny>,
        v: &Bound<'py, PyAny>,
        scale: &Bound<'py, PyAny>,
        causal: &Bound<'py, PyAny>,
        like_pytorch: bool,
        may_group_heads: &Bound<'py, PyAny>,
    ) -> PyResult<Option<Bound<'py, PyAny>>> {
        let (causal, may_group_heads) = (causal.is_truthy()?, may_group_heads.is_truthy()?);
        let call = plain::Call { inputs: [q, k, v], scale, causal, like_pytorch, may_group_heads };
        plain::launch(self, stream, &call)
    }

    fn backward<'py>(
        &self,
        stream: usize,
        inputs: [Bound<'py, PyAny>; 3],
        outputs: [Bound<'py, PyAny>; 3],
        gradients: [Bound<'py, PyAny>; 3],
        dsinks: Option<Bound<'py, PyAny>>,
        options: Bound<'py, PyAny>,
    ) -> PyResult<()> {
        backward::launch(
            self,
            stream,
            &backward::Call { inputs, outputs, gradients, dsinks, options },
        )
    }

    fn merge<'py>(
        &self,
        stream: usize,
        outs: Vec<Bound<'py, PyAny>>,
        lses: Vec<Bound<'py, PyAny>>,
        out: &Bound<'py, PyAny>,
        lse: &Bound<'py, PyAny>,
    ) -> PyResult<()> {
        merge::launch(self, stream, &outs, &lses, out, lse)
    }
}
