//! Split keys, merging and appending through the safe API, against the float64 reference: in the
//! simulator, and with `--ignored` on a GPU.

mod common;

use common::{assert_accurate, bytes, inputs, on_both_devices, random, upload, vector};
use flashcore::{Arch, Attention, DType, Device, Merge, RotaryLayout, Tensor, f16};
use flashcore_reference::{self as reference, Element};

on_both_devices! {
    any_number_of_splits_gives_the_same_attention,
    splits_leave_rows_outside_packed_sequences_alone,
    fixed_splits_give_the_same_bits_in_any_batch,
    merging_parts_gives_attention_over_all_keys,
    merging_ignores_what_an_empty_part_holds,
    appending_rotates_and_writes_only_its_own_slots,
    appending_past_the_cache_drops_rows,
    threads_share_a_device,
}

fn any_number_of_splits_gives_the_same_attention(device: &Device) {
    for (element, splits) in
        [(Element::F16, 2), (Element::Bf16, 5), (Element::F16, 17), (Element::F16, 130)]
    {
        let mut problem = random(element, [2, 3, 2, 24], [2, 700, 1, 24]);
        (problem.window_right, problem.sinks) = (Some(0), Some(vec![6.0, -1.0]));
        problem.keys.used = Some(vec![700, 2]);
        let [q, k, v] = inputs(device, &problem);
        let (sinks, used) = (vector(device, &[6.0f32, -1.0]), vector(device, &[700, 2]));
        let call = Attention::new(&q, &k, &v).causal(true).sinks(&sinks).seqused_k(&used);
        assert_accurate(&problem, &call.splits(splits).forward().unwrap());
    }
}

fn splits_leave_rows_outside_packed_sequences_alone(device: &Device) {
    let mut problem = random(Element::F16, [1, 6, 1, 8], [2, 200, 1, 8]);
    (problem.queries.starts, problem.softcap) = (Some(vec![1, 2, 5]), Some(2.0));
    let [q, k, v] = inputs(device, &problem);
    let (q, starts) =
        (q.as_strided(0, &[6, 1, 8], &[8, 8, 1]).unwrap(), vector(device, &[1, 2, 5]));
    let call = Attention::new(&q, &k, &v).cu_seqlens_q(&starts).softcap(2.0).splits(2);
    let output = call.forward().unwrap();
    assert_accurate(&problem, &output);

    output.out.write(&[f16::MAX; 48]).unwrap();
    call.forward_into(&output.out, None).unwrap();
    let out = output.out.to_vec::<f16>().unwrap();
    let is_untouched: Vec<_> = out.chunks(8).map(|row| row == [f16::MAX; 8]).collect();
    assert_eq!(is_untouched, [true, false, false, false, false, true]);
}

fn fixed_splits_give_the_same_bits_in_any_batch(device: &Device) {
    let batch = inputs(device, &random(Element::F16, [3, 2, 4, 16], [3, 400, 1, 16]));
    let alone = batch.clone().map(|tensor| tensor.narrow(0, 2, 1).unwrap());
    let [batch, alone] =
        [batch, alone].map(|[q, k, v]| Attention::new(&q, &k, &v).splits(3).forward().unwrap().out);
    assert_eq!(batch.narrow(0, 2, 1).unwrap().to_bytes().unwrap(), alone.to_bytes().unwrap());
}

fn merging_parts_gives_attention_over_all_keys(device: &Device) {
    for element in [Element::F16, Element::Bf16] {
        let problem = random(element, [2, 3, 2, 40], [2, 90, 1, 40]);
        let [q, k, v] = inputs(device, &problem);
        let parts = [(0, 50), (50, 0), (50, 40)].map(|(start, keys)| {
            let [k, v] = [&k, &v].map(|tensor| tensor.narrow(1, start, keys).unwrap());
            Attention::new(&q, &k, &v).forward().unwrap()
        });
        let parts = parts.each_ref().map(|part| (&part.out, &part.lse));
        assert_accurate(&problem, &Merge::new(&parts).run().unwrap());
    }
}

