//! Masks that cost only what they keep.

use crate::unstable::{MaskBuild, MaskSource};
use crate::{DType, RawTensor, Result, Tensor};

/// A mask as lists of the tiles of 128 queries by 128 keys that it keeps, for
/// [`Attention::block_mask`](crate::Attention::block_mask). Build it once, and use it in every layer.
///
/// Attention never loads an *empty* tile, and treats a *full* one as if there were no mask. Only a
/// *partial* tile has bits, one for each score in each pass. So a mask takes 4 KB for each partial
/// tile, and 18 bytes for each other one. It covers at most 2²² queries and as many keys.
///
/// ```
/// use flashcore::{Arch, Attention, BlockMask, DType, Device, Tensor};
///
/// let device = Device::simulator(Arch::Sm90a);
/// // Two documents, of 128 and 72 tokens.
/// let same_document = (0..200 * 200).map(|at| (at / 200 < 128) == (at % 200 < 128));
/// let dense = Tensor::from_slice(&device, &same_document.collect::<Vec<_>>(), &[200, 200])?;
/// let mask = BlockMask::from_dense(&dense)?;
/// assert_eq!(mask.shape(), [1, 1, 200, 200]);
///
/// let x = Tensor::zeros(&device, DType::Bf16, &[1, 200, 1, 64])?;
/// Attention::new(&x, &x, &x).block_mask(&mask).causal(true).forward()?;
/// # Ok::<(), flashcore::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct BlockMask<T = Tensor> {
    pub(crate) storage: T,
    pub(crate) shape: [usize; 4],
}

impl BlockMask<Tensor> {
    /// The mask that hides a key wherever `mask` is false: `bool`, `[batch, heads, seq_q, seq_k]`,
    /// with any strides. Its first two dimensions may be 1, or left out.
    ///
    /// This waits for the device, to learn how many tiles are partial.
    pub fn from_dense(mask: &Tensor) -> Result<Self> {
        let build = MaskBuild::new(mask.device(), MaskSource::Dense(mask.as_raw()))?;
        let found = Self::build(mask, &build, 0)?.storage.narrow(0, 0, 1)?.to_vec::<i32>()?[0];
        Self::build(mask, &build, found as usize)
    }

    /// The mask of `[seq_q, seq_k]` that has these `tiles`: `i32`, `[batch, heads, ⌈seq_q / 128⌉,
    /// ⌈seq_k / 128⌉]`, with any strides. Its first two dimensions may be 1, or left out.
    ///
    /// A tile is -2 if it is full, or else its index in `partial`, which tiles may share. Any other
    /// number, such as -1, makes it empty.
    ///
    /// `partial` says which keys each query of such a tile sees. It is `bool`, `[n, 128, 128]`, or
    /// `i32`, `[n, 128, 4]`, with key `j` in bit `j % 32` of word `j / 32`.
    pub fn from_tiles(lengths: [usize; 2], tiles: &Tensor, partial: &Tensor) -> Result<Self> {
        tiles.device().check_holds("partial", partial)?;
        let source =
            MaskSource::Tiles { lengths, tiles: tiles.as_raw(), partial: partial.as_raw() };
        let build = MaskBuild::new(tiles.device(), source)?;
        Self::build(tiles, &build, build.most_partial())
    }

    fn build(source: &Tensor, build: &MaskBuild, partial_tiles: usize) -> Result<Self> {
        let device = source.device();
        let storage = Tensor::unwritten(device, DType::I32, &[build.storage_words(partial_tiles)])?;
        device.lend_workspace(build.workspace_bytes(), |workspace, stream| {
            // SAFETY: every tensor lies within an allocation of this device, and an allocation is
            // freed only after the work on this stream has finished.
            unsafe { build.launch(storage.as_raw(), workspace, stream) }
        })?;
        Ok(Self { storage, shape: build.shape() })
    }

    /// The same mask, for a call on [`RawTensor`]s. It is valid while this one or a clone lives.
    pub fn to_raw(&self) -> BlockMask<RawTensor> {
        BlockMask { storage: *self.storage.as_raw(), shape: self.shape }
    }
}

impl<T: AsRef<RawTensor>> BlockMask<T> {
    /// `[batch, heads, seq_q, seq_k]`. Either of the first two is 1 if the mask is the same for all.
    pub fn shape(&self) -> [usize; 4] {
        self.shape
    }

    /// The device memory that it takes.
    pub fn bytes(&self) -> usize {
        self.storage.as_ref().copy_bytes()
    }
}
