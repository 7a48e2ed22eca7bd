//! Attention kernels for NVIDIA GPUs.
#![no_std]
#![cfg_attr(target_arch = "nvptx64", feature(adt_const_params, asm_experimental_arch))]

pub mod abi;
pub mod occupancy;
pub mod variants;
