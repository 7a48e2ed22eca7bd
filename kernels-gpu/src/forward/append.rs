//! The kernel that writes new keys and values into a cache, and applies a rotary embedding to
//! those keys and to the queries. Each thread moves one vector.
//!
//! It widens what it reads of e4m3, and quantises what it writes to an e4m3 cache.

use crate::abi::{Append, Rotary, Slots, View};
use crate::attention::{Span, sweep_number};
use crate::isa::global::Word;
use crate::isa::math::{fma, pack, unpack};
use crate::isa::{Half, thread};
use crate::tile::{narrow_scaled, widen};

/// Eight elements, in pairs.
type Vector = [u32; 4];
/// Eight elements of e4m3.
type Fp8Vector = [u32; 2];

/// The body of the kernel.
///
/// # Safety
/// The addresses in `params` must be valid for its sizes.
pub unsafe fn run<E: Half>(params: &Append) {
    let Append { problem, k_new, v_new, q_rotated, rotary, keys, values, queries, fp8, .. } =
        params;
    thread::allow_next_kernel();
    thread::wait_for_earlier_kernels();

    let key = sweep_number();
    let value = key.wrapping_sub(keys.count);
    let query = value.wrapping_sub(values.count);
    if key < keys.count {
        let place = keys.locate(key);
        if let Some(to) = Destination::of(params, place) {
            let source = Source { view: k_new, is_fp8: fp8.new_rows != 0 };
            let key = rotary.rotated::<E>(source, place, to.sequence, to.index);
            to.store::<E>(&problem.k, place, key, to.descales(params, place).map(|[_, k, _]| k));
        }
    } else if value < values.count {
        let place = values.locate(value);
        if let Some(to) = Destination::of(params, place) {
            let value = Source { view: v_new, is_fp8: fp8.new_rows != 0 }.load::<E>(place);
            to.store::<E>(&problem.v, place, value, to.descales(params, place).map(|[.., v]| v));
        }
    } else if query < queries.count {
        let place @ [entry, row, ..] = queries.locate(query);
        let (sequence, index) = problem.queries.owner(problem.batch, entry, row).unwrap_or((0, 0));
        let source = Source { view: &problem.q, is_fp8: fp8.queries != 0 };
        let rotated = rotary.rotated::<E>(source, place, sequence, index * rotary.query_step);
        // SAFETY: the copy has the shape of the queries, and no other thread has this place.
        unsafe { rotated.store(q_rotated.vector_at::<Vector>(place)) }
    }
}

/// A tensor that is read.
#[derive(Clone, Copy)]
struct Source<'a> {
    view: &'a View,
    is_fp8: bool,
}

impl Source<'_> {
    fn load<E: Half>(self, place: [u32; 4]) -> Vector {
        // SAFETY: every place comes from the sweep over its tensor, or is a partner in the same head.
        unsafe {
            match self.is_fp8 {
                false => Vector::load(self.view.vector_at::<Vector>(place)),
                true => widen::<E>(Fp8Vector::load(self.view.vector_at::<Fp8Vector>(place))),
            }
        }
    }
}

/// Where a new row goes.
#[derive(Clone, Copy)]
struct Destination {
    sequence: u32,
    /// The row's index among its sequence's new ones.
    index: u32,
    /// The batch entry or the page, and the row in it.
    in_cache: (u32, u32),
}

impl Destination {
    /// None if the row at `place` belongs to no sequence, or has no valid place in the cache.
    fn of(Append { problem, new_rows, slots, .. }: &Append, place: [u32; 4]) -> Option<Self> {
        let [entry, row, ..] = place;
        if slots.address != 0 {
            let in_cache = problem.pages.rows.div_rem(slots.of(row)?);
            return Some(Self { sequence: 0, index: row, in_cache });
        }
        let (sequence, index) = new_rows.owner(problem.batch, entry, row)?;
        let (entry, first_free) = problem.keys.free_place(sequence)?;
        let (whole, row) = (Span { entry, start: 0, len: problem.keys.rows }, first_free + index);
        let in_cache = problem.pages.locate_strictly(whole, row).filter(|_| row < whole.len)?;
        Some(Self { sequence, index, in_cache })
    }

