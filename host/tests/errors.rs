//! Bad calls are refused before any launch, with the argument's name.

use flashcore::DType::{Bf16, Bool, F16, F32, I32};
use flashcore::{
    Arch, Attention, CacheWrite, DType, Device, Error, Gradients, Merge, RawTensor, RotaryLayout,
    Tensor, Workspace,
};

const ADDRESS: u64 = 1 << 40;

fn raw(dtype: DType, shape: &[usize]) -> RawTensor {
    RawTensor::contiguous(ADDRESS, dtype, shape).unwrap()
}

fn strided(address: u64, shape: &[usize], strides: &[usize]) -> RawTensor {
    RawTensor::new(address, F16, shape, strides).unwrap()
}

fn simulator() -> Device {
    Device::simulator(Arch::Sm90a)
}

#[track_caller]
fn says<T: std::fmt::Debug>(result: flashcore::Result<T>, start: &str) {
    let message = result.unwrap_err().to_string();
    assert!(message.starts_with(start) && !message.contains('\n'), "{message}");
}

#[track_caller]
fn refused(call: Attention<RawTensor>, start: &str) {
    says(call.plan(&simulator()), start);
}

#[test]
fn inputs_that_disagree() {
    let (q, k) = (raw(F16, &[2, 5, 4, 64]), raw(F16, &[2, 7, 2, 64]));
    refused(Attention::new(&raw(F32, q.shape()), &k, &k), "`q` is f32; convert it to f16 or bf16");
    refused(Attention::new(&q, &k, &raw(Bf16, k.shape())), "`v` is bf16; convert it to f16");
    refused(Attention::new(&raw(F16, &[5, 4, 64]), &k, &k), "`q` has shape [5, 4, 64]");
    refused(Attention::new(&q, &k, &raw(F16, &[2, 8, 2, 64])), "`v` has shape [2, 8, 2, 64]");
    for (shape, message) in [
        ([2, 7, 2, 32], "`k` has head dim 32, and `q` has 64"),
        ([2, 7, 2, 60], "`k` has head dim 60; it must be a multiple of 8"),
        ([2, 7, 2, 584], "`k` has head dim 584"),
        ([2, 7, 3, 64], "`k` has 3 heads, which do not divide the 4"),
        ([2, 7, 0, 64], "`k` has 0 heads"),
        ([3, 7, 2, 64], "`k` has a batch of 3, and the queries have 2"),
        ([2, 1 << 30, 2, 64], "`k` has shape [2, 1073741824, 2, 64]; no dimension may exceed"),
    ] {
        refused(Attention::new(&q, &raw(F16, &shape), &raw(F16, &shape)), message);
    }
}

#[test]
fn layouts_that_a_kernel_cannot_read() {
    let q = raw(F16, &[1, 2, 1, 8]);
    for (address, strides, message) in [
        (ADDRESS + 2, [0, 8, 0, 1], "`k` is not aligned to 16 bytes"),
        (0, [0, 8, 0, 1], "`k` is at 0x0"),
        (ADDRESS, [0, 12, 0, 1], "`k` has strides [0, 12, 0, 1], not all aligned"),
        (ADDRESS, [0, 1 << 39, 0, 1], "`k` has strides"),
        (ADDRESS, [0, 16, 0, 2], "`k` has a stride of 2 in its last dimension"),
    ] {
        refused(Attention::new(&q, &strided(address, q.shape(), &strides), &q), message);
    }
}

#[test]
fn bad_options() {
    let (q, k) = (raw(F16, &[2, 5, 4, 64]), raw(F16, &[2, 7, 2, 64]));
    let call = || Attention::new(&q, &k, &k);
    refused(call().scale(f32::NAN), "`scale` is NaN");
    refused(call().softcap(0.0), "`softcap` is 0.0");
    refused(call().softcap(f32::MAX), "`softcap` is 3.4028235e38; it must be at most 1e37");
    refused(call().splits(0), "`splits` is 0");
    refused(call().sinks(&raw(F32, &[2])), "`sinks` has shape [2]; it must be [heads] = [4]");
    refused(call().alibi_slopes(&raw(F32, &[3, 4])), "`alibi_slopes` has shape [3, 4]");
    refused(call().mask(&raw(F16, &[5, 7])), "`mask` is f16; convert it to bool");
    refused(call().mask(&raw(Bool, &[7, 5])), "`mask` has shape [7, 5], which does not broadcast");
    refused(call().bias(&raw(Bf16, &[5, 7])), "`bias` is bf16; convert it to f32 or f16");
    refused(call().seqused_k(&raw(I32, &[3])), "`seqused_k` has shape [3]");
    refused(
        call().cu_seqlens_q(&raw(I32, &[3])),
        "`q` has shape [2, 5, 4, 64]; it must be [total,",
    );
    refused(call().kernel("fastest"), "`kernel` is \"fastest\"; use one of ");
}

