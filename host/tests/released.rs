//! A program written against commit 64559b3, which uses all that it exported. Do not edit it to
//! make a change pass.

use std::ffi::c_void;
use std::fmt::{Debug, Display};
use std::hash::Hash;
use std::ptr::null_mut;

use flashcore::{
    Alignment, Arch, Attention, BackwardPlan, DType, Device, Element, Error, Gradients, Merge,
    Output, Plan, RawTensor, Result, RotaryLayout, Tensor, Workspace, bf16, f16,
};

fn simulator() -> Device {
    Device::simulator(Arch::Sm90a)
}

/// One head of dim 16, with a row of equal elements for each value.
fn rows(device: &Device, values: &[f32]) -> Result<Tensor> {
    let rows: Vec<_> = values.iter().map(|&value| [f16::from_f32(value); 16]).collect();
    Tensor::from_slice(device, rows.as_flattened(), &[1, values.len(), 1, 16])
}

#[track_caller]
fn assert_rows(tensor: &Tensor, expected: &[f32]) {
    let elements = tensor.to_vec::<f16>().unwrap();
    let actual: Vec<_> = elements.chunks(16).map(|row| row[0].to_f32()).collect();
    let is_near = actual.iter().zip(expected).all(|(a, b)| (a - b).abs() < 0.01);
    assert!(is_near && actual.len() == expected.len(), "{actual:?} for {expected:?}");
}

#[test]
fn each_option_means_what_it_did() -> Result<()> {
    let device = simulator();
    let ints = |values: &[i32]| Tensor::from_slice(&device, values, &[values.len()]);
    let float = |value: f32| Tensor::from_slice(&device, &[value], &[1]);
    // With queries of 0 all scores are equal, and a result is the mean of the values that it sees.
    let (q, v) = (rows(&device, &[0.0; 2])?, rows(&device, &[0.0, 2.0, 4.0, 6.0])?);
    let (ones, one, three) = (rows(&device, &[1.0; 2])?, ints(&[1])?, ints(&[3])?);
    let mask = Tensor::from_slice(&device, &[true, false, false, true], &[1, 1, 1, 4])?;
    let bias = Tensor::from_slice(&device, &[0.0, 0.0, 0.0, 3f32.ln()], &[1, 1, 1, 4])?;
    let (slope, sink) = (float(20.0)?, float(0.0)?);
    let kernel = device.kernel_names().find(|name| name.starts_with("ampere_f16")).unwrap();
    let plain = || Attention::new(&q, &v, &v);
    for (call, expected) in [
        (plain().scale(None).softcap(None).mask(None).splits(None).kernel(None), [3.0, 3.0]),
        (plain().causal(true).alignment(Alignment::BottomRight), [2.0, 3.0]),
        (plain().causal(true).alignment(Alignment::TopLeft), [0.0, 1.0]),
        (plain().window(1, None), [4.0, 5.0]),
        (plain().window(Some(0), 0), [4.0, 6.0]),
        (Attention::new(&ones, &v, &v).scale(-1.0), [0.0, 0.0]),
        (Attention::new(&ones, &v, &v).softcap(2f32.ln()), [24.0 / 7.0; 2]),
        (plain().alibi_slopes(&slope), [4.0, 6.0]),
        (plain().sinks(&sink), [2.4, 2.4]),
        (plain().mask(&mask).causal(true), [0.0, 3.0]),
        (plain().bias(&bias), [4.0, 4.0]),
        (plain().seqused_k(&three), [2.0, 2.0]),
        (plain().left_padding(&one), [4.0, 4.0]),
        (plain().splits(2).kernel(kernel).clone(), [3.0, 3.0]),
    ] {
        assert_rows(&call.forward()?.out, &expected);
    }

    let flat = |x: &Tensor| x.as_strided(0, &x.shape()[1..], &x.strides()[1..]);
    let (packed_q, packed_v) = (flat(&q)?, flat(&v)?);
    let (starts_q, starts_k) = (ints(&[0, 1, 2])?, ints(&[0, 1, 4])?);
    let packed = Attention::new(&packed_q, &packed_v, &packed_v).cu_seqlens_q(&starts_q);
    let packed = packed.cu_seqlens_k(&starts_k).max_seqlen_q(1).max_seqlen_k(3);
    assert_rows(&packed.forward()?.out, &[0.0, 4.0]);

    let state = Tensor::from_slice(&device, &[3i64, 4], &[2])?;
    let dropped = |call: Attention| call.forward()?.out.to_bytes();
    let with_state = dropped(plain().dropout(0.5, 4, 4).dropout_state(&state))?;
    assert_eq!(with_state, dropped(plain().dropout(0.5, 7, 8))?);
    assert_ne!(with_state, dropped(plain())?);
    Ok(())
}

