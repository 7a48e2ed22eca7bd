//! The forward kernels.

pub mod hopper;
