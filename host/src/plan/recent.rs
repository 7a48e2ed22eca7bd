//! Dispatch's last answer. A model asks the same question in every layer, and working it out takes a
//! tenth of a small call.

use std::sync::Mutex;

use super::dispatch::Choice;
use super::family::Tile;
use super::needs::Needs;
use super::workload::Workload;
use crate::Result;
use crate::kernels::Kernels;

type Question = (Needs, Workload);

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

/// The last choice if `question` is the last one, or else what `choose` says. Being no closure,
/// that can depend on nothing else. No thread waits for another.
pub(super) fn recall_or<'d>(
    kernels: &'d Kernels,
    question: Question,
    choose: fn(&'d Kernels, &Question) -> Result<Choice<'d>>,
) -> Result<Choice<'d>> {
    let Ok(mut last) = kernels.recent.0.try_lock() else { return choose(kernels, &question) };
    if let Some((asked, Answer { kernel, tile, heads_per_tile, splits })) = *last
        && asked == question
    {
        return Ok(Choice { kernel: &kernels[kernel], tile, heads_per_tile, splits });
    }
    let choice @ Choice { kernel, tile, heads_per_tile, splits } = choose(kernels, &question)?;
    let position = kernels.iter().position(|known| std::ptr::eq(known, kernel));
    *last = position.map(|kernel| (question, Answer { kernel, tile, heads_per_tile, splits }));
    Ok(choice)
}
