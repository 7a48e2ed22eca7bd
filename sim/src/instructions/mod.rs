//! What each instruction means, one family to a file, after NVIDIA's PTX ISA manual.
//!
//! Each function here takes its modifiers and operands from the decoder, once, and returns the
//! closure that a warp runs each time it gets there.

mod async_copy;
mod atomic;
mod barrier;
mod bits;
mod bulk_copy;
mod cluster;
mod collective;
mod compare;
mod control;
mod convert;
mod float;
mod fp8_product;
mod integer;
mod lanewise;
mod load_store;
mod matrix_copy;
mod mbarrier;
mod mma;
mod moves;
mod tensor_box;
mod wgmma;

pub use wgmma::Warpgroup;

use crate::InstructionClass;
use crate::decode::{Decoded, Decoder};
use crate::fault::Checked;
use crate::machine::{Flow, Space, Step};

type Decode = fn(&mut Decoder) -> Decoded;

/// The class of an instruction, and the function that decodes it.
pub fn look_up(d: &Decoder) -> Option<(InstructionClass, Decode)> {
    use InstructionClass::*;
    let groups = d.has("commit_group") || d.has("wait_group") || d.has("wait_all");
    Some(match d.opcode {
        "add" | "sub" | "mul" | "mad" | "fma" | "min" | "max" | "abs" | "neg" | "copysign"
            if d.has_float_type() =>
        {
            (Float, float::arithmetic)
        }
        "div" | "rcp" | "sqrt" | "rsqrt" | "ex2" | "lg2" | "tanh" if d.has_float_type() => {
            (Special, float::special)
        }
        "add" | "sub" | "div" | "rem" | "min" | "max" | "abs" | "neg" => {
            (Integer, integer::arithmetic)
        }
        "mul" | "mad" => (Integer, integer::multiply),
        "and" | "or" | "xor" | "not" | "lop3" => (Integer, bits::logic),
        "shl" | "shr" | "shf" => (Integer, bits::shift),
        "bfe" | "bfi" | "prmt" | "szext" => (Integer, bits::field),
        "clz" | "popc" | "brev" | "bfind" => (Integer, bits::scan),
        "setp" => (if d.has_float_type() { Float } else { Integer }, compare::set_predicate),
        "selp" => (Integer, compare::select),
        "cvt" => (Convert, convert::convert),
        "mov" => (Move, moves::mov),
        "cvta" => (Move, moves::convert_address),
        "mapa" => (Integer, cluster::map_address),

        "shfl" => (Warp, collective::shuffle),
        "vote" => (Warp, collective::vote),
        "redux" => (Warp, collective::reduce),
        "elect" => (Warp, collective::elect),
        "activemask" => (Warp, collective::active_mask),

        "ld" => (if d.has("param") { Move } else { Memory }, load_store::load),
        "st" if d.has("async") => (Copy, cluster::store),
        "st" => (Memory, load_store::store),
        "atom" | "red" => (Memory, atomic::atomic),
        "ldmatrix" => (Memory, matrix_copy::load),
        "stmatrix" => (Memory, matrix_copy::store),
        "prefetch" => (Copy, load_store::prefetch),
        "createpolicy" => (Move, load_store::create_policy),

        "cp" if d.has("bulk") && groups => (Sync, bulk_copy::group),
        "cp" if d.has("bulk") => (Copy, bulk_copy::copy),
        "cp" if d.has("mbarrier") => (Sync, mbarrier::arrive_after_copies),
        "cp" if groups => (Sync, async_copy::group),
        "cp" => (Copy, async_copy::copy),

        "mma" => (Tensor, mma::mma),
        "wgmma" if d.has("mma_async") => (Tensor, wgmma::multiply),
        "wgmma" => (Sync, wgmma::synchronize),

        "bar" if d.has("warp") => (Sync, collective::synchronize),
        "barrier" if d.has("cluster") => (Sync, cluster::barrier),
        "bar" | "barrier" => (Sync, barrier::named),
        "mbarrier" => (Sync, mbarrier::mbarrier),
        "fence" | "membar" => (Sync, barrier::fence),
        "setmaxnreg" => (Sync, barrier::set_register_limit),
        "griddepcontrol" => (Sync, barrier::grid_dependency),
        "nanosleep" => (Sync, barrier::sleep),

        "bra" => (Control, control::branch),
        "brx" => (Control, control::indexed_branch),
        "ret" | "exit" => (Control, control::exit),
        "trap" | "call" => (Control, control::trap),
        _ => return None,
    })
}

fn action(run: impl Fn(&mut Step) -> Checked<Flow> + Send + Sync + 'static) -> Decoded {
    Ok(Box::new(run))
}

/// An action after which the warp simply goes on.
fn effect(run: impl Fn(&mut Step) -> Checked + Send + Sync + 'static) -> Decoded {
    action(move |step| run(step).map(|()| Flow::Next))
}

/// For hints, and for orders that the simulator keeps anyway.
fn no_effect() -> Decoded {
    effect(|_| Ok(()))
}

fn unsupported<T>() -> Decoded<T> {
    Err("this combination of types and modifiers is not supported".into())
}

/// The state space of an instruction's address.
fn space(d: &mut Decoder) -> Space {
    d.modifier(Space::parse).unwrap_or(Space::Generic)
}

const SCOPES: &[&str] = &["cta", "cluster", "gpu", "sys"];
const ORDERINGS: &[&str] = &["relaxed", "acquire", "release", "acq_rel"];

/// Takes an instruction's cache hints. Call it after the other operands, since a policy comes last.
fn ignore_cache_hints(d: &mut Decoder) -> Decoded<()> {
    if d.flag("L2::cache_hint") {
        d.source()?;
    }
    let is_hint = |modifier: &str| modifier.starts_with("L1::") || modifier.starts_with("L2::");
    while d.modifier(|modifier| is_hint(modifier).then_some(())).is_some() {}
    Ok(())
}
