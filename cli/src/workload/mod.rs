//! Synthetic problems, as `check` and `bench` both need them: described in a line, filled with
//! seeded values, placed on a device, and verified against float64.

mod block_mask;
mod call;
mod describe;
mod distribution;
mod fp8;
mod generate;
mod gradients;
mod layout;
mod operands;
mod oracle;
mod outputs;
mod pattern;
mod placed;
mod step;
mod wide;

use flashcore_reference::{Alignment, Element};

pub use block_mask::Listing;
pub use call::Call;
pub use distribution::{Distribution, Place};
pub use fp8::Fp8Use;
pub use generate::Inputs;
pub use gradients::{GradientOracle, GradientOutputs, GradientResults};
pub use layout::Layout;
pub use operands::{Operands, side_by_side};
pub use oracle::Oracle;
pub use outputs::{Outputs, Results};
pub use pattern::{Pattern, TILE};
pub use step::{SlotType, Tree};
pub use wide::{Chosen, Latent};

/// The shape and options of one call. Build it with [`dense`], [`packed`] or [`cached`].
#[derive(Clone, Debug)]
pub struct Workload {
    pub element: Element,
    pub fp8: Option<Fp8Use>,
    pub batch: usize,
    /// The queries of a sequence; when packed, of the longest.
    pub seq_q: usize,
    /// The keys of a sequence or the slots of its cache; when packed, the keys of the longest.
    pub seq_k: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub dim: usize,
    pub dim_v: usize,
    pub latent: Option<Latent>,
    pub chosen: Option<Chosen>,
    /// The lengths of packed queries.
    pub packed_q: Option<Vec<usize>>,
    /// The lengths of packed keys.
    pub packed_k: Option<Vec<usize>>,
    /// Whether the call is told how long the longest packed sequence is.
    pub length_hints: bool,
    /// Rows of packed tensors after their last sequence.
    pub spare_rows: usize,
    pub used_q: Option<Vec<usize>>,
    pub used_k: Option<Vec<usize>>,
    pub left_padding: Option<Vec<usize>>,
    /// Whether sequences find their cache through `cache_batch_idx`.
    pub indexed_cache: bool,
    pub page_size: Option<usize>,
    /// New keys and values for each sequence; when packed, for the longest.
    pub appended: Option<usize>,
    /// The numbers of packed new keys and values.
    pub packed_new: Option<Vec<usize>>,
    pub rotary: Option<Rotation>,
    /// Whether rotary positions are given apart from the used lengths.
    pub own_rotary_starts: bool,
    /// Whether each query's own key and value are first written to numbered slots of the cache.
    pub written: Option<SlotType>,
    pub scale: Option<f32>,
    pub alignment: Alignment,
    pub window_left: Option<usize>,
    pub window_right: Option<usize>,
    pub chunk: Option<usize>,
    pub tree: Option<Tree>,
    pub softcap: Option<f32>,
    pub alibi: Option<Slopes>,
    pub sinks: bool,
    pub mask: Option<Extent>,
    /// What the mask keeps, if not five keys in six.
    pub pattern: Option<Pattern>,
    /// How the mask becomes a block mask, if it does.
    pub listing: Option<Listing>,
    pub bias: Option<Extent>,
    /// Whether the bias is `f32`, not of Q's type.
    pub f32_bias: bool,
    /// How likely a weight is to be dropped.
    pub dropout: Option<f32>,
    /// Whether gradients are wanted too.
    pub backward: bool,
    /// Whether the LSE has a gradient, as well as the output.
    pub dlse: bool,
    /// Whether the bias's gradient is among those wanted.
    pub bias_gradient: bool,
    pub deterministic: bool,
    /// How `dout` lies in memory, if not as the output does.
    pub dout_layout: Option<Layout>,
    pub splits: Option<u32>,
    pub sm_margin: Option<usize>,
    pub layout: Layout,
    pub values: Distribution,
    pub seed: u64,
}

/// Which columns rotary embedding pairs up, among how many.
#[derive(Clone, Copy, Debug)]
pub enum Rotation {
    Halves(usize),
    Interleaved(usize),
}

/// How many ALiBi slopes there are.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Slopes {
    PerHead,
    PerSequenceAndHead,
}

/// The axes along which a mask or a bias varies; it is broadcast along the others.
#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Extent {
    /// Batch, heads, queries and keys.
    Full,
    /// Heads, queries and keys.
    Heads,
    /// Queries and keys.
    Shared,
    /// Batch and keys, as a padding mask does.
    Keys,
    /// Queries alone.
    Queries,
    /// Whether it varies along the batch, the heads, the queries and the keys.
    #[value(skip)]
    Axes([bool; 4]),
}

