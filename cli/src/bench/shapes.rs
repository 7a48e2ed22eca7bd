//! The workloads that the flags of `bench` describe.

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use flashcore_kernels::abi::MAX_ROWS;
use flashcore_reference::{Alignment, Element};
use itertools::{Itertools, iproduct};

use crate::kernels::KernelInfo;
use crate::options::{self, AxisOrder, Dtype, ScoreOptions};
use crate::workload::{
    Chosen, Extent, Fp8Use, Latent, Layout, Listing, Pattern, Rotation, Slopes, SlotType, Tree,
    Workload, dense, packed,
};

/// No tensor may have more elements: 128 GiB in 16 bits.
const MOST_ELEMENTS: f64 = (1u64 << 36) as f64;
/// The host holds an `f32` for each score of a pattern.
const MOST_IN_PATTERN: f64 = (1u64 << 30) as f64;

/// The size of a problem. Comma lists give every combination.
#[derive(clap::Args)]
#[command(next_help_heading = "Shape (comma lists give every combination)")]
pub struct Shapes {
    /// Named sets of shapes, instead of the flags for sizes
    #[arg(long, value_delimiter = ',', conflicts_with_all = ["batch", "heads", "kv_heads", "seq_q", "lengths"])]
    suite: Vec<Suite>,
    /// Sequences
    #[arg(long, short, value_delimiter = ',', default_value = "1", value_parser = size)]
    batch: Vec<usize>,
    /// Query heads
    #[arg(long, value_delimiter = ',', default_value = "8", value_parser = size)]
    heads: Vec<usize>,
    /// Key and value heads [default: as many as query heads]
    #[arg(long, value_parser = size)]
    kv_heads: Option<usize>,
    /// Keys of a sequence; with --suite, keeps only these [default: 512]
    #[arg(long, short, value_delimiter = ',', value_parser = size)]
    seq: Vec<usize>,
    /// Queries of a sequence [default: as many as keys, or 1 for a `lean` kernel]
    #[arg(long, value_delimiter = ',', value_parser = size)]
    seq_q: Vec<usize>,
    /// One packed batch of sequences with these lengths
    #[arg(long, value_delimiter = ',', value_parser = size, conflicts_with_all = ["batch", "seq", "seq_q"])]
    lengths: Vec<usize>,
    /// The queries of each of those sequences, as in a serving step [default: as many as keys]
    #[arg(long, value_delimiter = ',', value_parser = count, requires = "lengths")]
    query_lengths: Vec<usize>,
    /// Use only the first N queries of each sequence
    #[arg(long, value_name = "N", value_parser = size)]
    used_q: Option<usize>,
    /// Length of a query or key; with --suite, keeps only these [default: 64, or the one that the --kernel list shares]
    #[arg(long, short, value_delimiter = ',', value_parser = dim)]
    dim: Vec<usize>,
    /// Length of a value [default: that of a key]
    #[arg(long, value_parser = dim)]
    dim_v: Option<usize>,
    /// Make each value the start of its key, and say so in this way
    #[arg(long, value_name = "FORM", conflicts_with_all = ["side_by_side", "append", "write_cache"])]
    latent: Option<Latent>,
    /// Give each query a list of N keys, drawn at random
    #[arg(long, value_name = "N", value_parser = size)]
    chosen: Option<usize>,
    /// Type of Q, K and V [default: f16, or the one that the --kernel list shares]
    #[arg(long, value_delimiter = ',')]
    dtype: Vec<Dtype>,
    /// Use FP8 in this way; --dtype is then the type of the other tensors
    #[arg(long, value_delimiter = ',', value_name = "USE", conflicts_with = "backward")]
    fp8: Vec<Fp8Use>,
    /// Order of the axes in memory
    #[arg(long, default_value = "bshd")]
    layout: AxisOrder,
    #[command(flatten)]
    scores: ScoreOptions,
    /// Leave out the causal shapes of a suite
    #[arg(long, conflicts_with = "causal")]
    no_causal: bool,
    /// Add ALiBi
    #[arg(long)]
    alibi: bool,
    /// Add sinks
    #[arg(long)]
    sinks: bool,
    /// Add a bool mask that varies along these axes
    #[arg(long, value_name = "AXES")]
    mask: Option<Extent>,
    /// Add a block mask; it is the same for all, unless --mask gives its axes
    #[arg(long, value_delimiter = ',', value_name = "PATTERN")]
    block_mask: Vec<Pattern>,
    /// Pass that mask as a dense tensor
    #[arg(long, requires = "block_mask")]
    as_tensor: bool,
    /// Add a bias that varies along these axes
    #[arg(long, value_name = "AXES")]
    bias: Option<Extent>,
    /// Make the bias f32, not of Q's type
    #[arg(long, requires = "bias")]
    f32_bias: bool,
    /// Compute the bias's gradient too
    #[arg(long, requires_all = ["bias", "backward"])]
    bias_gradient: bool,
    /// Add a tree mask over the last N keys of each sequence
    #[arg(long, value_name = "N", value_parser = size)]
    tree: Option<usize>,
    /// Keep K and V in one tensor, [pages, kv_heads, page_size, dim + dim_v]
    #[arg(long, conflicts_with = "layout")]
    side_by_side: bool,
    /// Write the last keys, one for each query, to numbered slots before each call
    #[arg(long, conflicts_with_all = ["append", "backward"])]
    write_cache: bool,
    /// Keep K and V in shuffled pages of this many rows; 0 is a contiguous cache
    #[arg(long, value_delimiter = ',', default_value = "0", value_name = "ROWS")]
    page_size: Vec<u16>,
    /// Append the last keys, one for each query, in the call
    #[arg(long)]
    append: bool,
    /// Rotate the queries and the appended keys
    #[arg(long, requires = "append")]
    rotary: bool,
    /// Split the keys into this many parts; 0 leaves it to dispatch
    #[arg(long, value_delimiter = ',', default_value = "0")]
    splits: Vec<u32>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Suite {
    /// B=1, H=8, S=512, D=64, full and causal
    Small,
    /// 16,384 tokens of 2,048 columns: dims 64, 128, 256 by lengths 1,024, 4,096, 16,384, full and causal
    Grid,
    /// One query, 32 heads on 8, dim 128, against four sizes of cache
    Decode,
    /// A packed batch of 32 lengths from 64 to 8,192, dim 128, full and causal
    Packed,
}

fn size(text: &str) -> Result<usize, String> {
    up_to(MAX_ROWS as usize, text)
}

fn count(text: &str) -> Result<usize, String> {
    if text == "0" { Ok(0) } else { size(text) }
}

fn dim(text: &str) -> Result<usize, String> {
    up_to(576, text)
}

fn up_to(most: usize, text: &str) -> Result<usize, String> {
    let number = text.parse().ok().filter(|number| (1..=most).contains(number));
    number.ok_or(format!("expected a whole number from 1 to {most}"))
}

impl Suite {
    fn workloads(self) -> Vec<Workload> {
        let full_and_causal = |workload: Workload| [workload.clone(), workload.causal()];
        match self {
            Self::Small => full_and_causal(dense(1, 512, 512).heads(8, 8)).into(),
            Self::Grid => iproduct!([64, 128, 256], [1024, 4096, 16_384])
                .map(|(dim, seq)| {
                    dense(16_384 / seq, seq, seq).heads(2048 / dim, 2048 / dim).dim(dim)
                })
                .flat_map(full_and_causal)
                .collect(),
            Self::Decode => [(1, 8192), (1, 131_072), (16, 4096), (64, 8192)]
                .map(|(batch, keys)| dense(batch, 1, keys).heads(32, 8).dim(128))
                .into(),
            Self::Packed => {
                // A geometric series, in scrambled order.
                let length = |i: u32| (64.0 * 128f64.powf(f64::from(i * 13 % 32) / 31.0)).round();
                let lengths: Vec<usize> = (0..32).map(|i| length(i) as usize).collect();
                full_and_causal(packed(&lengths, &lengths).heads(16, 16).dim(128)).into()
            }
        }
    }
}

impl Shapes {
    /// Where the flags give no type, dims or queries, those of `kernel` are taken.
    pub fn workloads(&self, kernel: Option<&KernelInfo>) -> Result<Vec<Workload>> {
        let elements = self.dtype.iter().map(|dtype| match dtype {
            Dtype::F16 => Element::F16,
            Dtype::Bf16 => Element::Bf16,
        });
        let elements =
            or(&elements.collect_vec(), kernel.map_or(Element::F16, |kernel| kernel.element));
        ensure!(
            [0, self.lengths.len()].contains(&self.query_lengths.len()),
            "--query-lengths needs a number for each of --lengths"
        );
        let sizes = if self.suite.is_empty() { self.sizes(kernel) } else { self.suite_sizes() };
        ensure!(!sizes.is_empty(), "no shape of the suite has that --dim and --seq");
        let fp8 = self.fp8.iter().copied().map(Some).collect_vec();
        let fp8 = or(&fp8, kernel.and_then(|kernel| kernel.fp8));
        let latent = self.latent.or(kernel.filter(|kernel| kernel.is_latent).map(|_| Latent::View));
        let sizes = sizes.into_iter().flat_map(|size| self.with_patterns(size));
        iproduct!(sizes, elements, fp8, &self.page_size, &self.splits)
            .map(|(size, element, fp8, &page_size, &splits)| {
                let workload = self.with_options(Workload { fp8, latent, ..size.element(element) });
                ensure!(
                    latent.is_none() || workload.dim_v <= workload.dim,
                    "latent attention needs a --dim-v of at most --dim"
                );
                check_size(&workload)?;
                let workload = self.with_cache(workload, page_size.into())?;
                let used_q = self.used_q.map(|queries| vec![queries; workload.batch]);
                Ok(Workload { splits: (splits > 0).then_some(splits), used_q, ..workload })
            })
            .collect()
    }

