//! What a kernel must be to pass the build.

use anyhow::{Result, ensure};

use super::ptxas::Usage;

/// Refuses PTX that has any function but its entry point. Panic paths are such functions.
pub fn check_no_calls(ptx: &str) -> Result<()> {
    let mut functions: Vec<_> = ptx.lines().filter_map(function_declared).collect();
    functions.sort();
    functions.dedup();
    let cause = if functions.iter().any(|name| name.contains("panic")) {
        "can panic (an index, a division or an assertion that the compiler cannot prove safe)"
    } else {
        "calls a function that was not inlined"
    };
    ensure!(functions.is_empty(), "{cause}: {}", functions.join(", "));
    Ok(())
}

/// What makes a kernel slower than its source reads.
pub fn slowdowns(usage: &Usage) -> Vec<String> {
    let Usage { spill_bytes, stack_bytes, complaints, .. } = usage;
    let local_memory = match (spill_bytes, stack_bytes) {
        (0, 0) => None,
        (0, _) => {
            Some(format!("has a stack frame of {stack_bytes} bytes (a run-time array index?)"))
        }
        _ => Some(format!("spills {spill_bytes} bytes of registers")),
    };
    local_memory.into_iter().chain(complaints.iter().cloned()).collect()
}

/// The demangled name in a line such as `.extern .func (.param .b32 r) name(`.
fn function_declared(line: &str) -> Option<String> {
    let signature = line.starts_with('.').then_some(line)?.split_once(".func")?.1.trim_start();
    let rest = if signature.starts_with('(') { signature.split_once(')')?.1 } else { signature };
    let symbol = rest.split('(').next()?.trim();
    Some(format!("{:#}", rustc_demangle::demangle(symbol)))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ptx::selection::expand;

    #[test]
    fn panic_paths_and_calls_are_named() {
        let panics = ".func _RNvNtCs1peUGmbrgHn_4core9panicking9panic_fmt()\n.noreturn\n";
        let error = check_no_calls(panics).unwrap_err().to_string();
        assert!(error.starts_with("can panic") && error.ends_with("core::panicking::panic_fmt"));
        let calls = ".extern .func  (.param .b32 func_retval0) fmodf\n(\n";
        assert!(check_no_calls(calls).unwrap_err().to_string().ends_with("inlined: fmodf"));
        check_no_calls(".visible .entry k(\n\t.param .b32 k_param_0\n)\n{\n\tret;\n}\n").unwrap();
    }

    #[test]
    fn too_much_shared_memory_is_refused_with_its_byte_count() {
        let spec = "hopper_f16,dim_qk=128,dim_v=128,block_m=128,block_n=128,stages=4";
        let error = expand(spec).unwrap()[0].check_budgets().unwrap_err().to_string();
        assert!(error.starts_with("needs ") && error.ends_with("sm_90a has 232448"), "{error}");
    }

    #[test]
    fn spills_stack_frames_and_complaints_are_slowdowns() {
        let clean = Usage { registers: 168, spill_bytes: 0, stack_bytes: 0, complaints: vec![] };
        assert!(slowdowns(&clean).is_empty());
        assert!(slowdowns(&Usage { spill_bytes: 8, ..clean.clone() })[0].contains("spills 8"));
        assert!(slowdowns(&Usage { stack_bytes: 16, ..clean.clone() })[0].contains("frame of 16"));
        assert_eq!(slowdowns(&Usage { complaints: vec!["C7520".into()], ..clean }), ["C7520"]);
    }
}
