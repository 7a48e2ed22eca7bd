//! The random numbers that order the warps.

/// SplitMix64, written out so that a seed means the same schedule in every version.
pub struct Random(pub u64);

impl Random {
    pub fn next(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ mixed >> 31
    }

    /// The numbers below `count`, which is at most 8, shuffled.
    pub fn order(&mut self, count: usize) -> impl Iterator<Item = usize> + use<> {
        let (mut order, draws) = ([0; 8], self.next().to_le_bytes());
        for (number, draw) in draws.into_iter().enumerate().take(count) {
            order[number] = number;
            order.swap(number, usize::from(draw) % (number + 1));
        }
        order.into_iter().take(count)
    }
}
