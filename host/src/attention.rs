//! The description of one attention call.

use crate::{BlockMask, DType, RawTensor, Tensor};

/// Which position a query has among the keys, when their numbers differ.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Alignment {
    /// The last query is at the last key, as in decoding: query `i` is at `i + seq_k - seq_q`.
    #[default]
    BottomRight,
    /// The first query is at the first key, as in PyTorch: query `i` is at `i`.
    TopLeft,
}

/// Which two elements of a head a rotary embedding turns together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum RotaryLayout {
    /// Elements `2i` and `2i + 1`, as in GPT-J.
    Interleaved,
    /// Elements `i` and `i + rotary_dim / 2`, as in GPT-NeoX and Llama.
    Halves,
}

/// The options that are not tensors.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Settings<'a> {
    pub scale: Option<f32>,
    pub causal: bool,
    pub alignment: Alignment,
    pub window_left: Option<usize>,
    pub window_right: Option<usize>,
    pub attention_chunk: Option<usize>,
    pub softcap: Option<f32>,
    /// That of the block mask, whose storage is among the tensors.
    pub block_mask_shape: [usize; 4],
    pub max_seqlen_q: Option<usize>,
    pub max_seqlen_k: Option<usize>,
    pub rotary_layout: Option<RotaryLayout>,
    pub splits: Option<usize>,
    pub sm_margin: Option<usize>,
    pub kernel: Option<&'a str>,
    pub backward_kernel: Option<&'a str>,
    pub dropout: Dropout,
    pub deterministic: bool,
    pub out_dtype: Option<DType>,
    pub quantize: bool,
    pub bias_gradient: bool,
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Dropout {
    pub probability: f32,
    pub seed: u64,
    pub offset: u64,
}

/// Declares the optional tensors once, so that no walk over them can miss one.
macro_rules! optional_tensors {
    ($($name:ident),*) => {
        #[derive(Debug)]
        pub(crate) struct Optional<'a, T> {
            $(pub $name: Option<&'a T>,)*
        }

        impl<'a, T> Optional<'a, T> {
            const NONE: Self = Self { $($name: None,)* };

            fn map<U>(&self, convert: impl Fn(&'a T) -> &'a U) -> Optional<'a, U> {
                Optional { $($name: self.$name.map(&convert),)* }
            }

            fn given(&self) -> impl Iterator<Item = (&'static str, &'a T)> + use<'a, T> {
                let all = [$((stringify!($name), self.$name),)*];
                all.into_iter().filter_map(|(name, tensor)| Some((name, tensor?)))
            }
        }
    };
}

optional_tensors! {
    qv, key_indices,
    q_descale, k_descale, v_descale,
    alibi_slopes, sinks, mask, block_mask, bias, cu_seqlens_q, cu_seqlens_k, seqused_k, block_table,
    cache_batch_idx, left_padding, k_new, v_new, rotary_cos, rotary_sin, dropout_state, dlse,
    seqused_q, tree_mask, cu_seqlens_k_new, rotary_seqlens
}

/// One attention call: `softmax(scale * Q Kᵀ) V`, and the options that alter it.
///
/// With [`Tensor`]s, finish with [`forward`](Self::forward) or [`backward`](Self::backward). With
/// [`RawTensor`]s, finish with [`plan`](Self::plan) or [`plan_backward`](Self::plan_backward). All
/// checks are made there. Options combine freely, and most take either a value or an `Option` of one.
///
/// A score is scaled, then capped, then ALiBi and the bias are added, then masks apply. A query
/// that sees no key gets an output of 0 and an LSE of -∞.
#[derive(Debug)]
#[must_use = "nothing is computed before `forward` or a launch"]
pub struct Attention<'a, T = Tensor> {
    pub(crate) q: &'a T,
    pub(crate) k: &'a T,
    pub(crate) v: &'a T,
    pub(crate) optional: Optional<'a, T>,
    pub(crate) settings: Settings<'a>,
}

