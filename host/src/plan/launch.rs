//! What a plan tells an executor to do.

use flashcore_kernels::abi::{
    Append, Backward, Balance, BiasGradient, BiasSum, Clear, Combine, Forward, HopperBackward,
    HopperForward, HopperWide, MaskBuild, Merge, PANEL_ROW_BYTES, Quantize, WideForward,
};
use flashcore_kernels::variants::Element;

use crate::Result;
use crate::kernels::Kernel;

/// A launch of a one-dimensional grid. The kernel's variant says what each block needs.
pub(crate) struct Launch<'d> {
    pub kernel: &'d Kernel,
    pub blocks: u32,
    pub parameters: Parameters,
}

impl<'d> Launch<'d> {
    /// A launch of at least `threads` threads.
    pub fn of_threads(kernel: &'d Kernel, threads: u64, parameters: Parameters) -> Self {
        let blocks = threads.div_ceil(kernel.variant.resources().threads.into()) as u32;
        Self { kernel, blocks, parameters }
    }
}

/// A kernel's one parameter, with its tensor maps still to be encoded.
#[derive(Debug)]
#[expect(clippy::large_enum_variant, reason = "a launch must not allocate")]
pub(crate) enum Parameters {
    Hopper { maps: [TensorMapLayout; 3], forward: Forward },
    Wide { maps: [TensorMapLayout; 4], wide: WideForward },
    Forward(Forward),
    Clear(Clear),
    Balance(Balance),
    Mask(MaskBuild),
    Combine(Combine),
    Merge(Merge),
    Append(Append),
    Quantize(Quantize),
    HopperBackward { maps: [TensorMapLayout; 4], backward: Backward },
    Backward(Backward),
    BiasGradient(BiasGradient),
    BiasSum(BiasSum),
}

/// The bytes of a kernel's parameter.
pub(crate) struct Encoded(arrayvec::ArrayVec<u8, { size_of::<HopperBackward>() }>);

impl Encoded {
    pub fn bytes(&self) -> &[u8] {
        &self.0
    }

    fn push(&mut self, bytes: &[u8]) {
        self.0.try_extend_from_slice(bytes).expect("`HopperBackward` is the largest parameter");
    }
}

const _: () = assert!(size_of::<HopperForward>() == 3 * 256 + size_of::<Forward>());
const _: () = assert!(size_of::<HopperBackward>() == 4 * 256 + size_of::<Backward>());
const _: () = assert!(size_of::<HopperWide>() == 4 * 128 + size_of::<WideForward>());
const _: () = assert!(size_of::<HopperWide>() <= size_of::<HopperBackward>());

impl Parameters {
    pub fn encode(
        &self,
        encode_map: impl Fn(&TensorMapLayout) -> Result<[u8; 128]>,
    ) -> Result<Encoded> {
        let (maps, rest): (&[_], _) = match self {
            Self::Hopper { maps, forward } => (maps, bytemuck::bytes_of(forward)),
            Self::Wide { maps, wide } => (maps, bytemuck::bytes_of(wide)),
            Self::Forward(forward) => (&[], bytemuck::bytes_of(forward)),
            Self::Clear(clear) => (&[], bytemuck::bytes_of(clear)),
            Self::Balance(balance) => (&[], bytemuck::bytes_of(balance)),
            Self::Mask(build) => (&[], bytemuck::bytes_of(build)),
            Self::Combine(combine) => (&[], bytemuck::bytes_of(combine)),
            Self::Merge(merge) => (&[], bytemuck::bytes_of(merge)),
            Self::Quantize(quantize) => (&[], bytemuck::bytes_of(quantize)),
            Self::Append(append) => (&[], bytemuck::bytes_of(append)),
            Self::HopperBackward { maps, backward } => (maps, bytemuck::bytes_of(backward)),
            Self::Backward(backward) => (&[], bytemuck::bytes_of(backward)),
            Self::BiasGradient(gradient) => (&[], bytemuck::bytes_of(gradient)),
            Self::BiasSum(sum) => (&[], bytemuck::bytes_of(sum)),
        };
        let mut encoded = Encoded(Default::default());
        for map in maps {
            encoded.push(&encode_map(map)?);
            if !matches!(self, Self::Wide { .. }) {
                encoded.push(&map.of_last_panel().map_or(Ok([0; 128]), |map| encode_map(&map))?);
            }
        }
        encoded.push(rest);
        Ok(encoded)
    }
}

/// One dimension of a tensor map.
#[derive(Clone, Copy)]
pub(super) struct Axis {
    pub size: u32,
    pub stride_bytes: u64,
    /// How many indices one copy covers.
    pub copied: u32,
}

/// What a tensor map holds.
#[derive(Clone, Copy, Debug)]
pub(crate) enum MapElement {
    Half(Element),
    Byte,
    /// Bytes, in panels of half the usual width.
    NarrowByte,
}

impl From<Element> for MapElement {
    fn from(element: Element) -> Self {
        Self::Half(element)
    }
}

impl MapElement {
    /// The innermost axis, of which one copy covers a panel.
    pub(super) fn columns(self, size: u32) -> Axis {
        let (stride_bytes, copied) = match self {
            Self::Half(_) => (2, PANEL_ROW_BYTES / 2),
            Self::Byte => (1, PANEL_ROW_BYTES),
            Self::NarrowByte => (1, PANEL_ROW_BYTES / 2),
        };
        Axis { size, stride_bytes, copied }
    }
}

/// A tensor map swizzled over the width of a panel, with zeros out of bounds. Dimensions go innermost first.
#[derive(Clone, Copy, Debug)]
pub(crate) struct TensorMapLayout {
    pub element: MapElement,
    pub base: u64,
    rank: usize,
    dims: [u64; Self::MAX_RANK],
    strides_bytes: [u64; Self::MAX_RANK],
    box_dims: [u32; Self::MAX_RANK],
}

impl TensorMapLayout {
    pub const MAX_RANK: usize = 5;

    pub(super) fn new(element: MapElement, base: u64, axes: &[Axis]) -> Self {
        let padded: [_; Self::MAX_RANK] = std::array::from_fn(|at| axes[at.min(axes.len() - 1)]);
        Self {
            element,
            base,
            rank: axes.len(),
            dims: padded.map(|axis| axis.size.into()),
            strides_bytes: padded.map(|axis| axis.stride_bytes),
            box_dims: padded.map(|axis| axis.copied),
        }
    }

    /// The second of its [`PanelMaps`](flashcore_kernels::abi::PanelMaps), if it needs one.
    fn of_last_panel(mut self) -> Option<Self> {
        self.box_dims[0] = self.dims[0] as u32 % self.box_dims[0];
        (self.box_dims[0] != 0).then_some(self)
    }

    pub fn dims(&self) -> &[u64] {
        &self.dims[..self.rank]
    }

    /// The stride of each dimension but the innermost, which is contiguous.
    pub fn strides_bytes(&self) -> &[u64] {
        &self.strides_bytes[1..self.rank]
    }

    pub fn box_dims(&self) -> &[u32] {
        &self.box_dims[..self.rank]
    }
}
