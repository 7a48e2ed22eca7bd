//! Runs PTX on the CPU, and reports what a GPU would get silently wrong.

mod counters;
mod fault;
mod launch;
mod memory;
mod tensor_map;

pub use counters::{Counters, InstructionClass};
pub use fault::{Fault, FaultKind, LaunchError, ParseError};
pub use launch::{Kernel, Launch};
pub use memory::{Memory, MemoryError};
pub use tensor_map::{Element, Swizzle, TensorMap, TensorMapError};
