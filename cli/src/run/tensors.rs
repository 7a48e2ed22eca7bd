//! The tensors of an input file, on a device.

use std::collections::HashMap;

use anyhow::{Context, Result, bail, ensure};
use flashcore::{DType, Device, Tensor};
use itertools::Itertools;
use safetensors::{Dtype, SafeTensors};

use crate::options::AxisOrder;

const HALF: &[DType] = &[DType::F16, DType::Bf16];
const ROWS: &[DType] = &[DType::F16, DType::Bf16, DType::E4m3];

/// Every tensor that is read, and the types that it may have.
const INPUTS: &[(&str, &[DType])] = &[
    ("q", ROWS),
    ("k", ROWS),
    ("v", ROWS),
    ("kv", ROWS),
    ("qv", HALF),
    ("key_indices", &[DType::I32]),
    ("k_new", ROWS),
    ("v_new", ROWS),
    ("rotary_cos", HALF),
    ("rotary_sin", HALF),
    ("dout", HALF),
    ("dlse", &[DType::F32]),
    ("q_descale", &[DType::F32]),
    ("k_descale", &[DType::F32]),
    ("v_descale", &[DType::F32]),
    ("cu_seqlens_q", &[DType::I32]),
    ("cu_seqlens_k", &[DType::I32]),
    ("cu_seqlens_k_new", &[DType::I32]),
    ("rotary_seqlens", &[DType::I32]),
    ("slots", &[DType::I32, DType::I64]),
    ("seqused_q", &[DType::I32]),
    ("seqused_k", &[DType::I32]),
    ("block_table", &[DType::I32]),
    ("alibi_slopes", &[DType::F32]),
    ("sinks", &[DType::F32]),
    ("mask", &[DType::Bool]),
    ("block_mask", &[DType::Bool]),
    ("tiles", &[DType::I32]),
    ("partial_tiles", &[DType::Bool, DType::I32]),
    ("tree_mask", &[DType::Bool]),
    ("bias", &[DType::F32, DType::F16, DType::Bf16]),
];

/// A message lists at most this many of a file's tensors.
const MOST_NAMES: usize = 12;

/// Q, K, V, their new rows and `dout` have their axes in the library's order.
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
        for &(name, allowed) in inputs(file) {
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
        for name in ["k_new", "v_new", "qv"] {
            if let Some(new) = tensors.get_mut(name) {
                *new = reorder(new.clone(), layout)?;
            }
        }
        let kv = tensors.get("kv").cloned();
        let mut required = |name| {
            let missing = || {
                let found = if file.is_empty() { "nothing".to_owned() } else { list(file.names()) };
                format!("the input has no tensor `{name}`; it needs q, k and v, and holds {found}")
            };
            reorder(tensors.remove(name).with_context(missing)?, layout)
        };
        let q = required("q")?;
        let [k, v] = match kv {
            Some(kv) => split(&kv, &q)?,
            None => [required("k")?, required("v")?],
        };
        Ok(Self { q, k, v, dout, optional: tensors })
    }

    pub fn optional(&self, name: &str) -> Option<&Tensor> {
        self.optional.get(name)
    }

    /// Two tensors that come together or not at all.
    pub fn pair(&self, first: &str, second: &str) -> Result<Option<(&Tensor, &Tensor)>> {
        let pair = (self.optional(first), self.optional(second));
        ensure!(
            pair.0.is_some() == pair.1.is_some(),
            "give both `{first}` and `{second}`, or neither"
        );
        Ok(pair.0.zip(pair.1))
    }

    /// The cache by name, as the file holds it.
    pub fn cache(&self, layout: AxisOrder) -> Result<Vec<(&'static str, Tensor)>> {
        Ok(match self.optional("kv") {
            Some(kv) => vec![("kv", kv.clone())],
            None => vec![
                ("k", reorder(self.k.clone(), layout)?),
                ("v", reorder(self.v.clone(), layout)?),
            ],
        })
    }
}

/// Views of K and V in `kv`, where a key has as many columns as a query.
fn split(kv: &Tensor, q: &Tensor) -> Result<[Tensor; 2]> {
    let dim = q.shape().last().copied().unwrap_or(0);
    let (&[_, _, _, columns], true) = (kv.shape(), kv.shape().last() > Some(&dim)) else {
        bail!(
            "`kv` has shape {:?}; it must be [pages, kv_heads, page_size, {dim} + dim_v]",
            kv.shape()
        );
    };
    let rows_first = kv.transpose(1, 2)?;
    Ok([rows_first.narrow(3, 0, dim)?, rows_first.narrow(3, dim, columns - dim)?])
}

/// Converts between the file's order of axes and the library's, either way.
pub fn reorder(tensor: Tensor, layout: AxisOrder) -> Result<Tensor> {
    Ok(match (layout, tensor.shape().len()) {
        (AxisOrder::Bhsd, rank @ 3..) => tensor.transpose(rank - 3, rank - 2)?,
        _ => tensor,
    })
}

/// Those of [`INPUTS`] that `file` is read for: `kv` only stands in for a missing `k`.
fn inputs(file: &SafeTensors) -> impl Iterator<Item = &'static (&'static str, &'static [DType])> {
    INPUTS.iter().filter(|(name, _)| *name != "kv" || file.tensor("k").is_err())
}

/// The names of the file's tensors that are not inputs.
pub fn ignored(file: &SafeTensors) -> String {
    let is_input = |name: &str| inputs(file).any(|&(input, _)| input == name);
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
        DType::E4m3 => Dtype::F8_E4M3,
        DType::F32 => Dtype::F32,
        DType::I32 => Dtype::I32,
        DType::I64 => Dtype::I64,
        DType::Bool => Dtype::BOOL,
        _ => unreachable!("no input or output is {dtype}"),
    }
}
