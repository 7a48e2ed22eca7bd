//! Which candidates are tried, and in what order. The same seed and times give the same search.

use anyhow::Result;
use itertools::Itertools;
use rand::SeedableRng;
use rand::rngs::SmallRng;
use rand::seq::{IndexedRandom, IteratorRandom, SliceRandom};
use serde::{Deserialize, Serialize};

use super::config::Within;
use super::space::{Candidate, Space};

/// In the distance to a mutant, a step on an axis that mutated counts this many times.
const MUTATED_WEIGHT: usize = 8;

/// The `[budget]` of a configuration.
#[derive(Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Budget {
    pub generations: Within<1, 1000>,
    pub population: Within<1, 10_000>,
    /// How many of the fastest so far are mutated.
    pub parents: Within<1, 1000>,
    pub failures_in_a_row: Within<1, 10_000>,
    /// Where the candidates of generation 0 come from,
    pub first: Source,
    /// and those of the others.
    pub later: Source,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Source {
    Grid,
    Random,
    /// Of the fastest so far; with none, as `Random`.
    Mutation,
}

impl Default for Budget {
    fn default() -> Self {
        Self {
            generations: Within(2),
            population: Within(12),
            parents: Within(3),
            failures_in_a_row: Within(6),
            first: Source::Random,
            later: Source::Mutation,
        }
    }
}

#[derive(Clone, Copy)]
pub enum Outcome {
    Failed,
    /// With its time in µs, unless there is no GPU.
    Correct(Option<f64>),
}

/// Where candidates are tried.
pub trait Laboratory {
    /// Whether it has the candidate's kernel, or can build it.
    fn offers(&self, candidate: &Candidate) -> bool;
    /// Does what is cheaper for a generation as a whole.
    fn prepare(&mut self, generation: &[&Candidate]) -> Result<()>;
    /// An error here ends the search; a candidate's own fault is an [`Outcome`].
    fn try_out(&mut self, candidate: &Candidate, generation: u32) -> Result<Outcome>;
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Ending {
    BudgetSpent,
    SpaceExhausted,
    FailuresInARow,
}

pub struct Search<'a> {
    space: &'a Space,
    budget: &'a Budget,
    random: SmallRng,
    untried: Vec<&'a Candidate>,
    /// The fastest first; without times, in the order of trial.
    correct: Vec<(&'a Candidate, Option<f64>)>,
}

impl<'a> Search<'a> {
    pub fn new(space: &'a Space, budget: &'a Budget, seed: u64) -> Self {
        let (random, untried) = (SmallRng::seed_from_u64(seed), space.candidates.iter().collect());
        Self { space, budget, random, untried, correct: Vec::new() }
    }

    pub fn run(&mut self, laboratory: &mut impl Laboratory) -> Result<Ending> {
        // What the budgets refuse is drawn all the same, so that the log says why it is missing.
        self.untried.retain(|c| c.refusal.is_some() || laboratory.offers(c));
        let mut failures = 0;
        for generation in 0..self.budget.generations.0 {
            let candidates = self.draw_generation(generation);
            if candidates.is_empty() && generation > 0 {
                return Ok(Ending::SpaceExhausted);
            }
            laboratory.prepare(&candidates)?;
            for candidate in candidates {
                failures += 1;
                if let Outcome::Correct(time_us) = laboratory.try_out(candidate, generation)? {
                    self.correct.push((candidate, time_us));
                    failures = 0;
                } else if failures == self.budget.failures_in_a_row.0 {
                    return Ok(Ending::FailuresInARow);
                }
            }
        }
        Ok(Ending::BudgetSpent)
    }

    /// The correct candidates, the fastest first.
    pub fn ranking(&self) -> impl Iterator<Item = &'a Candidate> + use<'a> {
        let time = |(_, time_us): &&(_, Option<f64>)| time_us.unwrap_or(f64::INFINITY);
        let sorted = self.correct.iter().sorted_by(|a, b| time(a).total_cmp(&time(b)));
        sorted.map(|(candidate, _)| *candidate).collect_vec().into_iter()
    }

