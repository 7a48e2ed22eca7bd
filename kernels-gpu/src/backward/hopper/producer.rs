//! The warps that drive the copy engine.

use super::{Config, Shared, has_gaps};
use crate::abi::{Backward, Problem, Strips};
use crate::attention::{KeyWork, Statistics, Step};
use crate::backward::rows::Rows;
use crate::backward::share::Share;
use crate::backward::{KeyBlock, QueryPart};
use crate::isa::tma::{self, Map};
use crate::isa::warp::{lane_id, sync_warp};
use crate::tile::{Buffer, Extent, RowBuffer, WorkItem, flush_outboxes};
use crate::variants::HopperTile;

/// Draws the block's work, tells the other warps, and loads Q, dO and the statistics.
pub fn schedule_and_load_queries<C: Config>(
    params: &Backward,
    mut shared: Shared<C>,
    maps: [Map; 2],
) {
    if const { has_gaps::<C>() } {
        let Problem { dim_qk, dim_v, .. } = params.problem;
        shared.queries =
            shared.queries.with_gap(|part| part.q.zero_gap(dim_qk) + part.dout.zero_gap(dim_v));
    }
    while let Some(work) = KeyWork::draw(params, &C::TILE) {
        shared.work.acquire().send_work(Some(work));
        for nth in work.steps() {
            let step = work.step(params, &C::TILE, nth);
            for part in 0..C::TILE.parts() {
                load_part(params, &mut shared, maps, &work, step, part * C::Part::LEN);
            }
        }
    }
    shared.work.acquire().send_work(None);
}

/// Loads a step's queries from `row` on.
fn load_part<C: Config>(
    Backward { problem, strips, .. }: &Backward,
    shared: &mut Shared<C>,
    [q_map, dout_map]: [Map; 2],
    work: &KeyWork,
    step: Step,
    row: u32,
) {
    let rows = Rows { span: work.queries, first: step.first_query + row, head: step.head };
    let statistics = strips.statistics_at(step.strip + row / Strips::ROWS);
    let copy = |part: QueryPart<C>, done| {
        if lane_id() == 0 {
            // SAFETY: the stage is ours to fill, and the workspace is padded to whole blocks.
            unsafe {
                rows.load(q_map, part.q, done);
                rows.load(dout_map, part.dout, done);
                tma::load(part.statistics.address, statistics, Statistics::<C::Part>::BYTES, done);
            }
        }
    };
    let note = work.note(&problem.window, &C::TILE, step, row);
    let stage = shared.queries.acquire();
    if C::TILE.listed {
        const { assert!(!C::TILE.listed || QueryPart::<C>::COPIED_BYTES < QueryPart::<C>::BYTES) };
        // SAFETY: the stage is ours to fill.
        unsafe { stage.note.write(Some(note)) }
        sync_warp();
    }
    stage.fill_rows(rows.left_in(&problem.queries), &mut shared.query_patch, copy);
}

/// Loads K and V.
pub fn load_keys<C: Config>(params: &Backward, mut shared: Shared<C>, [k_map, v_map]: [Map; 2]) {
    let (k_map, v_map) = (k_map.streaming(), v_map.streaming());
    if const { has_gaps::<C>() } {
        let Problem { dim_qk, dim_v, .. } = params.problem;
        shared.keys =
            shared.keys.with_gap(|block| block.k.zero_gap(dim_qk) + block.v.zero_gap(dim_v));
    }
    while let Some((work, message)) = shared.work.next_work() {
        message.release();
        let rows = Rows { span: work.keys, first: work.first_key, head: work.kv_head };
        // The buffer comes free only just before it is needed again: too late for a trip to memory.
        if lane_id() == 0 {
            rows.prefetch::<C::DimQk>(k_map);
            rows.prefetch::<C::DimV>(v_map);
        }
        sync_warp();
        let copy = |block: KeyBlock<C>, done| {
            if lane_id() == 0 {
                // SAFETY: the stage is ours to fill.
                unsafe {
                    rows.load(k_map, block.k, done);
                    rows.load(v_map, block.v, done);
                }
            }
        };
        let stage = shared.keys.acquire();
        stage.fill_rows(rows.left_in(&params.problem.keys), &mut shared.key_patch, copy);
    }
}

/// The first steps of an item pass their turns on at once, since other blocks have just started too.
const PROMPT_STEPS: u32 = 4;

/// Adds what one consumer warpgroup leaves in its outbox to the sums.
pub fn send_dq<C: Config>(params: &Backward, mut shared: Shared<C>, group: u32) {
    let (strips, mut outbox) = (&params.strips, shared.dq.lone_stage(group));
    let share = Share::<C>::of_warpgroup(group);
    let first_stores = HopperTile(C::TILE).can_store_sums() && strips.first_stores != 0;
    let (column, is_ordered) = (share.dq_column, strips.is_ordered != 0);
    while let Some((work, message)) = shared.work.next_work() {
        message.release();
        let (work, mut held) = (work.uniform(), 0);
        for nth in work.steps() {
            let step = work.step(params, &C::TILE, nth);
            let is_first = first_stores && step.turn == 0;
            // Where the order is free, blocks wait only for the first.
            let turn = if is_ordered { step.turn } else { step.turn.min(1) };
            let strip = share.wait_for_turn(strips, Step { turn, ..step }, column);
            let sums = |warp| strips.sums_at(strip + warp, column);
            // SAFETY: the sums are aligned. This kernel only adds to them, but for a first block
            // that stores them, which the others wait for.
            unsafe { outbox.receive().add_to_dumps(sums, strips.columns_from(column), is_first) }

            // Passing a turn on takes longer than a step, so a first block passes two at a time.
            let turn =
                strips.turn_of(strip, column).filter(|_| is_ordered || is_first).unwrap_or(0);
            if !is_ordered && held == 0 && nth >= PROMPT_STEPS && nth + 1 < work.steps().end {
                held = turn;
            } else if turn | held != 0 {
                flush_outboxes();
                let own = if lane_id() == 0 { turn } else { held };
                // SAFETY: each is a turn, or 0.
                unsafe { Share::<C>::pass_turn(&work, lane_id() < 2 && own != 0, own) }
                held = 0;
            }
        }
    }
    flush_outboxes();
}