#[test]
fn caches_are_paged_indexed_and_appended_to() -> Result<()> {
    let device = simulator();
    let zeros = |shape: &[usize]| Tensor::zeros(&device, DType::F16, shape);
    let (q, new) = (rows(&device, &[0.0])?, rows(&device, &[6.0])?);
    let one = Tensor::from_slice(&device, &[1], &[1])?;
    let table = Tensor::from_slice(&device, &[0, 2], &[2, 1])?;
    let (cos, sin) = (zeros(&[16, 8])?, Tensor::from_slice(&device, &[f16::ONE; 128], &[16, 8])?);
    for (layout, second) in [(RotaryLayout::Halves, -6.0), (RotaryLayout::Interleaved, 6.0)] {
        let (k, v) = (zeros(&[3, 16, 1, 16])?, zeros(&[3, 16, 1, 16])?);
        let call = Attention::new(&q, &k, &v).block_table(&table).cache_batch_idx(&one);
        let call = call.seqused_k(&one).append(&new, &new).rotary(&cos, &sin, layout);
        assert_rows(&call.forward()?.out, &[3.0]);
        let written = k.narrow(0, 2, 1)?.narrow(1, 1, 1)?.to_vec::<f16>()?;
        assert_eq!([written[0].to_f32(), written[1].to_f32()], [-6.0, second]);
    }
    Ok(())
}

