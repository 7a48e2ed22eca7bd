//! Building block masks, and reading them.

use flashcore::unstable::{self, MaskBuild, MaskSource};
use flashcore::{BlockMask, DType, RawTensor};
use pyo3::exceptions::PyTypeError;
use pyo3::intern;
use pyo3::prelude::*;

use crate::errors::OrRaise;
use crate::tensors::{Tensor, Tensors};

/// Reads `_options.BlockMask`: the storage, and a tensor whose first four sizes are the shape.
pub fn read(mask: &Bound<PyAny>, tensors: &mut Tensors) -> PyResult<Option<BlockMask<RawTensor>>> {
    if mask.is_none() {
        return Ok(None);
    }
    if mask.get_type().name()? != "BlockMask" {
        return Err(PyTypeError::new_err("block_mask must come from make_block_mask"));
    }
    let (storage, extent): (Tensor, Tensor) = mask.extract()?;
    let [shape @ .., _]: [usize; 5] = extent.getattr(intern!(mask.py(), "shape"))?.extract()?;
    let storage = tensors.read("block_mask", &storage, &[DType::I32])?;
    Ok(Some(unstable::block_mask_in(storage, shape)))
}

/// The storage of a block mask. `source` is a dense mask or, with `tiles`, the bits of its partial
/// tiles. It has at least `least_words`, and room for `partial_tiles`, or else for all there can be.
#[pyfunction]
pub fn list_mask<'py>(
    devices: &Bound<'py, PyAny>,
    source: &Tensor<'py>,
    tiles: Option<(Tensor<'py>, [usize; 2])>,
    partial_tiles: Option<usize>,
    least_words: usize,
) -> PyResult<Tensor<'py>> {
    let mut tensors = Tensors::without_rows(devices, ("mask", source))?;
    let dtype = if tiles.is_some() { DType::I32 } else { DType::Bool };
    let partial = &tensors.read("mask", source, &[dtype])?;
    let tiles = match &tiles {
        Some((tiles, lengths)) => Some((tensors.read("tiles", tiles, &[DType::I32])?, *lengths)),
        None => None,
    };
    let source = match &tiles {
        Some((tiles, lengths)) => MaskSource::Tiles { lengths: *lengths, tiles, partial },
        None => MaskSource::Dense(partial),
    };
    let device = tensors.device();
    let gpu = tensors.for_stream(device.get())?;
    let build = MaskBuild::new(&gpu, source).or_raise()?;
    let words = build.storage_words(partial_tiles.unwrap_or(build.most_partial()));
    let (storage, raw) = tensors.allocate(DType::I32, &[words.max(least_words)])?;
    let workspace = tensors.allocate_workspace(build.workspace_bytes())?;
    // SAFETY: as for the forward pass.
    tensors.launch(Vec::new(), |stream| unsafe { build.launch(&raw, workspace, stream) })?;
    Ok(storage)
}
