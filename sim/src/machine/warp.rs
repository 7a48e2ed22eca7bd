//! A warp: its state, and how its lanes part and meet again.

use std::collections::VecDeque;

use super::clock::{Access, Clock, Groups};
use super::cluster::Cluster;
use super::refill;
use super::registers::{Registers, Role, Slot};
use super::shared::{CHUNK_BYTES, Value};
use super::step::{Flow, Step, Wait};
use super::timeline::{Rank, Stamp, Timeline};
use crate::decode::{Convergence, Instruction, Program};
use crate::fault::{Checked, InLane, Violation, violation};
use crate::lanes::{ALL_LANES, Lanes, Mask, WARP_SIZE, each, first};

pub const WARPS_PER_GROUP: usize = 4;

/// Lanes that are at the same instruction.
#[derive(Clone, Copy)]
struct Path {
    next: usize,
    lanes: Mask,
    state: State,
}

/// In the order of precedence when two paths merge.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum State {
    /// Its next instruction needs lanes that are elsewhere.
    Converging,
    Ready,
    /// It has given up this turn.
    Yielded,
}

/// An instruction's index, and a lane.
pub type Position = (usize, usize);

/// Part of a bulk store, which has left shared memory but not yet reached global memory.
pub struct PendingStore {
    pub epoch: u32,
    pub address: u64,
    pub bytes: u32,
    pub bits: u128,
    pub adds_f32: bool,
}

#[derive(Default)]
pub struct Warp {
    /// Its block.
    pub rank: Rank,
    pub index: usize,
    pub registers: Registers,
    /// Each lane's stack frame, chunk by chunk.
    pub local: Vec<Lanes<Value>>,
    /// The lanes that have not exited.
    pub live: Mask,
    pub clock: Clock,
    /// What it knows through `fence.mbarrier_init`, which vouches only for mbarriers being initialised.
    pub inits: Clock,
    pub copies: Groups,
    pub wgmmas: Groups,
    pub bulk_stores: Groups,
    pub pending_stores: VecDeque<PendingStore>,
    /// The registers of each lane, once `setmaxnreg` has changed their number.
    pub register_limit: Option<u32>,
    /// How often the cluster's barrier had opened when it arrived there, until it has waited.
    pub cluster_arrival: Option<u32>,
    /// Why and where it last gave up its turn.
    pub wait: Option<(Wait, Position)>,
    /// All paths but the one that is running.
    paths: Vec<Path>,
}

/// State.
impl Warp {
    /// Makes this the warp `index` of a new block, with `lanes` at the first instruction.
    pub fn start(&mut self, rank: Rank, index: usize, lanes: Mask, program: &Program) {
        let local_chunks = program.layout.local_bytes.div_ceil(CHUNK_BYTES) as usize;
        (self.rank, self.index) = (rank, index);
        self.registers.reset(program.slot_names.len());
        refill(&mut self.local, local_chunks, [Value::default(); WARP_SIZE]);
        self.live = lanes;
        (self.clock, self.inits) = Default::default();
        self.copies = Groups::new(rank, Timeline::copies(rank, index));
        self.wgmmas = Groups::new(rank, Timeline::wgmmas(rank, self.group()));
        self.bulk_stores = Groups::new(rank, Timeline::bulk_stores(rank, index));
        self.pending_stores.clear();
        (self.register_limit, self.cluster_arrival, self.wait) = (None, None, None);
        self.paths.clear();
        self.branch(lanes, 0);
        self.tick();
    }

    pub fn group(&self) -> usize {
        self.index / WARPS_PER_GROUP
    }

    pub fn stamp(&self, line: u32) -> Stamp {
        let timeline = Timeline::warp(self.rank, self.index);
        Stamp { timeline, rank: self.rank, epoch: self.clock.epoch(timeline), line }
    }

    /// An ordinary access to shared memory by this warp.
    pub fn access(&self, line: u32) -> Access<'_> {
        Access { stamp: self.stamp(line), clock: &self.clock }
    }

    /// Tells `others` all that this warp has done and seen, but nothing of what it does next.
    pub fn release(&mut self, others: &mut Clock) {
        others.join(&self.clock);
        self.tick();
    }

    pub fn fence_inits(&mut self) {
        self.inits.join(&self.clock);
        self.tick();
    }

    pub fn fence_proxy(&mut self) {
        self.clock.fence_proxy(self.rank);
        self.tick();
    }

    fn tick(&mut self) {
        let Stamp { timeline, epoch, .. } = self.stamp(0);
        self.clock.advance(timeline, epoch + 1);
    }

    /// The `wgmma` in flight that holds a register, if any.
    pub fn holder(&self, slot: Slot) -> Option<(Stamp, Role)> {
        Some(self.registers.holders[slot]).filter(|(stamp, _)| stamp.epoch > self.wgmmas.finished)
    }

    pub fn check_not_in_flight(
        &self,
        reads: &[Slot],
        writes: &[Slot],
        program: &Program,
    ) -> Checked {
        for (slots, written) in [(reads, false), (writes, true)] {
            for &slot in slots {
                if let Some((wgmma, role)) = self.holder(slot)
                    && (written || role == Role::Accumulator)
                {
                    let (name, verb) =
                        (&program.slot_names[slot], if written { "written" } else { "read" });
                    violation!(RegisterInFlight, "{name} is {verb} before the wait for {wgmma}");
                }
            }
        }
        Ok(())
    }
}

