//! Global memory: separate allocations, far apart, whose pages exist once written.

use std::sync::OnceLock;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use crate::fault::{Checked, violation};

/// High enough that an address cut to 32 bits points nowhere.
const FIRST_ADDRESS: u64 = 0x7f00_0000_0000;
/// Each allocation starts a slot of this size, so no wrong 32-bit offset reaches another.
const SLOT_BYTES: u64 = 1 << 39;
const MAX_ALLOCATION_BYTES: u64 = SLOT_BYTES / 2;
const PAGE_BYTES: u64 = 1 << 18;

/// A request that [`Memory`] cannot serve.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum MemoryError {
    /// The size is past the limit for one allocation.
    #[error("cannot allocate {0} bytes: the limit is {MAX_ALLOCATION_BYTES}")]
    TooLarge(u64),
    /// The range does not lie within one allocation.
    #[error("{bytes} bytes at {address:#x} do not lie within one allocation")]
    OutOfBounds {
        /// The start of the range.
        address: u64,
        /// Its length.
        bytes: u64,
    },
    /// The address is not the start of a live allocation.
    #[error("no allocation starts at {0:#x}")]
    NotAllocated(u64),
}

/// The global memory of a simulated device.
#[derive(Default)]
pub struct Memory {
    slots: Vec<Option<Allocation>>,
}

impl Memory {
    /// A device with nothing allocated.
    pub fn new() -> Self {
        Self::default()
    }

    /// Allocates zeroed memory and returns its address. Only pages that get written cost anything.
    pub fn allocate(&mut self, bytes: u64) -> Result<u64, MemoryError> {
        if bytes > MAX_ALLOCATION_BYTES {
            return Err(MemoryError::TooLarge(bytes));
        }
        let address = FIRST_ADDRESS + self.slots.len() as u64 * SLOT_BYTES;
        let pages = (0..bytes.div_ceil(PAGE_BYTES)).map(|_| OnceLock::new()).collect();
        self.slots.push(Some(Allocation { bytes, pages }));
        Ok(address)
    }

    /// Frees the allocation that starts at `address`. Its addresses are never used again.
    pub fn free(&mut self, address: u64) -> Result<(), MemoryError> {
        let freed = match split(address) {
            (slot, 0) => self.slots.get_mut(slot).and_then(Option::take),
            _ => None,
        };
        freed.map(drop).ok_or(MemoryError::NotAllocated(address))
    }

    /// Copies from the device.
    pub fn read(&self, address: u64, bytes: &mut [u8]) -> Result<(), MemoryError> {
        self.for_each_page(address, bytes.len() as u64, |allocation, offset, done, length| {
            let bytes = &mut bytes[done..done + length];
            match allocation.pages[(offset / PAGE_BYTES) as usize].get() {
                Some(page) => read_page(page, (offset % PAGE_BYTES) as usize, bytes),
                None => bytes.fill(0),
            }
        })
    }

    /// Copies to the device.
    pub fn write(&mut self, address: u64, bytes: &[u8]) -> Result<(), MemoryError> {
        self.for_each_page(address, bytes.len() as u64, |allocation, offset, done, length| {
            allocation.write(offset, &bytes[done..done + length]);
        })
    }

    /// Sets `bytes` bytes to `value`.
    pub fn fill(&mut self, address: u64, bytes: u64, value: u8) -> Result<(), MemoryError> {
        let pattern = vec![value; bytes.min(PAGE_BYTES) as usize];
        self.for_each_page(address, bytes, |allocation, offset, _, length| {
            if value != 0 || allocation.pages[(offset / PAGE_BYTES) as usize].get().is_some() {
                allocation.write(offset, &pattern[..length]);
            }
        })
    }

    /// The allocation that holds the whole range, and the range's offset in it.
    #[inline(always)]
    fn locate(&self, address: u64, bytes: u64) -> Result<(&Allocation, u64), MemoryError> {
        let (slot, offset) = split(address);
        match self.slots.get(slot) {
            Some(Some(found)) if offset.saturating_add(bytes) <= found.bytes => Ok((found, offset)),
            _ => Err(MemoryError::OutOfBounds { address, bytes }),
        }
    }

    /// Cuts a range at page ends: `visit(allocation, offset in it, bytes before, length)`.
    fn for_each_page(
        &self,
        address: u64,
        bytes: u64,
        mut visit: impl FnMut(&Allocation, u64, usize, usize),
    ) -> Result<(), MemoryError> {
        if bytes == 0 {
            return Ok(());
        }
        let (allocation, start) = self.locate(address, bytes)?;
        let mut done = 0;
        while done < bytes {
            let offset = start + done;
            let length = (PAGE_BYTES - offset % PAGE_BYTES).min(bytes - done);
            visit(allocation, offset, done as usize, length as usize);
            done += length;
        }
        Ok(())
    }
}

