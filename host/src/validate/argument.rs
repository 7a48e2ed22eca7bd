//! Checks on one tensor.

use flashcore_kernels::abi::{MAX_ROWS, ScoreView, View};
use flashcore_kernels::variants::Element;

use crate::error::require;
use crate::raw::MAX_RANK;
use crate::{DType, RawTensor, Result};

/// The bytes that kernels move at once, which rows of Q, K, V and the output are aligned to.
pub(crate) const ALIGNMENT: u64 = 16;
/// The widest key of any kernel: that of latent attention.
const MAX_DIM: usize = 576;
/// A tensor map's limit.
const STRIDE_BYTES_LIMIT: u64 = 1 << 40;

/// A tensor, and the name that errors call it by.
#[derive(Clone, Copy)]
pub(crate) struct Argument<'a> {
    pub name: &'static str,
    pub tensor: &'a RawTensor,
}

/// A valid tensor of queries, keys, values or outputs. A packed one has a single entry.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Rows {
    pub view: View,
    pub entries: u32,
    pub rows: u32,
    pub heads: u32,
    pub dim: u32,
}

pub(crate) fn dtype_of(element: Element) -> DType {
    match element {
        Element::F16 => DType::F16,
        Element::Bf16 => DType::Bf16,
    }
}

impl<'a> Argument<'a> {
    pub fn new(name: &'static str, tensor: &'a RawTensor) -> Self {
        Self { name, tensor }
    }

    /// The address of a contiguous one-dimensional tensor, or 0 if none is given.
    pub fn vector(
        name: &'static str,
        tensor: Option<&RawTensor>,
        dtype: DType,
        meaning: &str,
        length: u32,
    ) -> Result<u64> {
        let Some(tensor) = tensor else { return Ok(0) };
        let vector = Argument::new(name, tensor).typed(dtype)?;
        vector.shaped(meaning, &[length as usize])?.with_contiguous_rows()?;
        Ok(tensor.address())
    }

    pub fn element(self) -> Result<Element> {
        let dtype = self.tensor.dtype();
        require!(
            matches!(dtype, DType::F16 | DType::Bf16),
            Unsupported(self.name),
            "is {dtype}; convert it to f16 or bf16"
        );
        Ok(if dtype == DType::F16 { Element::F16 } else { Element::Bf16 })
    }

    /// Checks the type, and that the address suits it.
    pub fn typed(self, dtype: DType) -> Result<Self> {
        let (given, address) = (self.tensor.dtype(), self.tensor.address());
        require!(given == dtype, self.name, "is {given}; convert it to {dtype}");
        require!(
            self.tensor.is_empty()
                || (address != 0 && address.is_multiple_of(dtype.bytes() as u64)),
            self.name,
            "is at {address:#x}, where no {dtype} can be"
        );
        Ok(self)
    }

    pub fn shaped(self, meaning: &str, shape: &[usize]) -> Result<Self> {
        let given = self.tensor.shape();
        require!(
            given == shape,
            self.name,
            "has shape {given:?}; it must be {meaning} = {shape:?}"
        );
        Ok(self)
    }

    /// The sizes of a tensor that must have `RANK` dimensions.
    pub fn sizes<const RANK: usize>(self, meaning: &str) -> Result<[u32; RANK]> {
        let shape = self.tensor.shape();
        require!(shape.len() == RANK, self.name, "has shape {shape:?}; it must be {meaning}");
        require!(
            shape.iter().all(|&size| size <= MAX_ROWS as usize),
            Unsupported(self.name),
            "has shape {shape:?}; no dimension may exceed {MAX_ROWS}"
        );
        Ok(std::array::from_fn(|axis| shape[axis] as u32))
    }

    /// Strides in bytes, with outer dimensions added. One that nothing steps along is 0.
    pub fn strides_bytes(self) -> [u64; MAX_RANK] {
        let mut strides = [0; MAX_RANK];
        for (bytes, (_, stride)) in strides.iter_mut().rev().zip(self.tensor.axes().rev()) {
            *bytes = (stride * self.tensor.dtype().bytes()) as u64;
        }
        strides
    }

    /// The shape, with outer dimensions of 1 added.
    pub fn padded_shape(self) -> [usize; MAX_RANK] {
        padded(self.tensor.shape())
    }

    /// The tensor as `[batch, heads, queries, keys]`.
    pub fn by_scores(self) -> ScoreView {
        let [batch_stride, head_stride, row_stride, key_stride] = self.strides_bytes();
        let address = self.tensor.address();
        ScoreView { rows: View { address, batch_stride, row_stride, head_stride }, key_stride }
    }

    pub fn with_contiguous_rows(self) -> Result<Self> {
        let (size, stride) = self.tensor.axes().next_back().unwrap_or((1, 0));
        require!(
            stride == 1 || size == 1 || self.tensor.is_empty(),
            Unsupported(self.name),
            "has a stride of {stride} in its last dimension; pass a contiguous copy"
        );
        Ok(self)
    }

    /// Checks that rows can be moved [`ALIGNMENT`] bytes at a time.
    pub fn with_aligned_rows(self) -> Result<Self> {
        let [outer @ .., _] = self.with_contiguous_rows()?.strides_bytes();
        require!(
            self.tensor.is_empty() || self.tensor.address().is_multiple_of(ALIGNMENT),
            Unsupported(self.name),
            "is not aligned to {ALIGNMENT} bytes; pass a contiguous copy"
        );
        require!(
            outer
                .iter()
                .all(|&bytes| bytes.is_multiple_of(ALIGNMENT) && bytes < STRIDE_BYTES_LIMIT),
            Unsupported(self.name),
            "has strides {:?}, not all aligned to {ALIGNMENT} bytes and below 2^40; pass a \
             contiguous copy",
            self.tensor.strides()
        );
        Ok(self)
    }

    pub fn writable(self) -> Result<Self> {
        require!(
            !self.tensor.may_overlap_itself(),
            self.name,
            "is written to, but overlaps itself: its shape is {:?} and its strides are {:?}",
            self.tensor.shape(),
            self.tensor.strides()
        );
        Ok(self)
    }

    pub fn rows(self, dtype: DType, is_packed: bool) -> Result<Rows> {
        self.typed(dtype)?;
        let [entries, rows, heads, dim] = if is_packed {
            let [rows, heads, dim] = self.sizes("[total, heads, dim], given cu_seqlens")?;
            [1, rows, heads, dim]
        } else {
            self.sizes("[batch, seq, heads, dim], or come with cu_seqlens")?
        };
        let unit = ALIGNMENT as u32 / dtype.bytes() as u32;
        require!(
            (1..=MAX_DIM).contains(&(dim as usize)) && dim.is_multiple_of(unit),
            Unsupported(self.name),
            "has head dim {dim}; it must be a multiple of {unit} from {unit} to {MAX_DIM}"
        );
        let [batch_stride, row_stride, head_stride, _] = self.with_aligned_rows()?.strides_bytes();
        let view = View { address: self.tensor.address(), batch_stride, row_stride, head_stride };
        Ok(Rows { view, entries, rows, heads, dim })
    }
}

/// `shape`, with outer dimensions of 1 added.
pub(super) fn padded(shape: &[usize]) -> [usize; MAX_RANK] {
    let mut sizes = [1; MAX_RANK];
    sizes[MAX_RANK - shape.len()..].copy_from_slice(shape);
    sizes
}
