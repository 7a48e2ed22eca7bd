//! Which bytes a bulk copy moves: a plain range, or a box of a tensor.

use crate::Swizzle;
use crate::fault::{Checked, check_alignment, violation};
use crate::machine::{CHUNK_BYTES, Space, Step};
use crate::tensor_map::{EncodedMap, MAX_RANK};

/// More than any shared memory holds.
const MAX_COPY_BYTES: u64 = 1 << 18;

/// One chunk of shared memory, and the global memory that it corresponds to.
pub struct Piece {
    pub shared: u32,
    pub global: u64,
    /// How many of its bytes lie within the tensor.
    pub bytes: u32,
}

pub fn range(shared: u32, global: u64, bytes: u32) -> Checked<Vec<Piece>> {
    check_alignment("the shared address", shared.into(), CHUNK_BYTES)?;
    check_alignment("the global address", global, CHUNK_BYTES)?;
    check_alignment("the size", bytes.into(), CHUNK_BYTES)?;
    check_size(bytes.into())?;
    let piece = |offset| Piece {
        shared: shared.wrapping_add(offset),
        global: global.wrapping_add(offset.into()),
        bytes: CHUNK_BYTES,
    };
    Ok((0..bytes).step_by(CHUNK_BYTES as usize).map(piece).collect())
}

pub fn read_map(step: &mut Step, address: u64, rank: usize, lane: usize) -> Checked<EncodedMap> {
    check_alignment("the tensor map's address", address, 64)?;
    let mut words = [0; 16];
    for (offset, word) in (0..).step_by(8).zip(&mut words) {
        *word = step.load(Space::Generic, address.wrapping_add(offset), 8, lane)?.bits as u64;
    }
    match EncodedMap::decode(words) {
        Some(map) if map.rank == rank => Ok(map),
        Some(map) => {
            violation!(InvalidOperand, "the tensor map has {} dimensions, not {rank}", map.rank)
        }
        None => violation!(InvalidOperand, "there is no tensor map at {address:#x}"),
    }
}

/// The box whose first element is at `corner`. In shared memory its rows follow each other, swizzled.
/// A row that is narrower than its swizzle still takes a whole span, as measured on an H100.
pub fn tensor_box(map: &EncodedMap, corner: [i64; MAX_RANK], shared: u32) -> Checked<Vec<Piece>> {
    let element_bytes = i64::from(map.element.bytes());
    let row_bytes = map.box_dims[0] * map.element.bytes();
    let rows: u64 = map.box_dims[1..].iter().map(|&extent| u64::from(extent)).product();
    let (first_byte, end_byte) = (corner[0] * element_bytes, map.dims[0] as i64 * element_bytes);
    check_alignment("the shared address", shared.into(), 128)?;
    check_alignment("the box's byte offset in its row", first_byte as u64, CHUNK_BYTES)?;
    check_size(rows * u64::from(row_bytes))?;
    let pitch = if map.swizzle == Swizzle::None { row_bytes } else { map.swizzle.span_bytes() };
    let mut pieces = Vec::with_capacity(rows as usize * (row_bytes / CHUNK_BYTES) as usize);
    for row in 0..rows as u32 {
        let start = row_address(map, corner, row);
        pieces.extend((0..row_bytes).step_by(CHUNK_BYTES as usize).map(|offset| {
            let byte = first_byte + i64::from(offset);
            let inside = if start.is_some() && byte >= 0 { end_byte - byte } else { 0 };
            Piece {
                shared: map.swizzle.apply(shared.wrapping_add(row * pitch + offset)),
                global: start.unwrap_or(0).wrapping_add_signed(byte),
                bytes: inside.clamp(0, CHUNK_BYTES.into()) as u32,
            }
        }));
    }
    Ok(pieces)
}

/// The address of the tensor's row that is a box's row number `row`, unless it is out of bounds.
fn row_address(map: &EncodedMap, corner: [i64; MAX_RANK], mut row: u32) -> Option<u64> {
    (1..map.rank).try_fold(map.base, |address, axis| {
        let index = u64::try_from(corner[axis] + i64::from(row % map.box_dims[axis])).ok()?;
        row /= map.box_dims[axis];
        (index < map.dims[axis])
            .then(|| address.wrapping_add(index.wrapping_mul(map.strides_bytes[axis])))
    })
}

fn check_size(bytes: u64) -> Checked {
    if bytes > MAX_COPY_BYTES {
        violation!(OutOfBounds, "a copy of {bytes} bytes is larger than shared memory");
    }
    Ok(())
}
