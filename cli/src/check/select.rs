//! Which cases the flags ask for.

use anyhow::{Result, bail};
use flashcore::{Arch, Device};

use super::Args;
use super::cases::{self, Case, Tier};
use crate::device::{self, is_simulated};
use crate::kernels::{self, KernelInfo};

pub fn select(args: &Args, options: &device::Options, device: &Device) -> Result<Vec<Case>> {
    let simulated = is_simulated(device) || args.compare_sim;
    let mut cases = every_case(args, options, device)?;
    cases.retain(|case| !case.needs_hopper() || case.arch.unwrap_or(device.arch()) == Arch::Sm90a);
    let mentions =
        |case: &Case, parts: &[String]| parts.iter().any(|part| case.name.contains(part));
    cases.retain(|case| args.filter.is_empty() || mentions(case, &args.filter));
    cases.retain(|case| !mentions(case, &args.skip));
    if cases.is_empty() {
        bail!("no case matches; `flashcore check --full --list` shows their names");
    }
    cases.retain(|case| !(simulated && case.needs_gpu()));
    if cases.is_empty() {
        bail!("the cases that match need a GPU, and do not run in the simulator");
    }

    let largest = match (args.quick, args.full, simulated) {
        (true, _, _) | (_, false, true) => Tier::Quick,
        (_, true, true) => Tier::Full,
        (_, _, false) => Tier::Huge,
    };
    // A filter that names only larger cases gets them.
    let largest =
        cases.iter().map(|case| case.tier).min().map_or(largest, |tier| tier.max(largest));
    cases.retain(|case| case.tier <= largest);
    for case in &mut cases {
        case.workload.seed += u64::from(args.seed) << 32;
        // Only Hopper's kernels can leave SMs free; elsewhere the rest of the case still counts.
        if case.arch.unwrap_or(device.arch()) != Arch::Sm90a {
            case.workload.sm_margin = None;
        }
    }
    Ok(cases)
}

fn every_case(args: &Args, options: &device::Options, device: &Device) -> Result<Vec<Case>> {
    let is_forced = !args.kernel.is_empty();
    let has_reference = |name: &&str| {
        kernels::compiled(device, name).is_ok_and(|kernel| kernel.variant.custom_scores().is_none())
    };
    let names = match is_forced {
        true => kernels::matching(device, kernels::names(device), &args.kernel)?,
        false => kernels::names(device).filter(has_reference).map(str::to_owned).collect(),
    };
    let kernels =
        names.iter().map(|name| KernelInfo::new(device, name)).collect::<Result<Vec<_>>>()?;
    let mut all: Vec<Case> = kernels.iter().flat_map(cases::for_kernel).collect();

    let mut general = cases::dispatched();
    general.extend((0..args.random).map(cases::random));
    general.extend((0..args.random / 2).map(cases::random_step));
    general.extend((0..args.random / 4).map(cases::random_gradients));
    general.extend((0..args.random / 4).map(cases::random_values));
    general.extend((0..args.random / 4).map(cases::random_masks));
    let under = |prefix: String, case: &Case| Case {
        name: format!("{prefix}/{}", case.name),
        ..case.clone()
    };
    if is_forced {
        for kernel in &kernels {
            let of_its_type = general.iter().filter(|Case { workload, .. }| {
                (workload.element, workload.backward) == (kernel.element, kernel.is_backward)
            });
            all.extend(of_its_type.map(|case| Case {
                kernel: Some(kernel.name.clone()),
                ..under(format!("kernels/{}", kernel.name), case)
            }));
        }
        return Ok(all);
    }
    all.extend(general.iter().cloned());

    // Older cards get other kernels, and those with less shared memory other tiles for long heads.
    if options.arch.is_none() {
        for (arch, part) in [(Arch::Sm80, ""), (Arch::Sm86, "dim")] {
            let has_kernels = |older: Device| older.kernel_names().next().is_some();
            if arch != device.arch() && device.with_arch(arch).is_ok_and(has_kernels) {
                let chosen = general.iter().filter(|case| case.name.contains(part));
                all.extend(
                    chosen.map(|case| Case { arch: Some(arch), ..under(arch.to_string(), case) }),
                );
            }
        }
    }
    Ok(all)
}
