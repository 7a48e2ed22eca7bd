//! Turns a function of one lane's values into an instruction `op d, a, b, ...`.

use super::effect;
use crate::decode::{Decoded, Decoder};
use crate::lanes::{Mask, array_of, vectorized};
use crate::machine::{Registers, ZERO};

/// What a closure needs to be part of a kernel.
pub trait Portable: Send + Sync + 'static {}
impl<T: Send + Sync + 'static> Portable for T {}

/// For operands of up to 32 bits.
pub fn narrow<const N: usize>(
    d: &mut Decoder,
    function: impl Fn([u32; N]) -> u32 + Portable,
) -> Decoded {
    let (target, sources) = (d.destination()?, d.sources::<N>()?);
    vector_effect(
        #[inline(always)]
        move |registers, lanes| {
            let mut inputs = [registers.words(ZERO); N];
            for (input, source) in inputs.iter_mut().zip(&sources) {
                *input = registers.words(source.low);
            }
            let results = array_of(
                #[inline(always)]
                |lane| function(array_of(|at| inputs[at][lane])),
            );
            registers.write(target.low, lanes, &results, registers.any_undefined(&sources));
        },
    )
}

/// For operands of any width.
pub fn wide<const N: usize>(
    d: &mut Decoder,
    function: impl Fn([u64; N]) -> u64 + Portable,
) -> Decoded {
    let (target, sources) = (d.destination()?, d.sources::<N>()?);
    vector_effect(
        #[inline(always)]
        move |registers, lanes| {
            let mut inputs = [[registers.words(ZERO); 2]; N];
            for (input, source) in inputs.iter_mut().zip(&sources) {
                *input = [registers.words(source.low), registers.words(source.high)];
            }
            let input = |at: usize, lane: usize| {
                u64::from(inputs[at][1][lane]) << 32 | u64::from(inputs[at][0][lane])
            };
            let results = array_of(
                #[inline(always)]
                |lane| function(array_of(|at| input(at, lane))),
            );
            registers.write_wide(target, lanes, &results, registers.any_undefined(&sources));
        },
    )
}

/// An instruction that only computes registers from registers, compiled for the widest vectors.
pub fn vector_effect(run: impl Fn(&mut Registers, Mask) + Portable) -> Decoded {
    effect(move |step| {
        vectorized(
            #[inline(always)]
            || run(&mut step.warp.registers, step.lanes),
        );
        Ok(())
    })
}
