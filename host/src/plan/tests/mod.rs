mod decodes;
mod launches;
mod tables;
mod tiles;

use std::sync::LazyLock;

use flashcore_kernels::abi::{Clear, Forward, Order};

use super::*;
use crate::catalog::Catalog;
use crate::tuning::{TunedShape, TuningEntry, TuningTable};
use crate::{Attention, DType, RawTensor, validate};

const H100: Machine = Machine { arch: Arch::Sm90a, sm_count: 132 };
const A100: Machine = Machine { arch: Arch::Sm80, sm_count: 108 };
const A10: Machine = Machine { arch: Arch::Sm86, sm_count: 72 };
const L4: Machine = Machine { arch: Arch::Sm89, sm_count: 58 };
const ADDRESS: u64 = 0x7f00_0000_0000;
const WORKSPACE: u64 = 0x7e00_0000_0000;

static KERNELS: LazyLock<Kernels> = LazyLock::new(|| Kernels::default().with(Catalog::shipped()));

fn f16(shape: &[usize]) -> RawTensor {
    RawTensor::contiguous(ADDRESS, DType::F16, shape).unwrap()
}

fn e4m3(shape: &[usize]) -> RawTensor {
    RawTensor::contiguous(ADDRESS, DType::E4m3, shape).unwrap()
}

fn i32(shape: &[usize]) -> RawTensor {
    RawTensor::contiguous(ADDRESS, DType::I32, shape).unwrap()
}

fn plan(call: &Attention<RawTensor>) -> ForwardPlan<'static> {
    plan_on(H100, call)
}

fn plan_on(machine: Machine, call: &Attention<RawTensor>) -> ForwardPlan<'static> {
    ForwardPlan::new(validate::forward(call).unwrap(), machine, &KERNELS, None).unwrap()
}

fn choice(call: &Attention<RawTensor>) -> Choice<'static> {
    *plan(call).choice().unwrap()
}

/// The maps and the other parameters of the attention kernel.
fn hopper(call: &Attention<RawTensor>) -> ([TensorMapLayout; 3], Forward) {
    let launches = plan(call).launches(Output::default(), WORKSPACE);
    let found = launches.into_iter().find_map(|launch| match launch.parameters {
        Parameters::Hopper { maps, forward } => Some((maps, forward)),
        _ => None,
    });
    found.unwrap()
}
