//! Division by a number that the host knows in advance.

/// Divides by a multiplication and a shift. Exact for dividends below 2³¹.
///
/// Pass it by reference: by value it becomes a 96-bit integer, which can cost a kernel a stack frame.
#[derive(Clone, Copy, Debug, PartialEq)]
#[cfg_attr(feature = "bytemuck", derive(bytemuck::NoUninit))]
#[repr(C)]
pub struct Divisor {
    value: u32,
    multiplier: u32,
    shift: u32,
}

impl Divisor {
    /// Prepares division by `value`.
    ///
    /// # Panics
    /// Unless `value` is between 1 and 2³¹.
    pub const fn new(value: u32) -> Self {
        assert!(value >= 1 && value <= 1 << 31);
        Self::clamped(value)
    }

    /// Prepares division by the nearest value that [`new`](Self::new) takes. A kernel must not panic.
    pub const fn clamped(value: u32) -> Self {
        let value = if value == 0 {
            1
        } else if value > 1 << 31 {
            1 << 31
        } else {
            value
        };
        let shift = u32::BITS - (value - 1).leading_zeros();
        let multiplier = (1u64 << (31 + shift)).div_ceil(value as u64) as u32;
        Self { value, multiplier, shift }
    }

    /// The number that this divides by.
    pub const fn get(&self) -> u32 {
        self.value
    }

    /// The quotient and the remainder.
    pub const fn div_rem(&self, dividend: u32) -> (u32, u32) {
        // The high word of a product is one instruction, and no register holds more than 32 bits.
        let high = (((dividend << 1) as u64 * self.multiplier as u64) >> 32) as u32;
        // SAFETY: `clamped` keeps the shift below 32.
        let quotient = unsafe { high.unchecked_shr(self.shift) };
        (quotient, dividend - quotient * self.value)
    }

    /// The quotient, rounded down.
    pub const fn quotient(&self, dividend: u32) -> u32 {
        self.div_rem(dividend).0
    }
}

impl Default for Divisor {
    fn default() -> Self {
        Self::new(1)
    }
}

#[cfg(test)]
mod tests {
    use super::Divisor;

    #[test]
    fn agrees_with_integer_division_at_the_edges() {
        let top = i32::MAX as u32;
        let large = (8..31).flat_map(|bits| [(1 << bits) - 1, 1 << bits, (1 << bits) + 1]);
        for value in (1..200).chain(large).chain([top, top + 1]) {
            let last_multiple = top / value * value;
            for n in [
                0,
                1,
                value - 1,
                value.min(top),
                last_multiple.saturating_sub(1),
                last_multiple,
                top,
            ] {
                assert_eq!(Divisor::new(value).div_rem(n), (n / value, n % value), "{n} / {value}");
            }
        }
    }
}
