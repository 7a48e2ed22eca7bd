//! The gradient of a bias.

use flashcore_kernels::abi::{MAX_ROWS, ScoreBuffer};

use super::modifiers::bias_type;
use super::{Argument, not_in_place};
use crate::error::require;
use crate::{DType, Error, RawTensor, Result};

/// A bias whose gradient is wanted.
#[derive(Clone, Copy, Debug)]
pub(crate) struct WantedBias {
    bias: RawTensor,
    /// Its shape in four dimensions, unless it is empty.
    pub shape: Option<[u32; 4]>,
}

impl WantedBias {
    pub(super) fn new(bias: Option<&RawTensor>) -> Result<Self> {
        let bias =
            *bias.ok_or_else(|| invalid("bias_gradient", "is set, but there is no `bias`"))?;
        let shape = Argument::new("bias", &bias).padded_shape();
        require!(
            shape.iter().all(|&size| size <= MAX_ROWS as usize),
            Unsupported("bias"),
            "has shape {shape:?}; for a gradient, no dimension may exceed {MAX_ROWS}"
        );
        Ok(Self { bias, shape: (!bias.is_empty()).then(|| shape.map(|size| size as u32)) })
    }

    /// Checks that there is a `dbias` just if one is wanted, and that it suits.
    pub(super) fn check(
        wanted: Option<&Self>,
        dbias: Option<&RawTensor>,
        element: DType,
    ) -> Result<ScoreBuffer> {
        let (bias, dbias) = match (wanted, dbias) {
            (Some(Self { bias, .. }), Some(dbias)) => (bias, dbias),
            (None, None) => return Ok(ScoreBuffer::default()),
            (None, Some(_)) => {
                return Err(invalid("dbias", "is given, but `bias_gradient` is not set"));
            }
            (Some(_), None) => {
                return Err(invalid("dbias", "is missing, but `bias_gradient` is set"));
            }
        };
        not_in_place("dbias", Some(dbias), [bias.address()])?;
        let dbias = Argument::new("dbias", dbias).shaped("the shape of `bias`", bias.shape())?;
        let element = bias_type(dbias.writable()?, element)?;
        Ok(ScoreBuffer { view: dbias.by_scores(), element, unused: 0 })
    }
}

fn invalid(argument: &'static str, reason: &str) -> Error {
    Error::InvalidArgument { argument, reason: reason.into() }
}