    fn sizes(&self, kernel: Option<&KernelInfo>) -> Vec<Workload> {
        let default_dims = kernel.map_or((64, 64), |kernel| (kernel.dim, kernel.dim_v));
        let is_decode = kernel.is_some_and(|kernel| kernel.lean_round.is_some());
        let dims = or(&self.dim.iter().map(|&dim| (dim, dim)).collect_vec(), default_dims);
        let mut sequences = Vec::new();
        for (&batch, seq_k) in iproduct!(&self.batch, or(&self.seq, 512)) {
            let queries = or(&self.seq_q, if is_decode { 1 } else { seq_k });
            sequences.extend(queries.into_iter().map(|seq_q| dense(batch, seq_q, seq_k)));
        }
        if !self.lengths.is_empty() {
            let queries =
                if self.query_lengths.is_empty() { &self.lengths } else { &self.query_lengths };
            sequences = vec![packed(queries, &self.lengths)];
        }
        iproduct!(dims, &self.heads, sequences)
            .map(|((dim, dim_v), &heads, size)| {
                size.heads(heads, self.kv_heads.unwrap_or(heads)).dims(dim, dim_v)
            })
            .collect()
    }

    fn suite_sizes(&self) -> Vec<Workload> {
        let keeps = |list: &[usize], value| list.is_empty() || list.contains(&value);
        let one_mask = self.scores.causal || self.no_causal;
        let all = self.suite.iter().flat_map(|suite| suite.workloads());
        all.filter(|size| keeps(&self.dim, size.dim) && keeps(&self.seq, size.seq_k))
            .filter(|size| !one_mask || size.window_right.is_none())
            .collect()
    }

