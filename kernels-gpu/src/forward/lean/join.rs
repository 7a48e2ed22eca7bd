//! Joins the results that the warps have for their own keys: first within each block, and then, if
//! the whole cluster took part, in the block that the row is dealt to.

use core::marker::PhantomData;

use super::Config;
use crate::abi::{Combine, Forward};
use crate::attention::{DecodeWork, Partial, RowTotal};
use crate::isa::barrier::MBarrier;
use crate::isa::loops::opaque;
use crate::isa::{cluster, shared, thread};
use crate::tile::{Accumulator, Arena, Buffer, Extent, Place, Rows, per_row, unrolled};

/// Writes the tile's results, given each warp's filled sheet. Every thread must call it.
pub fn finish<C: Config, const WARPS: usize, const BLOCKS: usize>(
    params: &Forward,
    work: &DecodeWork,
    sheet_of: impl Fn(u32) -> Sheet<C>,
    inbox: Option<Inbox<C>>,
) {
    let unit = C::TILE.scores.unit(params.problem.scale);
    let live_rows = params.schedule.heads_per_tile.get();
    let of_warps = |row, vector| {
        Partial::join::<WARPS>(unrolled(|warp| sheet_of(warp as u32).load(row, vector, unit)))
    };
    let Some(inbox) = inbox else {
        return for_each_vector::<C>(live_rows, |row, vector| {
            // SAFETY: the row is live, and this thread alone has the vector.
            unsafe { work.store::<C::Element>(params, row, vector, of_warps(row, vector)) }
        });
    };

    // The block of rank `r` gets the rows `r`, `r + blocks` and so on, from every block.
    let (blocks, rank) = (BLOCKS as u32, cluster::rank());
    cluster::wait();
    for_each_vector::<C>(live_rows, |row, vector| {
        inbox.send(row % blocks, row - row % blocks + rank, vector, of_warps(row, vector));
    });
    for_each_vector::<C>(inbox.own_rows, |nth, vector| {
        let sheet = inbox.wait();
        let of_block = |block: usize| sheet.load(nth * blocks + block as u32, vector, unit);
        let joined = Partial::join::<BLOCKS>(unrolled(of_block));
        // SAFETY: as above.
        unsafe { work.store::<C::Element>(params, nth * blocks + rank, vector, joined) }
    });
}

/// Shares out the vectors of so many `rows` among the block's threads.
fn for_each_vector<C: Config>(rows: u32, mut visit: impl FnMut(u32, u32)) {
    let (vectors, thread) = (C::Dim::LEN / Combine::VECTOR, thread::thread_idx_x());
    let mut row = thread / vectors;
    while row < rows {
        visit(row, thread % vectors);
        row = opaque(row + 32 * C::TILE.warps / vectors);
    }
}

/// Partial results for a tile. Each row has its columns, and then its total.
#[derive(Clone, Copy)]
pub struct Sheet<C>(u32, PhantomData<C>);

impl<C: Config> Buffer for Sheet<C> {
    const BYTES: u32 = C::TILE.sheet_bytes();
    const ALIGN: u32 = 16;

    unsafe fn at(address: u32) -> Self {
        Self(address, PhantomData)
    }
}

impl<C: Config> Sheet<C> {
    fn address(self, row: u32, column: u32) -> u32 {
        self.0 + row * (Self::BYTES / C::TILE.most_heads()) + 4 * column
    }

    /// Writes a warp's `live_rows`, given the factor that normalises each, and its total.
    pub fn fill(self, mut out: Accumulator<C::Dim>, totals: Rows<(f32, RowTotal)>, live_rows: u32) {
        out.scale_rows(per_row(|row| totals[row].0));
        for nth in 0..C::TILE.most_heads() as usize / 8 {
            let (row, RowTotal { reference, sum, .. }) = (Place::rows()[nth], totals[nth].1);
            let store = |column: u32, pair: [f32; 2]| {
                // SAFETY: the sheet is this warp's, and each lane has columns of its own.
                unsafe { shared::store(self.address(row, column + Place::first_column()), pair) }
            };
            if row < live_rows {
                for octet in 0..Accumulator::<C::Dim>::OCTETS {
                    store(8 * octet as u32, out.pair(nth, octet));
                }
                store(C::Dim::LEN, [reference, sum]);
            }
        }
    }

    fn load(self, row: u32, vector: u32, unit: f32) -> Partial {
        let first = self.address(row, Combine::VECTOR * vector);
        // SAFETY: the row has been written, and stays as it is.
        let ([reference, sum], halves): ([f32; 2], [[f32; 4]; 2]) = unsafe {
            (
                shared::load(self.address(row, C::Dim::LEN)),
                [shared::load(first), shared::load(first + 16)],
            )
        };
        let out = unrolled(|column| halves[column / 4][column % 4]);
        Partial { total: RowTotal { reference, sum, unit }, out }
    }
}

/// Where a block gets every block's results for the rows that are dealt to it.
#[derive(Clone, Copy)]
pub struct Inbox<C> {
    sheet: Sheet<C>,
    filled: MBarrier,
    own_rows: u32,
}

impl<C: Config> Inbox<C> {
    /// Each thread must call this, and wait at the cluster's barrier before it sends anything.
    pub fn open(arena: &mut Arena, live_rows: u32) -> Self {
        let blocks = C::TILE.cluster_blocks;
        let sheet = arena.take();
        // SAFETY: the bytes are reserved for it.
        let filled = unsafe { MBarrier::at(arena.reserve(MBarrier::BYTES, MBarrier::BYTES)) };
        let own_rows = (live_rows + blocks - 1 - cluster::rank()) / blocks;
        if thread::thread_idx_x() == 0 {
            filled.init(1);
            filled.arrive_expecting(own_rows * blocks * 4 * (C::Dim::LEN + 4));
        }
        cluster::fence_barrier_init();
        cluster::arrive_relaxed();
        Self { sheet, filled, own_rows }
    }

    /// Sends a `vector` to a `row` of the inbox in the block of this `rank`.
    fn send(self, rank: u32, row: u32, vector: u32, Partial { total, out }: Partial) {
        let send = |column: u32, four: [f32; 4]| {
            // SAFETY: the row is for this block's results, and the vector is this thread's.
            unsafe { cluster::send_four(self.sheet.address(row, column), rank, four, self.filled) }
        };
        send(Combine::VECTOR * vector, unrolled(|column| out[column]));
        send(Combine::VECTOR * vector + 4, unrolled(|column| out[4 + column]));
        if vector == 0 {
            send(C::Dim::LEN, [total.reference, total.sum, 0.0, 0.0]);
        }
    }

    fn wait(self) -> Sheet<C> {
        while !self.filled.try_wait(0) {}
        self.sheet
    }
}
