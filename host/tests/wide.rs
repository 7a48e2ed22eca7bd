//! Latent attention and chosen keys through the safe API: what equals what, and what is refused.

mod common;

use common::{assert_accurate, bytes, inputs, on_both_devices, random, upload, vector};
use flashcore::{Arch, Attention, DType, Device, RawTensor, RotaryLayout, Tensor};
use flashcore_reference::{self as reference, Element};

on_both_devices! {
    a_view_and_qv_give_the_same_bits,
    a_list_equals_a_mask_and_reads_no_other_key,
}

fn a_view_and_qv_give_the_same_bits(device: &Device) {
    let mut problem = random(Element::Bf16, [2, 2, 5, 576], [2, 90, 1, 576]);
    (problem.v, problem.keys.used) = (problem.k.first_columns(512), Some(vec![90, 7]));
    let [q, k, _] = inputs(device, &problem);
    let used = vector(device, &[90, 7]);
    let [[qv, q_rest], [v, k_rest]] = [&q, &k]
        .map(|whole| [(0, 512), (512, 64)].map(|(first, n)| whole.narrow(3, first, n).unwrap()));

    let calls = [Attention::new(&q, &k, &v), Attention::new(&q_rest, &k_rest, &v).qv(&qv)];
    let [of_view, of_qv] = calls.map(|call| {
        let call = call.seqused_k(&used);
        assert!(call.plan(device).unwrap().kernel_name().unwrap().contains("latent"));
        call.forward().unwrap()
    });
    assert_accurate(&problem, &of_view);
    assert_eq!(of_view.out.to_bytes().unwrap(), of_qv.out.to_bytes().unwrap());

    let qv = &of_qv.out;
    let in_place = Attention::new(&q_rest, &k_rest, &v).qv(qv).forward_into(qv, None);
    assert!(in_place.unwrap_err().to_string().contains("`out` starts where an input does"));
}

fn a_list_equals_a_mask_and_reads_no_other_key(device: &Device) {
    let lists = [[70, -1, 3, 99, 100], [i32::MIN, -1, i32::MAX, 100, -7], [5, 4, 3, 2, 64]];
    let mut problem = random(Element::F16, [1, 3, 4, 64], [1, 100, 2, 64]);
    problem.mask = Some(reference::Tensor::from_fn([1, 1, 3, 100], |[_, _, query, key]| {
        lists[query].contains(&(key as i32)).into()
    }));
    let [k, v] = [&problem.k, &problem.v].map(|rows| {
        let is_named = |key| lists.as_flattened().contains(&(key as i32));
        let or_nan = |at: [usize; 4]| if is_named(at[1]) { rows.at(at) } else { f32::NAN };
        upload(device, Element::F16, &reference::Tensor::from_fn(rows.shape(), or_nan))
    });
    let q = bytes(Element::F16, &problem.q);
    let q = Tensor::from_bytes(device, DType::F16, &q, &[1, 3, 4, 64]).unwrap();
    let lists = Tensor::from_slice(device, lists.as_flattened(), &[1, 3, 5]).unwrap();
    assert_accurate(&problem, &Attention::new(&q, &k, &v).key_indices(&lists).forward().unwrap());
}

#[test]
fn what_is_lacking_is_refused_by_name() {
    let raw = |dtype, shape: &[usize]| RawTensor::contiguous(1 << 40, dtype, shape).unwrap();
    let rows = |dim| raw(DType::F16, &[2, 4, 1, dim]);
    let (x, wide, cache) = (rows(64), rows(512), rows(576));
    let view = RawTensor::new(1 << 40, DType::F16, wide.shape(), cache.strides()).unwrap();
    let [lists, long, flat, used] =
        [&[2, 4, 9][..], &[2, 4, 4097], &[8, 9], &[2]].map(|shape| raw(DType::I32, shape));
    let (mask, angles) = (raw(DType::Bool, &[4, 4]), raw(DType::F16, &[4, 32]));
    let [bytes, wide_bytes] = [64, 512].map(|dim| raw(DType::E4m3, &[2, 4, 1, dim]));
    let (one, other) = (raw(DType::F32, &[1]), raw(DType::F32, &[2, 1]));
    let fp8 = || Attention::new(&x, &bytes, &wide_bytes);
    let narrow = || Attention::new(&x, &x, &x);
    let latent = || Attention::new(&cache, &cache, &view).seqused_k(&used);
    let rotating = latent().append(&cache, &view).rotary(&angles, &angles, RotaryLayout::Halves);
    for (arch, call, part) in [
        (Arch::Sm90a, narrow().qv(&wide), "`qv` has shape [2, 4, 1, 512]"),
        (Arch::Sm90a, Attention::new(&wide, &wide, &x).qv(&x), "head dim 64 at most"),
        (Arch::Sm90a, Attention::new(&x, &x, &cache), "`v` has head dim 576"),
        (Arch::Sm90a, narrow().key_indices(&long), "lists 4097 keys"),
        (Arch::Sm90a, narrow().key_indices(&flat), "`key_indices` has shape [8, 9]"),
        (Arch::Sm90a, narrow().key_indices(&x), "`key_indices` is f16"),
        (Arch::Sm90a, narrow().key_indices(&lists).mask(&mask), "`mask` cannot be combined"),
        (Arch::Sm90a, latent().append(&cache, &wide), "`v_new` must be the same view"),
        (Arch::Sm90a, rotating, "`rotary` would turn the values too"),
        (Arch::Sm90a, fp8(), "needs latent attention"),
        (Arch::Sm90a, fp8().qv(&wide).softcap(1.0), "takes no score modifier"),
        (Arch::Sm90a, fp8().qv(&wide).k_descale(&one).v_descale(&other), "`v_descale` must be"),
        (Arch::Sm80, narrow().key_indices(&lists), "`key_indices` needs one of Hopper's"),
        (Arch::Sm80, narrow().quantize(true), "FP8 products need Hopper"),
        (Arch::Sm90a, Attention::new(&x, &x, &wide).quantize(true), "head dims of at most 256"),
        (Arch::Sm80, Attention::new(&wide, &wide_bytes, &wide_bytes), "dim 256 needs Hopper"),
        (Arch::Sm80, narrow().qv(&x), "`qv` needs one of Hopper's"),
    ] {
        let message = call.plan(&Device::simulator(arch)).unwrap_err().to_string();
        assert!(message.contains(part), "{message}");
    }
    let (device, lse) = (Device::simulator(Arch::Sm90a), raw(DType::F32, &[2, 1, 4]));
    for call in [narrow().qv(&x), narrow().key_indices(&lists)] {
        let message = call.plan_backward(&device, &x, &lse, &x).unwrap_err().to_string();
        assert!(message.contains("has no backward pass"), "{message}");
    }
}