    fn with_patterns(&self, size: Workload) -> Vec<Workload> {
        let listing = (!self.as_tensor).then_some(Listing::FromDense);
        let with =
            |&pattern| Workload { listing, ..size.clone().mask(Extent::Shared).pattern(pattern) };
        or(&self.block_mask.iter().map(with).collect_vec(), size)
    }

    fn with_options(&self, size: Workload) -> Workload {
        let scores = &self.scores;
        let causal = scores.causal.then_some(0).or(size.window_right);
        Workload {
            layout: match self.layout {
                _ if self.side_by_side => Layout::SideBySide,
                AxisOrder::Bshd => Layout::Contiguous,
                AxisOrder::Bhsd => Layout::Transposed,
            },
            alignment: match scores.align {
                options::Align::BottomRight => Alignment::BottomRight,
                options::Align::TopLeft => Alignment::TopLeft,
            },
            dim_v: self.dim_v.unwrap_or(size.dim_v),
            chosen: self.chosen.map(Chosen::Keys),
            scale: scores.scale,
            window_left: scores.window_left,
            window_right: causal.or(scores.window_right),
            chunk: scores.chunk,
            tree: self.tree.map(Tree::PerSequence),
            sm_margin: scores.sm_margin,
            softcap: scores.softcap,
            dropout: scores.dropout,
            alibi: self.alibi.then_some(Slopes::PerHead),
            sinks: self.sinks,
            mask: self.mask.or(size.mask),
            bias: self.bias,
            f32_bias: self.f32_bias,
            bias_gradient: self.bias_gradient,
            ..size
        }
    }

