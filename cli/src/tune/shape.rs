//! The shape that a search is for.

use anyhow::{Result, ensure};
use flashcore::unstable::TunedShape;
use flashcore_kernels::abi::MAX_ROWS;
use flashcore_kernels::variants::Element;
use serde::{Deserialize, Serialize};

use super::config::Within;
use crate::bench;
use crate::workload::{Workload, dense};

type Size = Within<1, MAX_ROWS>;

/// The `[shape]` of a configuration.
#[derive(Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Section {
    batch: Size,
    heads: Size,
    kv_heads: Option<Size>,
    seq: Size,
    seq_q: Option<Size>,
    dim: Within<8, 256>,
    dim_v: Option<Within<8, 256>>,
    causal: bool,
    dtype: Element,
}

impl Default for Section {
    fn default() -> Self {
        Self {
            batch: Within(1),
            heads: Within(8),
            kv_heads: None,
            seq: Within(512),
            seq_q: None,
            dim: Within(64),
            dim_v: None,
            causal: false,
            dtype: Element::F16,
        }
    }
}

/// A dense batch.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Shape {
    #[serde(flatten)]
    pub sizes: TunedShape,
    pub dtype: Element,
}

impl Section {
    pub fn shape(&self) -> Result<Shape> {
        let sizes = TunedShape {
            batch: self.batch.0,
            heads: self.heads.0,
            kv_heads: self.kv_heads.unwrap_or(self.heads).0,
            seq_q: self.seq_q.unwrap_or(self.seq).0,
            seq_k: self.seq.0,
            dim: self.dim.0,
            dim_v: self.dim_v.unwrap_or(self.dim).0,
            causal: self.causal,
        };
        ensure!(sizes.heads.is_multiple_of(sizes.kv_heads), "`kv_heads` must divide `heads`");
        ensure!((sizes.dim | sizes.dim_v).is_multiple_of(8), "dims must be multiples of 8");
        let shape = Shape { sizes, dtype: self.dtype };
        bench::check_size(&shape.workload())?;
        Ok(shape)
    }
}

impl Shape {
    pub fn workload(&self) -> Workload {
        let TunedShape { batch, heads, kv_heads, seq_q, seq_k, dim, dim_v, causal } = self.sizes;
        let element = crate::kernels::reference_element(self.dtype);
        let workload = dense(batch as usize, seq_q as usize, seq_k as usize)
            .heads(heads as usize, kv_heads as usize)
            .dims(dim as usize, dim_v as usize)
            .element(element);
        if causal { workload.causal() } else { workload }
    }

    /// As much of it as the simulator gets through quickly, which is still several tiles.
    pub fn for_simulator(self) -> Self {
        let (seq_q, seq_k) = (self.sizes.seq_q.min(150), self.sizes.seq_k.min(300));
        let sizes = TunedShape { batch: 1, heads: 1, kv_heads: 1, seq_q, seq_k, ..self.sizes };
        Self { sizes, ..self }
    }
}
