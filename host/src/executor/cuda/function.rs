//! One kernel compiled for a GPU, and launching it.

use std::ffi::{CStr, CString, c_void};
use std::ptr::{null_mut, without_provenance_mut};
use std::sync::Arc;

use flashcore_kernels::variants::Element;

use super::context::Context;
use super::driver::{EncodedTensorMap, LaunchAttribute, LaunchConfig, call, code, sys};
use crate::kernels::Kernel;
use crate::plan::{Launch, MapElement, TensorMapLayout};
use crate::unstable::Usage;
use crate::{Error, Result};

/// A module and its only entry point. The context must be current for every method.
pub(super) struct Function {
    context: Arc<Context>,
    module: sys::CUmodule,
    handle: sys::CUfunction,
}

// SAFETY: the driver lets any number of threads use a module at once.
unsafe impl Send for Function {}
// SAFETY: as for `Send`.
unsafe impl Sync for Function {}

impl Function {
    pub fn load(context: &Arc<Context>, kernel: &Kernel, ptx: String) -> Result<Self> {
        let c_string = |text: String| CString::new(text).map_err(|error| kernel.load_error(error));
        let (name, ptx) = (c_string(kernel.name.clone())?, c_string(ptx)?);
        let _relaxed = RelaxedCapture::begin()?;
        let module = compile(kernel, &ptx)?;
        let mut function = Self { context: Arc::clone(context), module, handle: null_mut() };
        let limit = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        let shared_bytes = kernel.variant.resources().shared_bytes as i32;
        // SAFETY: the module is loaded, and the name is NUL-terminated.
        unsafe {
            call!(cuModuleGetFunction(&mut function.handle, module, name.as_ptr()))
                .map_err(|error| kernel.load_error(error))?;
            call!(cuFuncSetAttribute(function.handle, limit, shared_bytes))?;
        }
        Ok(function)
    }

    pub fn usage(&self) -> Result<Usage> {
        use sys::CUfunction_attribute as Attribute;
        let read = |attribute: Attribute| {
            let mut value = 0;
            // SAFETY: the function is loaded, and the pointer is valid for the write.
            unsafe { call!(cuFuncGetAttribute(&mut value, attribute, self.handle)) }?;
            Ok(value as u32)
        };
        Ok(Usage {
            registers: read(Attribute::CU_FUNC_ATTRIBUTE_NUM_REGS)?,
            local_bytes: read(Attribute::CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES)?,
        })
    }

    /// With `may_start_early`, the kernel must itself wait for the one ahead of it in the stream.
    ///
    /// # Safety
    /// As for [`Executor::run`](crate::executor::Executor::run).
    pub unsafe fn launch(
        &self,
        launch: &Launch,
        may_start_early: bool,
        stream: *mut c_void,
    ) -> Result<()> {
        let resources = launch.kernel.variant.resources();
        let config = LaunchConfig {
            grid: [launch.blocks, 1, 1],
            block: [resources.threads, 1, 1],
            shared_bytes: resources.shared_bytes,
            stream: stream.cast(),
            attributes: &LaunchAttribute::PROGRAMMATIC_STREAM_SERIALIZATION,
            attribute_count: may_start_early.into(),
        };
        let encoded = launch.parameters.encode(encode_tensor_map)?;
        let mut parameters = [encoded.bytes().as_ptr().cast_mut().cast()];
        // SAFETY: the kernel has one parameter, of this size, which the driver copies at once.
        unsafe {
            call!(cuLaunchKernelEx(&config, self.handle, parameters.as_mut_ptr(), null_mut()))
        }
    }
}

impl Drop for Function {
    fn drop(&mut self) {
        // SAFETY: the device is gone, so only the default stream can still hold its kernels.
        let _ = self.context.with(|| unsafe {
            call!(cuStreamSynchronize(null_mut()))?;
            call!(cuModuleUnload(self.module))
        });
    }
}

fn compile(kernel: &Kernel, ptx: &CStr) -> Result<sys::CUmodule> {
    use sys::CUjit_option::{CU_JIT_ERROR_LOG_BUFFER, CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES};
    let mut log = [0u8; 2048];
    let mut keys = [CU_JIT_ERROR_LOG_BUFFER, CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES];
    let mut values = [log.as_mut_ptr().cast(), without_provenance_mut(log.len() - 1)];
    let (mut module, image) = (null_mut(), ptx.as_ptr().cast());
    // SAFETY: the image is NUL-terminated, and the log has the size that the options say.
    let status = unsafe {
        call!(cuModuleLoadDataEx(&mut module, image, 2, keys.as_mut_ptr(), values.as_mut_ptr()))
    };
    let log = CStr::from_bytes_until_nul(&log).unwrap_or_default().to_string_lossy();
    let log = log.trim().replace('\n', "; ");
    match status {
        Ok(()) => Ok(module),
        Err(Error::Driver { code: code::UNSUPPORTED_PTX_VERSION, .. }) => {
            Err(Error::PtxTooNew { kernel: kernel.name.clone(), log })
        }
        Err(error) if log.is_empty() => Err(error),
        Err(error) => Err(kernel.load_error(format!("{error} ({log})"))),
    }
}

