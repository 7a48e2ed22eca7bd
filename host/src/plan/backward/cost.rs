//! How long a backward kernel should take, and so into how many shares its blocks of keys are best cut.

use flashcore_kernels::abi::{KeySchedule, Window};

use super::family::{Description, Dq};
use crate::plan::Machine;
use crate::plan::workload::Workload;
use crate::validate::Request;

/// The numbers of shares that are worth telling apart.
const SHARES: [u32; 15] = [2, 3, 4, 5, 6, 7, 8, 10, 12, 14, 16, 20, 24, 32, 64];
/// Where blocks run longest first, all but the shortest have the same number of shares. Those then
/// run longest first too, and the grid ends evenly. A block is short below this part of the longest.
const SHORT_BLOCK_PART: u32 = 8;
/// The last kernel reads a block's slots one after another.
pub(super) const MOST_SLOTS: u32 = 8;
/// The bytes that one SM writes to L2 in a cycle.
const SM_BYTES_PER_CYCLE: f32 = 24.0;
/// The bytes that the first and the last kernel move in a cycle.
const CARD_BYTES_PER_CYCLE: f32 = 1700.0;
/// From one share's last write to the first write of the next in its slot.
const TURN_CYCLES: f32 = 1500.0;
/// What the last kernel takes to add up slots, beyond moving their bytes.
const JOIN_CYCLES: f32 = 3000.0;

/// How the last blocks of keys are cut; see [`KeyShares`](flashcore_kernels::abi::KeyShares).
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Sharing {
    pub blocks: u32,
    pub most: u32,
    pub steps: u32,
    pub slots: u32,
}

/// The time that one kernel takes on a problem that is not empty.
pub(super) struct Model {
    kernel: Description,
    /// The blocks of keys that are numbered; in a packed batch some have no work.
    numbered_blocks: u32,
    /// Those of a [section](flashcore_kernels::abi::Order), which starts with long ones again.
    section_blocks: u32,
    /// Those that have work.
    blocks: f32,
    mean_steps: f32,
    most_steps: u32,
    is_even: bool,
    /// Whether long blocks may follow short ones.
    is_shuffled: bool,
    /// The work items that run at once.
    places: u32,
    /// The time that does not depend on how the blocks are cut.
    other_cycles: f32,
}

impl Model {
    pub fn new(
        request: &Request,
        kernel: Description,
        schedule: &KeySchedule,
        sum_bytes: u64,
        machine: Machine,
    ) -> Self {
        let (load, tile) = (Workload::of(request), kernel.tile);
        // The queries that a block of keys visits are the keys of a tile of the transposed problem.
        let steps = |queries: u32, keys: u32| {
            let window = Window { left: load.window.right, right: load.window.left, ..load.window };
            let transposed = Workload { queries: keys.max(1), keys: queries, window, ..load };
            let (mean, most) = transposed.keys_visited(tile.block_n);
            [mean, most]
                .map(|queries| queries.div_ceil(tile.block_m).saturating_mul(load.head_ratio))
        };
        let blocks_of =
            |keys: u32| (load.heads / load.head_ratio) as f32 * keys.div_ceil(tile.block_n) as f32;
        let blocks = (load.sequences as f32 * blocks_of(load.keys)).max(1.0);
        let [mean, _] = steps(load.queries, load.keys);
        let [mean_of_longest, most_steps] = steps(request.max_queries, request.max_keys);
        let all_steps =
            (blocks * mean as f32).max(blocks_of(request.max_keys) * mean_of_longest as f32);

        let places = machine.sm_count * kernel.items_per_sm;
        let second_pass = match kernel.dq {
            Dq::OwnPass { rows, cycles } => {
                let (mean, most) = load.keys_visited(rows);
                let item = |keys: u32| {
                    (rows / tile.block_m) as f32
                        * keys.div_ceil(tile.block_n) as f32
                        * cycles as f32
                        + kernel.cycles_per_item as f32
                };
                let items =
                    load.sequences as f32 * load.heads as f32 * load.queries.div_ceil(rows) as f32;
                let of_all_steps = all_steps * cycles as f32;
                // Its items are never cut, so a few queries against many keys leave SMs idle.
                Some((of_all_steps.max(items * item(mean)) / places as f32).max(item(most)))
            }
            Dq::Summed | Dq::SummedOrStored | Dq::SummedOrDirect => None,
        };
        Self {
            kernel,
            numbered_blocks: schedule.items,
            section_blocks: schedule.order.section_tiles(),
            blocks,
            mean_steps: all_steps / blocks,
            most_steps,
            is_even: !load.is_uneven(),
            is_shuffled: request.problem.keys.starts != 0 && request.problem.batch > 1,
            places,
            // The sums are cleared, and then read.
            other_cycles: second_pass.unwrap_or(2.0 * sum_bytes as f32 / CARD_BYTES_PER_CYCLE),
        }
    }