    fn draw_generation(&mut self, generation: u32) -> Vec<&'a Candidate> {
        let source = if generation == 0 { self.budget.first } else { self.budget.later };
        let parents = self.ranking().take(self.budget.parents.0 as usize).collect_vec();
        let population = self.budget.population.0 as usize;
        let draw = |child: usize| {
            let drawn = if source == Source::Mutation && !parents.is_empty() {
                let (parent, sibling) = (parents[child % parents.len()], child / parents.len());
                let mutant = self.mutate(&parent.point, generation == 1, sibling);
                self.nearest(&mutant, &parent.point)
            } else {
                let is_allowed = |c: &&Candidate| generation > 0 || self.space.allows_at_first(c);
                let mut allowed = self.untried.iter().positions(is_allowed);
                match source {
                    Source::Grid => allowed.next(),
                    _ => allowed.choose(&mut self.random),
                }
            };
            Some(self.untried.remove(drawn?))
        };
        (0..population).map_while(draw).collect()
    }

    /// Changes one axis at random. When options have just been `unlocked`, every second child of a
    /// parent takes them, and its first child changes nothing else.
    fn mutate(&mut self, parent: &[usize], unlocked: bool, sibling: usize) -> Vec<usize> {
        let mut point = parent.to_vec();
        let axes = &self.space.axes;
        if unlocked && sibling.is_multiple_of(2) {
            for (at, axis) in point.iter_mut().zip(axes) {
                let new = (0..axis.options.len()).filter(|at| !axis.at_first.contains(at));
                *at = new.choose(&mut self.random).unwrap_or(*at);
            }
        }
        if point == parent || sibling > 0 {
            let is_free =
                |&axis: &usize| axes[axis].options.len() > 1 && point[axis] == parent[axis];
            if let Some(&axis) =
                (0..axes.len()).filter(is_free).collect_vec().choose(&mut self.random)
            {
                let others = (0..axes[axis].options.len()).filter(|&at| at != parent[axis]);
                point[axis] = others.choose(&mut self.random).unwrap_or(parent[axis]);
            }
        }
        point
    }

