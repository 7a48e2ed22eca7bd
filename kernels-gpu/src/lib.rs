//! Attention kernels for NVIDIA GPUs.
#![no_std]