/// Defines methods that each set the optional field of the same name.
macro_rules! setters {
    ($($(#[$doc:meta])* $group:ident.$name:ident: $type:ty;)*) => {$(
        $(#[$doc])*
        pub fn $name(mut self, $name: impl Into<Option<$type>>) -> Self {
            self.$group.$name = $name.into();
            self
        }
    )*};
}

impl<'a, T> Attention<'a, T> {
    /// Attention of `q`, `[batch, seq_q, heads, dim]`, over `k`, `[batch, seq_k, kv_heads, dim]`,
    /// and `v`, `[batch, seq_k, kv_heads, dim_v]`: all `f16` or all `bf16`. Or `k` and `v` are
    /// `e4m3`, with [scales](Self::k_descale), and then `q` may be too.
    ///
    /// `heads` is a multiple of `kv_heads`, and the dims are multiples of 8, up to 576 and 512. The
    /// last dimension is contiguous; rows, addresses and the other strides are multiples of 16 bytes.
    pub fn new(q: &'a T, k: &'a T, v: &'a T) -> Self {
        Self { q, k, v, optional: Optional::NONE, settings: Settings::default() }
    }

    /// Whether a query sees only the keys up to its own [position](Self::alignment).
    pub fn causal(mut self, causal: bool) -> Self {
        self.settings.causal = causal;
        self
    }

    /// Where queries lie among the keys, for causal masks, windows and ALiBi.
    pub fn alignment(mut self, alignment: Alignment) -> Self {
        self.settings.alignment = alignment;
        self
    }

    /// Lets the query at position `p` see the keys from `p - left` to `p + right`, both included.
    /// `None` leaves a side unbounded.
    pub fn window(
        mut self,
        left: impl Into<Option<usize>>,
        right: impl Into<Option<usize>>,
    ) -> Self {
        (self.settings.window_left, self.settings.window_right) = (left.into(), right.into());
        self
    }

    setters! {
        /// What products of a query and a key are multiplied by: any finite number. By default,
        /// `1 / sqrt(dim)`.
        settings.scale: f32;
        /// Cuts the positions into chunks of this many, as Llama 4 does. A query sees only keys in
        /// the chunk of its own [position](Self::alignment). There is no backward pass.
        settings.attention_chunk: usize;
        /// Replaces each score by `softcap * tanh(score / softcap)`. It must be positive.
        settings.softcap: f32;
        /// Subtracts `slope * |position - key|` from each score: `f32`, `[heads]` or
        /// `[batch, heads]`.
        optional.alibi_slopes: &'a T;
        /// One logit for each head that joins the softmax and has no value: `f32`, `[heads]`.
        optional.sinks: &'a T;
        /// Hides the keys where it is false: `bool`, broadcast to `[batch, heads, seq_q, seq_k]`.
        ///
        /// Queries and keys count from the start of their sequence. Packed and paged sequences
        /// must be no longer than the mask: what lies beyond it is left out.
        ///
        /// A large call first finds the tiles that the mask hides whole, and skips them. A
        /// [`block_mask`](Self::block_mask) saves that pass over the mask.
        optional.mask: &'a T;
        /// Verifies a tree of speculated tokens: `bool`, `[n, n]` or `[batch, n, n]`. Where `[i, j]` is
        /// false, query `i` does not see the key at the [position](Self::alignment) of query `j`.
        ///
        /// Other keys, and queries from `n` on, are not affected. There is no backward pass.
        optional.tree_mask: &'a T;
        /// Is added to the scores: `f32` or the type of `q`, shaped as a [`mask`](Self::mask) is.
        optional.bias: &'a T;
        /// What the stored queries are multiplied by, as [`k_descale`](Self::k_descale) is for keys.
        /// The query heads of a KV head share one.
        optional.q_descale: &'a T;
        /// What the stored keys are multiplied by, if they are `e4m3`: `f32`, broadcast to
        /// `[batch, kv_heads]`. By default, 1. FP8 has no backward pass.
        optional.k_descale: &'a T;
        /// The same for the values.
        optional.v_descale: &'a T;
        /// The type of the output, if `q` is `e4m3`: `f16`, or by default `bf16`.
        settings.out_dtype: DType;
        /// Latent attention with its parts apart: a score is `scale * (q·k + qv·v)`, and the scale is by
        /// default `1 / sqrt(dim + dim_v)`. It is shaped as the output, and `dim` is at most 64.
        ///
        /// If `v` is the first columns of `k`, just pass that view. This needs Hopper, and has no
        /// backward pass.
        optional.qv: &'a T;
        /// The keys that each query sees, counted within its sequence: `i32`, `[batch, seq_q, count]`
        /// or `[total_q, count]`, with a `count` of up to 4,096.
        ///
        /// A number that is negative or past the sequence names no key, and a key that is named twice
        /// counts twice. Causal masks, windows and chunks still apply; masks, biases, ALiBi and
        /// dropout are refused. This needs Hopper, and has no backward pass.
        optional.key_indices: &'a T;
        /// Packs the queries: `q` and the output are `[total_q, heads, dim]`, the LSE is
        /// `[heads, total_q]`, and sequence `b` has the rows from element `b` of this `i32`
        /// `[batch + 1]` up to the next. Rows outside every sequence are not written.
        optional.cu_seqlens_q: &'a T;
        /// Packs the keys and values in the same way: they are `[total_k, kv_heads, dim]`.
        optional.cu_seqlens_k: &'a T;
        /// The most queries in any sequence. It guides the choice of kernel, and cuts nothing.
        settings.max_seqlen_q: usize;
        /// The most keys in any sequence. It guides the choice of kernel, and cuts nothing.
        settings.max_seqlen_k: usize;
        /// How many queries of each sequence are in use: `i32`, `[batch]`. The other rows of the
        /// results are not written.
        optional.seqused_q: &'a T;
        /// How many keys of each sequence are in use, left padding included: `i32`, `[batch]`.
        /// What the rest of the cache holds has no effect.
        optional.seqused_k: &'a T;
        /// Makes `k` and `v` a paged cache, `[pages, page_size, kv_heads, dim]`, with any page size.
        /// Each row of this `i32` `[batch, pages_per_sequence]` lists one sequence's pages in order.
        optional.block_table: &'a T;
        /// For each sequence, the entry of `k` and `v`, or the row of the block table, that holds
        /// its keys: `i32`, `[batch]`.
        optional.cache_batch_idx: &'a T;
        /// How many keys to skip at the start of each sequence: `i32`, `[batch]`. Not with pages.
        optional.left_padding: &'a T;
        /// Splits the keys of each query into this many parts, from 1 to 256, which run side by
        /// side. A sequence's result then does not depend on the rest of its batch, to the last
        /// bit. By default keys are split when the GPU would otherwise be idle: by each sequence's
        /// real length, where a batch's lengths are on the device.
        settings.splits: usize;
        /// Leaves this many SMs free while attention runs, for communication. It needs Hopper.
        settings.sm_margin: usize;
        /// Packs the [appended](Self::append) keys and values, as `[total_new, kv_heads, dim]`:
        /// `i32`, `[batch + 1]`.
        optional.cu_seqlens_k_new: &'a T;
        /// Takes the place of `seqused_k` in the [rotary](Self::rotary) positions: `i32`, `[batch]`.
        optional.rotary_seqlens: &'a T;
        /// Runs the kernel of this [name](crate::Device::kernel_names), not the one that looks
        /// fastest.
        settings.kernel: &'a str;
        /// Likewise, the [name](crate::Device::backward_kernel_names) of the backward kernel.
        settings.backward_kernel: &'a str;
        /// Is added to the seed and the offset of [`dropout`](Self::dropout) when the kernel runs,
        /// so that each replay of a CUDA graph can drop other weights: `i64`, `[2]`.
        optional.dropout_state: &'a T;
        /// The gradient of the loss with respect to the LSE, for a [backward](Self::backward) pass
        /// whose loss depends on that too: `f32`, shaped as the LSE is, with any strides. It has
        /// no effect where the LSE is -∞.
        optional.dlse: &'a T;
    }

    /// Hides keys as a [`mask`](Self::mask) does, but costs only what it keeps. Only its batch and
    /// heads broadcast. The head dims are at most 256.
    pub fn block_mask(mut self, block_mask: impl Into<Option<&'a BlockMask<T>>>) -> Self {
        let block_mask = block_mask.into();
        self.optional.block_mask = block_mask.map(|mask| &mask.storage);
        self.settings.block_mask_shape = block_mask.map_or([0; 4], |mask| mask.shape);
        self
    }

    /// Sets each softmax weight to 0 with a `probability` below 1, and divides the others by
    /// `1 - probability`. The same `seed` and `offset` drop the same weights, in both passes.
    pub fn dropout(mut self, probability: f32, seed: u64, offset: u64) -> Self {
        self.settings.dropout = Dropout { probability, seed, offset };
        self
    }

    /// Whether the [backward](Self::backward) pass adds up dQ in a fixed order, which can take
    /// longer, and gives the same bits on every run. Every other result is the same on every run anyway.
    pub fn deterministic(mut self, deterministic: bool) -> Self {
        self.settings.deterministic = deterministic;
        self
    }

    /// Whether 16-bit Q, K and V are first rounded to `e4m3`, with a scale for each sequence and KV
    /// head, and then multiplied on Hopper's FP8 tensor cores. The workspace holds the copies.
    ///
    /// This costs accuracy. The dims are multiples of 16, and there is no backward pass.
    pub fn quantize(mut self, quantize: bool) -> Self {
        self.settings.quantize = quantize;
        self
    }

    /// Whether the [backward](Self::backward) pass also gives the gradient of the
    /// [`bias`](Self::bias), as [`dbias`](crate::Gradients::dbias).
    pub fn bias_gradient(mut self, bias_gradient: bool) -> Self {
        self.settings.bias_gradient = bias_gradient;
        self
    }

    /// First **writes** new keys and values, `[batch, seq_new, kv_heads, dim]`, into `k` and `v`
    /// from row [`seqused_k`](Self::seqused_k) on, and then attends to them too.
    ///
    /// A row is dropped if it does not fit the cache, or if its sequence's length, cache index or
    /// page is out of range. `seqused_k` itself is left as it was.
    ///
    /// Into an `e4m3` cache, `e4m3` rows go as they are. Rows of the output's type are divided by
    /// their [scale](Self::k_descale) and rounded, and saturate at ±448.
    pub fn append(mut self, k_new: &'a T, v_new: &'a T) -> Self {
        (self.optional.k_new, self.optional.v_new) = (Some(k_new), Some(v_new));
        self
    }

    /// Rotates the first `rotary_dim` elements, a multiple of 16, of the queries and the
    /// [appended](Self::append) keys. `cos` and `sin` have the output's type, and a row of
    /// `rotary_dim / 2` for each row of the cache.
    ///
    /// New key `i` is at `seqused_k + i`. So is query `i` under a causal mask, a window or chunks;
    /// otherwise every query is at `seqused_k`. `q` itself is left as it was.
    pub fn rotary(mut self, cos: &'a T, sin: &'a T, layout: RotaryLayout) -> Self {
        (self.optional.rotary_cos, self.optional.rotary_sin) = (Some(cos), Some(sin));
        self.settings.rotary_layout = Some(layout);
        self
    }

    /// Every tensor that was given, with its name.
    pub(crate) fn tensors(&self) -> impl Iterator<Item = (&'static str, &'a T)> + use<'a, T> {
        [("q", self.q), ("k", self.k), ("v", self.v)].into_iter().chain(self.optional.given())
    }

    pub(crate) fn to_raw(&self) -> Attention<'a, RawTensor>
    where
        T: AsRef<RawTensor>,
    {
        let [q, k, v] = [self.q, self.k, self.v].map(T::as_ref);
        Attention { q, k, v, optional: self.optional.map(T::as_ref), settings: self.settings }
    }
}

impl<T> Clone for Attention<'_, T> {
    fn clone(&self) -> Self {
        Self { optional: self.optional.map(|tensor| tensor), ..*self }
    }
}
