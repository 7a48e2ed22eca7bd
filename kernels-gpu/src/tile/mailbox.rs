//! Telling a block's warps what to work on next.

use core::marker::PhantomData;

use super::{Buffer, Empty, Full, Ring, uniform, unrolled};
use crate::isa::{shared, warp};

/// The description of a piece of work.
///
/// # Safety
/// It must consist of `u32` alone, and their number be a multiple of four.
pub unsafe trait WorkItem: Copy + Default {
    /// Any measure of it that is 0 for the default alone, which stands for no work.
    fn size(&self) -> u32;

    /// The same work, in a form that can stay in [uniform] registers. The whole warp must call it.
    fn uniform(self) -> Self {
        self.of_lane(0)
    }

    /// The work that a `lane` has. The whole warp must call it.
    fn of_lane(mut self, lane: u32) -> Self {
        let theirs = |word| warp::warp_shuffle_idx(word, lane);
        for_each_vector(&mut self, |_, words| *words = unrolled(|i| theirs(words[i])));
        self
    }
}

/// Visits each four words of `work`, with their offset in bytes.
fn for_each_vector<W: WorkItem>(work: &mut W, mut visit: impl FnMut(u32, &mut [u32; 4])) {
    let vectors = (&raw mut *work).cast::<[u32; 4]>();
    for i in 0..size_of::<W>() / 16 {
        // SAFETY: a work item is made of such vectors.
        visit(16 * i as u32, unsafe { &mut *vectors.add(i) });
    }
}

/// Room for an `Option<W>`.
#[derive(Clone, Copy)]
pub struct Mailbox<W>(u32, PhantomData<W>);

impl<W: WorkItem> Buffer for Mailbox<W> {
    const BYTES: u32 = size_of::<W>() as u32;
    const ALIGN: u32 = 16;

    unsafe fn at(address: u32) -> Self {
        Self(address, PhantomData)
    }
}

impl<W: WorkItem> Mailbox<W> {
    /// Stores lane 0's `work`.
    ///
    /// # Safety
    /// No other warp may be accessing the mailbox.
    pub unsafe fn write(self, work: Option<W>) {
        let mut work = work.unwrap_or_default();
        if warp::lane_id() == 0 {
            // SAFETY: the caller vouches for the mailbox.
            for_each_vector(&mut work, |at, words| unsafe { shared::store(self.0 + at, *words) });
        }
    }

    /// What was stored; the default for `None`.
    ///
    /// # Safety
    /// No other warp may be writing the mailbox.
    pub unsafe fn read(self) -> W {
        let mut work = W::default();
        // SAFETY: the caller vouches for the mailbox.
        for_each_vector(&mut work, |at, words| *words = unsafe { shared::load(self.0 + at) });
        work
    }
}

impl<W: WorkItem> Empty<Mailbox<W>> {
    /// Hands lane 0's `work` to the readers. The whole warp must call it.
    pub fn send_work(self, work: Option<W>) {
        // SAFETY: the stage is ours to fill.
        unsafe { self.write(work) }
        self.publish();
    }
}

impl<W: WorkItem> Full<Mailbox<W>> {
    /// The work that was sent. The whole warp must call it.
    pub fn work(&self) -> W {
        // SAFETY: the stage has been filled, and stays so until it is released.
        let work = unsafe { self.read() };
        warp::sync_warp();
        work
    }
}

impl<W: WorkItem> Ring<Mailbox<W>> {
    /// Waits for the next work, and returns it with the message, which the caller must release.
    /// Once this has found the end, it keeps finding it.
    pub fn next_work(&mut self) -> Option<(W, Full<Mailbox<W>>)> {
        let before = *self;
        let message = self.receive();
        let work = message.work();
        // A `None` built directly would keep the last work in it, and so in registers, for a whole lap
        // of the caller's loop.
        let mut next = Some((work, message));
        if uniform(work.size()) == 0 {
            (next, *self) = (None, before);
        }
        next
    }
}