#[test]
fn bad_packed_and_cached_calls() {
    let (packed, starts, used) = (raw(F16, &[9, 2, 64]), raw(I32, &[3]), raw(I32, &[2]));
    let call = || Attention::new(&packed, &packed, &packed).cu_seqlens_q(&starts);
    refused(
        call().cu_seqlens_k(&used),
        "`cu_seqlens_k` has shape [2]; it must be [batch + 1] = [3]",
    );
    refused(call().cu_seqlens_k(&starts).cache_batch_idx(&used), "`cache_batch_idx` names");
    let short_mask = raw(Bool, &[4, 4]);
    refused(
        call().cu_seqlens_k(&starts).max_seqlen_k(5).mask(&short_mask),
        "`mask` has shape [4, 4]",
    );
    // The other rows may belong to no sequence.
    call().cu_seqlens_k(&starts).mask(&short_mask).plan(&simulator()).unwrap();

    let (new, cache, table) =
        (raw(F16, &[2, 1, 2, 64]), raw(F16, &[2, 32, 2, 64]), raw(I32, &[2, 1]));
    let call = || Attention::new(&new, &cache, &cache);
    let appending = || call().seqused_k(&used).append(&new, &new);
    let (few, wide, halves) = (raw(F16, &[31, 8]), raw(F16, &[32, 40]), RotaryLayout::Halves);
    refused(call().block_table(&table).left_padding(&used), "`left_padding` cannot be combined");
    refused(call().append(&new, &new), "`seqused_k` is needed");
    refused(appending().append(&new, &cache), "`v_new` has shape [2, 32, 2, 64]");
    refused(call().rotary(&few, &few, halves), "`rotary` applies to new keys");
    refused(appending().rotary(&few, &few, halves), "`rotary_cos` has 31 positions");
    refused(appending().rotary(&wide, &wide, halves), "`rotary_cos` gives a rotary dim of 80");
    let shared = strided(ADDRESS, cache.shape(), &[0, 128, 64, 1]);
    let call = Attention::new(&new, &shared, &cache).seqused_k(&used).append(&new, &new);
    refused(call, "`k` is written to, but overlaps itself");
}

#[test]
fn a_forced_kernel_must_fit() {
    let (device, x) = (simulator(), raw(F16, &[1, 8, 1, 128]));
    let (mut fitting, mut unsuitable) = (0, 0);
    for name in device.kernel_names() {
        match Attention::new(&x, &x, &x).softcap(1.0).kernel(name).plan(&device) {
            Ok(plan) => {
                assert_eq!(plan.kernel_name(), Some(name));
                assert!(name.contains("general") || name.ends_with("softcap"), "{name}");
                assert!(name.contains("_f16_") && !name.contains("_d64"), "{name}");
                fitting += 1;
            }
            Err(Error::UnsuitableKernel { .. }) => unsuitable += 1,
            Err(other) => panic!("{other}"),
        }
    }
    assert!(fitting > 0 && unsuitable > 0);
}

#[test]
fn bad_outputs_and_workspaces() {
    let device = simulator();
    let zeros = |dtype, shape: &[usize]| Tensor::zeros(&device, dtype, shape).unwrap();
    let (x, out) = (zeros(F16, &[1, 3, 2, 8]), zeros(F16, &[1, 3, 2, 8]));
    let call = Attention::new(&x, &x, &x).splits(2);
    let one_row = out.narrow(1, 0, 1).unwrap();
    says(call.forward_into(&one_row, None), "`out` has shape [1, 1, 2, 8]");
    says(call.forward_into(&one_row.broadcast_to(x.shape()).unwrap(), None), "`out` is written to");
    says(call.forward_into(&x, None), "`out` starts where an input does");
    says(call.forward_into(&out, Some(&zeros(F32, &[1, 3, 2]))), "`lse` has shape [1, 3, 2]");

    let elsewhere = Tensor::zeros(&simulator(), F16, x.shape()).unwrap();
    says(call.forward_into(&elsewhere, None), "`out` is on another device");
    says(Attention::new(&x, &x, &elsewhere).forward(), "`v` is on another device");

    let plan = call.plan(&device).unwrap();
    // SAFETY: the simulator checks every access.
    let launch =
        |workspace| unsafe { plan.launch(out.as_raw(), None, workspace, std::ptr::null_mut()) };
    says(
        launch(Workspace::new(ADDRESS, 479)),
        "`workspace` has 479 bytes, and this call needs 480",
    );
    says(launch(Workspace::new(ADDRESS + 8, 480)), "`workspace` is at 0x10000000008");

    let lse = zeros(F32, &[1, 2, 3]);
    says(Merge::<Tensor>::new(&[]).run(), "`parts` is empty");
    says(Merge::new(&[(&x, &lse); 9]).run(), "`parts` has 9 parts");
    says(Merge::new(&[(&x, &lse), (&one_row, &lse)]).run(), "`parts.out` has shape [1, 1, 2, 8]");
    says(Merge::new(&[(&x, &lse)]).run_into(&out, Some(&lse)), "`lse` starts where an input does");
}

