//! How long a forward kernel should take, and so how many parts its keys are best split into.

use flashcore_kernels::abi::{MAX_SPLITS, Schedule};

use super::Machine;
use super::family::{Grid, Tile};
use super::workload::Workload;

/// Keys are split only while the waves of tiles would fill less than this share of the SMs.
const FULL_ENOUGH: f32 = 0.8;
/// The latency of the kernel that combines splits.
const COMBINE_CYCLES: f32 = 4000.0;
/// The partial results that one SM writes and reads back in a cycle.
const PARTIAL_ELEMENTS_PER_CYCLE: f32 = 2.0;

/// A decode is [short](Schedule::slots_of_short_decode) if an item's blocks take no longer than this.
const SHORT_DECODE_CYCLES: u32 = 13_000;

/// The time that one kernel takes on one workload, as a function of the splits.
pub(super) struct Model {
    tile: Tile,
    tiles: u64,
    sm_count: u32,
    slots: u32,
    mean_blocks: u32,
    most_blocks: u32,
    /// Whether it is a decode whose lengths the host knows.
    is_known_decode: bool,
    /// The elements of the output.
    elements: f32,
}

impl Model {
    pub fn new(load: &Workload, mut tile: Tile, heads_per_tile: u32, machine: Machine) -> Self {
        let (mean_keys, most_keys) =
            load.keys_visited(load.queries_per_tile(tile.block_m, heads_per_tile));
        let mut tiles = load.tiles(tile.block_m, heads_per_tile);
        if tile.sms_per_item > 1 && load.is_uneven() {
            // Its row groups end on different blocks, which leaves a gap between tiles.
            tile.cycles_per_item += tile.cycles_per_block / 2;
        }
        if tile.sms_per_item > 1 && load.is_ragged {
            // Half the columns end on a tile that half the cluster sits out.
            tiles = tiles.saturating_add(load.columns(heads_per_tile) / 4);
        }
        Self {
            tile,
            tiles,
            sm_count: machine.sm_count,
            slots: tile.slots(machine),
            mean_blocks: mean_keys.div_ceil(tile.block_n),
            most_blocks: most_keys.div_ceil(tile.block_n),
            is_known_decode: load.is_decode() && !load.is_ragged,
            elements: [load.sequences, load.queries, load.heads, tile.dim_v]
                .map(|n| n as f32)
                .iter()
                .product(),
        }
    }

    pub fn cycles(&self, splits: u32) -> f32 {
        let item_cycles = self.tile.cycles_per_item as f32;
        let [mean, most] =
            [self.mean_blocks, self.most_blocks].map(|n| self.block_cycles(n, splits));
        let sm_count = self.sm_count as f32;
        let waves = self.tiles as f32 * splits as f32 / self.slots as f32;
        // Equal items run in whole waves. Unequal ones, taken longest first, even out their blocks,
        // but some SM still starts one in each wave.
        let evened = if self.mean_blocks == self.most_blocks { waves.ceil() } else { waves };
        let attention = (evened * mean + waves.ceil() * item_cycles).max(most + item_cycles);
        let traffic = self.elements * splits as f32 / (PARTIAL_ELEMENTS_PER_CYCLE * sm_count);
        if splits == 1 { attention } else { attention + COMBINE_CYCLES + traffic }
    }

    /// The time for one of the `splits` of so many `blocks`.
    fn block_cycles(&self, blocks: u32, splits: u32) -> f32 {
        let blocks = blocks.div_ceil(splits).next_multiple_of(self.tile.key_groups);
        blocks as f32 * self.tile.cycles_per_block as f32
    }

    /// Tries no split, and the splits that just fill as many waves or a few more.
    pub fn best_splits(&self) -> u32 {
        let waves = self.tiles as f32 / self.slots as f32;
        if self.most_splits() <= 1 || waves >= FULL_ENOUGH * waves.ceil() {
            return 1;
        }
        let filling =
            |more_waves: u32| self.filling((waves.ceil() as u32 + more_waves) * self.slots);
        let options = [1, filling(0), filling(1), filling(2), filling(3)];
        let timed = options.map(|splits| (self.cycles(splits), splits));
        timed.into_iter().min_by(|a, b| a.0.total_cmp(&b.0)).map_or(1, |(_, splits)| splits)
    }

    /// Fewer splits than the `best`, if it is a short decode. The model cannot see what that gains.
    pub fn leaving_room(&self, best: u32) -> u32 {
        if best == 1 || !self.is_known_decode || self.tile.grid != Grid::Persistent {
            return best;
        }
        let fewer = self.filling(Schedule::slots_of_short_decode(self.slots));
        let is_short = self.block_cycles(self.most_blocks, fewer) <= SHORT_DECODE_CYCLES as f32;
        if is_short && fewer > 1 { fewer.min(best) } else { best }
    }

    /// The splits that make at most so many `items`.
    fn filling(&self, items: u32) -> u32 {
        let splits = (items / self.tiles as u32).clamp(1, self.most_splits());
        // Fewer will do if the longest is then no longer.
        self.rounds().div_ceil(self.rounds().div_ceil(splits))
    }

    fn most_splits(&self) -> u32 {
        let least_rounds =
            if self.tile.key_groups > 1 { 1 } else { Schedule::MIN_BLOCKS_PER_SPLIT };
        (self.rounds() / least_rounds).min(MAX_SPLITS)
    }

    /// The steps of the longest tile, in each of which every key group takes a block.
    fn rounds(&self) -> u32 {
        self.most_blocks.div_ceil(self.tile.key_groups)
    }
}
