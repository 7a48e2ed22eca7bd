//! What tuning tables and the memo do to a choice.

use super::*;

/// A table that prefers short tiles for a large shape, as the model never would.
fn short_tiles() -> Kernels {
    let shape = TunedShape {
        batch: 16,
        heads: 32,
        kv_heads: 32,
        seq_q: 2048,
        seq_k: 2048,
        dim: 64,
        dim_v: 64,
        causal: false,
    };
    let entry = |shape, block_m: u32| TuningEntry {
        arch: "sm_90a".into(),
        sm_count: H100.sm_count,
        shape,
        family: "hopper".into(),
        parameters: [("block_m".to_owned(), block_m.into())].into_iter().collect(),
        note: String::new(),
    };
    let tall_tiles = entry(TunedShape { batch: 4, seq_q: 128, ..shape }, 128);
    let no_such_kernel = entry(TunedShape { seq_k: 64, ..shape }, 7);
    KERNELS.with_tuning(TuningTable {
        entries: vec![entry(shape, 64), tall_tiles, no_such_kernel],
        faulty: vec![],
    })
}

#[test]
fn a_tuning_table_decides_near_its_shapes_and_the_model_elsewhere() {
    let tuned = short_tiles();
    let block_m = |kernels, machine, call: &Attention<RawTensor>| {
        let plan = ForwardPlan::new(validate::forward(call).unwrap(), machine, kernels, None);
        plan.unwrap().choice().unwrap().tile.block_m
    };
    let [same, near, far, short] = [2048, 2560, 8192, 64].map(|seq: usize| f16(&[16, seq, 32, 64]));
    let (wider, used) = (f16(&[16, 2048, 32, 128]), i32(&[16]));
    let call = |x| Attention::new(x, x, x);
    assert_eq!(block_m(&tuned, H100, &call(&same)), 64);
    assert_eq!(block_m(&tuned, H100, &call(&near)), 64);

    let other_card = Machine { sm_count: 114, ..H100 };
    for (machine, call) in [
        (other_card, call(&same)),
        (H100, call(&far)),
        (H100, call(&wider)),
        (H100, call(&same).causal(true)),
        (H100, call(&same).window(512, 512)),
        (H100, call(&same).seqused_k(&used)),
        (H100, call(&same).splits(1)),
        (H100, Attention::new(&same, &short, &short)),
    ] {
        assert_eq!(block_m(&tuned, machine, &call), block_m(&KERNELS, machine, &call));
        assert!(block_m(&tuned, machine, &call) > 64);
    }

    // Half of each tall tile would be empty here, though the shape is within reach of their win.
    let k = f16(&[4, 2048, 32, 64]);
    for queries in [128, 64] {
        let q = f16(&[4, queries, 32, 64]);
        assert_eq!(block_m(&tuned, H100, &Attention::new(&q, &k, &k)), queries as u32);
    }
}

#[test]
fn a_remembered_kernel_is_not_given_an_option_that_it_lacks() {
    let (x, table) = (f16(&[16, 2048, 32, 64]), i32(&[16, 1]));
    let mut entry = short_tiles().tuned().next().unwrap().entry.clone();
    entry.family = "tiled".into();
    let kernels = KERNELS.with_tuning(TuningTable { entries: vec![entry], faulty: vec![] });
    let name = |call: Attention<RawTensor>| {
        let plan = ForwardPlan::new(validate::forward(&call).unwrap(), H100, &kernels, None);
        plan.unwrap().choice().unwrap().kernel.name.clone()
    };
    assert!(name(Attention::new(&x, &x, &x)).starts_with("tiled"));
    assert!(name(Attention::new(&x, &x, &x).block_table(&table)).starts_with("hopper"));
}

#[test]
fn a_choice_does_not_depend_on_the_one_before() {
    let (x, wider, short) =
        (f16(&[16, 2048, 32, 64]), f16(&[16, 2048, 32, 128]), f16(&[16, 1, 32, 64]));
    let bf16 = RawTensor::contiguous(ADDRESS, DType::Bf16, x.shape()).unwrap();
    let call = |x| Attention::new(x, x, x);
    let choose = |kernels: &Kernels, machine, call: &Attention<RawTensor>| {
        let plan = ForwardPlan::new(validate::forward(call).unwrap(), machine, kernels, None);
        let Choice { kernel, heads_per_tile, splits, .. } = *plan.unwrap().choice().unwrap();
        (kernel.name.clone(), heads_per_tile, splits)
    };
    let used = KERNELS.clone();
    for (machine, other) in [
        (A100, call(&x)),
        (H100, call(&bf16)),
        (H100, call(&wider)),
        (H100, Attention::new(&x, &x, &wider)),
        (H100, Attention::new(&short, &x, &x)),
        (H100, call(&x).softcap(5.0)),
        (H100, call(&x).splits(3)),
    ] {
        let (first, expected) =
            (choose(&used, H100, &call(&x)), choose(&used.clone(), machine, &other));
        assert_ne!(first, expected);
        for _ in 0..2 {
            assert_eq!(choose(&used, machine, &other), expected);
        }
    }
    assert_ne!(choose(&KERNELS, H100, &call(&x)), choose(&short_tiles(), H100, &call(&x)));
}
