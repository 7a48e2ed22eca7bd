//! Turns a function of one lane's values into an instruction `op d, a, b, ...`.

use super::effect;
use crate::decode::{Decoded, Decoder};
use crate::lanes::{Lanes, WARP_SIZE, array_of, vectorized};

/// What a closure needs to be part of a kernel.
pub trait Portable: Send + Sync + 'static {}
impl<T: Send + Sync + 'static> Portable for T {}

/// For operands of up to 32 bits.
pub fn narrow<const N: usize>(
    d: &mut Decoder,
    function: impl Fn([u32; N]) -> u32 + Portable,
) -> Decoded {
    let (target, sources) = (d.destination()?, d.sources::<N>()?);
    effect(move |step| {
        let registers = &mut step.warp.registers;
        let undefined = registers.any_undefined(&sources);
        let inputs = sources.map(|source| registers.words(source.low));
        let mut results: Lanes = [0; WARP_SIZE];
        vectorized(
            #[inline(always)]
            || {
                for (lane, result) in results.iter_mut().enumerate() {
                    *result = function(array_of(|input| inputs[input][lane]));
                }
            },
        );
        registers.write(target.low, step.lanes, &results, undefined);
        Ok(())
    })
}

/// For operands of any width.
pub fn wide<const N: usize>(
    d: &mut Decoder,
    function: impl Fn([u64; N]) -> u64 + Portable,
) -> Decoded {
    let (target, sources) = (d.destination()?, d.sources::<N>()?);
    effect(move |step| {
        let registers = &mut step.warp.registers;
        let undefined = registers.any_undefined(&sources);
        let lows = sources.map(|source| registers.words(source.low));
        let highs = sources.map(|source| registers.words(source.high));
        let (mut low, mut high) = ([0; WARP_SIZE], [0; WARP_SIZE]);
        vectorized(
            #[inline(always)]
            || {
                for lane in 0..WARP_SIZE {
                    let result = function(array_of(|at| {
                        u64::from(highs[at][lane]) << 32 | u64::from(lows[at][lane])
                    }));
                    (low[lane], high[lane]) = (result as u32, (result >> 32) as u32);
                }
            },
        );
        registers.write(target.low, step.lanes, &low, undefined);
        registers.write(target.high, step.lanes, &high, undefined);
        Ok(())
    })
}
