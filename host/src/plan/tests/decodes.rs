//! Which kernel a decode gets, and how its keys are shared out.

use super::*;

#[test]
fn decode_packs_heads_and_splits_only_to_fill_the_card() {
    // The first is short, and leaves a quarter of the SMs free.
    for (batch, keys, splits) in [(1, 8192, 11), (1, 131_072, 16), (16, 4096, 1), (64, 8192, 1)] {
        let (q, k) = (f16(&[batch, 2, 32, 128]), f16(&[batch, keys, 8, 128]));
        let choice = choice(&Attention::new(&q, &k, &k).causal(true));
        assert_eq!((choice.tile.block_m, choice.heads_per_tile, choice.splits), (64, 4, splits));
        assert_eq!(choice.tile.key_groups, 2);
    }
}

/// The CTAs of a cluster and the splits, if a `lean` kernel runs the call.
fn spread(call: Attention<RawTensor>) -> Option<(u32, u32)> {
    let Choice { kernel, tile, splits, .. } = choice(&call);
    kernel.name.starts_with("lean").then_some((tile.sms_per_item, splits))
}

fn forcing(name: &str, call: &Attention<RawTensor>) -> crate::Result<ForwardPlan<'static>> {
    ForwardPlan::new(validate::forward(call)?, H100, &KERNELS, Some(KERNELS.named(name)?))
}

#[test]
fn a_lean_decode_gets_more_ctas_as_its_cache_grows_and_fewer_as_its_batch_does() {
    let of = |batch, slots| {
        let (q, k) = (f16(&[batch, 1, 32, 128]), f16(&[batch, slots, 8, 128]));
        spread(Attention::new(&q, &k, &k).seqused_k(&i32(&[batch])))
    };
    let by_slots = [128, 256, 512, 8192, 32_768].map(|slots| of(1, slots).unwrap());
    assert_eq!(by_slots, [(1, 1), (2, 1), (4, 1), (8, 1), (8, 2)]);
    assert_eq!([2, 32, 200].map(|batch| of(batch, 384)), [Some((4, 1)), Some((1, 1)), None]);
    assert_eq!(of(32, 32_768), None);
}

#[test]
fn one_cta_of_a_lean_cluster_takes_more_keys_alone_in_a_crowded_grid() {
    let alone = |batch, splits: Option<usize>| {
        let (q, k) = (f16(&[batch, 1, 32, 128]), f16(&[batch, 4096, 32, 128]));
        let used = i32(&[batch]);
        let call = Attention::new(&q, &k, &k).seqused_k(&used).splits(splits);
        let plan = forcing("lean_f16_d128_16x32_w4_b3_c4", &call);
        match plan.unwrap().launches(Output::default(), WORKSPACE)[0].parameters {
            Parameters::Forward(forward) => forward.schedule.most_keys_alone,
            _ => panic!("the first launch is no lean kernel"),
        }
    };
    assert_eq!([alone(2, None), alone(7, None), alone(7, Some(1))], [128, 384, 128]);
}

#[test]
fn naming_the_lean_kernel_that_dispatch_picks_gives_the_same_splits() {
    for (batch, keys) in [(1, 300), (1, 8192), (1, 15_000), (2, 5000), (16, 700)] {
        let (q, k) = (f16(&[batch, 1, 32, 128]), f16(&[batch, keys, 8, 128]));
        let call = Attention::new(&q, &k, &k);
        let Choice { kernel, splits, .. } = choice(&call);
        let named = forcing(&kernel.name, &call).unwrap();
        assert!(kernel.name.starts_with("lean"), "{k:?}");
        assert_eq!(named.choice().unwrap().splits, splits, "{k:?}");
    }
}

#[test]
fn a_grid_of_clusters_that_is_too_large_to_count_is_refused() {
    let x = f16(&[(1 << 21) + 1, 1, 1, 8]);
    let call = Attention::new(&x, &x, &x).splits(256);
    let error = forcing("lean_f16_d64_16x64_w4_b3_c8", &call).err().unwrap();
    assert!(error.to_string().contains("cut the batch"), "{error}");
}

#[test]
fn a_decode_that_no_lean_kernel_takes_goes_to_another() {
    let (q, k, each) = (f16(&[2, 1, 8, 64]), f16(&[2, 200, 8, 64]), i32(&[2]));
    let call = || Attention::new(&q, &k, &k).seqused_k(&each);
    assert!(spread(call().left_padding(&each).cache_batch_idx(&each).window(99, 0)).is_some());
    assert!(spread(call().softcap(30.0).bias(&f16(&[1, 200]))).is_some());
    let (table, packed, starts) = (i32(&[2, 1]), f16(&[2, 8, 64]), i32(&[3]));
    for other in [
        call().dropout(0.1, 0, 0),
        call().splits(1),
        call().sm_margin(1),
        call().seqused_q(&each),
        call().block_table(&table),
        Attention::new(&packed, &k, &k).cu_seqlens_q(&starts).max_seqlen_q(1),
    ] {
        assert_eq!(spread(other), None);
    }
}

