//! Comparing and selecting.

use super::lanewise::{narrow, vector_effect, wide};
use super::{float, unsupported};
use crate::decode::{Decoded, Decoder, Type};
use crate::lanes::blend;
use crate::machine::SINK;

const LESS: u32 = 1;
const EQUAL: u32 = 2;
const GREATER: u32 = 4;
const UNORDERED: u32 = 8;

/// The outcomes for which a comparison holds.
fn outcomes(comparison: &str) -> Option<u32> {
    Some(match comparison {
        "eq" => EQUAL,
        "ne" => LESS | GREATER,
        "lt" | "lo" => LESS,
        "le" | "ls" => LESS | EQUAL,
        "gt" | "hi" => GREATER,
        "ge" | "hs" => GREATER | EQUAL,
        "num" => LESS | EQUAL | GREATER,
        "nan" => UNORDERED,
        other => outcomes(other.strip_suffix('u')?)? | UNORDERED,
    })
}

#[inline(always)]
fn holds<T: PartialOrd>(accepted: u32, a: T, b: T) -> u32 {
    let ordered =
        (u32::from(a < b) * LESS) | (u32::from(a == b) * EQUAL) | (u32::from(a > b) * GREATER);
    u32::from(accepted & if ordered == 0 { UNORDERED } else { ordered } != 0)
}

pub fn set_predicate(d: &mut Decoder) -> Decoded {
    let (accepted, ty) = (d.modifier(outcomes).ok_or("unknown comparison")?, d.ty()?);
    let (flush, key) = (float::flusher(d, ty), ty.sort_key());
    match ty {
        Type::Signed(_) | Type::Unsigned(_) => {
            wide(d, move |[a, b]| holds(accepted, key(a), key(b)).into())
        }
        Type::F32 => narrow(d, move |[a, b]| {
            holds(accepted, flush(f32::from_bits(a)), flush(f32::from_bits(b)))
        }),
        Type::Half(format) => {
            narrow(d, move |[a, b]| holds(accepted, flush(format.widen(a)), flush(format.widen(b))))
        }
        _ => unsupported(),
    }
}

/// `selp`. The value that is not chosen may be undefined: that is how kernels mask.
pub fn select(d: &mut Decoder) -> Decoded {
    d.ty()?;
    let (target, [yes, no], condition) = (d.destination()?, d.sources()?, d.predicate()?);
    let halves = [(target.low, yes.low, no.low), (target.high, yes.high, no.high)];
    vector_effect(
        #[inline(always)]
        move |registers, lanes| {
            let chosen = registers.holds(condition);
            for (target, yes, no) in halves.into_iter().filter(|&(target, ..)| target != SINK) {
                let undefined = registers.undefined(yes) & chosen
                    | registers.undefined(no) & !chosen
                    | registers.undefined(condition.slot);
                let words = blend(chosen, registers.words(yes), registers.words(no));
                registers.write(target, lanes, &words, undefined);
            }
        },
    )
}