/// Two heads of 64 columns in f16, for each of `batch` sequences of equal length.
pub fn dense(batch: usize, seq_q: usize, seq_k: usize) -> Workload {
    Workload {
        element: Element::F16,
        fp8: None,
        batch,
        seq_q,
        seq_k,
        heads: 2,
        kv_heads: 2,
        dim: 64,
        dim_v: 64,
        latent: None,
        chosen: None,
        packed_q: None,
        packed_k: None,
        length_hints: true,
        spare_rows: 0,
        used_q: None,
        used_k: None,
        left_padding: None,
        indexed_cache: false,
        page_size: None,
        appended: None,
        packed_new: None,
        rotary: None,
        own_rotary_starts: false,
        written: None,
        scale: None,
        alignment: Alignment::BottomRight,
        window_left: None,
        window_right: None,
        chunk: None,
        tree: None,
        softcap: None,
        alibi: None,
        sinks: false,
        mask: None,
        pattern: None,
        listing: None,
        bias: None,
        f32_bias: false,
        dropout: None,
        backward: false,
        dlse: false,
        bias_gradient: false,
        deterministic: false,
        dout_layout: None,
        splits: None,
        sm_margin: None,
        layout: Layout::Contiguous,
        values: Distribution::Normal,
        seed: 0,
    }
}

/// Sequences of these lengths, end to end.
pub fn packed(queries: &[usize], keys: &[usize]) -> Workload {
    let workload = dense(keys.len(), 0, longest(keys)).packed_queries(queries);
    Workload { packed_k: Some(keys.to_vec()), ..workload }
}

/// Caches of `slots` keys, of which each sequence uses some.
pub fn cached(seq_q: usize, slots: usize, used: &[usize]) -> Workload {
    dense(used.len(), seq_q, slots).used(used)
}

fn longest(lengths: &[usize]) -> usize {
    lengths.iter().copied().max().unwrap_or(0)
}

impl Workload {
    pub fn element(self, element: Element) -> Self {
        Self { element, ..self }
    }

    pub fn heads(self, heads: usize, kv_heads: usize) -> Self {
        Self { heads, kv_heads, ..self }
    }

    pub fn dim(self, dim: usize) -> Self {
        self.dims(dim, dim)
    }

    pub fn dims(self, dim: usize, dim_v: usize) -> Self {
        Self { dim, dim_v, ..self }
    }

    pub fn packed_queries(self, lengths: &[usize]) -> Self {
        Self { seq_q: longest(lengths), packed_q: Some(lengths.to_vec()), ..self }
    }

    pub fn spare_rows(self, spare_rows: usize) -> Self {
        Self { spare_rows, ..self }
    }

    pub fn used(self, lengths: &[usize]) -> Self {
        Self { used_k: Some(lengths.to_vec()), ..self }
    }

    pub fn left_padding(self, lengths: &[usize]) -> Self {
        Self { left_padding: Some(lengths.to_vec()), ..self }
    }

    pub fn indexed_cache(self) -> Self {
        Self { indexed_cache: true, ..self }
    }

    /// Spreads the cache over shuffled pages, rounding its slots up to whole ones.
    pub fn pages(self, page_size: usize) -> Self {
        Self { page_size: Some(page_size), seq_k: self.seq_k.next_multiple_of(page_size), ..self }
    }

    pub fn append(self, rows: usize) -> Self {
        Self { appended: Some(rows), ..self }
    }

    pub fn rotary(self, rotation: Rotation) -> Self {
        Self { rotary: Some(rotation), ..self }
    }

    pub fn scale(self, scale: f32) -> Self {
        Self { scale: Some(scale), ..self }
    }

    pub fn causal(self) -> Self {
        Self { window_right: Some(0), ..self }
    }

    pub fn top_left(self) -> Self {
        Self { alignment: Alignment::TopLeft, ..self }
    }

    pub fn window(self, left: impl Into<Option<usize>>, right: impl Into<Option<usize>>) -> Self {
        Self { window_left: left.into(), window_right: right.into(), ..self }
    }

    pub fn softcap(self, softcap: f32) -> Self {
        Self { softcap: Some(softcap), ..self }
    }

    pub fn alibi(self, slopes: Slopes) -> Self {
        Self { alibi: Some(slopes), ..self }
    }

    pub fn sinks(self) -> Self {
        Self { sinks: true, ..self }
    }

    pub fn mask(self, extent: Extent) -> Self {
        Self { mask: Some(extent), ..self }
    }

    pub fn pattern(self, pattern: Pattern) -> Self {
        Self { pattern: Some(pattern), ..self }
    }

    pub fn listed(self, listing: Listing) -> Self {
        Self { listing: Some(listing), ..self }
    }

    pub fn bias(self, extent: Extent) -> Self {
        Self { bias: Some(extent), ..self }
    }

    pub fn f32_bias(self, extent: Extent) -> Self {
        Self { f32_bias: true, ..self.bias(extent) }
    }

    pub fn dropout(self, probability: f32) -> Self {
        Self { dropout: Some(probability), ..self }
    }

    pub fn backward(self) -> Self {
        Self { backward: true, ..self }
    }

    pub fn dlse(self) -> Self {
        Self { dlse: true, ..self }
    }

    pub fn bias_gradient(self) -> Self {
        Self { bias_gradient: true, ..self.backward() }
    }

    pub fn deterministic(self) -> Self {
        Self { deterministic: true, ..self }
    }

    pub fn dout_layout(self, layout: Layout) -> Self {
        Self { dout_layout: Some(layout), ..self }
    }

    pub fn splits(self, splits: u32) -> Self {
        Self { splits: Some(splits), ..self }
    }

    pub fn layout(self, layout: Layout) -> Self {
        Self { layout, ..self }
    }

    pub fn values(self, values: Distribution) -> Self {
        Self { values, ..self }
    }

    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }
}
