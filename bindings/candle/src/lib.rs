//! FlashCore's attention for candle, with the functions of `candle-flash-attn` and a backward pass.
//!
//! Calls run on candle's own stream and memory, and do not wait for the GPU.
//!
//! ```no_run
//! use candle_core::{DType, Device, Tensor};
//!
//! let device = Device::new_cuda(0)?;
//! let q = Tensor::randn(0f32, 1.0, (2, 1024, 8, 64), &device)?.to_dtype(DType::BF16)?;
//! let out = flashcore_candle::flash_attn(&q, &q, &q, 0.125, true)?;
//! # candle_core::Result::Ok(())
//! ```
#![expect(clippy::too_many_arguments, reason = "the signatures are candle-flash-attn's")]

mod dense;
mod launch;
mod operation;
mod packed;

pub use dense::*;
pub use packed::*;
