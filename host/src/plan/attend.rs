//! The attention kernel's launch, and what it needs before and after.

use flashcore_kernels::abi::{Clear, Forward, Output, Problem, Schedule, Shares};
use flashcore_kernels::variants::{self, UNTYPED};

use super::balance::BalancePlan;
use super::combine::CombinePlan;
use super::dispatch::Choice;
use super::family::Grid;
use super::launch::{Launch, Parameters};
use super::workload::Workload;
use super::{Machine, runs, schedule, spread};
use crate::Result;
use crate::kernels::{Kernel, Kernels};
use crate::validate::{ALIGNMENT, Request};

pub(super) struct Attend<'d> {
    pub choice: Choice<'d>,
    pub blocks: u32,
    schedule: Schedule,
    batch: u32,
    before: Option<(&'d Kernel, Before)>,
    combine: Option<CombinePlan<'d>>,
}

/// What a kernel must do first.
#[derive(Clone, Copy)]
enum Before {
    /// Zero the counter that items are drawn from.
    Clear,
    /// Do that, and make the schedule.
    Balance(BalancePlan),
}

impl<'d> Attend<'d> {
    /// Also adapts the request to the chosen kernel.
    pub fn new(
        request: &mut Request,
        choice: Choice<'d>,
        machine: Machine,
        kernels: &'d Kernels,
    ) -> Result<Self> {
        choice.family().prepare(&mut request.problem);
        let (load, slots) = (Workload::of(request), choice.tile.slots(machine));
        let mut schedule = schedule::number_items(request, &load, &choice)?;
        let in_runs = runs::cut(request, &load, &choice, machine, &schedule);
        let mut balance = BalancePlan::new(request, &load, &choice, machine, &mut schedule);
        if let Some(in_runs) = in_runs
            && (balance.is_some() || choice.splits > 1)
        {
            (schedule, balance) = (in_runs, None);
        }
        if choice.tile.grid == Grid::OnePerHostItem {
            // With fixed splits, the size of the batch must have no say in a sequence's result.
            let waves = if request.splits.is_some() { 1 } else { schedule.items.div_ceil(slots) };
            schedule.most_keys_alone = spread::most_keys_alone(&choice.tile, waves);
        }
        let (blocks, has_counter) = match choice.tile.grid {
            Grid::Persistent => (
                schedule.items.min(slots) * choice.tile.sms_per_item,
                schedule::needs_counter(&load, &schedule, slots),
            ),
            Grid::OnePerItem | Grid::OnePerHostItem | Grid::OnePerWholeTile => {
                (schedule.items * choice.tile.sms_per_item, false)
            }
        };

        let untyped = |kernel| machine.find(kernels, kernel, UNTYPED);
        let before = match balance {
            Some(balance) => Some((untyped(variants::Kernel::Balance)?, Before::Balance(balance))),
            None if has_counter => Some((untyped(variants::Kernel::Clear)?, Before::Clear)),
            None => None,
        };
        let kernel = || machine.find(kernels, variants::Kernel::Combine, request.element);
        let combine = match (balance, choice.splits) {
            _ if schedule.runs.are_given() => {
                Some(CombinePlan::of_runs(kernel()?, request, &schedule, machine)?)
            }
            (Some(balance), _) => {
                Some(CombinePlan::of_shares(kernel()?, request, balance.partial_rows, machine)?)
            }
            (None, 1) => None,
            (None, splits) => Some(CombinePlan::of_all_rows(kernel()?, request, splits)?),
        };
        Ok(Self { choice, blocks, schedule, batch: request.problem.batch, before, combine })
    }

    pub fn workspace_bytes(&self) -> u64 {
        self.partial_bytes()
            + match self.before {
                None => 0,
                Some((_, Before::Clear)) => ALIGNMENT,
                Some((_, Before::Balance(_))) => ALIGNMENT + Shares::bytes(self.batch),
            }
    }

    pub fn launches(
        &self,
        problem: Problem,
        output: Output,
        workspace: u64,
    ) -> impl Iterator<Item = Launch<'d>> {
        let partial = self.combine.as_ref().map(|combine| combine.partial(workspace));
        let mut forward = Forward {
            problem,
            output,
            partial: partial.unwrap_or_default(),
            schedule: self.schedule,
        };
        let before = self.before.map(|(kernel, before)| {
            let counter = workspace + self.partial_bytes();
            forward.schedule.counter = counter;
            let parameters = match before {
                Before::Clear => Parameters::Clear(Clear { counter }),
                Before::Balance(balance) => {
                    forward.schedule.shares = Shares { address: counter + ALIGNMENT };
                    Parameters::Balance(balance.parameters(forward))
                }
            };
            Launch { kernel, blocks: 1, parameters }
        });
        let Choice { kernel, tile, .. } = self.choice;
        let parameters = self.choice.family().parameters(kernel.variant.element, forward);
        let after = self.combine.as_ref().map(|combine| combine.launch(&forward, tile.scores));
        before.into_iter().chain([Launch { kernel, blocks: self.blocks, parameters }]).chain(after)
    }

    fn partial_bytes(&self) -> u64 {
        self.combine.as_ref().map_or(0, CombinePlan::workspace_bytes)
    }
}
