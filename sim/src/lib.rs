//! Runs PTX on the CPU, and reports what a GPU would get silently wrong.
//!
//! ```
//! use flashcore_sim::{Kernel, Launch, Memory};
//!
//! let ptx = ".visible .entry answer(.param .u64 out) {
//!     .reg .b64 %address;
//!     ld.param.u64 %address, [out];
//!     st.global.u8 [%address], 42;
//! }";
//! let kernel = Kernel::parse(ptx, "answer")?;
//! let mut memory = Memory::new();
//! let out = memory.allocate(1)?;
//! kernel.launch(&mut memory, &Launch::new([1; 3], [1; 3], 0, &out.to_le_bytes()))?;
//!
//! let mut result = [0];
//! memory.read(out, &mut result)?;
//! assert_eq!(result, [42]);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! Inside, `parse` cuts the text into statements and `decode` turns each into a closure, with the
//! help of `instructions`, which says what every opcode means. `machine` is the state that those
//! closures work on, and `grid` deals clusters of blocks to the cores.

mod counters;
mod decode;
mod fault;
mod float16;
mod float8;
mod grid;
mod instructions;
mod lanes;
mod launch;
mod machine;
mod memory;
mod parse;
mod tensor_map;

pub use counters::{Counters, InstructionClass};
pub use fault::{Fault, FaultKind, LaunchError, ParseError};
pub use launch::{Kernel, Launch};
pub use memory::{Memory, MemoryError};
pub use tensor_map::{Element, Swizzle, TensorMap, TensorMapError};
