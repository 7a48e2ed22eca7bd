//! Workloads with latent attention, or with a list of keys for each query.

use flashcore_reference::{Problem, Tensor};
use rand::Rng;

use super::Workload;

/// How a call is told that each value is the start of its key.
#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Latent {
    /// `v` is a view of `k`.
    View,
    /// `qv` and `v` have the first columns, and `q` and `k` the others.
    Qv,
}

/// How many keys each query has a list of.
#[derive(Clone, Copy, Debug)]
pub enum Chosen {
    /// They are drawn from its sequence, with replacement.
    Keys(usize),
    /// Likewise, but every other query's list also has numbers that name no key.
    AndStrays(usize),
}

impl Workload {
    pub fn latent(self, form: Latent) -> Self {
        Self { latent: Some(form), ..self }
    }

    pub fn chosen(self, lists: Chosen) -> Self {
        Self { chosen: Some(lists), ..self }
    }

    /// Makes V the first columns of K, if the workload is latent.
    pub fn share_values(&self, problem: &mut Problem) {
        if self.latent.is_some() {
            problem.v = problem.k.first_columns(self.dim_v);
        }
    }

    pub(super) fn key_lists(&self, problem: &Problem, random: &mut impl Rng) -> Option<Tensor> {
        let chosen @ (Chosen::Keys(count) | Chosen::AndStrays(count)) = self.chosen?;
        let [entries, rows, ..] = problem.q.shape();
        let mut lists = Tensor::filled([entries, rows, 1, count], -1.0);
        for row in problem.rows().filter(|row| row.head == 0) {
            let keys = problem.seq_k(row.sequence) as i32;
            let strays = [-1, keys, keys + 70, i32::MAX, i32::MIN];
            let has_strays = matches!(chosen, Chosen::AndStrays(_)) && row.query % 2 == 0;
            lists.row_mut(problem.query_index(row)).fill_with(|| {
                let is_stray = keys == 0 || has_strays && random.random_ratio(1, 4);
                let pick =
                    random.random_range(0..if is_stray { strays.len() as i32 } else { keys });
                (if is_stray { strays[pick as usize] } else { pick }) as f32
            });
        }
        Some(lists)
    }
}
