//! Reading the scales of e4m3 inputs.

use crate::abi::{Descales, View};
use crate::isa::global::Word;

impl Descales {
    /// Those of Q, K and V in one sequence and KV head.
    pub fn of(&self, sequence: u32, kv_head: u32) -> [f32; 3] {
        let read = |view: &View| match view.address {
            0 => 1.0,
            // SAFETY: the host checked that there is one for each sequence and KV head.
            _ => unsafe { f32::load(view.at(sequence, 0, kv_head)) },
        };
        [read(&self.q), read(&self.k), read(&self.v)]
    }
}
