//! How warps hand buffers to one another.

use core::hint::select_unpredictable;
use core::marker::PhantomData;
use core::ops::Deref;

use super::{Arena, Buffer, Cluster};
use crate::isa::barrier::{self, MBarrier};
use crate::isa::{cluster, warp};

/// Buffers that one warp fills, and several read, round and round.
///
/// Every warp has a copy of its own, which knows how far round that warp has come.
#[derive(Clone, Copy)]
pub struct Ring<B> {
    buffers: u32,
    barriers: u32,
    stages: u32,
    /// The stage that comes next.
    next: u32,
    /// The parity of that stage's lap.
    lap: u32,
    /// How far it goes on with each stage that it uses.
    stride: u32,
    /// The bytes in each row of a stage that no copy writes.
    gap_bytes: u32,
    cluster: Cluster,
    buffer: PhantomData<B>,
}

impl<B: Buffer> Ring<B> {
    /// Lays out a ring of `stages`. Its barriers have an arena of their own, since between tiles
    /// they would waste 1,024 bytes on alignment.
    pub fn new(buffers: &mut Arena, barriers: &mut Arena, stages: u32) -> Self {
        Self {
            buffers: buffers.reserve(stages * B::BYTES, B::ALIGN),
            barriers: barriers.reserve(stages * 2 * MBarrier::BYTES, MBarrier::BYTES),
            stages,
            next: 0,
            lap: 0,
            stride: 1,
            gap_bytes: 0,
            cluster: Cluster::LONE,
            buffer: PhantomData,
        }
    }

    /// The ring, if each block of `cluster` has one with the same contents. A stage is then free
    /// only once all their readers have released it, so that one copy may fill it in every block.
    pub fn shared_by(self, cluster: Cluster) -> Self {
        Self { cluster, ..self }
    }

    /// The ring as the `nth` of `groups` sees it, if they use its stages in turn. The number of
    /// stages must be a multiple of theirs.
    pub fn dealt_to(self, nth: u32, groups: u32) -> Self {
        Self { next: nth, stride: groups, ..self }
    }

    /// This ring, or `other` if `condition` holds. Neither may have been used. A plain choice
    /// between two rings can leave both in a stack frame.
    pub fn or_if(self, condition: bool, other: Self) -> Self {
        let pick = |own, others| select_unpredictable(condition, others, own);
        let (buffers, barriers) =
            (pick(self.buffers, other.buffers), pick(self.barriers, other.barriers));
        Self { buffers, barriers, stages: pick(self.stages, other.stages), ..self }
    }

    /// How many stages it has.
    pub fn stages(&self) -> u32 {
        self.stages
    }

    /// Stage `stage` alone, as a ring of its own.
    pub fn lone_stage(self, stage: u32) -> Self {
        let buffers = self.buffers + stage * B::BYTES;
        Self { buffers, barriers: self.barriers + stage * 2 * MBarrier::BYTES, stages: 1, ..self }
    }

    /// Prepares the barriers for this many reading warps. One thread calls it, and the block
    /// synchronises before the ring is used.
    pub fn init(&self, reading_warps: u32) {
        self.init_for_writers(1, reading_warps);
    }

    /// [`init`](Self::init), where several warps each fill a part of every stage.
    pub fn init_for_writers(&self, writing_warps: u32, reading_warps: u32) {
        for stage in 0..self.stages {
            let (_, filled, freed) = self.stage(stage);
            filled.init(writing_warps);
            freed.init(reading_warps * self.cluster.blocks);
        }
    }

    /// Waits until all readers have released the next stage, so that it may be overwritten.
    pub fn acquire(&mut self) -> Empty<B> {
        let ((buffer, filled, freed), lap) = self.advance();
        while !freed.try_wait(lap ^ 1) {}
        Empty { buffer, filled, gap_bytes: self.gap_bytes }
    }

    /// Waits until the next stage has been filled, so that it may be read.
    pub fn receive(&mut self) -> Full<B> {
        let ((buffer, filled, freed), lap) = self.advance();
        while !filled.try_wait(lap) {}
        Full { buffer, freed, cluster: self.cluster }
    }

    /// Waits as [`receive`](Self::receive) does, but leaves the stage for that.
    pub fn look_at_next(&self) {
        while !self.stage(self.next).1.try_wait(self.lap) {}
    }

    /// The next stage, and the parity of the lap that it belongs to.
    fn advance(&mut self) -> ((B, MBarrier, MBarrier), u32) {
        let current = (self.stage(self.next), self.lap);
        self.next += self.stride;
        if self.next >= self.stages {
            (self.next, self.lap) = (self.next - self.stages, self.lap ^ 1);
        }
        current
    }

    fn stage(&self, stage: u32) -> (B, MBarrier, MBarrier) {
        let buffer = self.buffers + stage * B::BYTES;
        let barriers = self.barriers + stage * 2 * MBarrier::BYTES;
        // SAFETY: `new` reserved these bytes for this stage.
        unsafe { (B::at(buffer), MBarrier::at(barriers), MBarrier::at(barriers + MBarrier::BYTES)) }
    }
}

impl<B: RowBuffer> Ring<B> {
    /// The ring for a filler whose copies leave a [gap](crate::abi::PanelMaps) in each row.
    /// `zero_gap` zeroes that in a stage, and returns its bytes. The whole warp must call this.
    pub fn with_gap(mut self, zero_gap: impl Fn(B) -> u32) -> Self {
        for stage in 0..self.stages {
            self.gap_bytes = zero_gap(self.stage(stage).0);
        }
        if self.gap_bytes != 0 {
            barrier::fence_async_proxy();
            warp::sync_warp();
        }
        self
    }