#[test]
fn results_are_allocated_written_in_place_or_launched_on_raw_memory() -> Result<()> {
    let device = simulator();
    let (q, v) = (rows(&device, &[0.0])?, rows(&device, &[2.0, 4.0])?);
    let fresh = |like: &Tensor| Tensor::zeros(&device, like.dtype(), like.shape());
    let sink = Tensor::from_slice(&device, &[0f32], &[1])?;
    let kernel = device
        .backward_kernel_names()
        .find(|name| name.contains("f16_d64") && !name.contains("bf16"));
    let call = Attention::new(&q, &v, &v).sinks(&sink).deterministic(true).backward_kernel(kernel);
    let Output { out, lse, .. } = call.forward()?;
    let dout = rows(&device, &[3.0])?;
    let Gradients { dq, dk, dv, dsinks, .. } = call.backward(&out, &lse, &dout)?;
    assert_rows(&out, &[2.0]);
    assert_rows(&dv, &[1.0, 1.0]);
    assert!((dsinks.unwrap().to_vec::<f32>()?[0] + 32.0).abs() < 0.1);
    let gradients = || Ok::<_, Error>(Gradients::new(fresh(&dq)?, fresh(&dk)?, fresh(&dv)?, None));

    let (given_out, given) = (fresh(&out)?, gradients()?);
    call.forward_into(&given_out, Some(&fresh(&lse)?))?;
    call.backward_into(&out, &lse, &dout, &given)?;
    assert_rows(&given_out, &[2.0]);
    assert_rows(&given.dv, &[1.0, 1.0]);

    let raw: Attention<RawTensor> = Attention::new(q.as_raw(), v.as_ref(), v.as_raw());
    let plan: Plan = raw.plan(&device)?;
    let backward: BackwardPlan = call.plan_backward(&device, &out, &lse, &dout)?;
    assert_eq!((plan.out_shape(), plan.lse_shape(), plan.splits()), (out.shape(), lse.shape(), 1));
    assert_eq!((plan.kernel_name().is_some(), Some(backward.kernel_name())), (true, kernel));
    let bytes: usize = plan.workspace_bytes().max(backward.workspace_bytes());
    let memory = Tensor::zeros(&device, DType::Bool, &[bytes])?;
    let workspace = Workspace::new(memory.as_raw().address(), bytes);
    let (raw_out, raw_gradients, stream) = (fresh(&out)?, gradients()?, null_mut::<c_void>());
    // SAFETY: the simulator checks every access, and has finished when a launch returns.
    unsafe {
        plan.launch(raw_out.as_raw(), None, workspace, stream)?;
        backward.launch(&raw_gradients, workspace, stream)?;
        let too_small = backward.launch(&raw_gradients, Workspace::default(), stream);
        assert!(matches!(too_small, Err(Error::WorkspaceTooSmall { given: 0, needed: 1.., .. })));
    }
    assert_rows(&raw_out, &[3.0]);
    assert_rows(&raw_gradients.dv, &[1.0, 1.0]);

    let other = rows(&device, &[4.0])?;
    let parts = [(&out, &lse), (&other, &lse)];
    let (merge, in_place, launched) = (Merge::new(&parts), fresh(&out)?, fresh(&out)?);
    merge.run_into(&in_place, None)?;
    // SAFETY: as above.
    unsafe { merge.run_raw(&device, launched.as_raw(), None, stream) }?;
    device.synchronize()?;
    [merge.run()?.out, in_place, launched].iter().for_each(|merged| assert_rows(merged, &[3.0]));
    Ok(())
}

#[test]
fn tensors_hold_each_type_and_have_views() -> Result<()> {
    fn round_trip<T: Element + PartialEq + Debug>(
        value: T,
        dtype: DType,
        name: &str,
    ) -> Result<()> {
        let tensor = Tensor::zeros(&simulator(), dtype, &[1])?;
        tensor.write(&[value])?;
        let copy = Tensor::from_bytes(tensor.device(), T::DTYPE, &tensor.to_bytes()?, &[1])?;
        assert_eq!((copy.to_vec::<T>()?, dtype.bytes()), (vec![value], size_of::<T>()));
        assert_eq!(copy.dtype().to_string(), name);
        Ok(())
    }
    round_trip(f16::ONE, DType::F16, "f16")?;
    round_trip(bf16::ONE, DType::Bf16, "bf16")?;
    round_trip(1f32, DType::F32, "f32")?;
    round_trip(1i32, DType::I32, "i32")?;
    round_trip(1i64, DType::I64, "i64")?;
    round_trip(true, DType::Bool, "bool")?;

    let square = Tensor::from_slice(&simulator(), &[1, 2, 3, 4], &[2, 2])?;
    let corner = square.as_strided(3, &[1], &[1])?;
    corner.write_bytes(&9i32.to_ne_bytes())?;
    assert_eq!(square.transpose(0, 1)?.to_vec::<i32>()?, [1, 3, 2, 9]);
    assert_eq!(corner.broadcast_to(&[2])?.to_vec::<i32>()?, [9, 9]);
    let raw = RawTensor::contiguous(square.as_raw().address(), DType::I32, &[2, 2])?;
    assert_eq!(
        RawTensor::new(raw.address(), raw.dtype(), raw.shape(), raw.strides())?,
        *square.as_raw()
    );
    Ok(())
}

