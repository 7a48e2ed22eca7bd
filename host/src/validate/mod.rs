//! From what a caller gave to a problem that the kernels can trust, or to an error that names the
//! argument at fault.

mod append;
mod argument;
mod backward;
mod bias_gradient;
mod block_mask;
mod fp8;
mod modifiers;
mod results;
mod sequences;
mod wide;

use flashcore_kernels::abi::{Divisor, MAX_ROWS, MAX_SPLITS, Problem, Sweep, View, Window};
use flashcore_kernels::variants::{Element, Scores, Storage};

pub(crate) use self::append::{check_shared_columns, narrow_tensors};
pub(crate) use self::argument::{ALIGNMENT, Argument, Rows, dtype_of};
pub(crate) use self::backward::{BackwardRequest, backward};
pub(crate) use self::block_mask::MaskRequest;
pub(crate) use self::fp8::descale_view;
pub(crate) use self::modifiers::scores_of;
pub(crate) use self::results::{Results, not_in_place};
pub(crate) use self::wide::{NARROW_DIM, has_values_in_keys};
use crate::attention::{Optional, Settings};
use crate::error::require;
use crate::kernels::Kernel;
use crate::{Alignment, Attention, DType, Error, RawTensor, Result, Workspace};

type Call<'a> = Attention<'a, RawTensor>;

/// The widest value of any kernel.
const MAX_DIM_V: u32 = 512;

/// A valid forward call.
#[derive(Clone, Debug)]
pub(crate) struct Request {
    /// All but `pages.chunk_rows`, which depends on the kernel.
    pub problem: Problem,
    /// The type of the output.
    pub element: Element,
    /// How the attention kernel finds Q, K and V.
    pub storage: Storage,
    /// Whether they are first quantised into the workspace.
    pub quantize: bool,
    pub scores: Scores,
    pub results: Results,
    /// The most queries in one sequence, as far as the host can tell.
    pub max_queries: u32,
    /// The most keys in one sequence, as far as the host can tell.
    pub max_keys: u32,
    pub splits: Option<u32>,
    pub sm_margin: usize,
    pub append: Option<flashcore_kernels::abi::Append>,
}

pub(crate) fn forward(call: &Call) -> Result<Request> {
    // Every option is named, so that a new one does not compile until it has been given a place.
    let Optional {
        sinks,
        // For `sequences`.
        cu_seqlens_q: _,
        cu_seqlens_k: _,
        seqused_q: _,
        seqused_k: _,
        block_table: _,
        cache_batch_idx: _,
        left_padding: _,
        // For `modifiers`.
        alibi_slopes: _,
        mask: _,
        block_mask: _,
        tree_mask: _,
        bias: _,
        dropout_state: _,
        // For `fp8`.
        q_descale: _,
        k_descale: _,
        v_descale: _,
        // For `wide`.
        qv,
        key_indices: _,
        // For `append`.
        k_new: _,
        v_new: _,
        cu_seqlens_k_new: _,
        rotary_seqlens: _,
        rotary_cos: _,
        rotary_sin: _,
        // For `backward`.
        dlse: _,
    } = call.optional;
    let Settings {
        scale,
        causal,
        alignment,
        window_left,
        window_right,
        attention_chunk,
        sm_margin,
        max_seqlen_q,
        max_seqlen_k,
        splits,
        quantize,
        // For `modifiers`.
        softcap: _,
        block_mask_shape: _,
        dropout: _,
        // For `fp8`.
        out_dtype: _,
        // For `append`.
        rotary_layout: _,
        // For `Attention::plan`.
        kernel: _,
        // For the backward pass.
        backward_kernel: _,
        deterministic: _,
        bias_gradient: _,
    } = call.settings;
    let (element, storage) = fp8::types(call)?;
    let [q, k, v] = inputs(call)?;
    let layout = sequences::layout(call, &q, &k)?;
    let product_dim = q.dim + qv.map_or(0, |_| v.dim);
    let mut problem = Problem {
        q: q.view,
        k: k.view,
        v: v.view,
        queries: layout.queries,
        keys: layout.keys,
        pages: layout.pages,
        window: window(
            [window_left, if causal { Some(0) } else { window_right }],
            attention_chunk,
            alignment,
        )?,
        head_ratio: Divisor::new((q.heads / k.heads.max(1)).max(1)),
        batch: layout.batch,
        heads: q.heads,
        dim_qk: q.dim,
        dim_v: v.dim,
        scale: scale.unwrap_or((product_dim as f64).sqrt().recip() as f32),
        ..Problem::default()
    };
    require!(problem.scale.is_finite(), "scale", "is {}; it must be finite", problem.scale);
    if problem.keys.rows == 0 {
        // Never read, but a tensor map needs some valid address.
        problem.k = View { address: q.view.address, ..View::default() };
        problem.v = problem.k;
    }
    problem.sinks = Argument::vector("sinks", sinks, DType::F32, "[heads]", q.heads)?;
    problem.descales = fp8::descales(call, problem.batch, k.heads)?;
    modifiers::apply(call, &mut problem, dtype_of(element))?;
    problem.qv = wide::qv(call, &problem)?;
    problem.key_lists = wide::key_lists(call, &problem)?;
    let append = append::check(call, &mut problem, &k, dtype_of(element))?;
    wide::check_cache(call, &problem)?;
    if let Some(append) = append.as_ref().filter(|_| problem.keys.rows > 0) {
        check_shared_columns(append, "v_new")?;
    }
    let hinted = |hint: Option<usize>, rows: u32| hint.unwrap_or(usize::MAX).min(rows as usize);
    Ok(Request {
        element,
        storage,
        quantize,
        scores: scores_of(&problem),
        results: Results::new(call.q, v.dim, dtype_of(element)),
        max_queries: hinted(max_seqlen_q, problem.queries.longest) as u32,
        max_keys: hinted(max_seqlen_k, problem.keys.longest) as u32,
        splits: splits.map(split_count).transpose()?,
        sm_margin: sm_margin.unwrap_or(0),
        append,
        problem,
    })
}

