//! Runs one block after another: gives warps their turns, and finds deadlocks.

use std::mem::{replace, take};
use std::sync::Mutex;
use std::time::Duration;

use super::barriers::Barrier;
use super::block::Block;
use super::random::Random;
use super::shared::SharedMemory;
use super::step::Wait;
use super::warp::{Position, WARPS_PER_GROUP, Warp};
use crate::decode::{Preset, Special};
use crate::fault::Violation;
use crate::grid::{Grid, coordinates};
use crate::lanes::{ALL_LANES, WARP_SIZE, array_of, each, mask_where};
use crate::{Counters, Fault, FaultKind};

/// A block in which nothing has happened for this many rounds is spinning for ever.
const DEADLOCK_ROUNDS: u32 = 2000;
/// A warpgroup gets up to 2 to this power of turns in a row, so that it can run far ahead of others.
const MAX_BURST_LOG2: u64 = 6;

pub struct Multiprocessor<'g> {
    block: Block<'g>,
    index: u64,
    warps: Vec<Warp>,
    random: Random,
    /// Whether the registers hold the presets that are the same in every block.
    has_presets: bool,
}

/// The warps and shared memories of finished launches. For a small launch, getting these megabytes
/// from the operating system would cost as much as all the rest.
static SPARE: Mutex<Vec<(Vec<Warp>, SharedMemory)>> = Mutex::new(Vec::new());

impl Drop for Multiprocessor<'_> {
    fn drop(&mut self) {
        if let Ok(mut spare) = SPARE.lock() {
            spare.push((take(&mut self.warps), take(&mut self.block.shared)));
        }
    }
}

impl<'g> Multiprocessor<'g> {
    pub fn new(grid: &'g Grid<'g>) -> Self {
        let (mut warps, shared) =
            SPARE.lock().ok().and_then(|mut spare| spare.pop()).unwrap_or_default();
        let count = (grid.launch.threads() as usize).div_ceil(WARP_SIZE);

        warps.resize_with(count, Warp::default);
        Self {
            block: Block::new(grid, shared, count),
            index: 0,
            warps,
            random: Random(0),
            has_presets: false,
        }
    }

    pub fn run(&mut self, index: u64) -> Result<Counters, Box<Fault>> {
        self.start(index);
        let grid = self.block.grid;
        let (mut idle_rounds, mut idle_since) = (0, 0);
        while self.block.live_warps > 0 {
            if self.run_round()? {
                grid.note_busy_round();
                idle_rounds = 0;
                continue;
            }
            idle_rounds += 1;
            let polls = self.polls_global_memory();
            if polls && grid.runs_several() {
                std::thread::sleep(Duration::from_micros(50));
            }
            if polls && replace(&mut idle_since, grid.busy_rounds()) != idle_since {
                idle_rounds = 0;
            }
            if idle_rounds > DEADLOCK_ROUNDS && (!polls || grid.all_are_stalled(index, idle_since))
            {
                return Err(self.deadlock());
            }
        }
        Ok(self.block.counters.clone())
    }

    fn start(&mut self, index: u64) {
        let grid @ Grid { program, launch, .. } = self.block.grid;
        self.block = Block::new(grid, take(&mut self.block.shared), self.warps.len());
        self.block.shared.reset(program.layout.dynamic_shared + launch.shared_bytes);
        for (index, warp) in self.warps.iter_mut().enumerate() {
            let threads_left = launch.threads() as usize - index * WARP_SIZE;
            warp.start(index, mask_where(|lane| lane < threads_left), program);
        }
        self.index = index;
        self.random = Random(Random(launch.seed).next() ^ index);
        self.write_presets();
    }

    fn write_presets(&mut self) {
        let Grid { program, launch, .. } = self.block.grid;
        let has_presets = replace(&mut self.has_presets, true);
        let wanted = |preset| !has_presets || matches!(preset, Preset::Special(Special::Block(_)));
        let block = coordinates(self.index, launch.grid);
        for &(slot, preset) in program.presets.iter().filter(|(_, preset)| wanted(*preset)) {
            for warp in &mut self.warps {
                let words = array_of(|lane| match preset {
                    Preset::Constant(word) => word,
                    Preset::Special(Special::Thread(axis)) => {
                        thread(warp, lane, launch.block)[axis]
                    }
                    Preset::Special(Special::BlockDim(axis)) => launch.block[axis],
                    Preset::Special(Special::Block(axis)) => block[axis],
                    Preset::Special(Special::GridDim(axis)) => launch.grid[axis],
                    Preset::Special(Special::Lane) => lane as u32,
                    Preset::Special(Special::Warp) => warp.index as u32,
                    Preset::Special(Special::DynamicSharedBytes) => launch.shared_bytes,
                });
                warp.registers.write(slot, ALL_LANES, &words, 0);
            }
        }
    }

