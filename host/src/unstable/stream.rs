//! Streams, graphs and timing.

use std::any::Any;
use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::Arc;
use std::time::Duration;

use crate::executor::cuda::Gpu;
use crate::executor::cuda::context::Context;
use crate::executor::cuda::driver::{call, sys};
use crate::{Device, Error, Result};

/// A driver object, destroyed in its context.
struct Owned<T> {
    context: Arc<Context>,
    handle: *mut T,
    destroy: unsafe fn(*mut T) -> Result<()>,
}

impl<T> Owned<T> {
    fn new(
        context: &Arc<Context>,
        create: impl FnOnce(*mut *mut T) -> Result<()>,
        destroy: unsafe fn(*mut T) -> Result<()>,
    ) -> Result<Self> {
        let mut handle = null_mut();
        context.with(|| create(&mut handle))?;
        Ok(Self { context: Arc::clone(context), handle, destroy })
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: the handle is live, and is not used again.
        let _ = self.context.with(|| unsafe { (self.destroy)(self.handle) });
    }
}

/// Creates an [`Owned`] by one driver function, whose first argument receives the handle.
macro_rules! owned {
    ($context:expr, $create:ident($($argument:expr),*), $destroy:ident) => {
        Owned::new(
            $context,
            // SAFETY: the pointer is valid for the write, and the arguments are live handles.
            |handle| unsafe { call!($create(handle, $($argument),*)) },
            // SAFETY: `Owned` passes the handle that was created, once.
            |handle| unsafe { call!($destroy(handle)) },
        )
    };
}

/// A stream that is not ordered with the default one: [`synchronize`](Self::synchronize) before
/// downloading, overwriting or dropping a tensor that its work uses.
pub struct Stream(Owned<sys::CUstream_st>);

/// Captured work that can be replayed.
pub struct Graph(Owned<sys::CUgraphExec_st>);

impl Stream {
    /// A new stream on a GPU. The simulator has none.
    pub fn new(device: &Device) -> Result<Self> {
        const NON_BLOCKING: u32 = 1;
        let gpu = (&*device.executor as &dyn Any).downcast_ref::<Gpu>().ok_or_else(|| {
            Error::Unsupported {
                argument: "device",
                reason: "is simulated and has no streams".into(),
            }
        })?;
        owned!(&gpu.context, cuStreamCreate(NON_BLOCKING), cuStreamDestroy_v2).map(Self)
    }

    /// What [`Plan::launch`](crate::Plan::launch) takes.
    pub fn as_raw(&self) -> *mut c_void {
        self.0.handle.cast()
    }

    /// Waits for the work queued so far.
    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the stream is live.
        self.0.context.with(|| unsafe { call!(cuStreamSynchronize(self.0.handle)) })
    }

    /// Records what `enqueue` queues on this stream, without running it.
    pub fn capture(&self, enqueue: impl FnOnce() -> Result<()>) -> Result<Graph> {
        let Owned { context, handle: stream, .. } = &self.0;
        let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
        // SAFETY: the stream is live.
        context.with(|| unsafe { call!(cuStreamBeginCapture_v2(*stream, mode)) })?;
        let enqueued = enqueue();
        let graph = Owned::new(
            context,
            // SAFETY: the stream is live, and the pointer is valid for the write.
            |graph| unsafe { call!(cuStreamEndCapture(*stream, graph)) },
            // SAFETY: `Owned` passes the graph that was captured, once.
            |graph| unsafe { call!(cuGraphDestroy(graph)) },
        );
        let graph = enqueued.and(graph)?;
        owned!(context, cuGraphInstantiateWithFlags(graph.handle, 0), cuGraphExecDestroy).map(Graph)
    }

    /// Queues a graph's work.
    ///
    /// # Safety
    /// What the captured launches required still holds.
    pub unsafe fn replay(&self, graph: &Graph) -> Result<()> {
        // SAFETY: both handles are live, and the caller vouches for the work.
        self.0.context.with(|| unsafe { call!(cuGraphLaunch(graph.0.handle, self.0.handle)) })
    }

    /// Waits for what `enqueue` queues on this stream, and returns the time it took on the GPU.
    pub fn time(&self, enqueue: impl FnOnce() -> Result<()>) -> Result<Duration> {
        let Owned { context, handle: stream, .. } = &self.0;
        let event = || owned!(context, cuEventCreate(0), cuEventDestroy_v2);
        let (start, end) = (event()?, event()?);
        let mut milliseconds = 0.0;
        // SAFETY: the stream and both events are live, and the pointer is valid for the write.
        context.with(|| unsafe {
            call!(cuEventRecord(start.handle, *stream))?;
            enqueue()?;
            call!(cuEventRecord(end.handle, *stream))?;
            call!(cuEventSynchronize(end.handle))?;
            call!(cuEventElapsedTime(&mut milliseconds, start.handle, end.handle))
        })?;
        Ok(Duration::from_secs_f64(f64::from(milliseconds.max(0.0)) / 1e3))
    }
}
