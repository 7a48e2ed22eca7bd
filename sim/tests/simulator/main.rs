//! Small kernels that show what each instruction does, and that each planted fault is reported.

mod arithmetic;
mod barriers;
mod clusters;
mod copies;
mod fp8;
mod harness;
mod interface;
mod memory;
mod products;
mod warps;
