//! Writing keys and values to numbered slots of a paged cache.

use std::ffi::c_void;

use flashcore_kernels::abi::{Append, Descales, Divisor, Pages, Problem, Slots};
use flashcore_kernels::variants::{self, Element};

use crate::error::require;
use crate::plan::append_launch;
use crate::validate::{
    Argument, Rows, check_shared_columns, descale_view, dtype_of, narrow_tensors, sweep,
};
use crate::{DType, Device, RawTensor, Result, Tensor};

/// Copies new keys and values into a paged cache, as a serving engine does before each step's attention.
///
/// Slot `s` is row `s % page_size` of page `s / page_size`. A token whose slot is negative, or past
/// the cache's end, is skipped. If two tokens have the same slot, it holds parts of either.
///
/// The cache may be `e4m3`. Then 16-bit rows are divided by their [scales](Self::descales) and
/// rounded, and saturate at ±448. Rows of `e4m3` go as they are.
#[derive(Debug)]
#[must_use = "nothing is written before it is run"]
pub struct CacheWrite<'a, T = Tensor> {
    k: &'a T,
    v: &'a T,
    k_cache: &'a T,
    v_cache: &'a T,
    slots: &'a T,
    k_descale: Option<&'a T>,
    v_descale: Option<&'a T>,
}

impl<'a, T> CacheWrite<'a, T> {
    /// Takes `k` and `v`, `[tokens, kv_heads, dim]`; their caches, `[pages, page_size, kv_heads, dim]`;
    /// and `slots`, `i32` or `i64`, `[tokens]`. Types, dims and alignment are as for
    /// [`Attention::new`](crate::Attention::new).
    pub fn new(k: &'a T, v: &'a T, k_cache: &'a T, v_cache: &'a T, slots: &'a T) -> Self {
        Self { k, v, k_cache, v_cache, slots, k_descale: None, v_descale: None }
    }

    /// What 16-bit keys and values are divided by, for an `e4m3` cache: `f32`, broadcast to
    /// `[kv_heads]`. By default, 1. Give attention [the same](crate::Attention::k_descale).
    pub fn descales(
        self,
        k_descale: impl Into<Option<&'a T>>,
        v_descale: impl Into<Option<&'a T>>,
    ) -> Self {
        Self { k_descale: k_descale.into(), v_descale: v_descale.into(), ..self }
    }

    fn optional(&self) -> [(&'static str, Option<&'a T>); 2] {
        [("k_descale", self.k_descale), ("v_descale", self.v_descale)]
    }

    fn tensors(&self) -> [(&'static str, &'a T); 5] {
        let Self { k, v, k_cache, v_cache, slots, k_descale: _, v_descale: _ } = *self;
        [("k", k), ("v", v), ("k_cache", k_cache), ("v_cache", v_cache), ("slots", slots)]
    }
}

impl CacheWrite<'_, Tensor> {
    /// Queues the write on the device of the cache.
    pub fn run(&self) -> Result<()> {
        let device = self.k_cache.device();
        let given = self.optional().into_iter().filter_map(|(name, tensor)| Some((name, tensor?)));
        self.tensors()
            .into_iter()
            .chain(given)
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
        check_shared_columns(&append, "v")?;
        let kernel = device.machine.find(&device.kernels, variants::Kernel::Append, element)?;
        // SAFETY: the launch touches only the memory that the caller vouches for.
        unsafe { device.executor.run(&[append_launch(kernel, append)], stream) }
    }

    fn validate(&self) -> Result<(Element, Append)> {
        let [k, v, k_cache, v_cache, slots] =
            self.tensors().map(|(name, tensor)| Argument::new(name, tensor.as_ref()));
        let dtype = k_cache.tensor.dtype();
        let fp8 = narrow_tensors(dtype, k.tensor.dtype());
        let (element, new_type) = if fp8.new_rows == 0 {
            let element = if fp8.cache == 0 { k_cache } else { k }.element()?;
            (element, dtype_of(element))
        } else {
            (Element::F16, DType::E4m3)
        };
        let [pages, page_rows, heads, _] = k_cache.sizes(CACHE_SHAPE)?;
        let [tokens] = slots.sizes("[tokens]")?;
        let pair = |new: Argument, cache: Argument| -> Result<[Rows; 2]> {
            let [.., dim] = cache.sizes::<4>(CACHE_SHAPE)?;
            cache.shaped(CACHE_SHAPE, &[pages, page_rows, heads, dim].map(|size| size as usize))?;
            new.shaped("[tokens, kv_heads, dim]", &[tokens, heads, dim].map(|size| size as usize))?;
            Ok([new.rows(new_type, true)?, cache.writable()?.rows(dtype, false)?])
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

        let [k_descale, v_descale] = self.optional().map(|(name, descale)| {
            let is_idle = descale.is_some() && fp8.new_rows != 0;
            require!(!is_idle, name, "is for 16-bit rows; e4m3 ones are written as they are");
            descale_view(name, descale.map(T::as_ref), dtype, ("[kv_heads]", &[heads]))
        });
        let descales = Descales { k: k_descale?, v: v_descale?, ..Descales::default() };

        let pages = Pages { rows: Divisor::new(page_rows.max(1)), ..Pages::default() };
        let append = Append {
            problem: Problem {
                k: k_cache.view,
                v: v_cache.view,
                pages,
                dim_qk: k.dim,
                dim_v: v.dim,
                descales,
                ..Problem::default()
            },
            k_new: k.view,
            v_new: v.view,
            slots: Slots { address, are_wide: are_wide.into(), count },
            keys: sweep("k", [1, tokens, heads, k.dim / Append::VECTOR])?,
            values: sweep("v", [1, tokens, heads, v.dim / Append::VECTOR])?,
            fp8,
            ..Append::default()
        };
        Ok((element, append))
    }
}

const CACHE_SHAPE: &str = "[pages, page_size, kv_heads, dim]";
