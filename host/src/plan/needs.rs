//! All that decides whether a kernel can run a call.
//!
//! Dispatch sees this and the [`Workload`](super::workload::Workload), and never the request. The
//! two are thus a complete key for its [memo](super::recent).

use flashcore_kernels::abi::{Modifiers, Pages, Problem, Window};
use flashcore_kernels::variants::{Element, Scores, Storage};

use super::Machine;
use crate::Arch;
use crate::error::require;
use crate::kernels::Kernel;
use crate::validate::{NARROW_DIM, Request, has_values_in_keys};

#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Needs {
    pub machine: Machine,
    pub element: Element,
    pub storage: Storage,
    pub dim_qk: u32,
    pub dim_v: u32,
    /// Whether V is a view of the start of K.
    pub has_values_in_keys: bool,
    pub scores: Scores,
    pub splits: Option<u32>,
    /// Whether each head has its own lists of a block mask, so that no tile can have several heads.
    pub has_lists_per_head: bool,
    /// Whether each sequence has one query that is surely used, and nothing is packed.
    pub is_simple_decode: bool,
    pub uses: Uses,
}

/// Which of the options that some family lacks the call uses.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Uses {
    pub attention_chunk: bool,
    pub softcap: bool,
    pub alibi_slopes: bool,
    pub bias: bool,
    pub mask: bool,
    /// [`Needs::admit`] holds every family to this.
    pub block_mask: bool,
    pub tree_mask: bool,
    pub qv: bool,
    pub key_indices: bool,
    pub dropout: bool,
    pub block_table: bool,
    /// Pages that TMA cannot copy.
    pub small_pages: bool,
    pub sm_margin: bool,
    pub scale_above_one: bool,
}

impl Needs {
    /// The patterns name every field, so that a new one must be sorted: `_` is for what every
    /// family gets from the shared layers, or from another kernel.
    pub fn of(request: &Request, machine: Machine) -> Self {
        let Request {
            ref problem,
            element,
            storage,
            scores,
            splits,
            sm_margin,
            results: _,
            max_queries: _,
            max_keys: _,
            append: _,
            quantize: _,
        } = *request;
        let Problem {
            pages,
            block_mask,
            modifiers: Modifiers { softcap, bias_type: _, slopes, bias, mask, tree, dropout },
            dim_qk,
            dim_v,
            scale,
            q: _,
            k: _,
            v: _,
            queries,
            keys,
            sinks: _,
            window,
            head_ratio: _,
            batch: _,
            heads: _,
            unused: _,
            descales: _,
            qv,
            key_lists,
        } = *problem;
        let uses = Uses {
            attention_chunk: window.chunk != Window::ALL.chunk,
            softcap: softcap != 0.0,
            alibi_slopes: slopes.address != 0,
            bias: bias.rows.address != 0,
            mask: mask.rows.address != 0,
            block_mask: block_mask.is_given(),
            tree_mask: tree.size != 0,
            qv: qv.address != 0,
            key_indices: key_lists.address != 0,
            small_pages: pages.table != 0 && !pages.rows.get().is_multiple_of(Pages::TMA_ROWS),
            sm_margin: sm_margin > 0,
            dropout: dropout.threshold != 0,
            block_table: pages.table != 0,
            scale_above_one: scale.abs() > 1.0,
        };
        let has_lists_per_head = block_mask.varies_by_head();
        let has_lone_queries = queries.rows == 1 && !queries.may_leave_rows_out();
        let is_simple_decode = has_lone_queries && keys.starts | keys.appended_starts == 0;
        let has_values_in_keys = has_values_in_keys(problem);
        Self {
            machine,
            element,
            storage,
            dim_qk,
            dim_v,
            has_values_in_keys,
            scores,
            splits,
            has_lists_per_head,
            is_simple_decode,
            uses,
        }
    }

    /// For a call that no kernel fits: blames its block mask, if it has one that may be the cause.
    pub fn refuse_block_mask(&self) -> crate::Result<()> {
        let is_narrow = self.storage == Storage::Half && self.dim_qk.max(self.dim_v) <= NARROW_DIM;
        require!(
            !self.uses.block_mask || (is_narrow && !self.uses.qv && !self.uses.key_indices),
            Unsupported("block_mask"),
            "needs f16 or bf16 inputs, head dims of at most {NARROW_DIM}, and no `qv` or `key_indices`"
        );
        require!(
            !(self.uses.block_mask && self.uses.sm_margin && self.machine.arch == Arch::Sm90a),
            Unsupported("sm_margin"),
            "goes with `block_mask` and a score modifier, such as `softcap`, only up to head dim 128; \
             leave it out, or give a bool `mask`"
        );
        Ok(())
    }

    /// Refuses the call, unless the widest `dims` of this pass's kernels are wide enough for it.
    pub fn require_width(
        &self,
        pass: &str,
        dims: impl Iterator<Item = [u32; 2]>,
    ) -> crate::Result<()> {
        let Self { dim_qk, dim_v, machine, .. } = self;
        let [keys, values] = dims.max().unwrap_or([*dim_qk, *dim_v]);
        require!(
            keys >= *dim_qk && values >= *dim_v,
            Unsupported("q"),
            "has head dim {dim_qk}, and `v` has {dim_v}; the {pass} pass on {} takes up to {keys} and {values}",
            machine.arch
        );
        Ok(())
    }

    /// Whether dispatch considers a kernel that fits, and has these `scores`.
    pub fn may_pick(&self, scores: Scores) -> bool {
        self.scores != Scores::Plain || scores == Scores::Plain
    }

    /// Says why not, unless a kernel with these head dims and scores can run the call.
    pub fn admit(
        &self,
        kernel: &Kernel,
        [dim_qk, dim_v]: [u32; 2],
        scores: Scores,
    ) -> Result<(), &'static str> {
        if kernel.variant.element != self.element {
            Err("it is for the other element type")
        } else if dim_qk < self.dim_qk || dim_v < self.dim_v {
            Err("its head dim is too small")
        } else if kernel.variant.is_listed() != self.uses.block_mask {
            Err(if self.uses.block_mask {
                "it takes no `block_mask`"
            } else {
                "it needs a `block_mask`"
            })
        } else if !scores.serve(self.scores) {
            Err(match scores {
                _ if self.scores.is_custom() => "it lacks the score function of `kernel`",
                Scores::Plain => "it applies no score modifiers, and only ordinary positive scales",
                _ if scores.is_custom() => {
                    "its score function is only for a call whose `kernel` has it too, and that has no score modifiers"
                }
                _ => {
                    "it is only for calls with the one score modifier in its name, and factors of ordinary size"
                }
            })
        } else if !self.machine.arch.runs(&kernel.variant) {
            Err("it is for another architecture")
        } else {
            Ok(())
        }
    }
}
