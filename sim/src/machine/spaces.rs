//! State spaces, their windows in the generic address space, and one lane's access to each.

use super::shared::{CHUNK_BYTES, Value};
use super::step::Step;
use crate::fault::{Checked, check_alignment, violation};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Space {
    Generic,
    Global,
    Shared,
    Local,
    Parameter,
}

impl Space {
    pub fn parse(modifier: &str) -> Option<Self> {
        Some(match modifier {
            "global" => Self::Global,
            "shared" | "shared::cta" | "shared::cluster" => Self::Shared,
            "local" => Self::Local,
            "param" | "param::entry" => Self::Parameter,
            _ => return None,
        })
    }

    /// The generic address of this space's address 0.
    pub fn window(self) -> u64 {
        match self {
            Self::Generic | Self::Global => 0,
            Self::Shared => 0x7100 << 32,
            Self::Local => 0x7200 << 32,
            Self::Parameter => 0x7300 << 32,
        }
    }

    /// The space that an address really lies in, and the address there.
    #[inline(always)]
    pub fn resolve(self, address: u64) -> (Self, u64) {
        let space = match self {
            Self::Generic => [Self::Shared, Self::Local, Self::Parameter]
                .into_iter()
                .find(|space| space.window() >> 32 == address >> 32)
                .unwrap_or(Self::Global),
            named => named,
        };
        (space, if space == Self::Global { address } else { address & u64::from(u32::MAX) })
    }

    /// For instructions that work on shared memory alone.
    #[inline(always)]
    pub fn shared_address(self, address: u64) -> Checked<u32> {
        match self.resolve(address) {
            (Self::Shared, address) => Ok(address as u32),
            _ => {
                violation!(OutOfBounds, "the generic address {address:#x} is not in shared memory")
            }
        }
    }
}

impl Step<'_, '_> {
    pub fn load(&mut self, space: Space, address: u64, bytes: u32, lane: usize) -> Checked<Value> {
        check_alignment("the address", address, bytes)?;
        match space.resolve(address) {
            (Space::Shared, address) => {
                self.block.shared.read(address as u32, bytes, &self.warp.access(self.line))
            }
            (Space::Local, address) => Ok(self
                .local_chunk(address, bytes, lane)?
                .slice(address as u32 % CHUNK_BYTES, bytes)),
            (Space::Parameter, address) => self.parameter(address as usize, bytes as usize),
            (_, address) => self.block.grid.memory.load(address, bytes).map(Value::defined),
        }
    }

    #[inline(always)]
    pub fn store(
        &mut self,
        space: Space,
        address: u64,
        bytes: u32,
        value: Value,
        lane: usize,
    ) -> Checked {
        check_alignment("the address", address, bytes)?;
        match space.resolve(address) {
            (Space::Shared, address) => {
                self.block.events += 1;
                self.block.shared.write(address as u32, bytes, value, &self.warp.access(self.line))
            }
            (Space::Local, address) => {
                self.local_chunk(address, bytes, lane)?.splice(
                    address as u32 % CHUNK_BYTES,
                    bytes,
                    value,
                );
                Ok(())
            }
            (Space::Parameter, _) => {
                violation!(InvalidOperand, "kernel parameters cannot be written")
            }
            _ if value.undefined != 0 => {
                self.undefined(&format!("the value stored at {address:#x}"))
            }
            (_, address) => {
                self.block.events += 1;
                self.block.grid.memory.store(address, bytes, value.bits)
            }
        }
    }

    fn local_chunk(&mut self, address: u64, bytes: u32, lane: usize) -> Checked<&mut Value> {
        let frame_bytes = self.block.grid.program.layout.local_bytes;
        if address + u64::from(bytes) > frame_bytes.into() {
            violation!(
                OutOfBounds,
                "{bytes} bytes at {address:#x} leave a stack frame of {frame_bytes}"
            );
        }
        Ok(&mut self.warp.local[address as usize / CHUNK_BYTES as usize][lane])
    }

    fn parameter(&self, address: usize, bytes: usize) -> Checked<Value> {
        let size = self.block.grid.program.layout.parameter_bytes as usize;
        let Some(source) = self.block.grid.launch.parameters[..size].get(address..address + bytes)
        else {
            violation!(OutOfBounds, "{bytes} bytes at {address:#x} leave parameters of {size}");
        };
        Ok(Value::defined(source.iter().rfold(0, |bits, &byte| bits << 8 | u128::from(byte))))
    }
}
