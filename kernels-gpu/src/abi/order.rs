//! The order in which a grid works through its tiles.

use super::Divisor;

/// Numbers the tiles of several *columns*, each of which goes over the same data again and again.
///
/// A *section* is a run of columns whose data fit in L2 together. Tiles are numbered by section,
/// then by their rank in their column, then by column. With the longest tiles ranked first, the
/// grid ends on short ones.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[cfg_attr(feature = "bytemuck", derive(bytemuck::NoUninit))]
#[repr(C)]
pub struct Order {
    /// The tiles of one column.
    pub tiles_per_column: u32,
    section_columns: Divisor,
    section_tiles: Divisor,
    full_sections: u32,
    /// The columns left after the full sections, or 1 if none are.
    last_section_columns: Divisor,
}

impl Order {
    /// The order of at least one and at most 2³⁰ tiles.
    pub fn new(columns: u32, tiles_per_column: u32, section_columns: u32) -> Self {
        let section = Divisor::clamped(section_columns);
        let (full_sections, spare_columns) = section.div_rem(columns);
        Self {
            tiles_per_column,
            section_columns: section,
            section_tiles: Divisor::clamped(section_columns * tiles_per_column),
            full_sections,
            last_section_columns: Divisor::clamped(spare_columns),
        }
    }

    /// The tiles of a full section.
    pub fn section_tiles(&self) -> u32 {
        self.section_tiles.get()
    }

    /// The column of the `nth` tile, and the tile's rank in that column.
    pub fn column_and_rank(&self, nth: u32) -> (u32, u32) {
        let (section, nth) = self.section_tiles.div_rem(nth);
        // Choosing between the divisors instead would index the parameters, and copy them to the stack.
        let (in_full, in_last) =
            (self.section_columns.div_rem(nth), self.last_section_columns.div_rem(nth));
        let (rank, column) = if section < self.full_sections { in_full } else { in_last };
        (section * self.section_columns.get() + column, rank)
    }
}
