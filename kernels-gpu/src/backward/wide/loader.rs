//! The warp that draws the block's work, and drives TMA.

use super::sweep::{Work, panels};
use super::{Config, Dim, Queue, Shared, Sweep};
use crate::abi::Backward;
use crate::backward::rows::Rows;
use crate::isa::tma::Map;
use crate::isa::warp::{lane_id, sync_warp};
use crate::tile::Patch;

pub(super) struct Loader<'a, C: Config> {
    pub params: &'a Backward,
    pub shared: Shared<C>,
    pub patch: Patch,
}

impl<C: Config> Loader<'_, C> {
    /// Loads all work of one kind. Each pair of maps is that of K and V, or of Q and dO.
    pub fn run<W: Work>(&mut self, mut queue: Queue<W>, staying: [Map; 2], passing: [Map; 2]) {
        let params = self.params;
        let for_scores = (passing[0], params.problem.dim_qk);
        let for_values = (passing[1], params.problem.dim_v);
        while let Some(work) = W::next(params, &C::TILE) {
            queue.acquire().send_work(Some(work));
            self.load_staying(work.staying(), staying);
            for &sweep in W::SWEEPS {
                let (first, second) = match sweep {
                    Sweep::Dv => (for_scores, for_values),
                    Sweep::Dk | Sweep::Dq => (for_values, for_scores),
                };
                for nth in work.step_numbers() {
                    let (_, step) = work.scores(params, &C::TILE, nth);
                    params.strips.load_statistics(step.strip, self.shared.statistics.acquire());
                    let rows = work.passing(params, &C::TILE, nth);
                    self.pass::<W>(rows, first);
                    self.pass::<W>(rows, second);
                }
            }
        }
        queue.acquire().send_work(None);
    }

    /// What follows a sequence may stay in these tiles: it reaches only its own rows of the gradient,
    /// which are not stored.
    fn load_staying(&mut self, rows: Rows, maps: [Map; 2]) {
        let (first, second) = (maps[0].streaming(), maps[1].streaming());
        // The buffers come free only just before they are needed again: too late for a trip to memory.
        if lane_id() == 0 {
            rows.prefetch::<Dim>(first);
            rows.prefetch::<Dim>(second);
        }
        sync_warp();
        // SAFETY: the stages are ours to fill.
        unsafe {
            self.shared.staying.acquire().fill(|tile, done| rows.copy(first, 0, tile, done));
            self.shared.staying.acquire().fill(|tile, done| rows.copy(second, 0, tile, done));
        }
    }

    /// Loads one operand's panels for a step.
    fn pass<W: Work>(&mut self, rows: Rows, (map, dim): (Map, u32)) {
        let left = rows.left_in(W::passing_tensor(&self.params.problem));
        for panel in 0..panels(dim) {
            // SAFETY: the stage is ours to fill.
            let copy = |tile, done| unsafe { rows.copy(map, panel, tile, done) };
            self.shared.passing.acquire().fill_rows(left, &mut self.patch, copy);
        }
    }
}
