//! Which tile a prefill gets, and that every call has one.

use super::*;

#[test]
fn long_sequences_get_tall_tiles_of_their_own_dim() {
    for dim in [64, 128, 256] {
        for (seq, causal) in [(1024, false), (4096, true), (16384, false), (16384, true)] {
            let x = f16(&[16384 / seq, seq, 2048 / dim, dim]);
            let Choice { tile, splits, .. } = choice(&Attention::new(&x, &x, &x).causal(causal));
            assert_eq!((tile.dim_qk, splits), (dim as u32, 1), "{x:?}");
            assert!(tile.block_m >= 128, "{x:?}");
        }
    }
}

#[test]
fn only_long_sequences_get_clusters() {
    // Another count of SMs than the tuning table's, and an odd one.
    let machine = Machine { sm_count: 113, ..H100 };
    let sms_and_blocks = |call: Attention<RawTensor>| {
        let attend = plan_on(machine, &call).attend.unwrap();
        (attend.choice.tile.sms_per_item, attend.blocks)
    };
    for dim in [128, 192, 256] {
        let [long, short, token] = [16384, 4096, 1].map(|seq| f16(&[16, seq, 16, dim]));
        assert_eq!(sms_and_blocks(Attention::new(&long, &long, &long).causal(true)), (2, 112));
        assert_eq!(sms_and_blocks(Attention::new(&short, &short, &short).causal(true)), (1, 113));
        assert_eq!(sms_and_blocks(Attention::new(&token, &long, &long)), (1, 113));

        let (packed, starts) = (f16(&[16 * 256, 16, dim]), i32(&[17]));
        let chunks = Attention::new(&packed, &long, &long).cu_seqlens_q(&starts).max_seqlen_q(999);
        assert_eq!(sms_and_blocks(chunks), (1, 113));

        let (tokens, cache) = (f16(&[16, 128, dim]), f16(&[16, 16384, 8, dim]));
        let decode = Attention::new(&tokens, &cache, &cache).cu_seqlens_q(&starts).max_seqlen_q(1);
        assert_eq!(sms_and_blocks(decode.causal(true).splits(1)).0, 1);
    }
}

#[test]
fn dims_that_load_slowly_get_clusters_sooner() {
    for (dim, sms) in [(40, 1), (72, 2), (88, 2), (96, 1), (104, 2), (128, 1), (136, 2)] {
        let x = f16(&[8, 729, 16, dim]);
        assert_eq!(choice(&Attention::new(&x, &x, &x)).tile.sms_per_item, sms, "dim {dim}");
    }
}

#[test]
fn only_many_short_sequences_get_small_ctas() {
    let rows = |q: [usize; 4], keys: usize, splits: Option<usize>| {
        let (cache, q) = (f16(&[q[0], keys, 4, q[3]]), f16(&q));
        let call = Attention::new(&q, &cache, &cache);
        let Choice { tile, .. } = choice(&call.splits(splits));
        (tile.grid == family::Grid::OnePerItem).then_some(tile.block_m)
    };
    assert_eq!(rows([512, 1, 16, 128], 40, None), Some(16));
    assert_eq!(rows([512, 50, 4, 80], 50, None), Some(64));
    assert_eq!(rows([512, 1, 16, 128], 40, Some(1)), None);
    assert_eq!(rows([512, 1, 16, 128], 400, None), None);
    assert_eq!(rows([512, 100, 4, 80], 50, None), None);
    assert_eq!(rows([8, 1, 16, 128], 40, None), None);
    // Many queries on a few keys, while their tiles make one wave.
    assert_eq!(
        [1, 4, 16].map(|batch| rows([batch, 1024, 4, 64], 40, None)),
        [None, Some(64), None]
    );
}