#[test]
fn a_nearly_empty_last_wave_is_split_too() {
    let (q, k) = (f16(&[17, 1, 32, 128]), f16(&[17, 8192, 8, 128]));
    assert!(choice(&Attention::new(&q, &k, &k)).splits > 1);
}

#[test]
fn fp8_queries_are_widened_to_decode_at_dim_64_unless_the_splits_are_fixed() {
    let storage = |queries, dim, splits: Option<usize>| {
        let (q, k, used) = (e4m3(&[4, queries, 8, dim]), e4m3(&[4, 999, 2, dim]), i32(&[4]));
        choice(&Attention::new(&q, &k, &k).seqused_k(&used).splits(splits)).kernel.variant.storage()
    };
    assert_eq!(storage(1, 64, None), Storage::Fp8Cache);
    for (queries, dim, splits) in [(99, 64, None), (1, 128, None), (1, 192, None), (1, 64, Some(2))]
    {
        assert_eq!(storage(queries, dim, splits), Storage::Fp8);
    }
}

#[test]
fn decode_on_older_cards_puts_several_blocks_on_each_sm() {
    let (q, k) = (f16(&[1, 1, 32, 128]), f16(&[1, 131_072, 8, 128]));
    for machine in [A100, A10, L4] {
        let plan = plan_on(machine, &Attention::new(&q, &k, &k));
        let Choice { tile, heads_per_tile, splits, .. } = *plan.choice().unwrap();
        assert_eq!((tile.block_m, heads_per_tile), (64, 4));
        assert!(8 * splits > 3 * machine.sm_count / 2, "{splits} splits on {machine:?}");
    }
}

#[test]
fn the_device_makes_the_schedule_only_where_lengths_may_be_lopsided() {
    let is_balanced = |call: Attention<RawTensor>| hopper(&call).1.schedule.shares.address != 0;
    let with = |batch, queries, keys, change: fn(Attention<RawTensor>) -> Attention<RawTensor>| {
        let (q, k) = (f16(&[batch, queries, 32, 128]), f16(&[batch, keys, 8, 128]));
        is_balanced(change(Attention::new(&q, &k, &k).seqused_k(&i32(&[batch]))))
    };
    assert!(with(96, 1, 131_072, |call| call));
    assert!(!with(96, 1, 131_072, |call| call.seqused_k(None)));
    assert!(!with(96, 1, 131_072, |call| call.splits(4)));
    assert!(!with(96, 2, 131_072, |call| call.window(512, 0)));
    assert!(!with(32, 2, 2048, |call| call));
    assert!(!with(96, 2, 512, |call| call));
    assert!(!with(1, 2, 131_072, |call| call));
    assert!(!with(4, 8192, 8192, |call| call));
    let (x, starts) = (f16(&[32_768, 8, 128]), i32(&[9]));
    assert!(!is_balanced(Attention::new(&x, &x, &x).cu_seqlens_q(&starts).cu_seqlens_k(&starts)));
}

#[test]
fn a_few_decodes_are_cut_into_runs_with_no_kernel_before() {
    let runs = |[batch, queries, kv_heads]: [usize; 3], splits: Option<usize>| {
        let (q, k) = (f16(&[batch, queries, 32, 128]), f16(&[batch, 32_768, kv_heads, 128]));
        let used = i32(&[batch]);
        let call = Attention::new(&q, &k, &k).seqused_k(&used).splits(splits);
        let (schedule, launches) =
            (hopper(&call).1.schedule, plan(&call).launches(Output::default(), WORKSPACE).len());
        schedule.runs.are_given().then_some((schedule.splits.get(), launches))
    };
    assert_eq!(runs([4, 2, 8], None), Some((16, 2)));
    assert_eq!(runs([200, 2, 1], None), Some((132, 2)));
    assert_eq!(runs([200, 1, 8], None), None);
    assert_eq!(runs([4, 300, 8], None), None);
    assert_eq!(runs([4, 1, 8], Some(4)), None);
}

#[test]
fn values_that_are_a_view_of_wide_keys_get_a_latent_kernel_of_their_dim() {
    for (dim, kernel) in [(576, "wide_f16_d576v512_latent"), (512, "wide_f16_d512_latent")] {
        let (q, k) = (f16(&[96, 1, 128, dim]), f16(&[96, 6144, 1, dim]));
        let [view, apart] = [ADDRESS, WORKSPACE].map(|address| {
            RawTensor::new(address, DType::F16, &[96, 6144, 1, 512], k.strides()).unwrap()
        });
        assert_eq!(choice(&Attention::new(&q, &k, &view)).kernel.name, kernel);
        assert!(!choice(&Attention::new(&q, &k, &apart)).kernel.name.contains("latent"));
    }
}
