//! The tensors of an input file, on a device.

use std::collections::HashMap;

use anyhow::{Context, Result, bail};
use flashcore::{DType, Device, Tensor};
use itertools::Itertools;
use safetensors::{Dtype, SafeTensors};

use super::lengths;
use crate::options::AxisOrder;

const HALF: &[DType] = &[DType::F16, DType::Bf16];

/// Every tensor that is read, and the types that it may have.
const INPUTS: &[(&str, &[DType])] = &[
    ("q", HALF),
    ("k", HALF),
    ("v", HALF),
    ("dout", HALF),
    ("dlse", &[DType::F32]),
    ("cu_seqlens_q", &[DType::I32]),
    ("cu_seqlens_k", &[DType::I32]),
    ("seqused_k", &[DType::I32]),
    ("block_table", &[DType::I32]),
    ("alibi_slopes", &[DType::F32]),
    ("sinks", &[DType::F32]),
    ("mask", &[DType::Bool]),
    ("bias", &[DType::F32, DType::F16, DType::Bf16]),
];

/// A message lists at most this many of a file's tensors.
const MOST_NAMES: usize = 12;

/// Q, K, V and `dout` have their axes in the library's order.
pub struct Tensors {
    pub q: Tensor,
    pub k: Tensor,
    pub v: Tensor,
    pub dout: Option<Tensor>,
    optional: HashMap<&'static str, Tensor>,
}

impl Tensors {
    pub fn upload(device: &Device, file: &SafeTensors, layout: AxisOrder) -> Result<Self> {
        let mut tensors = HashMap::new();
        for &(name, allowed) in INPUTS {
            let Ok(view) = file.tensor(name) else { continue };
            let Some(&dtype) = allowed.iter().find(|&&dtype| file_dtype(dtype) == view.dtype())
            else {
                let given = view.dtype().to_string().to_lowercase();
                bail!("`{name}` is {given}; convert it to {}", allowed.iter().join(" or "));
            };
            let tensor = Tensor::from_bytes(device, dtype, view.data(), view.shape());
            tensors.insert(name, tensor.with_context(|| format!("cannot load `{name}`"))?);
        }
        let dout = tensors.remove("dout").map(|dout| reorder(dout, layout)).transpose()?;
        let mut required = |name| {
            let missing = || {
                let found = if file.is_empty() { "nothing".to_owned() } else { list(file.names()) };
                format!("the input has no tensor `{name}`; it needs q, k and v, and holds {found}")
            };
            reorder(tensors.remove(name).with_context(missing)?, layout)
        };
        Ok(Self {
            q: required("q")?,
            k: required("k")?,
            v: required("v")?,
            dout,
            optional: tensors,
        })
    }

    pub fn optional(&self, name: &str) -> Option<&Tensor> {
        self.optional.get(name)
    }

    /// Checks the values of lengths and page numbers, once shapes are known to agree. Returns the
    /// most queries and the most keys of any sequence.
    pub fn check_lengths(&self) -> Result<[usize; 2]> {
        let values = |name| self.optional(name).map(Tensor::to_vec::<i32>).transpose();
        let (q, k) = (self.q.shape(), self.k.shape());
        let queries = match values("cu_seqlens_q")? {
            Some(starts) => lengths::packed("cu_seqlens_q", &starts, q[0])?,
            None => vec![q[1]; q[0].min(1)],
        };
        let pages_per_sequence = self.optional("block_table").map_or(1, |table| table.shape()[1]);
        let mut keys = match values("cu_seqlens_k")? {
            Some(starts) => lengths::packed("cu_seqlens_k", &starts, k[0])?,
            None => vec![pages_per_sequence * k[1]; queries.len().min(1)],
        };
        if let Some(used) = values("seqused_k")? {
            keys = lengths::used(&used, &keys)?;
        }
        if let Some(table) = values("block_table")? {
            lengths::pages(&table, pages_per_sequence, &keys, [k[0], k[1]])?;
        }
        Ok([queries, keys].map(|lengths| lengths.into_iter().max().unwrap_or(0)))
    }
}

/// Converts between the file's order of axes and the library's, either way.
pub fn reorder(tensor: Tensor, layout: AxisOrder) -> Result<Tensor> {
    Ok(match (layout, tensor.shape().len()) {
        (AxisOrder::Bhsd, rank @ 3..) => tensor.transpose(rank - 3, rank - 2)?,
        _ => tensor,
    })
}

/// The names of the file's tensors that are not inputs.
pub fn ignored(file: &SafeTensors) -> String {
    let is_input = |name: &str| INPUTS.iter().any(|&(input, _)| input == name);
    list(file.names().into_iter().filter(|name| !is_input(name)).collect())
}

fn list(mut names: Vec<&str>) -> String {
    names.sort_unstable();
    let shown = names.iter().take(MOST_NAMES).join(", ");
    match names.len().saturating_sub(MOST_NAMES) {
        0 => shown,
        more => format!("{shown} and {more} more"),
    }
}

pub fn file_dtype(dtype: DType) -> Dtype {
    match dtype {
        DType::F16 => Dtype::F16,
        DType::Bf16 => Dtype::BF16,
        DType::F32 => Dtype::F32,
        DType::I32 => Dtype::I32,
        DType::Bool => Dtype::BOOL,
        _ => unreachable!("no input or output is {dtype}"),
    }
}
