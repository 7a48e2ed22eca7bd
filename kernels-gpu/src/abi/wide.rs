//! The parameters of the `wide` forward kernel, and the lists of keys that only it takes.

use super::{Forward, Pages, Sequences, TensorMap, Window};

/// The parameters of the `wide` forward kernel. The maps are as in [`HopperForward`](super::HopperForward).
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[cfg_attr(feature = "bytemuck", derive(bytemuck::NoUninit))]
#[repr(C)]
pub struct HopperWide {
    /// Q.
    pub q_map: TensorMap,
    /// K.
    pub k_map: TensorMap,
    /// V.
    pub v_map: TensorMap,
    /// The columns of the queries that meet the two halves of a key: `qv`, or the first ones of Q.
    pub qv_map: TensorMap,
    /// All else.
    pub wide: WideForward,
}

/// What the `wide` forward kernel takes besides its maps.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[cfg_attr(feature = "bytemuck", derive(bytemuck::NoUninit))]
#[repr(C)]
pub struct WideForward {
    /// What every forward kernel takes. With [`KeyLists`], its keys are the places of a list: every
    /// query sees them all, and they are [gathered](Pages::are_gathered).
    pub forward: Forward,
    /// The keys themselves.
    pub cache: Cache,
    /// Where the columns of Q and K start that are in neither half. It may be past their end.
    pub first_extra_column: u32,
    /// Fills the struct to a multiple of 16 bytes.
    pub unused: [u32; 3],
}

/// What a [`Problem`](super::Problem) says of the keys that a list can name.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[cfg_attr(feature = "bytemuck", derive(bytemuck::NoUninit))]
#[repr(C)]
pub struct Cache {
    /// Where each sequence's are.
    pub keys: Sequences,
    /// How they are spread over pages.
    pub pages: Pages,
    /// Which of them a query can see.
    pub window: Window,
    /// Fills the struct to a multiple of 16 bytes.
    pub unused: [u32; 3],
}

/// For each query, the `i32` numbers of the keys that it sees, counted within its sequence.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[cfg_attr(feature = "bytemuck", derive(bytemuck::NoUninit))]
#[repr(C)]
pub struct KeyLists {
    /// The first query's list, or 0 for no lists. Even an empty one has a number that can be read.
    pub address: u64,
    /// From one batch entry of Q to the next.
    pub batch_stride: u64,
    /// From one query to the next.
    pub row_stride: u64,
    /// The length of each list; at most [`MAX_COUNT`](Self::MAX_COUNT).
    pub count: u32,
    /// Fills the struct to a multiple of 8 bytes.
    pub unused: u32,
}

impl KeyLists {
    /// The longest list.
    pub const MAX_COUNT: u32 = 4096;

    /// The address of the list for a `row` of Q.
    pub const fn at(&self, entry: u32, row: u32) -> u64 {
        self.address + entry as u64 * self.batch_stride + row as u64 * self.row_stride
    }
}
