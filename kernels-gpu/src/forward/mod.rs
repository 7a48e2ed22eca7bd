//! The forward kernels, and the small ones that run before and after them.

pub mod ampere;
pub mod append;
pub mod balance;
pub mod block_mask;
pub mod clear;
pub mod combine;
pub mod hopper;
pub mod lean;
pub mod merge;
pub mod quantize;
pub mod tiled;
pub mod wide;