    /// Gives every warp at least one turn, and says whether anything happened.
    fn run_round(&mut self) -> Result<bool, Box<Fault>> {
        let events = self.block.events;
        for group in self.random.order(self.block.warpgroups.len()) {
            let first = group * WARPS_PER_GROUP;
            for _ in 0..1 << (self.random.next() % (MAX_BURST_LOG2 + 1)) {
                let events = self.block.events;
                for warp in self.random.order(WARPS_PER_GROUP.min(self.warps.len() - first)) {
                    self.give_turn(first + warp)?;
                }
                if self.block.events == events {
                    break;
                }
            }
        }
        Ok(self.block.events != events)
    }

    fn give_turn(&mut self, index: usize) -> Result<(), Box<Fault>> {
        let (warp, block) = (&mut self.warps[index], &mut self.block);
        match warp.wait {
            Some((Wait::Barrier { id, openings }, _)) => {
                if block.barriers[id].gate.openings == openings {
                    return Ok(());
                }
                warp.clock.join(&block.barriers[id].released);
            }
            Some((Wait::Warpgroup { openings }, _))
                if block.warpgroups[warp.group()].gate.openings == openings =>
            {
                return Ok(());
            }
            _ => {}
        }
        warp.wait = None;
        warp.take_turn(block)
            .map_err(|(violation, position)| self.fault(index, position, *violation))
    }

    fn polls_global_memory(&self) -> bool {
        let polls = |warp: &Warp| matches!(warp.wait, Some((Wait::Flag { global: true, .. }, _)));
        self.warps.iter().any(polls)
    }

    fn deadlock(&mut self) -> Box<Fault> {
        let waits: Vec<_> =
            self.warps.iter().filter_map(|warp| Some((warp.index, warp.wait?))).collect();
        let mut causes: Vec<(Vec<usize>, String)> = Vec::new();
        for &(warp, (wait, (instruction, _))) in &waits {
            let line = self.block.grid.program.instructions[instruction].line;
            let cause = format!("on line {line} for {}", self.describe(warp, wait));
            match causes.iter_mut().find(|(_, known)| *known == cause) {
                Some((warps, _)) => warps.push(warp),
                None => causes.push((vec![warp], cause)),
            }
        }
        let causes: Vec<_> =
            causes.iter().map(|(warps, cause)| format!("warps {warps:?} wait {cause}")).collect();
        let (warp, (_, position)) = waits[0];
        self.fault(
            warp,
            position,
            Violation { kind: FaultKind::Deadlock, detail: causes.join("; "), lane: None },
        )
    }

    fn describe(&mut self, warp: usize, wait: Wait) -> String {
        match wait {
            Wait::Barrier { id, .. } => {
                let Barrier { gate, threads, .. } = &self.block.barriers[id];
                let arrived: Vec<_> = each(gate.arrived).collect();
                let needed =
                    threads.map_or(self.block.live_warps, |threads| threads / WARP_SIZE as u32);
                format!("barrier {id} (it needs {needed} warps, and has {arrived:?})")
            }
            Wait::Warpgroup { .. } => format!("the rest of warpgroup {}", warp / WARPS_PER_GROUP),
            Wait::Mbarrier { address } => self
                .block
                .mbarriers
                .at(address)
                .map_or_else(|gone| gone.detail, |found| found.to_string()),
            Wait::Flag { address, .. } => format!("a change at address {address:#x}"),
            Wait::Registers => "registers that no warp frees".into(),
        }
    }

    fn fault(
        &self,
        warp: usize,
        (instruction, lane): Position,
        violation: Violation,
    ) -> Box<Fault> {
        let Grid { program, launch, .. } = self.block.grid;
        Box::new(Fault {
            kind: violation.kind,
            kernel: program.name.clone(),
            line: program.instructions[instruction].line,
            instruction: program.instructions[instruction].mnemonic.clone(),
            block: coordinates(self.index, launch.grid),
            thread: thread(&self.warps[warp], violation.lane.unwrap_or(lane), launch.block),
            detail: violation.detail,
        })
    }
}

fn thread(warp: &Warp, lane: usize, block: [u32; 3]) -> [u32; 3] {
    coordinates((warp.index * WARP_SIZE + lane) as u64, block)
}