/// Accesses by running blocks. Each lies within one aligned run of 16 bytes.
impl Memory {
    #[inline(always)]
    pub(crate) fn load(&self, address: u64, bytes: u32) -> Checked<u128> {
        let (allocation, offset) = self.access(address, bytes)?;
        let Some(page) = allocation.pages[(offset / PAGE_BYTES) as usize].get() else {
            return Ok(0);
        };
        let start = (offset % PAGE_BYTES) as usize;
        let words = &page[start / 4..(start + bytes as usize).div_ceil(4)];
        let bits = words.iter().rfold(0, |bits, word| bits << 32 | u128::from(word.load(Relaxed)));
        Ok(bits >> (start % 4 * 8) & u128::MAX >> (128 - 8 * bytes))
    }

    pub(crate) fn store(&self, address: u64, bytes: u32, bits: u128) -> Checked {
        let (allocation, offset) = self.access(address, bytes)?;
        allocation.write(offset, &bits.to_le_bytes()[..bytes as usize]);
        Ok(())
    }

    /// Changes an aligned word atomically, and returns what it held.
    pub(crate) fn update(&self, address: u64, change: impl Fn(u32) -> u32) -> Checked<u32> {
        let (allocation, offset) = self.access(address, 4)?;
        Ok(allocation.page(offset)[(offset % PAGE_BYTES / 4) as usize]
            .update(SeqCst, SeqCst, change))
    }

    pub(crate) fn check_bounds(&self, address: u64, bytes: u32) -> Checked {
        self.access(address, bytes).map(drop)
    }

    #[inline(always)]
    fn access(&self, address: u64, bytes: u32) -> Checked<(&Allocation, u64)> {
        self.locate(address, bytes.into()).or_else(|_| self.out_of_bounds(address, bytes))
    }

    #[cold]
    fn out_of_bounds<T>(&self, address: u64, bytes: u32) -> Checked<T> {
        let (nearest, past_middle) = split(address.wrapping_add(SLOT_BYTES / 2));
        let offset = past_middle as i64 - (SLOT_BYTES / 2) as i64;
        let place = match self.slots.get(nearest) {
            Some(Some(found)) => format!(
                "at offset {offset} of allocation {nearest}, which has {} bytes",
                found.bytes
            ),
            Some(None) => format!("at offset {offset} of allocation {nearest}, which was freed"),
            None => "near no allocation".into(),
        };
        violation!(OutOfBounds, "{bytes} bytes at global address {address:#x} are {place}")
    }
}

/// The slot of an address, and the offset in it.
fn split(address: u64) -> (usize, u64) {
    let distance = address.wrapping_sub(FIRST_ADDRESS);
    ((distance / SLOT_BYTES) as usize, distance % SLOT_BYTES)
}

/// Words are atomic, so that a race between simulated blocks is no race in Rust.
struct Allocation {
    bytes: u64,
    pages: Vec<OnceLock<Box<[AtomicU32]>>>,
}

impl Allocation {
    fn page(&self, offset: u64) -> &[AtomicU32] {
        let index = offset / PAGE_BYTES;
        self.pages[index as usize].get_or_init(|| {
            let bytes = (self.bytes - index * PAGE_BYTES).min(PAGE_BYTES);
            (0..bytes.div_ceil(4)).map(|_| AtomicU32::new(0)).collect()
        })
    }

    /// Writes bytes that lie within one page.
    fn write(&self, offset: u64, bytes: &[u8]) {
        let (page, start) = (self.page(offset), (offset % PAGE_BYTES) as usize);
        if let (0, (words, [])) = (start % 4, bytes.as_chunks()) {
            for (word, value) in page[start / 4..].iter().zip(words) {
                word.store(u32::from_le_bytes(*value), Relaxed);
            }
            return;
        }
        for (at, &byte) in (start..).zip(bytes) {
            let shift = at % 4 * 8;
            page[at / 4].update(Relaxed, Relaxed, |word| {
                word & !(0xff << shift) | u32::from(byte) << shift
            });
        }
    }
}

fn read_page(page: &[AtomicU32], start: usize, bytes: &mut [u8]) {
    if let (0, (words, [])) = (start % 4, bytes.as_chunks_mut()) {
        for (word, value) in page[start / 4..].iter().zip(words) {
            *value = word.load(Relaxed).to_le_bytes();
        }
        return;
    }
    for (at, byte) in (start..).zip(bytes) {
        *byte = page[at / 4].load(Relaxed).to_le_bytes()[at % 4];
    }
}
