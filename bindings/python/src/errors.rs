//! The library's errors as Python's exceptions, with arguments named as Python callers know them.

use flashcore::Error;
use pyo3::exceptions::{PyNotImplementedError, PyRuntimeError, PyValueError};
use pyo3::{PyErr, PyResult};

pyo3::create_exception!(
    flashcore._native,
    LayoutError,
    PyValueError,
    "The kernels cannot address a tensor's rows, and need a padded or aligned copy."
);

/// An option's name, with the one that flash-attn's and PyTorch's signatures have for it.
#[pyo3::pyfunction]
pub fn public_name(option: &str) -> &str {
    match option {
        "seqused_k" => "seqused_k (cache_seqlens)",
        "left_padding" => "left_padding (cache_leftpad)",
        "block_table" => "block_table (page_table)",
        "dropout" => "dropout (dropout_p)",
        "splits" => "splits (num_splits)",
        "window" => "window (window_size)",
        "mask" => "mask (attn_mask)",
        "bias" => "bias (attn_mask)",
        "parts.out" => "outs",
        "parts.lse" => "lses",
        _ => option,
    }
}

/// `?` for the library's results.
pub trait OrRaise<T> {
    fn or_raise(self) -> PyResult<T>;
}

impl<T> OrRaise<T> for flashcore::Result<T> {
    fn or_raise(self) -> PyResult<T> {
        self.map_err(exception)
    }
}

fn exception(error: Error) -> PyErr {
    match error {
        Error::InvalidArgument { argument, reason, .. } => {
            PyValueError::new_err(format!("`{}` {reason}", public_name(argument)))
        }
        Error::Unsupported { argument, reason, .. } => {
            PyNotImplementedError::new_err(format!("`{}` {reason}", public_name(argument)))
        }
        Error::UnsuitableKernel { .. } => PyNotImplementedError::new_err(error.to_string()),
        _ => PyRuntimeError::new_err(error.to_string()),
    }
}
