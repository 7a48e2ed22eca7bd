//! Writing keys and values to numbered slots of a paged cache.

use std::ffi::c_void;

use flashcore_kernels::abi::{Append, Divisor, Pages, Problem, Slots};
use flashcore_kernels::variants::{self, Element};

use crate::error::require;
use crate::plan::append_launch;
use crate::validate::{Argument, Rows, sweep};
use crate::{DType, Device, RawTensor, Result, Tensor};

/// Copies new keys and values into a paged cache, as a serving engine does before each step's attention.
///
/// Slot `s` is row `s % page_size` of page `s / page_size`. A token whose slot is negative, or past
/// the cache's end, is skipped. If two tokens have the same slot, it holds parts of either.
#[derive(Debug)]
#[must_use = "nothing is written before it is run"]
pub struct CacheWrite<'a, T = Tensor> {
    k: &'a T,
    v: &'a T,
    k_cache: &'a T,
    v_cache: &'a T,
    slots: &'a T,
}

impl<'a, T> CacheWrite<'a, T> {
    /// Takes `k` and `v`, `[tokens, kv_heads, dim]`; their caches, `[pages, page_size, kv_heads, dim]`;
    /// and `slots`, `i32` or `i64`, `[tokens]`. Types, dims and alignment are as for
    /// [`Attention::new`](crate::Attention::new).
    pub fn new(k: &'a T, v: &'a T, k_cache: &'a T, v_cache: &'a T, slots: &'a T) -> Self {
        Self { k, v, k_cache, v_cache, slots }
    }

    fn tensors(&self) -> [(&'static str, &'a T); 5] {
        let Self { k, v, k_cache, v_cache, slots } = *self;
        [("k", k), ("v", v), ("k_cache", k_cache), ("v_cache", v_cache), ("slots", slots)]
    }
}

impl CacheWrite<'_, Tensor> {
    /// Queues the write on the device of the cache.
    pub fn run(&self) -> Result<()> {
        let device = self.k_cache.device();
        self.tensors()
            .into_iter()
            .try_for_each(|(name, tensor)| device.check_holds(name, tensor))?;
        // SAFETY: every tensor lies within an allocation of this device, and an allocation is freed
        // only after the work on this stream has finished.
        device
            .executor
            .on_default_stream(Box::new(|stream| unsafe { self.run_raw(device, stream) }))
    }
}

impl<T: AsRef<RawTensor>> CacheWrite<'_, T> {
    /// Queues the write on `stream`, as [`Plan::launch`](crate::Plan::launch) queues attention.
    ///
    /// # Safety
    /// As for [`Plan::launch`](crate::Plan::launch); the caches are its outputs.
    pub unsafe fn run_raw(&self, device: &Device, stream: *mut c_void) -> Result<()> {
        let (element, append) = self.validate()?;
        if append.keys.count == 0 || append.slots.count == 0 {
            return Ok(());
        }
        let kernel = device.machine.find(&device.kernels, variants::Kernel::Append, element)?;
        // SAFETY: the launch touches only the memory that the caller vouches for.
        unsafe { device.executor.run(&[append_launch(kernel, append)], stream) }
    }

    fn validate(&self) -> Result<(Element, Append)> {
        let [k, v, k_cache, v_cache, slots] =
            self.tensors().map(|(name, tensor)| Argument::new(name, tensor.as_ref()));
        let (element, dtype) = (k_cache.element()?, k_cache.tensor.dtype());
        let [pages, page_rows, heads, _] = k_cache.sizes(CACHE_SHAPE)?;
        let [tokens] = slots.sizes("[tokens]")?;
        let pair = |new: Argument, cache: Argument| -> Result<[Rows; 2]> {
            let [.., dim] = cache.sizes::<4>(CACHE_SHAPE)?;
            cache.shaped(CACHE_SHAPE, &[pages, page_rows, heads, dim].map(|size| size as usize))?;
            new.shaped("[tokens, kv_heads, dim]", &[tokens, heads, dim].map(|size| size as usize))?;
            Ok([new.rows(dtype, true)?, cache.writable()?.rows(dtype, false)?])
        };
        let ([k, k_cache], [v, v_cache]) = (pair(k, k_cache)?, pair(v, v_cache)?);

        let slot_type = slots.tensor.dtype();
        let are_wide = slot_type == DType::I64;
        require!(
            are_wide || slot_type == DType::I32,
            "slots",
            "is {slot_type}; convert it to i32 or i64"
        );
        let address = slots.typed(slot_type)?.with_contiguous_rows()?.tensor.address();
        let count = pages.saturating_mul(page_rows);
        require!(count < 1 << 31, Unsupported("k_cache"), "has 2^31 slots or more");

        let pages = Pages { rows: Divisor::new(page_rows.max(1)), ..Pages::default() };
        let append = Append {
            problem: Problem { k: k_cache.view, v: v_cache.view, pages, ..Problem::default() },
            k_new: k.view,
            v_new: v.view,
            slots: Slots { address, are_wide: are_wide.into(), count },
            keys: sweep("k", [1, tokens, heads, k.dim / Append::VECTOR])?,
            values: sweep("v", [1, tokens, heads, v.dim / Append::VECTOR])?,
            ..Append::default()
        };
        Ok((element, append))
    }
}

const CACHE_SHAPE: &str = "[pages, page_size, kv_heads, dim]";
