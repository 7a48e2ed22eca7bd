//! The options on which the backward kernels differ.

use crate::plan::needs::Uses;

/// Which of them a call uses. Each kernel's planner names every field, and so must take a side on
/// a new one.
#[derive(Clone, Copy)]
pub(crate) struct Demands {
    /// `Needs::admit` holds every family to this.
    pub block_mask: bool,
    pub sm_margin: bool,
}

impl Demands {
    pub fn of(uses: Uses) -> Self {
        let Uses {
            block_mask,
            sm_margin,
            // Every kernel whose scores serve the call has these.
            softcap: _,
            alibi_slopes: _,
            bias: _,
            mask: _,
            dropout: _,
            scale_above_one: _,
            // Validation has refused these.
            attention_chunk: _,
            tree_mask: _,
            qv: _,
            key_indices: _,
            block_table: _,
            small_pages: _,
        } = uses;
        Self { block_mask, sm_margin }
    }
}