    /// Turns K and V into a cache, if pages or new keys need one.
    fn with_cache(&self, mut workload: Workload, page_size: usize) -> Result<Workload> {
        if page_size == 0 && !self.append && !self.write_cache {
            return Ok(workload);
        }
        let mut used = workload.packed_k.take().unwrap_or(vec![workload.seq_k; workload.batch]);
        if self.append {
            for (sequence, used) in used.iter_mut().enumerate() {
                let new =
                    workload.packed_q.as_ref().map_or(workload.seq_q, |queries| queries[sequence]);
                *used = used
                    .checked_sub(new)
                    .context("--append needs at least as many keys as queries")?;
            }
            (workload.appended, workload.packed_new) =
                (Some(workload.seq_q), workload.packed_q.clone());
            workload.rotary = self.rotary.then_some(Rotation::Halves(workload.dim / 16 * 16));
        }
        workload.written = self.write_cache.then_some(SlotType::I64);
        let workload = workload.used(&used);
        Ok(if page_size > 0 { workload.pages(page_size) } else { workload })
    }
}

fn or<T: Clone>(list: &[T], default: T) -> Vec<T> {
    if list.is_empty() { vec![default] } else { list.to_vec() }
}

pub fn check_size(workload: &Workload) -> Result<()> {
    if let (Some(extent), Some(_)) = (workload.mask, workload.pattern) {
        let shape = workload.score_shape(extent);
        ensure!(
            shape.iter().map(|&length| length as f64).product::<f64>() <= MOST_IN_PATTERN,
            "--block-mask is checked against all its scores, and {shape:?} is beyond the limit of 2^30"
        );
    }
    let Workload { batch, seq_q, seq_k, heads, kv_heads, dim, dim_v, .. } = *workload;
    let scores = [workload.mask, workload.bias].into_iter().flatten();
    let shapes = [[batch, seq_q, heads, dim.max(dim_v)], [batch, seq_k, kv_heads, dim.max(dim_v)]];
    let tree =
        workload.tree.map(|(Tree::Shared(side) | Tree::PerSequence(side))| [1, batch, side, side]);
    let lists =
        workload.chosen.map(|(Chosen::Keys(n) | Chosen::AndStrays(n))| [batch, seq_q, 1, n]);
    let shapes = shapes.into_iter().chain(lists);
    for shape in scores.map(|extent| workload.score_shape(extent)).chain(shapes).chain(tree) {
        let elements: f64 = shape.iter().map(|&length| length as f64).product();
        ensure!(
            elements <= MOST_ELEMENTS,
            "a tensor of {shape:?} is beyond the limit of 2^36 elements"
        );
    }
    Ok(())
}
