//! `ldmatrix` and `stmatrix`: 8 x 8 matrices of 16-bit elements, between rows in shared memory and
//! fragments in registers. Lanes `8 m` to `8 m + 7` give the addresses of the rows of matrix `m`.

use super::{effect, space};
use crate::decode::{Address, Convergence, Decoded, Decoder};
use crate::fault::{Checked, InLane, check_alignment};
use crate::lanes::{ALL_LANES, Lanes, Mask, WARP_SIZE, array_of, contains, each, mask_where};
use crate::machine::{CHUNK_BYTES, Space, Step, Value, count_wavefronts};

#[derive(Clone, Copy)]
struct Form {
    space: Space,
    matrices: usize,
    transposed: bool,
}

impl Form {
    fn decode(d: &mut Decoder) -> Decoded<Self> {
        for modifier in ["sync", "aligned", "m8n8", "b16"] {
            d.require(&[modifier])?;
        }
        d.convergence = Convergence::Whole;
        let matrices = match d.require(&["x1", "x2", "x4"])? {
            "x1" => 1,
            "x2" => 2,
            _ => 4,
        };
        Ok(Self { space: space(d), matrices, transposed: d.flag("trans") })
    }

    /// The shared address of each row. Only the lanes that give one need a valid address.
    fn rows(self, step: &mut Step, address: Address) -> Checked<Lanes> {
        step.lanes = Mask::MAX >> (WARP_SIZE - 8 * self.matrices);
        let (addresses, mut rows) = (step.addresses(address)?, [0; WARP_SIZE]);
        for lane in each(step.lanes) {
            check_alignment("the row's address", addresses[lane], CHUNK_BYTES).in_lane(lane)?;
            rows[lane] = self.space.shared_address(addresses[lane]).in_lane(lane)?;
        }
        count_wavefronts(&mut step.block.counters, &addresses, step.lanes, CHUNK_BYTES);
        Ok(rows)
    }
}

/// The row and column of the element in one half of a lane's register.
#[inline(always)]
fn element(transposed: bool, lane: usize, half: usize) -> (usize, usize) {
    let (across, along) = (lane / 4, lane % 4 * 2 + half);
    if transposed { (along, across) } else { (across, along) }
}

fn fragment<const TRANSPOSED: bool>(elements: &[[u16; 8]; 8]) -> Lanes {
    array_of(|lane| {
        let ((row, column), (next_row, next_column)) =
            (element(TRANSPOSED, lane, 0), element(TRANSPOSED, lane, 1));
        u32::from(elements[next_row][next_column]) << 16 | u32::from(elements[row][column])
    })
}

pub fn load(d: &mut Decoder) -> Decoded {
    let form = Form::decode(d)?;
    let (targets, address) = (d.destination_vector(form.matrices)?, d.address()?);
    effect(move |step| {
        let addresses = form.rows(step, address)?;
        for (matrix, target) in targets.iter().enumerate() {
            let (mut elements, mut undefined) = ([[0u16; 8]; 8], [0u16; 8]);
            let access = step.warp.access(step.line);
            for (row, lane) in (8 * matrix..8 * matrix + 8).enumerate() {
                let value =
                    step.block.shared.read(addresses[lane], CHUNK_BYTES, &access).in_lane(lane)?;
                (elements[row], undefined[row]) = (value.halves(), value.undefined);
            }
            // With each case compiled apart, the places of the elements are constants.
            let words = if form.transposed {
                fragment::<true>(&elements)
            } else {
                fragment::<false>(&elements)
            };
            let halves = |lane| [0, 1].map(|half| element(form.transposed, lane, half));
            let is_undefined =
                |&(row, column): &(usize, usize)| undefined[row] >> (2 * column) & 3 != 0;
            let undefined = if undefined == [0; 8] {
                0
            } else {
                mask_where(|lane| halves(lane).iter().any(is_undefined))
            };
            step.warp.registers.write(target.low, ALL_LANES, &words, undefined);
        }
        Ok(())
    })
}

pub fn store(d: &mut Decoder) -> Decoded {
    let form = Form::decode(d)?;
    let (address, sources) = (d.address()?, d.source_vector(form.matrices)?);
    effect(move |step| {
        let addresses = form.rows(step, address)?;
        for (matrix, source) in sources.iter().enumerate() {
            let (words, undefined) =
                (step.warp.registers.words(source.low), step.warp.registers.undefined(source.low));
            let mut rows = [Value::default(); 8];
            for (lane, half) in (0..WARP_SIZE).flat_map(|lane| [(lane, 0), (lane, 1)]) {
                let (row, column) = element(form.transposed, lane, half);
                rows[row].bits |= u128::from((words[lane] >> (16 * half)) as u16) << (16 * column);
                rows[row].undefined |= (3 * u16::from(contains(undefined, lane))) << (2 * column);
            }
            for (lane, row) in (8 * matrix..).zip(rows) {
                step.block
                    .shared
                    .write(addresses[lane], CHUNK_BYTES, row, &step.warp.access(step.line))
                    .in_lane(lane)?;
            }
        }
        Ok(())
    })
}