    /// The quickest way to cut the blocks with `room` for slots of `slot_bytes`, and its time.
    /// Unless shares may take `turns`, each has a slot of its own.
    pub fn best(&self, slot_bytes: u64, room: u64, turns: bool) -> (Option<Sharing>, f32) {
        let blocks = self.last_blocks();
        let slots = (room / (slot_bytes * u64::from(blocks.max(1)))).min(MOST_SLOTS.into()) as u32;
        let mut best = (None, self.cycles_unshared());
        if blocks == 0 || slots == 0 || blocks > 8 * self.places {
            return best;
        }
        let most_shares = if turns { self.most_steps } else { self.most_steps.min(slots) };
        let part = if self.is_shuffled { 1 } else { SHORT_BLOCK_PART };
        for most in SHARES.into_iter().filter(|&most| most <= most_shares) {
            let steps = self.most_steps.div_ceil(most * part).min(1 << 30);
            let sharing = Sharing { blocks, most, steps, slots: slots.min(most) };
            let cycles = self.cycles_shared(sharing, slot_bytes as f32);
            if cycles < best.1 {
                best = (Some(sharing), cycles);
            }
        }
        best
    }

    /// The blocks that the grid ends on, which alone can gain by being cut: the last wave of equal
    /// ones, or the sections that hold the last wave of unequal ones.
    fn last_blocks(&self) -> u32 {
        let all = self.numbered_blocks;
        match self.is_even {
            true => all % self.places,
            false => {
                all - all.saturating_sub(self.places) / self.section_blocks * self.section_blocks
            }
        }
    }

    fn item_cycles(&self, steps: f32) -> f32 {
        steps * self.kernel.cycles_per_step as f32 + self.kernel.cycles_per_item as f32
    }

    /// The waves that this many of the numbered blocks make.
    fn waves(&self, numbered: u32) -> f32 {
        numbered as f32 / self.numbered_blocks as f32 * self.blocks / self.places as f32
    }

    fn cycles_unshared(&self) -> f32 {
        let (mean, longest) =
            (self.item_cycles(self.mean_steps), self.item_cycles(self.most_steps as f32));
        let waves = self.waves(self.numbered_blocks);
        let span = match self.is_even {
            true => waves.ceil() * longest,
            false => self.uneven_span(waves * mean, longest, mean),
        };
        self.with_the_rest(waves * mean, span)
    }

    fn cycles_shared(
        &self,
        Sharing { blocks, most, steps, slots }: Sharing,
        slot_bytes: f32,
    ) -> f32 {
        let write = slot_bytes * self.kernel.items_per_sm as f32 / SM_BYTES_PER_CYCLE;
        let share = |steps: f32| self.item_cycles(steps) + write / 2.0;
        let shares = (self.mean_steps / steps as f32 + 0.5).clamp(1.0, most as f32);
        let (longest, waves) =
            (share(self.most_steps.div_ceil(most) as f32), self.waves(blocks) * shares);
        let block = shares * share(self.mean_steps / shares);
        let before = self.waves(self.numbered_blocks - blocks) * self.item_cycles(self.mean_steps);
        let busy = before + self.waves(blocks) * block;
        let span = match (self.is_even, self.is_shuffled) {
            (true, _) => before + waves.ceil() * longest,
            (false, true) => longest.max(busy + longest / 2.0),
            (false, false) => self.uneven_span(busy, longest, block),
        };
        let waits = (most.div_ceil(slots) - 1) as f32 * (write + TURN_CYCLES) * waves.ceil();
        let join = JOIN_CYCLES + (blocks * slots) as f32 * slot_bytes / CARD_BYTES_PER_CYCLE / 2.0;
        self.with_the_rest(busy, span + waits) + join
    }

    /// Unequal items, taken longest first, even out, if enough short ones follow the last long one.
    /// `block` is the time of an average block of the last section, all its shares together.
    fn uneven_span(&self, busy: f32, longest: f32, block: f32) -> f32 {
        let last_section = (self.numbered_blocks - 1) % self.section_blocks + 1;
        let following = 2.0 * self.waves(last_section) * block;
        longest.max(busy + 0.85 * (longest - following).max(0.0))
    }

    /// The whole time, if the blocks of keys keep the average SM `busy`, and take `span` in all.
    fn with_the_rest(&self, busy: f32, span: f32) -> f32 {
        match self.kernel.dq {
            // A second pass starts on each SM as that comes free.
            Dq::OwnPass { .. } => span.max(busy + self.other_cycles),
            Dq::Summed | Dq::SummedOrStored | Dq::SummedOrDirect => span + self.other_cycles,
        }
    }
}
