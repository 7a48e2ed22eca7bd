//! Exact attention for NVIDIA GPUs, with every kernel written in Rust.
//!
//! Open a [`Device`], upload [`Tensor`]s, and describe the call with [`Attention`]:
//!
//! ```
//! use flashcore::{Arch, Attention, DType, Device, Tensor, f16};
//!
//! let device = Device::simulator(Arch::Sm90a); // Or `Device::gpu(0)?`.
//!
//! // One sequence of three tokens, with one head of dim 8. Token t has the value 2t.
//! let shape = [1, 3, 1, 8];
//! let values = [0.0, 2.0, 4.0].map(|value| [f16::from_f32(value); 8]);
//! let q = Tensor::zeros(&device, DType::F16, &shape)?;
//! let k = Tensor::zeros(&device, DType::F16, &shape)?;
//! let v = Tensor::from_slice(&device, values.as_flattened(), &shape)?;
//!
//! let output = Attention::new(&q, &k, &v).causal(true).forward()?;
//!
//! // All scores are equal, so each token gets the mean of the values up to its own.
//! let means = [0.0, 1.0, 2.0].map(|mean| [f16::from_f32(mean); 8]);
//! assert_eq!(output.out.to_vec::<f16>()?, means.as_flattened());
//! # Ok::<(), flashcore::Error>(())
//! ```
//!
//! The same builder takes varlen batches, paged KV caches, a [`BlockMask`] and [`e4m3`] tensors.
//! [`Attention::backward`] gives the gradients.
//!
//! For memory and streams that another library owns, build the same [`Attention`] from
//! [`RawTensor`]s and launch its [`Plan`].
//!
//! # Features
//! - `cuda` (default): [`Device::gpu`].
//! - `dynamic-driver`: opens the driver at run time, so that the program starts without one.
//! - `sim`: `Device::simulator`.
#![cfg_attr(not(all(feature = "cuda", feature = "sim")), allow(dead_code, unused_imports))]

mod arch;
mod attention;
mod backward;
mod block_mask;
mod cache_write;
mod catalog;
mod device;
mod dtype;
mod error;
mod executor;
mod forward;
mod kernels;
mod merge;
mod plan;
mod raw;
mod tensor;
mod tuning;
#[doc(hidden)]
pub mod unstable;
mod validate;

#[cfg(feature = "dynamic-driver")]
use flashcore_driver as _;
#[doc(no_inline)]
pub use half::{bf16, f16};

pub use arch::Arch;
pub use attention::{Alignment, Attention, RotaryLayout};
pub use backward::{BackwardPlan, Gradients};
pub use block_mask::BlockMask;
pub use cache_write::CacheWrite;
pub use device::Device;
pub use dtype::{DType, Element, e4m3};
pub use error::{Error, Result};
pub use forward::{Output, Plan};
pub use merge::Merge;
pub use raw::{RawTensor, Workspace};
pub use tensor::Tensor;

/// Has rustdoc compile the examples of the manual.
#[cfg(doctest)]
#[doc = include_str!("../../docs/rust.md")]
struct Manual;