#[test]
fn packed_sequences_get_small_ctas_if_most_are_short_and_none_is_long() {
    for (mean, longest, is_small) in [(70, 200, true), (70, 2000, false), (150, 200, false)] {
        let (x, starts) = (f16(&[64 * mean, 12, 64]), i32(&[65]));
        let call = Attention::new(&x, &x, &x).cu_seqlens_q(&starts).cu_seqlens_k(&starts);
        let Choice { tile, .. } = choice(&call.max_seqlen_q(longest).max_seqlen_k(longest));
        assert_eq!(tile.grid == family::Grid::OnePerItem, is_small, "{mean}, {longest}");
    }
}

#[test]
fn a_prefill_gets_tall_tiles_once_short_ones_would_need_a_second_wave() {
    for [batch, seq, heads, kv_heads, dim] in
        [[1, 300, 32, 8, 128], [2, 171, 32, 8, 128], [2, 1165, 16, 16, 128], [2, 274, 40, 8, 256]]
    {
        let (q, k) = (f16(&[batch, seq, heads, dim]), f16(&[batch, seq, kv_heads, dim]));
        assert!(
            choice(&Attention::new(&q, &k, &k).causal(seq < 1000)).tile.block_m >= 128,
            "{q:?}"
        );
    }
}

#[test]
fn heads_share_a_tile_when_that_saves_tiles_or_masked_work() {
    let heads_per_tile = |queries, heads, causal| {
        let (q, k) = (f16(&[8, queries, heads, 128]), f16(&[8, 4096, 4, 128]));
        choice(&Attention::new(&q, &k, &k).causal(causal)).heads_per_tile
    };
    assert_eq!(heads_per_tile(4096, 16, false), 1);
    assert_eq!(heads_per_tile(4096, 16, true), 4);
    assert_eq!(heads_per_tile(4096, 28, true), 1);
    assert_eq!(heads_per_tile(1, 28, true), 7);
    assert_eq!(heads_per_tile(1, 512, true), 128);
    assert_eq!(heads_per_tile(1, 4 * 71, true), 71);
    assert_eq!(heads_per_tile(1, 4 * 257, true), 129);

    // Among the chunks of a packed batch there may be decodes.
    let (q, k, starts) = (f16(&[2000, 28, 128]), f16(&[40, 4096, 4, 128]), i32(&[41]));
    assert_eq!(choice(&Attention::new(&q, &k, &k).cu_seqlens_q(&starts)).heads_per_tile, 7);
}

#[test]
fn fixed_splits_make_the_choice_independent_of_the_batch() {
    let rounding = |call: Attention<RawTensor>| {
        let choice = choice(&call.causal(true).splits(3));
        (choice.kernel.variant, choice.heads_per_tile, choice.splits)
    };
    for queries in [1, 5, 200] {
        let [alone, in_a_crowd] = [(1, 256), (300, 9000)].map(|(batch, keys)| {
            let (q, k) = (f16(&[batch, queries, 8, 64]), f16(&[batch, keys, 2, 64]));
            let (packed, starts) = (f16(&[batch * keys, 8, 64]), i32(&[batch + 1]));
            let ragged = Attention::new(&packed, &k, &k).cu_seqlens_q(&starts).max_seqlen_q(keys);
            [rounding(Attention::new(&q, &k, &k)), rounding(ragged)]
        });
        assert_eq!(alone, in_a_crowd);
    }
}

#[test]
fn modifiers_and_unusual_scales_get_the_general_loop() {
    let x = f16(&[1, 64, 1, 64]);
    let call = || Attention::new(&x, &x, &x);
    assert_eq!(choice(&call().scale(3.0)).tile.scores, variants::Scores::Plain);
    for call in [call().scale(0.0), call().scale(-1.0), call().scale(1e30), call().softcap(30.0)] {
        assert_eq!(choice(&call).tile.scores, variants::Scores::General);
    }
}