impl Request {
    /// A call with plain scores takes on the score function of the `kernel` that it names, if no
    /// option stands for that.
    pub fn adopt_scores_of(&mut self, kernel: Option<&Kernel>) {
        let own = kernel.and_then(|kernel| kernel.variant.custom_scores());
        self.scores = own.filter(|_| self.scores == Scores::Plain).unwrap_or(self.scores);
    }
}

/// Q, K and V, each valid and in agreement with the others.
fn inputs(call: &Call) -> Result<[Rows; 3]> {
    let dtype = fp8::cache_dtype(call);
    let packed_queries = call.optional.cu_seqlens_q.is_some();
    let packed_keys = call.optional.cu_seqlens_k.is_some();
    let q = Argument::new("q", call.q).rows(call.q.dtype(), packed_queries)?;
    let k = Argument::new("k", call.k).rows(dtype, packed_keys)?;
    let v = Argument::new("v", call.v).rows(dtype, packed_keys)?;
    require!(k.dim == q.dim, "k", "has head dim {}, and `q` has {}; they must agree", k.dim, q.dim);
    require!(
        v.dim <= MAX_DIM_V,
        Unsupported("v"),
        "has head dim {}; it must be at most {MAX_DIM_V}",
        v.dim
    );
    require!(
        (v.entries, v.rows, v.heads) == (k.entries, k.rows, k.heads),
        "v",
        "has shape {:?}, and `k` has {:?}; only the last dimension may differ",
        call.v.shape(),
        call.k.shape()
    );
    require!(
        q.heads.is_multiple_of(k.heads),
        "k",
        "has {} heads, which do not divide the {} of `q`; heads are the last dimension but one",
        k.heads,
        q.heads
    );
    Ok([q, k, v])
}

fn window(sides: [Option<usize>; 2], chunk: Option<usize>, alignment: Alignment) -> Result<Window> {
    require!(chunk != Some(0), "attention_chunk", "is 0; leave it out, or use 1 or more");
    let widest =
        chunk.map_or(Window::ALL, |size| Window::of_chunks(size.min(MAX_ROWS as usize) as u32));
    let [left, right] =
        sides.map(|side| side.unwrap_or(usize::MAX).min(widest.left as usize) as u32);
    Ok(Window { left, right, bottom_right: (alignment == Alignment::BottomRight).into(), ..widest })
}

fn split_count(count: usize) -> Result<u32> {
    require!(
        (1..=MAX_SPLITS as usize).contains(&count),
        "splits",
        "is {count}; use 1 to {MAX_SPLITS}"
    );
    Ok(count as u32)
}

/// Numbers the vectors of `argument`, given as `[entries, rows, heads, vectors]`.
pub(crate) fn sweep(argument: &'static str, shape: [u32; 4]) -> Result<Sweep> {
    const MAX_VECTORS: u32 = 1 << 30;
    let count = shape.into_iter().fold(1, u32::saturating_mul);
    require!(
        count <= MAX_VECTORS,
        Unsupported(argument),
        "is too large for one call; cut the batch"
    );
    let [_, rows, heads, vectors] = shape.map(|size| Divisor::new(size.max(1)));
    Ok(Sweep { count, rows, heads, vectors })
}

pub(crate) fn workspace(Workspace { address, bytes }: Workspace, needed: usize) -> Result<()> {
    if bytes < needed {
        return Err(Error::WorkspaceTooSmall { needed, given: bytes });
    }
    require!(
        needed == 0 || (address != 0 && address.is_multiple_of(ALIGNMENT)),
        "workspace",
        "is at {address:#x}; it must be at a nonzero multiple of {ALIGNMENT} bytes"
    );
    Ok(())
}
