//! Which weights dropout keeps.

use crate::{Problem, Row};

/// Drops softmax weights at random, and scales the others so that their mean stays.
#[derive(Clone, Copy, Debug)]
pub struct Dropout {
    /// How likely a weight is to be dropped; below 1.
    pub probability: f32,
    /// With `offset`, what decides the mask.
    pub seed: u64,
    /// With `seed`, what decides the mask.
    pub offset: u64,
}

impl Problem {
    /// What dropout multiplies the weight of a key by: 0, or `1 / (1 - probability)`.
    pub fn dropout_factor(&self, row: Row, key: usize) -> f64 {
        let Some(Dropout { probability, seed, offset }) = self.dropout else { return 1.0 };
        let matrix = row.sequence * self.heads() + row.head;
        let counter = [offset as u32, matrix as u32, row.query as u32, (key / 8) as u32];
        let word = philox(counter, seed ^ (offset >> 32 << 32))[key % 8 / 2];
        let draw = word.rotate_left(16 * (key as u32 % 2));
        let probability = f64::from(probability);
        let is_dropped = f64::from(draw) < (probability * 2f64.powi(32)).floor();
        if is_dropped { 0.0 } else { 1.0 / (1.0 - probability) }
    }
}

/// Philox4x32-7, of Salmon, Moraes, Dror and Shaw (2011). The key's first word is its low half.
fn philox(counter: [u32; 4], key: u64) -> [u32; 4] {
    (0..7).fold(counter, |[a, b, c, d], round: u64| {
        let first = u64::from(c) * 0xcd9e_8d57;
        let second = u64::from(a) * 0xd251_1f53;
        let keys = [(key & 0xffff_ffff) + round * 0x9e37_79b9, (key >> 32) + round * 0xbb67_ae85];
        let mixed = [first >> 32 ^ u64::from(b) ^ keys[0], second >> 32 ^ u64::from(d) ^ keys[1]];
        [mixed[0], first, mixed[1], second].map(|word| word as u32)
    })
}

#[cfg(test)]
mod tests {
    use super::philox;

    /// From `kat_vectors` of the Random123 library.
    #[test]
    fn philox_gives_the_published_answers() {
        assert_eq!(philox([0; 4], 0), [0x5f6f_b709, 0x0d89_3f64, 0x4f12_1f81, 0x4f73_0a48]);
        assert_eq!(
            philox([0x243f_6a88, 0x85a3_08d3, 0x1319_8a2e, 0x0370_7344], 0x299f_31d0_a409_3822),
            [0x4dfc_caba, 0x190a_87f0, 0xc473_62ba, 0xb6b5_242a]
        );
    }
}