    /// Zeroes the rows of every stage from `first_row` on, for a filler that never writes them.
    /// Its whole warp must call this before it acquires a stage.
    pub fn zero_rows_from(&self, first_row: u32) {
        for stage in 0..self.stages {
            self.stage(stage).0.zero_rows_from(first_row);
        }
        barrier::fence_async_proxy();
        warp::sync_warp();
    }
}

/// A stage that its holder must fill.
#[must_use]
pub struct Empty<B> {
    buffer: B,
    filled: MBarrier,
    gap_bytes: u32,
}

impl<B> Empty<B> {
    /// Hands the stage to the readers once copies have brought `bytes`. Returns where to copy to,
    /// and the barrier that the copies report to. The whole warp must call it.
    pub fn expect(self, bytes: u32) -> (B, MBarrier) {
        if warp::lane_id() == 0 {
            self.filled.arrive_expecting(bytes);
        }
        warp::sync_warp();
        (self.buffer, self.filled)
    }

    /// Hands the readers what this warp has stored to the stage. The whole warp must call it.
    pub fn publish(self) {
        // SAFETY: this gives the stage up.
        unsafe { self.publish_once() }
    }

    /// [`publish`](Self::publish), once the `cp.async` that this warp has started have arrived too.
    pub fn publish_after_copies(self) {
        self.filled.wait_for_own_copies();
        self.publish();
    }

    /// [`publish`](Self::publish), for a loop that cannot give the stage up.
    ///
    /// # Safety
    /// After this the stage must be neither written nor published.
    pub unsafe fn publish_once(&self) {
        warp::sync_warp();
        self.filled.arrive_if(warp::lane_id() == 0);
    }
}

impl<B> Deref for Empty<B> {
    type Target = B;

    fn deref(&self) -> &B {
        &self.buffer
    }
}

/// A buffer of rows that the copy engine fills.
pub trait RowBuffer: Buffer {
    /// The number of rows.
    const ROWS: u32;
    /// What the copies bring: its size, less any padding.
    const COPIED_BYTES: u32 = Self::BYTES;

    /// Overwrites the rows from `first_row` on with zeros. The whole warp must call it.
    fn zero_rows_from(self, first_row: u32);
}

impl<B: RowBuffer> Empty<B> {
    /// [`expect`](Self::expect), for copies of so many `rows`.
    pub fn expect_rows(self, rows: u32) -> (B, MBarrier) {
        const { assert!(B::COPIED_BYTES % B::ROWS == 0) };
        let bytes = rows * (B::COPIED_BYTES / B::ROWS - self.gap_bytes);
        self.expect(bytes)
    }

    /// Hands the stage to the readers once the copies that `copy` starts have filled all of it.
    /// They must report to the barrier that it is given. The whole warp must call it.
    pub fn fill(self, copy: impl FnOnce(B, MBarrier)) {
        let (tile, done) = self.expect_rows(B::ROWS);
        copy(tile, done);
        warp::sync_warp();
    }

    /// [`fill`](Self::fill), but the readers see zeros after the first `rows`. If the tile has
    /// more, this warp waits for the copies, and overwrites them.
    pub fn fill_rows(self, rows: u32, patch: &mut Patch, copy: impl FnOnce(B, MBarrier)) {
        let is_whole = rows >= B::ROWS;
        let landed = select_unpredictable(is_whole, self.filled, patch.landed);
        Self { filled: landed, ..self }.fill(copy);
        if is_whole {
            return;
        }
        while !landed.try_wait(patch.lap) {}
        patch.lap ^= 1;
        self.buffer.zero_rows_from(rows);
        barrier::fence_async_proxy();
        self.publish();
    }
}

/// Where a filling warp waits for its own copies, to [change](Empty::fill_rows) what they brought.
#[derive(Clone, Copy)]
pub struct Patch {
    landed: MBarrier,
    lap: u32,
}

impl Patch {
    /// Sets its barrier aside.
    pub fn new(barriers: &mut Arena) -> Self {
        // SAFETY: the bytes are reserved for it.
        let landed = unsafe { MBarrier::at(barriers.reserve(MBarrier::BYTES, MBarrier::BYTES)) };
        Self { landed, lap: 0 }
    }

    /// As [`Ring::init`].
    pub fn init(&self) {
        self.landed.init(1);
    }
}

/// A stage that its holder may read, and must release once.
#[must_use]
pub struct Full<B> {
    buffer: B,
    freed: MBarrier,
    cluster: Cluster,
}

impl<B> Full<B> {
    /// Tells the filler that this warp has finished reading. The whole warp must call it, and if
    /// its lanes read by ordinary loads, must have synchronised since.
    pub fn release(self) {
        // SAFETY: this gives the stage up.
        unsafe { self.release_if(true) }
    }

    /// [`release`](Self::release), just after ordinary loads from a stage that TMA fills. Those can
    /// queue behind a product for so long that the next copy would overtake them.
    pub fn release_after_loads(self) {
        barrier::fence_async_proxy();
        warp::sync_warp();
        self.release();
    }

    /// [`release`](Self::release) if `last` holds, for a loop that cannot give the stage up.
    ///
    /// # Safety
    /// Once it has held, the stage must be neither read nor released.
    pub unsafe fn release_if(&self, last: bool) {
        let lane = warp::lane_id();
        match self.cluster.blocks {
            1 => self.freed.arrive_if(last & (lane == 0)),
            blocks => cluster::arrive_at_if(self.freed, lane % blocks, last & (lane < blocks)),
        }
    }
}

impl<B> Deref for Full<B> {
    type Target = B;

    fn deref(&self) -> &B {
        &self.buffer
    }
}