/// Control flow.
impl Warp {
    /// Sends lanes that are on no path to the instruction `next`.
    pub fn branch(&mut self, lanes: Mask, next: usize) {
        self.add_path(Path { next, lanes, state: State::Ready });
    }

    pub fn exit(&mut self, lanes: Mask) {
        self.live &= !lanes;
        self.wake(State::Converging);
    }

    /// Runs until every lane has exited or waits for another warp.
    pub fn take_turn(&mut self, cluster: &mut Cluster) -> Result<(), (Box<Violation>, Position)> {
        let program = cluster.grid.program;
        self.wake(State::Yielded);
        while let Some((index, _)) = self.first_ready(program) {
            let mut path = self.paths.swap_remove(index);
            let rival = self.first_ready(program).map_or(u32::MAX, |(_, rank)| rank);
            self.run(&mut path, rival, cluster)
                .map_err(|fault| (fault, (path.next, first(path.lanes))))?;
            self.add_path(path);
        }
        match self.paths.first() {
            Some(path) if self.paths.iter().all(|path| path.state == State::Converging) => {
                self.diverged(program).map_err(|fault| (fault, (path.next, first(path.lanes))))
            }
            _ => Ok(()),
        }
    }

    /// Runs a path until it branches, stops, or catches up with the path of rank `rival`.
    fn run(&mut self, path: &mut Path, rival: u32, cluster: &mut Cluster) -> Checked {
        let program = cluster.grid.program;
        let (block, peers) = cluster.split(self.rank);
        let mut step = Step { warp: self, block, peers, lanes: 0, line: 0 };
        loop {
            let instruction = &program.instructions[path.next];
            (step.lanes, step.line) = (path.lanes, instruction.line);
            if let Some(guard) = instruction.guard {
                step.check_defined(step.warp.registers.undefined(guard.slot), "the condition")?;
                step.lanes &= step.warp.registers.holds(guard);
            }
            if !step.has_converged(instruction.convergence, path.lanes)? {
                path.state = State::Converging;
                return Ok(());
            }
            let flow = step.execute(instruction).in_lane(first(step.lanes))?;
            if let Flow::Yield(wait) | Flow::Retry(wait) = flow {
                step.warp.wait = Some((wait, (path.next, first(step.lanes))));
                path.state = State::Yielded;
            }
            path.next += usize::from(!matches!(flow, Flow::Retry(_)));
            match flow {
                Flow::Next if program.ranks[path.next] < rival => continue,
                Flow::Leave => path.lanes &= !step.lanes,
                _ => {}
            }
            return Ok(());
        }
    }

    /// The index and rank of the path to run next.
    fn first_ready(&self, program: &Program) -> Option<(usize, u32)> {
        let ready = self.paths.iter().enumerate().filter(|(_, path)| path.state == State::Ready);
        ready.map(|(index, path)| (index, program.ranks[path.next])).min_by_key(|&(_, rank)| rank)
    }

    fn add_path(&mut self, path: Path) {
        if path.lanes == 0 {
            return;
        }
        match self.paths.iter_mut().find(|other| other.next == path.next) {
            Some(other) => {
                other.lanes |= path.lanes;
                other.state = other.state.max(path.state).max(State::Ready);
            }
            None => self.paths.push(path),
        }
    }

    fn wake(&mut self, state: State) {
        for path in self.paths.iter_mut().filter(|path| path.state == state) {
            path.state = State::Ready;
        }
    }

    fn diverged(&self, program: &Program) -> Checked {
        let describe = |path: &Path| {
            format!(
                "lanes {:#010x} are on line {}",
                path.lanes, program.instructions[path.next].line
            )
        };
        let places: Vec<_> = self.paths.iter().map(describe).collect();
        violation!(Divergence, "each part of the warp waits for the rest: {}", places.join(", "))
    }
}

impl Step<'_, '_> {
    #[inline(always)]
    fn execute(&mut self, instruction: &Instruction) -> Checked<Flow> {
        self.block.counters.by_class[instruction.class as usize] += 1;
        if self.lanes == 0 {
            return Ok(Flow::Next);
        }
        if self.warp.wgmmas.in_flight() {
            self.warp.check_not_in_flight(
                &instruction.reads,
                &instruction.writes,
                self.block.grid.program,
            )?;
        }
        (instruction.action)(self)
    }

    /// Whether all lanes that the instruction needs are among those `present`.
    #[inline(always)]
    fn has_converged(&self, convergence: Convergence, present: Mask) -> Checked<bool> {
        let needed = match convergence {
            Convergence::Any => return Ok(true),
            _ if self.lanes == 0 => return Ok(true),
            Convergence::Live => self.warp.live,
            Convergence::Whole => ALL_LANES,
            Convergence::Members(members) => {
                let members = self.control(members)?;
                if let Some(lane) = each(self.lanes).find(|&lane| members[lane] >> lane & 1 == 0) {
                    violation!(
                        Divergence,
                        "lane {lane} is not in its member mask {:#010x}",
                        members[lane]
                    );
                }
                each(self.lanes).fold(0, |all, lane| all | members[lane]) & self.warp.live
            }
        };
        let absent = needed & !self.lanes;
        if absent & (present | !self.warp.live) != 0 {
            violation!(
                Divergence,
                "only lanes {:#010x} of {needed:#010x} execute this",
                self.lanes
            );
        }
        Ok(absent == 0)
    }
}