    /// None if the cache has 16 bits.
    fn descales(self, params: &Append, [.., head, _]: [u32; 4]) -> Option<[f32; 3]> {
        (params.fp8.cache != 0).then(|| params.problem.descales.of(self.sequence, head))
    }

    /// A `descale` is given if the cache is e4m3.
    fn store<E: Half>(
        self,
        cache: &View,
        [.., head, vector]: [u32; 4],
        elements: Vector,
        descale: Option<f32>,
    ) {
        let place = [self.in_cache.0, self.in_cache.1, head, vector];
        // SAFETY: the entry or page exists, and the row is within it.
        unsafe {
            match descale {
                None => elements.store(cache.vector_at::<Vector>(place)),
                Some(descale) => narrow_scaled::<E>(elements, |value| value / descale)
                    .store(cache.vector_at::<Fp8Vector>(place)),
            }
        }
    }
}

impl Slots {
    /// The slot of a new `row`, if the cache has it.
    fn of(&self, row: u32) -> Option<u32> {
        // SAFETY: the host checked that there is a slot for each row.
        let [low, high] = unsafe {
            match self.are_wide {
                0 => [u32::load(self.address + 4 * row as u64), 0],
                _ => <[u32; 2]>::load(self.address + 8 * row as u64),
            }
        };
        (high == 0 && low < self.count).then_some(low)
    }
}

impl Rotary {
    /// The vector at `place` in `source`, turned to `index` positions after the first of `sequence`.
    fn rotated<E: Half>(
        &self,
        source: Source,
        place: [u32; 4],
        sequence: u32,
        index: u32,
    ) -> Vector {
        let [entry, row, head, vector] = place;
        let own = source.load::<E>(place);
        let half = self.dim / 2 / Append::VECTOR;
        if vector >= 2 * half {
            return own;
        }
        let position = self.first_position(sequence) + index;
        if self.interleaved != 0 {
            let [cos, sin] =
                self.angles::<[u32; 2]>(position, vector).map(|pairs| pairs.map(unpack::<E>));
            core::array::from_fn(|at| {
                let ([x, y], cos, sin) =
                    (unpack::<E>(own[at]), cos[at / 2][at % 2], sin[at / 2][at % 2]);
                pack::<E>([turn(x, y, cos, -sin), turn(y, x, cos, sin)])
            })
        } else {
            let (partner, sign) =
                if vector < half { (vector + half, -1.0) } else { (vector - half, 1.0) };
            let other = source.load::<E>([entry, row, head, partner]);
            let [cos, sin] = self.angles::<Vector>(position, vector.min(partner));
            core::array::from_fn(|at| {
                let [own, other, cos, sin] =
                    [own[at], other[at], cos[at], sin[at]].map(unpack::<E>);
                pack::<E>(
                    [0, 1].map(|side| turn(own[side], other[side], cos[side], sign * sin[side])),
                )
            })
        }
    }

    /// The `nth` word of a position's cosines, and of its sines.
    fn angles<W: Word>(&self, position: u32, nth: u32) -> [W; 2] {
        let (position, offset) =
            (position.min(self.positions - 1) as u64, nth as u64 * size_of::<W>() as u64);
        let rows = [self.cos + position * self.cos_stride, self.sin + position * self.sin_stride];
        // SAFETY: the position is clamped, and the word is among the first `dim / 2` elements.
        rows.map(|row| unsafe { W::load(row + offset) })
    }
}

/// One coordinate of a rotated pair.
fn turn(own: f32, other: f32, cos: f32, sin: f32) -> f32 {
    fma(own, cos, other * sin)
}
