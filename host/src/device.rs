//! Where tensors live and kernels run.

use std::borrow::Cow;
use std::ffi::c_void;
use std::fmt;
use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};

use crate::catalog::Catalog;
use crate::error::require;
use crate::executor::{Buffer, Executor};
use crate::kernels::{Kernel, Kernels};
use crate::plan::Machine;
use crate::tuning::TuningTable;
use crate::{Arch, Error, Result, Workspace};

/// A GPU, or a simulation of one, with the kernels that it can run.
///
/// Clones are cheap, and share memory and loaded kernels. Keep one for as long as you need the
/// GPU: each kernel is compiled on first use, and unloaded with the last clone. Work on
/// [`Tensor`](crate::Tensor)s is queued in order on the default stream of the GPU's primary context,
/// whichever context is current.
#[derive(Clone)]
pub struct Device {
    pub(crate) executor: Arc<dyn Executor>,
    pub(crate) machine: Machine,
    pub(crate) kernels: Arc<Kernels>,
    workspace: Arc<Mutex<Option<Buffer>>>,
}

impl Device {
    /// The GPU with this CUDA ordinal, in its primary context, which PyTorch and candle use too.
    #[cfg(feature = "cuda")]
    pub fn gpu(ordinal: u32) -> Result<Self> {
        crate::executor::cuda::Gpu::open(ordinal).map(Self::new)
    }

    /// A simulated GPU, which runs the same PTX on the CPU: slowly, and checking every access.
    #[cfg(feature = "sim")]
    pub fn simulator(arch: Arch) -> Self {
        Self::new(crate::executor::sim::Simulator::new(arch))
    }

    fn new(executor: impl Executor) -> Self {
        Self {
            machine: executor.description().machine,
            executor: Arc::new(executor),
            kernels: Arc::new(
                Kernels::default().with(Catalog::shipped()).with_tuning(TuningTable::shipped()),
            ),
            workspace: Arc::default(),
        }
    }

    /// The same device and memory, limited to the kernels that `arch` could run.
    pub fn with_arch(&self, arch: Arch) -> Result<Self> {
        let own = self.executor.description().machine.arch;
        require!(
            arch.shared_bytes_limit() <= own.shared_bytes_limit(),
            Unsupported("arch"),
            "is {arch}, whose kernels {} ({own}) cannot run",
            self.name()
        );
        Ok(Self { machine: Machine { arch, ..self.machine }, ..self.clone() })
    }

    /// The same device and memory, with the kernels of a folder that `cargo xtask build-ptx` wrote.
    ///
    /// They replace shipped kernels of the same name. The others run only when asked for by
    /// [name](crate::Attention::kernel), or by a [tuning table](Self::with_tuning).
    ///
    /// A folder that was built for other launch parameters is refused, with the command that
    /// rebuilds it.
    ///
    /// # Safety
    /// The folder's PTX is trusted, as a shared library would be, to be what its manifest says.
    pub unsafe fn with_kernels(&self, folder: impl AsRef<Path>) -> Result<Self> {
        let folder = folder.as_ref();
        let catalog = Catalog::from_folder(folder).map_err(|error| Error::KernelLoad {
            what: format!("the kernels in {}", folder.display()),
            reason: error.to_string(),
        })?;
        Ok(Self { kernels: Arc::new(self.kernels.with(&catalog)), ..self.clone() })
    }

    /// The same device and memory, with a tuning table that `flashcore tune --table` wrote.
    ///
    /// For shapes at or near those in the table, calls then use the kernels that it names. Its
    /// entries go ahead of the library's own. An entry that is faulty, or that names no kernel
    /// [loaded](Self::with_kernels) so far, gets a warning on standard error and stops nothing.
    pub fn with_tuning(&self, table: impl AsRef<Path>) -> Result<Self> {
        let (device, warnings) = self.with_tuning_and_warnings(table.as_ref())?;
        warnings.iter().for_each(|warning| eprintln!("warning: {warning}"));
        Ok(device)
    }