fn encode_tensor_map(layout: &TensorMapLayout) -> Result<[u8; 128]> {
    const NOT_INTERLEAVED: u32 = 0;
    const SWIZZLE_64_BYTES: u32 = 2;
    const SWIZZLE_128_BYTES: u32 = 3;
    const L2_PROMOTION_128_BYTES: u32 = 2;
    const FILL_WITH_ZEROS: u32 = 0;
    let (element, swizzle) = match layout.element {
        MapElement::Byte => (0, SWIZZLE_128_BYTES),
        MapElement::NarrowByte => (0, SWIZZLE_64_BYTES),
        MapElement::Half(Element::F16) => (6, SWIZZLE_128_BYTES),
        MapElement::Half(Element::Bf16) => (9, SWIZZLE_128_BYTES),
    };
    let element_strides = [1; TensorMapLayout::MAX_RANK];
    let mut map = EncodedTensorMap([0; 128]);
    // SAFETY: each array is as long as the rank requires, and no device memory is touched.
    unsafe {
        call!(cuTensorMapEncodeTiled(
            &mut map,
            element,
            layout.dims().len() as u32,
            layout.base,
            layout.dims().as_ptr(),
            layout.strides_bytes().as_ptr(),
            layout.box_dims().as_ptr(),
            element_strides.as_ptr(),
            NOT_INTERLEAVED,
            swizzle,
            L2_PROMOTION_128_BYTES,
            FILL_WITH_ZEROS,
        ))
    }?;
    Ok(map.0)
}

/// While this lives, loading a module cannot invalidate a graph capture that is under way.
struct RelaxedCapture(sys::CUstreamCaptureMode);

impl RelaxedCapture {
    fn begin() -> Result<Self> {
        let mut mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the pointer is valid for the exchange.
        unsafe { call!(cuThreadExchangeStreamCaptureMode(&mut mode)) }?;
        Ok(Self(mode))
    }
}

impl Drop for RelaxedCapture {
    fn drop(&mut self) {
        // SAFETY: the pointer is valid for the exchange.
        let _ = unsafe { call!(cuThreadExchangeStreamCaptureMode(&mut self.0)) };
    }
}

#[cfg(test)]
mod tests {
    use flashcore_kernels::occupancy::Sm;
    use flashcore_kernels::variants::Target;

    use super::*;
    use crate::catalog::{Catalog, CompiledKernel};
    use crate::executor::cuda::Gpu;

    /// The registers of a thread and the blocks on an SM, as the driver sees them.
    fn ask_driver(gpu: &Gpu, compiled: &CompiledKernel) -> Result<(u32, u32)> {
        let kernel = Kernel::new(compiled.clone());
        let function = Function::load(&gpu.context, &kernel, compiled.ptx().unwrap())?;
        let resources = compiled.variant.resources();
        let (threads, shared_bytes) = (resources.threads as i32, resources.shared_bytes as usize);
        let mut blocks = 0;
        // SAFETY: the function is loaded, and the pointer is valid for the write.
        unsafe {
            call!(cuOccupancyMaxActiveBlocksPerMultiprocessor(
                &mut blocks,
                function.handle,
                threads,
                shared_bytes
            ))?;
        }
        Ok((function.usage()?.registers, blocks as u32))
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn theoretical_occupancy_is_the_drivers() {
        let gpu = &Gpu::open(0).unwrap();
        let sm = gpu.description.machine.arch.sm();
        let is_hopper = sm.name == Sm::SM_90.name;
        let runs = |kernel: &&CompiledKernel| {
            let fits = sm.occupancy(kernel.variant.resources(), kernel.registers).blocks > 0;
            fits && (is_hopper || kernel.variant.target == Target::Sm80)
        };
        let (mut ours, mut drivers) = (Vec::new(), Vec::new());
        for kernel in Catalog::shipped().kernels().iter().filter(runs) {
            let (registers, blocks) = gpu.context.with(|| ask_driver(gpu, kernel)).unwrap();
            ours.push((&kernel.name, sm.occupancy(kernel.variant.resources(), registers).blocks));
            drivers.push((&kernel.name, blocks));
        }
        let differing: Vec<_> = ours.iter().zip(&drivers).filter(|(a, b)| a != b).collect();
        assert!(!ours.is_empty() && differing.is_empty(), "{differing:?}");
    }
}
