//! Inputs that are stored as e4m3, and their scales.

use crate::{Problem, Row, Tensor};

const LARGEST: f64 = 448.0;
const LEAST_NORMAL: f64 = 1.0 / 64.0;
const SIGN: u8 = 0x80;
const NAN: u8 = 0x7f;

/// What the stored values of a [`Problem`] with e4m3 keys and values are multiplied by. Each scale
/// is broadcast to `[1, 1, batch, kv_heads]`, and is 1 unless given.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Fp8 {
    /// For the queries.
    pub q_descale: Option<Tensor>,
    /// For the keys.
    pub k_descale: Option<Tensor>,
    /// For the values.
    pub v_descale: Option<Tensor>,
    /// Whether appended rows are stored values already, and so are not divided by their scale.
    pub new_rows_are_stored: bool,
}

impl Fp8 {
    /// The nearest e4m3 number, with ties to even. Saturates.
    pub fn round(value: f32) -> f32 {
        to_four_bits(f64::from(value).clamp(-LARGEST, LARGEST), LEAST_NORMAL)
    }

    /// What `value` stands for once it is quantised, if its scale is a power of two that leaves it
    /// a normal number.
    pub fn round_unbounded(value: f32) -> f32 {
        to_four_bits(value.into(), f64::MIN_POSITIVE)
    }

    /// The values as e4m3.
    pub fn encode(values: &[f32]) -> Vec<u8> {
        let sizes: Vec<f32> = (0..NAN).map(value_of).collect();
        let encode_one = |&value: &f32| {
            let rounded = Self::round(value).abs();
            let size = sizes.binary_search_by(|size| size.total_cmp(&rounded));
            size.map_or(NAN, |size| size as u8) | if value.is_sign_negative() { SIGN } else { 0 }
        };
        values.iter().map(encode_one).collect()
    }

    /// The values that bytes of e4m3 hold.
    pub fn decode(bytes: &[u8]) -> Vec<f32> {
        bytes.iter().copied().map(value_of).collect()
    }

    /// The scales of Q, K and V.
    pub(crate) fn descales(&self, sequence: usize, kv_head: usize) -> [f32; 3] {
        [&self.q_descale, &self.k_descale, &self.v_descale].map(|scales| {
            scales.as_ref().map_or(1.0, |scales| scales.at([0, 0, sequence, kv_head]))
        })
    }

    /// Turns a new key and its value into what the cache stores.
    pub fn store(&self, sequence: usize, kv_head: usize, key: &mut [f32], value: &mut [f32]) {
        let [_, of_key, of_value] =
            if self.new_rows_are_stored { [1.0; 3] } else { self.descales(sequence, kv_head) };
        key.iter_mut().for_each(|x| *x = Self::round(*x / of_key));
        value.iter_mut().for_each(|x| *x = Self::round(*x / of_value));
    }
}

impl Problem {
    /// What a row's products of stored values are multiplied by, and what its stored values are.
    pub(crate) fn descales(&self, fp8: Option<&Fp8>, row: Row) -> [f64; 2] {
        let descales = fp8.map_or([1.0; 3], |fp8| fp8.descales(row.sequence, self.kv_head(row)));
        let [q, k, v] = descales.map(f64::from);
        [q * k, v]
    }
}

fn to_four_bits(value: f64, least_normal: f64) -> f32 {
    let step = value.abs().max(least_normal).log2().floor().exp2() / 8.0;
    ((value / step).round_ties_even() * step) as f32
}

fn value_of(byte: u8) -> f32 {
    let (exponent, fraction) = (i32::from(byte >> 3 & 15), f32::from(byte & 7) / 8.0);
    let size = match exponent {
        _ if byte & !SIGN == NAN => f32::NAN,
        0 => fraction * LEAST_NORMAL as f32,
        _ => (1.0 + fraction) * 2f32.powi(exponent - 7),
    };
    if byte & SIGN == 0 { size } else { -size }
}