    pub(crate) fn with_tuning_and_warnings(&self, path: &Path) -> Result<(Self, Vec<String>)> {
        let table = TuningTable::read(path)?;
        let warnings = table.warnings(self.kernels.iter().map(|kernel| kernel.variant));
        let located = warnings.iter().map(|warning| format!("{}: {warning}", path.display()));
        let kernels = Arc::new(self.kernels.with_tuning(table));
        Ok((Self { kernels, ..self.clone() }, located.collect()))
    }

    /// The device to [plan](crate::Attention::plan) with, for a launch on `stream`.
    ///
    /// That is this one, unless the stream belongs to a green context: then it has only that
    /// context's SMs. A plan for the whole GPU is right there too, but its persistent grid and its
    /// splits are sized for SMs that it does not get.
    ///
    /// # Safety
    /// `stream` is as for [`Plan::launch`](crate::Plan::launch).
    pub unsafe fn for_stream(&self, stream: *mut c_void) -> Result<Cow<'_, Self>> {
        // SAFETY: passed on from the caller.
        Ok(match unsafe { self.executor.sm_limit(stream) }? {
            Some(sm_count) if sm_count < self.machine.sm_count => {
                Cow::Owned(Self { machine: Machine { sm_count, ..self.machine }, ..self.clone() })
            }
            _ => Cow::Borrowed(self),
        })
    }

    /// The name of the GPU, or `"simulator"`.
    pub fn name(&self) -> &str {
        &self.executor.description().name
    }

    /// The architecture that kernels are chosen for.
    pub fn arch(&self) -> Arch {
        self.machine.arch
    }

    /// The number of streaming multiprocessors.
    pub fn sm_count(&self) -> u32 {
        self.machine.sm_count
    }

    /// The newest CUDA version, major and minor, that the driver supports. The simulator has none.
    pub fn driver_version(&self) -> Option<(u32, u32)> {
        self.executor.description().driver_version
    }

    /// The attention kernels that can be asked for by [name](crate::Attention::kernel).
    pub fn kernel_names(&self) -> impl Iterator<Item = &str> {
        self.names_of(Kernel::is_forward)
    }

    /// The backward kernels that can be asked for by [name](crate::Attention::backward_kernel).
    pub fn backward_kernel_names(&self) -> impl Iterator<Item = &str> {
        self.names_of(Kernel::is_backward)
    }

    pub(crate) fn names_of(&self, suits: fn(&Kernel) -> bool) -> impl Iterator<Item = &str> {
        let suitable = self.kernels.iter().filter(move |kernel| suits(kernel));
        suitable.filter(|kernel| self.arch().runs(&kernel.variant)).map(|kernel| &*kernel.name)
    }

    /// Waits for all work on the default stream, and reports a failure of any of it.
    pub fn synchronize(&self) -> Result<()> {
        self.executor.synchronize()
    }

    /// Lends the device's own workspace to `enqueue`, which must use the default stream: that
    /// keeps one call's use of it from overlapping the next.
    pub(crate) fn lend_workspace(
        &self,
        bytes: usize,
        enqueue: impl FnOnce(Workspace, *mut c_void) -> Result<()>,
    ) -> Result<()> {
        let mut kept = self.workspace.lock().unwrap_or_else(PoisonError::into_inner);
        let large_enough = kept.take().filter(|buffer| buffer.bytes() >= bytes);
        let buffer = large_enough.map_or_else(|| Buffer::new(&self.executor, bytes), Ok)?;
        let workspace = Workspace::new(kept.insert(buffer).address(), bytes);
        self.executor.on_default_stream(Box::new(|stream| enqueue(workspace, stream)))
    }

    /// Refuses a tensor whose address means nothing here.
    pub(crate) fn check_holds(&self, name: &'static str, tensor: &crate::Tensor) -> Result<()> {
        require!(
            tensor.device().executor.address_space() == self.executor.address_space(),
            name,
            "is on another device than the first tensor; upload both to the same one"
        );
        Ok(())
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({}, {} SMs)", self.name(), self.arch(), self.sm_count())
    }
}