#[test]
fn a_modifier_alone_gets_its_own_loop_where_one_is_as_narrow() {
    use variants::Scores::{Alibi, Bias, Dropout, General, Softcap};
    let slopes = RawTensor::contiguous(1 << 40, DType::F32, &[16]).unwrap();
    let [narrow, x, wide] = [64, 128, 256].map(|dim| f16(&[4, 4096, 16, dim]));
    let (call, bias) = (|x| Attention::new(x, x, x).causal(true), f16(&[4096, 4096]));
    for (call, scores) in [
        (call(&x).softcap(30.0), Softcap),
        (call(&wide).softcap(30.0), Softcap),
        (call(&x).alibi_slopes(&slopes), Alibi),
        (call(&narrow).dropout(0.1, 0, 0), Dropout),
        (call(&narrow).bias(&bias), Bias),
        (call(&narrow).bias(&bias).dropout(0.1, 0, 0), General),
        (call(&x).bias(&bias), General),
        (call(&wide).alibi_slopes(&slopes), General),
        (call(&x).softcap(1e30), General),
        (call(&x).alibi_slopes(&slopes).softcap(30.0), General),
        (call(&narrow).dropout(0.1, 0, 0).scale(-1.0), General),
    ] {
        assert_eq!(choice(&call).tile.scores, scores);
    }
}

#[test]
fn every_pair_of_dims_has_a_kernel_that_fits_each_card() {
    use variants::Target::{Sm80, Sm90a};
    let cards =
        [(H100, Sm90a, 232_448), (A100, Sm80, 166_912), (A10, Sm80, 101_376), (L4, Sm80, 101_376)];
    for (dim_qk, dim_v) in (1..=32).flat_map(|a| (1..=32).map(move |b| (8 * a, 8 * b))) {
        let (k, v) = (f16(&[4, 999, 8, dim_qk]), f16(&[4, 999, 8, dim_v]));
        for (machine, target, shared_bytes) in cards {
            for softcap in [None, Some(30.0)] {
                let plan = plan_on(machine, &Attention::new(&k, &k, &v).softcap(softcap));
                let Choice { kernel, tile, .. } = plan.choice().unwrap();
                assert!(tile.dim_qk as usize >= dim_qk && tile.dim_v as usize >= dim_v);
                assert_eq!(kernel.variant.target, target);
                assert!(kernel.variant.resources().shared_bytes <= shared_bytes, "{}", kernel.name);
            }
        }
    }
}

#[test]
fn every_dim_has_a_kernel_for_an_fp8_cache_under_either_type_of_query() {
    for shape in (1..=16).map(|n| [4, 999, 8, 16 * n]) {
        let (wide, narrow) = (f16(&shape), e4m3(&shape));
        for machine in [H100, A100, A10, L4] {
            for (q, softcap) in [(&wide, None), (&wide, Some(30.0)), (&narrow, None)] {
                let plan = plan_on(machine, &Attention::new(q, &narrow, &narrow).softcap(softcap));
                let storage = plan.choice().unwrap().kernel.variant.storage();
                let multiplies = machine == H100 && q.dtype() == DType::E4m3;
                assert_eq!(storage, if multiplies { Storage::Fp8 } else { Storage::Fp8Cache });
            }
        }
    }
}

#[test]
fn the_tiled_kernel_runs_only_by_name_and_names_what_it_lacks() {
    let (x, table) = (f16(&[2, 64, 1, 64]), i32(&[2, 1]));
    let call = || Attention::new(&x, &x, &x);
    for call in [call(), call().scale(-1.0)] {
        assert!(choice(&call).kernel.name.starts_with("hopper"));
    }
    let tree = RawTensor::contiguous(ADDRESS, DType::Bool, &[4, 4]).unwrap();
    let wide = KERNELS.named("tiled_f16_d64_wide").ok();
    for (call, option) in [
        (call().softcap(30.0), "`softcap`"),
        (call().dropout(0.1, 0, 0), "`dropout`"),
        (call().block_table(&table), "`block_table`"),
        (call().splits(2), "`splits`"),
        (call().tree_mask(&tree), "`tree_mask`"),
        (call().sm_margin(4), "`sm_margin`"),
        (call().scale(-2.0), "`scale`"),
    ] {
        let plan = ForwardPlan::new(validate::forward(&call).unwrap(), H100, &KERNELS, wide);
        let error = plan.err().unwrap().to_string();
        assert!(error.contains(option), "{error}");
    }
}