#[test]
fn bad_backward_calls() {
    let device = simulator();
    let (x, lse, indices) = (raw(F16, &[1, 16, 2, 8]), raw(F32, &[1, 2, 16]), raw(I32, &[1, 1]));
    let call = || Attention::new(&x, &x, &x);
    let refused = |call: Attention<_>, start| says(call.plan_backward(&device, &x, &x, &x), start);
    refused(call(), "`lse` is f16; convert it to f32");
    refused(call().block_table(&indices), "`block_table` is for inference");
    refused(call().cache_batch_idx(&indices), "`cache_batch_idx` is for inference");
    refused(call().append(&x, &x), "`k_new` is for inference");
    refused(call().dropout(1.0, 0, 0), "`dropout` is 1; it must be at least 0 and below 1");
    refused(call().dropout_state(&lse), "`dropout_state` is f32; convert it to i64");
    let short = raw(F16, &[1, 15, 2, 8]);
    says(call().plan_backward(&device, &short, &lse, &x), "`out` has shape [1, 15, 2, 8]");
    says(call().plan_backward(&device, &x, &lse, &short), "`dout` has shape [1, 15, 2, 8]");

    let forced = |name| call().backward_kernel(name).plan_backward(&device, &x, &lse, &x);
    says(forced("fastest"), "`backward_kernel` is \"fastest\"; use one of ");
    let forward = device.kernel_names().next().unwrap();
    assert!(matches!(forced(forward), Err(Error::UnsuitableKernel { .. })));
}

#[test]
fn bad_gradients() {
    let device = simulator();
    let zeros = |dtype, shape: &[usize]| Tensor::zeros(&device, dtype, shape).unwrap();
    let [x, dq, dk, dv] = [(); 4].map(|()| zeros(F16, &[1, 3, 2, 8]));
    let lse = zeros(F32, &[1, 2, 3]);
    let into = |dk: &Tensor, dsinks| {
        let gradients = Gradients::new(dq.clone(), dk.clone(), dv.clone(), dsinks);
        Attention::new(&x, &x, &x).backward_into(&x, &lse, &x, &gradients)
    };
    let one_row = dk.narrow(1, 0, 1).unwrap();
    says(into(&one_row, None), "`dk` has shape [1, 1, 2, 8]");
    says(into(&one_row.broadcast_to(x.shape()).unwrap(), None), "`dk` is written to");
    says(into(&x, None), "`dk` starts where an input does");
    says(into(&dq, None), "`dk` starts where another gradient does");
    says(into(&dk, Some(zeros(F32, &[2]))), "`dsinks` is given, but there are no `sinks`");
    into(&dk, None).unwrap();
}

#[test]
fn bad_gradients_of_a_bias() {
    let device = simulator();
    let zeros = |dtype, shape: &[usize]| Tensor::zeros(&device, dtype, shape).unwrap();
    let [x, dq, dk, dv] = [(); 4].map(|()| zeros(F16, &[1, 3, 2, 8]));
    let (lse, bias) = (zeros(F32, &[1, 2, 3]), zeros(F16, &[3, 3]));
    let into = |call: Attention, dbias: Option<Tensor>| {
        let gradients = Gradients::new(dq.clone(), dk.clone(), dv.clone(), None);
        call.backward_into(&x, &lse, &x, &gradients.with_dbias(dbias))
    };
    let wanted = || Attention::new(&x, &x, &x).bias(&bias).bias_gradient(true);
    let (good, row) = (|| Some(zeros(F32, &[3, 3])), zeros(F16, &[1, 3]));
    says(into(wanted().bias(None), None), "`bias_gradient` is set, but there is no `bias`");
    says(into(wanted().bias_gradient(false), good()), "`dbias` is given, but");
    says(into(wanted().sm_margin(4), good()), "`sm_margin` cannot go with");
    says(into(wanted(), None), "`dbias` is missing");
    says(into(wanted(), Some(bias.clone())), "`dbias` starts where an input does");
    says(into(wanted(), Some(zeros(Bf16, &[3, 3]))), "`dbias` is bf16");
    says(into(wanted(), Some(row.broadcast_to(&[3, 3]).unwrap())), "`dbias` is written to");
    says(into(wanted(), Some(row)), "`dbias` has shape [1, 3]");
    into(wanted(), good()).unwrap();
}

