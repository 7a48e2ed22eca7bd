//! Dispatch's last answer. A model asks the same question in every layer, and working it out takes a
//! tenth of a small call.

use std::sync::Mutex;

use flashcore_kernels::variants::{Element, Scores};

use super::Machine;
use super::dispatch::{Choice, Tile};
use super::workload::Workload;
use crate::Result;
use crate::kernels::Kernels;

/// All that the choice among one set of default kernels depends on.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Question {
    pub machine: Machine,
    pub element: Element,
    pub dims: [u32; 2],
    pub scores: Scores,
    pub splits: Option<u32>,
    pub load: Workload,
}

/// A [`Choice`] that borrows nothing.
#[derive(Clone, Copy)]
struct Answer {
    kernel: usize,
    tile: Tile,
    heads_per_tile: u32,
    splits: u32,
}

/// Belongs to one set of kernels and tables.
#[derive(Default)]
pub(crate) struct Recent(Mutex<Option<(Question, Answer)>>);

impl Clone for Recent {
    /// A set is copied to be changed, so the copy starts afresh.
    fn clone(&self) -> Self {
        Self::default()
    }
}

/// The last choice if `question` is the last one, or else what `choose` says. No thread waits for
/// another.
pub(super) fn recall_or<'d>(
    kernels: &'d Kernels,
    question: Question,
    choose: impl FnOnce() -> Result<Choice<'d>>,
) -> Result<Choice<'d>> {
    let Ok(mut last) = kernels.recent.0.try_lock() else { return choose() };
    if let Some((asked, Answer { kernel, tile, heads_per_tile, splits })) = *last
        && asked == question
    {
        return Ok(Choice { kernel: &kernels[kernel], tile, heads_per_tile, splits });
    }
    let choice @ Choice { kernel, tile, heads_per_tile, splits } = choose()?;
    let position = kernels.iter().position(|known| std::ptr::eq(known, kernel));
    *last = position.map(|kernel| (question, Answer { kernel, tile, heads_per_tile, splits }));
    Ok(choice)
}
