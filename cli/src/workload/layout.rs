//! The ways in which a workload's tensors can lie in device memory.

/// How Q, K, V and the output lie in their storage. Every gap holds NaN.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Layout {
    /// `[batch, seq, heads, dim]`.
    Contiguous,
    /// `[batch, heads, seq, dim]`.
    Transposed,
    /// `[seq, heads, batch, dim]`.
    BatchInnermost,
    /// Cut from `[batch, seq, 3, heads, dim]`.
    Fused,
    /// Cut from a tensor that is larger along every axis; masks and biases are too.
    Padded,
    /// K and V have stride 0 along this axis, and Q along the next.
    Broadcast(usize),
    /// K and V are cut from one `[entries, kv_heads, rows, dim + dim_v]`, as vLLM keeps them.
    SideBySide,
    /// Q, K, V and `dout` start one element into their storage.
    Misaligned,
    /// The batch stride of K and V is 2³⁰ elements.
    FarApart,
    /// Every stride of `dout` is 0, as in the gradient of a sum.
    Constant,
}

/// What a tensor is for, as far as its layout depends on that.
#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    Q,
    K,
    V,
    Dout,
    /// The output, a gradient, or appended rows.
    Other,
    /// A mask or a bias.
    Scores,
}

/// Where a tensor's elements are in its storage, counted in elements.
#[derive(Clone, Copy, PartialEq)]
pub struct Geometry {
    pub shape: [usize; 4],
    pub strides: [usize; 4],
    pub offset: usize,
}

impl Layout {
    pub fn broadcast_axis(self, role: Role) -> Option<usize> {
        match (self, role) {
            (Self::Broadcast(axis), Role::K | Role::V) => Some(axis),
            (Self::Broadcast(axis), Role::Q) => Some((axis + 1) % 3),
            _ => None,
        }
    }

    pub fn geometry(self, role: Role, shape: [usize; 4]) -> Geometry {
        let [batch, rows, heads, dim] = shape;
        let cut_from = |outer, offset| Geometry { shape, offset, ..Geometry::contiguous(outer) };
        let mut geometry = match (self, role) {
            (Self::Padded, Role::Scores) => cut_from([batch, rows + 1, heads + 2, dim + 3], 1),
            (_, Role::Scores) => Geometry::contiguous(shape),
            (Self::Transposed, _) => Geometry::ordered(shape, [0, 2, 1, 3]),
            (Self::BatchInnermost, _) => Geometry::ordered(shape, [1, 2, 0, 3]),
            (Self::Fused, _) => {
                cut_from([batch, rows, 3 * heads, dim], role as usize % 3 * heads * dim)
            }
            (Self::Padded, _) => cut_from([batch, rows + 3, heads + 1, dim + 48], 16),
            (Self::Misaligned, Role::Q | Role::K | Role::V | Role::Dout) => cut_from(shape, 1),
            (Self::Constant, Role::Dout) => Geometry { shape, strides: [0; 4], offset: 0 },
            _ => Geometry::contiguous(shape),
        };
        if let Some(axis) = self.broadcast_axis(role) {
            geometry.strides[axis] = 0;
        }
        if self == Self::FarApart && matches!(role, Role::K | Role::V) {
            geometry.strides[0] = 1 << 30;
        }
        geometry
    }
}

impl Geometry {
    pub fn contiguous(shape: [usize; 4]) -> Self {
        Self::ordered(shape, [0, 1, 2, 3])
    }

    /// Without gaps, with the axes in this order from the outermost on.
    pub fn ordered(shape: [usize; 4], order: [usize; 4]) -> Self {
        let (mut strides, mut stride) = ([0; 4], 1);
        for axis in order.into_iter().rev() {
            strides[axis] = stride;
            stride *= shape[axis];
        }
        Self { shape, strides, offset: 0 }
    }

    pub fn is_contiguous(&self) -> bool {
        self.strides == Self::contiguous(self.shape).strides
    }

    /// Where the row at `index` starts.
    pub fn row_start(&self, index: [usize; 3]) -> usize {
        self.offset + (0..3).map(|axis| index[axis] * self.strides[axis]).sum::<usize>()
    }

    /// The index of every row, in order.
    pub fn rows(&self) -> impl Iterator<Item = [usize; 3]> + use<> {
        let [a, b, c, _] = self.shape;
        (0..a).flat_map(move |a| (0..b).flat_map(move |b| (0..c).map(move |c| [a, b, c])))
    }

    /// Just past the last element.
    pub fn end(&self) -> usize {
        if self.shape.contains(&0) {
            return self.offset;
        }
        self.offset
            + (0..4).map(|axis| (self.shape[axis] - 1) * self.strides[axis]).sum::<usize>()
            + 1
    }
}