#[test]
fn bad_devices() {
    says("sm_75".parse::<Arch>(), "`arch` is \"sm_75\"; use one of sm_80,");
    says(Device::simulator(Arch::Sm86).with_arch(Arch::Sm90a), "`arch` is sm_90a");
    assert_eq!(simulator().with_arch(Arch::Sm86).unwrap().arch(), Arch::Sm86);
    let empty = tempfile::tempdir().unwrap();
    // SAFETY: the folder holds no code.
    says(unsafe { simulator().with_kernels(empty.path()) }, "cannot load the kernels in");
}

#[test]
fn serving_options() {
    let (x, used, starts) = (raw(F16, &[2, 4, 2, 64]), raw(I32, &[2]), raw(I32, &[3]));
    let (tree, no_rows) = (raw(Bool, &[4, 4]), raw(F16, &[2, 0, 2, 64]));
    let call = || Attention::new(&x, &x, &x);
    refused(call().attention_chunk(0), "`attention_chunk` is 0");
    refused(call().seqused_q(&starts), "`seqused_q` has shape [3]");
    refused(call().tree_mask(&raw(Bool, &[2, 4, 5])), "`tree_mask` has shape [2, 4, 5]");
    refused(call().tree_mask(&raw(I32, &[4, 4])), "`tree_mask` is i32");
    refused(call().sm_margin(132), "`sm_margin` is 132, which leaves none");
    refused(call().cu_seqlens_k_new(&starts), "`cu_seqlens_k_new` applies to new keys");
    let appending = || call().seqused_k(&used).append(&x, &x);
    refused(appending().rotary_seqlens(&used), "`rotary_seqlens` gives positions");
    refused(appending().cu_seqlens_k_new(&starts), "`k_new` has shape [2, 4, 2, 64]");
    let table = raw(I32, &[2, 3]);
    refused(Attention::new(&x, &no_rows, &no_rows).block_table(&table), "`k` has pages of 0 rows");

    let error = call().sm_margin(8).plan(&Device::simulator(Arch::Sm80)).unwrap_err();
    assert!(error.to_string().contains("`sm_margin`"), "{error}");
    let lse = raw(F32, &[2, 2, 4]);
    for (call, start) in [
        (call().attention_chunk(2), "`attention_chunk` is for inference"),
        (call().tree_mask(&tree), "`tree_mask` is for inference"),
        (call().sm_margin(132), "`sm_margin` is 132, which leaves none"),
    ] {
        says(call.plan_backward(&simulator(), &x, &lse, &x), start);
    }
}

#[test]
fn cache_writes() {
    let (new, cache, slots) = (raw(F16, &[3, 2, 64]), raw(F16, &[5, 4, 2, 64]), raw(I32, &[3]));
    let write = |[k, v, k_cache, v_cache, slots]: [&RawTensor; 5], start| {
        let write = CacheWrite::new(k, v, k_cache, v_cache, slots);
        // SAFETY: the call is refused before any launch.
        says(unsafe { write.run_raw(&simulator(), std::ptr::null_mut()) }, start);
    };
    let (shared, fewer) =
        (strided(ADDRESS, &[5, 4, 2, 64], &[0, 128, 64, 1]), raw(F16, &[4, 4, 2, 64]));
    let huge = raw(F16, &[1 << 16, 1 << 15, 2, 64]);
    write([&new, &new, &cache, &cache, &raw(F32, &[3])], "`slots` is f32");
    write([&new, &new, &cache, &cache, &raw(I32, &[4])], "`k` has shape [3, 2, 64]");
    write([&new, &raw(Bf16, &[3, 2, 64]), &cache, &cache, &slots], "`v` is bf16");
    write([&new, &new, &cache, &fewer, &slots], "`v_cache` has shape [4, 4, 2, 64]");
    write([&new, &new, &shared, &cache, &slots], "`k_cache` is written to, but overlaps itself");
    write([&new, &new, &huge, &huge, &slots], "`k_cache` has 2^31 slots");
}

#[test]
fn a_margin_beside_a_block_mask_and_a_softcap() {
    let block_mask = flashcore::unstable::block_mask_in(raw(I32, &[4096]), [1, 1, 8, 8]);
    let [narrow, wide] = [128, 256].map(|dim| raw(F16, &[1, 8, 1, dim]));
    let call = |x| Attention::new(x, x, x).block_mask(&block_mask).softcap(5.0).sm_margin(2);
    let (device, lse) = (simulator(), raw(F32, &[1, 1, 8]));
    let cause = "`sm_margin` goes with `block_mask` and a score modifier";
    refused(call(&wide), cause);
    says(call(&wide).plan_backward(&device, &wide, &lse, &wide), cause);
    call(&narrow).plan(&device).unwrap();
    call(&wide).softcap(None).plan(&device).unwrap();
    call(&wide).sm_margin(0).plan(&device).unwrap();
}