    /// The untried candidate within the budgets that is most like `mutant`; among equals, any.
    fn nearest(&mut self, mutant: &[usize], parent: &[usize]) -> Option<usize> {
        let distance = |&index: &usize| -> usize {
            let steps = |(axis, at): (usize, &usize)| {
                let weight = if mutant[axis] == parent[axis] { 1 } else { MUTATED_WEIGHT };
                weight * at.abs_diff(mutant[axis])
            };
            self.untried[index].point.iter().enumerate().map(steps).sum()
        };
        let mut viable = self.untried.iter().positions(|c| c.refusal.is_none()).collect_vec();
        viable.shuffle(&mut self.random);
        viable.into_iter().min_by_key(distance)
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use flashcore_kernels::variants::{Kernel, Reduce, Tiled};

    use super::*;
    use crate::tune::config::Config;

    /// Takes its times from a formula, whose least value is 1.
    struct Known {
        offers: fn(&Tiled) -> bool,
        fails: fn(usize) -> bool,
        tried: Vec<(u32, Tiled)>,
    }

    fn cost(c: &Tiled) -> f64 {
        let penalties = [
            (!c.use_wmma, 8.0),
            (c.reduce == Reduce::Serial, 1.5),
            (c.smem_stage == 1, 1.3),
            (c.vec_width < 8, 1.2),
            (c.num_warps < 8, 1.1),
            (c.block_n < 128, 1.05),
        ];
        let applying = penalties.iter().filter(|(applies, _)| *applies);
        applying.map(|(_, factor)| factor).product::<f64>() * f64::from(c.block_m) / 32.0
    }

    fn tiled(candidate: &Candidate) -> Tiled {
        let Kernel::Tiled(config) = candidate.variant.kernel else { panic!("another family") };
        config
    }

    impl Laboratory for Known {
        fn offers(&self, candidate: &Candidate) -> bool {
            (self.offers)(&tiled(candidate))
        }

        fn prepare(&mut self, _: &[&Candidate]) -> Result<()> {
            Ok(())
        }

        fn try_out(&mut self, candidate: &Candidate, generation: u32) -> Result<Outcome> {
            let fails = (self.fails)(self.tried.len());
            self.tried.push((generation, tiled(candidate)));
            Ok(if fails {
                Outcome::Failed
            } else {
                Outcome::Correct(Some(cost(&tiled(candidate))))
            })
        }
    }

    const SOUND: Known = Known { offers: |_| true, fails: |_| false, tried: Vec::new() };

    /// The default search, with some of its budget changed.
    fn run(seed: u64, mut known: Known, edit: fn(&mut Budget)) -> (Ending, Vec<(u32, Tiled)>) {
        let text = include_str!("../../../evo.toml");
        let mut config = Config::parse(Path::new("evo.toml"), text).unwrap();
        edit(&mut config.budget);
        (Search::new(&config.space, &config.budget, seed).run(&mut known).unwrap(), known.tried)
    }

    fn best(tried: &[(u32, Tiled)]) -> f64 {
        tried.iter().map(|(_, config)| cost(config)).fold(f64::INFINITY, f64::min)
    }

    #[test]
    fn the_default_search_gives_its_three_best_scalar_kernels_tensor_cores() {
        let (ending, tried) = run(1, SOUND, |_| {});
        assert_eq!(ending, Ending::BudgetSpent);
        assert_eq!(tried.iter().map(|(_, config)| config).unique().count(), 24);
        let (first, second) = tried.split_at(12);
        assert!(first.iter().all(|&(generation, config)| generation == 0 && !config.use_wmma));
        let parents = first.iter().sorted_by(|a, b| cost(&a.1).total_cmp(&cost(&b.1)));
        for (&(_, parent), &child) in parents.zip(&second[..3]) {
            assert_eq!(child, (1, Tiled { use_wmma: true, ..parent }));
        }
    }

    #[test]
    fn the_seed_decides_the_search() {
        assert_eq!(run(7, SOUND, |_| {}), run(7, SOUND, |_| {}));
        assert_ne!(run(7, SOUND, |_| {}), run(8, SOUND, |_| {}));
    }

    #[test]
    fn mutation_finds_the_optimum_that_as_many_random_draws_mostly_miss() {
        let hits = |edit| (0..10).filter(|&seed| best(&run(seed, SOUND, edit).1) == 1.0).count();
        assert!(hits(|budget| budget.generations = Within(5)) >= 9);
        assert!(
            hits(|budget| (budget.generations, budget.later) = (Within(5), Source::Random)) <= 5
        );
    }

    #[test]
    fn six_failures_in_a_row_end_it_and_five_do_not() {
        let (ending, tried) = run(1, Known { fails: |nth| nth >= 9, ..SOUND }, |_| {});
        assert_eq!((ending, tried.len()), (Ending::FailuresInARow, 15));
        let (ending, tried) = run(1, Known { fails: |nth| nth % 6 != 5, ..SOUND }, |_| {});
        assert_eq!((ending, tried.len()), (Ending::BudgetSpent, 24));
    }

    #[test]
    fn it_keeps_to_the_prebuilt_candidates_until_none_is_left() {
        let offers = |c: &Tiled| (c.block_m, c.block_n, c.num_warps) == (64, 64, 8);
        let (ending, tried) = run(1, Known { offers, ..SOUND }, |b| b.generations = Within(9));
        assert_eq!((ending, tried.len()), (Ending::SpaceExhausted, 16));
        assert!(tried.iter().all(|(_, config)| offers(config)));
    }
}