#[test]
fn devices_describe_themselves_and_load_files() -> Result<()> {
    let _: fn(u32) -> Result<Device> = Device::gpu;
    let device = simulator();
    assert_eq!((device.name(), device.sm_count()), ("simulator", 132));
    assert_eq!(device.driver_version(), None::<(u32, u32)>);
    let arches = [Arch::Sm80, Arch::Sm86, Arch::Sm89, Arch::Sm90a];
    for (arch, name) in arches.into_iter().zip(["sm_80", "sm_86", "sm_89", "sm_90a"]) {
        assert_eq!((device.with_arch(name.parse()?)?.arch(), &*arch.to_string()), (arch, name));
    }
    let folder = tempfile::tempdir().unwrap();
    let table = folder.path().join("table.json");
    std::fs::write(&table, r#"{"format":1,"entries":[]}"#).unwrap();
    assert_eq!(device.with_tuning(table)?.arch(), Arch::Sm90a);
    // SAFETY: the folder has no kernels.
    let no_kernels = unsafe { device.with_kernels(folder.path()) };
    assert!(matches!(no_kernels, Err(Error::KernelLoad { .. })));
    Ok(())
}

#[test]
fn errors_keep_their_kinds_and_fields() -> Result<()> {
    fn subject(error: Error) -> String {
        match error {
            Error::InvalidArgument { argument, reason, .. } => {
                format!("invalid {argument} {reason}")
            }
            Error::Unsupported { argument, reason, .. } => {
                format!("unsupported {argument} {reason}")
            }
            Error::UnsuitableKernel { kernel, reason, .. } => {
                "unsuitable ".to_owned() + &kernel + reason
            }
            Error::WorkspaceTooSmall { needed, given, .. } => usize::to_string(&(needed - given)),
            Error::NoDriver => String::new(),
            Error::OldDriver { version: (major, minor), .. } => u32::to_string(&(major + minor)),
            Error::NoDevice { ordinal, count, .. } => u32::to_string(&(ordinal + count)),
            Error::OldGpu { name, capability: (major, _), .. } => name + &u32::to_string(&major),
            Error::PtxTooNew { kernel, log, .. } => kernel + &log,
            Error::KernelLoad { what, reason, .. } => what + &reason,
            Error::OutOfMemory { bytes, .. } => usize::to_string(&bytes),
            Error::Driver { call, code, message, .. } => message + call + &u32::to_string(&code),
            Error::Simulator(cause) => cause.to_string(),
            _ => unreachable!(),
        }
    }
    let device = simulator();
    let q = rows(&device, &[0.0])?;
    let call = || Attention::new(&q, &q, &q);
    for (error, start) in [
        (call().softcap(-1.0).forward().err(), "invalid softcap"),
        (Device::simulator(Arch::Sm86).with_arch(Arch::Sm90a).err(), "unsupported arch"),
        (
            call().kernel(device.kernel_names().find(|name| name.contains("bf16"))).forward().err(),
            "unsuitable",
        ),
    ] {
        let error = error.unwrap();
        assert!(!error.is_sticky() && subject(error).starts_with(start), "{start}");
    }
    Ok(())
}

/// The traits that each type had.
const _: () = {
    const fn shared<T: Debug + Send + Sync>() {}
    const fn cloned<T: Clone + Debug + Send + Sync>() {}
    const fn key<T: Copy + Debug + Eq + Hash + Send + Sync>() {}
    const fn value<T: Copy + Debug + Eq + Send + Sync>() {}
    const fn shown<T: Display>() {}
    const fn defaulted<T: Default>() {}
    const fn error<T: std::error::Error + Send + Sync + 'static>() {}
    shared::<(Plan, BackwardPlan, Merge, Merge<RawTensor>)>();
    cloned::<(Device, Tensor, Output, Gradients, Attention, Attention<RawTensor>)>();
    key::<(Arch, DType, Alignment, RotaryLayout)>();
    value::<(RawTensor, Workspace)>();
    shown::<Arch>();
    shown::<DType>();
    defaulted::<(Alignment, Workspace)>();
    error::<Error>();
};
