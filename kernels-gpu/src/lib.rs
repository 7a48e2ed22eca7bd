//! FlashCore's kernels: all of its device code, and the plain data that the host shares.
//!
//! This crate is internal to `flashcore`, which pins its exact version; nothing here is stable.
//!
//! [`abi`] and [`variants`] build for any target. The rest builds for `nvptx64` alone, in layers
//! that import one way: `forward`, `backward` → `attention` → `tile` → `isa`.
//!
//! In device code, `unsafe` marks what could touch the wrong memory. Who must execute a function
//! together (a warp, a warpgroup, a block) is stated in its documentation, and checked by the
//! simulator.
#![no_std]
#![cfg_attr(target_arch = "nvptx64", feature(asm_experimental_arch))]
#![allow(
    clippy::needless_range_loop,
    reason = "arrays stay in registers only under constant indices"
)]

pub mod abi;
pub mod occupancy;
pub mod variants;

/// A hash of the launch parameters, shared memory and workspace conventions. A folder of kernels
/// records it, and runs only with a library that has the same.
#[cfg(not(target_arch = "nvptx64"))]
pub const LAYOUT: &str = env!("FLASHCORE_LAYOUT");

#[cfg(target_arch = "nvptx64")]
pub mod attention;
#[cfg(target_arch = "nvptx64")]
pub mod backward;
#[cfg(target_arch = "nvptx64")]
mod entry;
#[cfg(target_arch = "nvptx64")]
pub mod forward;
#[cfg(target_arch = "nvptx64")]
pub mod isa;
#[cfg(target_arch = "nvptx64")]
pub mod tile;
