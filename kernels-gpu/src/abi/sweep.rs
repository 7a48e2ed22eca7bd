//! The numbering of threads in the kernels that go over a tensor once.

use super::Divisor;

/// One number for each vector, a few consecutive elements, of a `[batch, rows, heads, dim]` tensor.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[cfg_attr(feature = "bytemuck", derive(bytemuck::NoUninit))]
#[repr(C)]
pub struct Sweep {
    /// The vectors of the whole tensor.
    pub count: u32,
    /// The rows of one batch entry.
    pub rows: Divisor,
    /// The heads of one row.
    pub heads: Divisor,
    /// The vectors of one head.
    pub vectors: Divisor,
}

impl Sweep {
    /// The batch entry, the row, the head and the vector within it that have this `number`.
    pub const fn locate(&self, number: u32) -> [u32; 4] {
        let (rest, vector) = self.vectors.div_rem(number);
        let (rest, head) = self.heads.div_rem(rest);
        let (entry, row) = self.rows.div_rem(rest);
        [entry, row, head, vector]
    }
}