fn merging_ignores_what_an_empty_part_holds(device: &Device) {
    let part = |rows: [f32; 3], lse: [f32; 3]| {
        let out = rows.map(|value| [f16::from_f32(value); 8]);
        let out = Tensor::from_slice(device, out.as_flattened(), &[3, 1, 8]).unwrap();
        (out, Tensor::from_slice(device, &lse, &[1, 3]).unwrap())
    };
    let a = part([3.0, f32::NAN, f32::NAN], [0.5, f32::INFINITY, f32::NEG_INFINITY]);
    let b = part([f32::NAN, 7.0, f32::NAN], [f32::NEG_INFINITY, -2.0, f32::INFINITY]);
    let merged = Merge::new(&[(&a.0, &a.1), (&b.0, &b.1)]).run().unwrap();
    let expected = part([3.0, 7.0, 0.0], [0.5, -2.0, f32::NEG_INFINITY]);
    assert_eq!(merged.out.to_vec::<f16>().unwrap(), expected.0.to_vec().unwrap());
    assert_eq!(merged.lse.to_vec::<f32>().unwrap(), expected.1.to_vec::<f32>().unwrap());
}

fn appending_rotates_and_writes_only_its_own_slots(device: &Device) {
    for case in 0..8 {
        let [is_paged, interleaved, causal] = [1, 2, 4].map(|bit| case & bit != 0);
        let element = if causal { Element::F16 } else { Element::Bf16 };
        let cache = if is_paged { [6, 16, 2, 40] } else { [3, 32, 2, 40] };
        let mut problem = random(element, [2, 3, 4, 40], cache);
        problem.window_right = causal.then_some(0);
        (problem.keys.used, problem.keys.entry_of) = (Some(vec![15, 4]), Some(vec![2, 0]));
        problem.keys.left_padding = (!is_paged).then(|| vec![3, 0]);
        problem.page_table = is_paged.then(|| vec![vec![4, 0], vec![3, 2], vec![5, 1]]);
        let normal = |shape, seed| reference::Tensor::normal(shape, element, seed);
        // Quarters make each rotation exact until its one rounding.
        let [cos, sin] =
            [4, 5].map(|seed| normal([1, 1, 32, 16], seed).map(|x| (2.0 * x).round() / 4.0));
        let [k_new, v_new] = [6, 7].map(|seed| normal([2, 3, 2, 40], seed));

        let [q, k, v] = inputs(device, &problem);
        let new = [&k_new, &v_new].map(|tensor| upload(device, element, tensor));
        let angles = [&cos, &sin].map(|table| {
            upload(device, element, table).as_strided(0, &[32, 16], &[16, 1]).unwrap()
        });
        let [used, entries, padding] =
            [[15, 4], [2, 0], [3, 0]].map(|values| vector(device, &values));
        let table = Tensor::from_slice(device, &[4, 0, 3, 2, 5, 1], &[3, 2]).unwrap();
        let layout = if interleaved { RotaryLayout::Interleaved } else { RotaryLayout::Halves };
        let call =
            Attention::new(&q, &k, &v).causal(causal).seqused_k(&used).cache_batch_idx(&entries);
        let call = if is_paged { call.block_table(&table) } else { call.left_padding(&padding) };
        let output = call.append(&new[0], &new[1]).rotary(&angles[0], &angles[1], layout).forward();

        let rotary = Some(reference::Rotary { cos, sin, interleaved });
        let after = problem.after(&reference::Append { k: k_new, v: v_new, rotary });
        assert_accurate(&after, &output.unwrap());
        for (tensor, expected) in [(&q, &problem.q), (&k, &after.k), (&v, &after.v)] {
            let held = element.decode(&tensor.to_bytes().unwrap());
            assert_eq!(held, element.decode(&bytes(element, expected)), "case {case}");
        }
    }
}

fn appending_past_the_cache_drops_rows(device: &Device) {
    let [k, v] = [(); 2].map(|()| Tensor::zeros(device, DType::F16, &[3, 4, 1, 8]).unwrap());
    let new = Tensor::from_slice(device, &[f16::ONE; 48], &[3, 2, 1, 8]).unwrap();
    let used = vector(device, &[3, i32::MAX, -5]);
    Attention::new(&new, &k, &v).seqused_k(&used).append(&new, &new).forward().unwrap();
    for cache in [k, v] {
        let written = cache.narrow(3, 7, 1).unwrap().to_vec::<f16>().unwrap();
        assert_eq!(written, [0, 0, 0, 1, 0, 0, 0, 0, 0, 0, 0, 0u8].map(f16::from));
    }
}

fn threads_share_a_device(device: &Device) {
    std::thread::scope(|scope| {
        for splits in 1..5 {
            scope.spawn(move || {
                let problem = random(Element::F16, [1, splits, 1, 8], [1, 300, 1, 8]);
                let [q, k, v] = inputs(device, &problem);
                assert_accurate(
                    &problem,
                    &Attention::new(&q, &k, &v).splits(splits).forward().unwrap(),
                );
            });
        }
    });
}
