//! What can go wrong, and what to do about it.

/// The result of a call into this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed. Its text is one line that names the cause.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// An argument is malformed, or does not agree with another. Nothing was launched.
    #[error("`{argument}` {reason}")]
    #[non_exhaustive]
    InvalidArgument {
        /// The name of the argument, or of the option's method.
        argument: &'static str,
        /// What is wrong with it.
        reason: String,
    },
    /// The request makes sense, but is past what the kernels can do. Nothing was launched.
    #[error("`{argument}` {reason}")]
    #[non_exhaustive]
    Unsupported {
        /// The name of the argument, or of the option's method.
        argument: &'static str,
        /// The limit that it passes.
        reason: String,
    },
    /// The kernel that was asked for by name cannot run this problem. Nothing was launched.
    #[error("kernel {kernel} cannot run this problem: {reason}")]
    #[non_exhaustive]
    UnsuitableKernel {
        /// The kernel's name.
        kernel: String,
        /// What it lacks.
        reason: &'static str,
    },
    /// The workspace is smaller than [`Plan::workspace_bytes`](crate::Plan::workspace_bytes).
    #[error("`workspace` has {given} bytes, and this call needs {needed}")]
    #[non_exhaustive]
    WorkspaceTooSmall {
        /// The bytes that the plan needs.
        needed: usize,
        /// The bytes that it was given.
        given: usize,
    },
    /// There is no NVIDIA driver.
    #[error("no NVIDIA driver (libcuda.so.1) was found; install one, or use the simulator")]
    NoDriver,
    /// The driver is too old for the shipped kernels.
    #[error("the NVIDIA driver is for CUDA {}.{}; install one for 12.3 or later", .version.0, .version.1)]
    #[non_exhaustive]
    OldDriver {
        /// The newest CUDA version, major and minor, that the driver supports.
        version: (u32, u32),
    },
    /// There is no GPU with this ordinal.
    #[error("there is no GPU {ordinal}: the driver sees {count}; check CUDA_VISIBLE_DEVICES")]
    #[non_exhaustive]
    NoDevice {
        /// The ordinal that was asked for.
        ordinal: u32,
        /// The number of GPUs.
        count: u32,
    },
    /// The GPU predates Ampere.
    #[error("{name} is sm_{}{}; use a GPU that is sm_80 or later", .capability.0, .capability.1)]
    #[non_exhaustive]
    OldGpu {
        /// The name of the GPU.
        name: String,
        /// Its compute capability, major and minor.
        capability: (u32, u32),
    },
    /// The driver is older than a kernel's PTX.
    #[error("the NVIDIA driver is too old for the PTX of {kernel}; update it ({log})")]
    #[non_exhaustive]
    PtxTooNew {
        /// The kernel's name.
        kernel: String,
        /// What the driver's compiler said.
        log: String,
    },
    /// A kernel, or a folder of kernels, cannot be read or compiled.
    #[error("cannot load {what}: {reason}")]
    #[non_exhaustive]
    KernelLoad {
        /// The kernel or the folder.
        what: String,
        /// What is wrong with it, with the compiler's log if there is one.
        reason: String,
    },
    /// An allocation failed.
    #[error("out of memory for {bytes} more bytes; free some, or use a smaller batch")]
    #[non_exhaustive]
    OutOfMemory {
        /// The size of the allocation.
        bytes: usize,
    },
    /// Any other failure of the driver, which may stem from earlier work on the same GPU.
    #[error("{call} failed with CUDA error {code}: {message}")]
    #[non_exhaustive]
    Driver {
        /// The driver's function.
        call: &'static str,
        /// Its `CUresult`.
        code: u32,
        /// What the code means.
        message: String,
    },
    /// The simulator refused a request, or caught a kernel breaking a rule of PTX.
    #[error("simulator: {0}")]
    Simulator(Box<dyn std::error::Error + Send + Sync>),
}

impl Error {
    /// Whether a kernel faulted on a GPU, after which CUDA fails every call of the process.
    pub fn is_sticky(&self) -> bool {
        matches!(self, Self::Driver { code: 214 | 700 | 702 | 710 | 714..=719, .. })
    }
}

/// Returns an error of the given kind that names `argument`, unless `condition` holds.
macro_rules! require {
    ($condition:expr, $kind:ident($argument:expr), $($reason:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::Error::$kind { argument: $argument, reason: format!($($reason)+) });
        }
    };
    ($condition:expr, $argument:expr, $($reason:tt)+) => {
        $crate::error::require!($condition, InvalidArgument($argument), $($reason)+)
    };
}
pub(crate) use require;
