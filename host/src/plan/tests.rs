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
fn a_small_problem_is_one_launch_of_short_tiles() {
    let x = f16(&[1, 512, 8, 64]);
    for causal in [false, true] {
        let plan = plan(&Attention::new(&x, &x, &x).causal(causal));
        let launches = plan.launches(Output::default(), 0);
        assert!(matches!(launches[..], [Launch { blocks: 64, .. }]));
        assert_eq!(plan.workspace_bytes(), 0);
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
fn decode_packs_heads_and_splits_only_to_fill_the_card() {
    // The first is short, and leaves a quarter of the SMs free.
    for (batch, keys, splits) in [(1, 8192, 11), (1, 131_072, 16), (16, 4096, 1), (64, 8192, 1)] {
        let (q, k) = (f16(&[batch, 1, 32, 128]), f16(&[batch, keys, 8, 128]));
        let choice = choice(&Attention::new(&q, &k, &k).causal(true));
        assert_eq!((choice.tile.block_m, choice.heads_per_tile, choice.splits), (64, 4, splits));
        assert_eq!(choice.tile.key_groups, 2);
    }
}

#[test]
fn a_nearly_empty_last_wave_is_split_too() {
    let (q, k) = (f16(&[17, 1, 32, 128]), f16(&[17, 8192, 8, 128]));
    assert!(choice(&Attention::new(&q, &k, &k)).splits > 1);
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
fn older_cards_get_a_block_for_each_item_and_no_counter() {
    let x = f16(&[2, 4096, 16, 128]);
    let plan = plan_on(A100, &Attention::new(&x, &x, &x).causal(true));
    let launches = plan.launches(Output::default(), 0);
    assert!(matches!(launches[..], [Launch { blocks: 1024, .. }]));
    assert_eq!(plan.workspace_bytes(), 0);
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
fn only_uneven_work_gets_sections_and_a_counter() {
    // One head's keys and values take 8 MB.
    let x = f16(&[1, 16384, 10, 128]);
    let even = hopper(&Attention::new(&x, &x, &x)).1.schedule;
    assert_eq!((even.counter, even.order), (0, Order::new(10, even.order.tiles_per_column, 1)));

    let causal = Attention::new(&x, &x, &x).causal(true);
    let uneven = hopper(&causal).1.schedule;
    assert_eq!(uneven.counter, WORKSPACE);
    assert_eq!(uneven.order, Order::new(10, uneven.order.tiles_per_column, 2));
    let launches = plan(&causal).launches(Output::default(), WORKSPACE);
    assert!(matches!(launches[0].parameters, Parameters::Clear(Clear { counter: WORKSPACE })));
    assert_eq!(plan(&causal).workspace_bytes(), 16);
}

#[test]
fn a_few_waves_of_causal_tiles_are_dealt_out_only_if_they_make_one_section() {
    for (dim, has_counter) in [(64, false), (128, true), (256, true)] {
        let x = f16(&[1, 2048, 32, dim]);
        let call = Attention::new(&x, &x, &x).causal(true);
        assert!(choice(&call).tile.block_m >= 128, "dim {dim}");
        assert_eq!(hopper(&call).1.schedule.counter != 0, has_counter, "dim {dim}");
    }
    let (q, k, used) = (f16(&[32, 1, 32, 128]), f16(&[32, 8192, 8, 128]), i32(&[32]));
    let decode = Attention::new(&q, &k, &k).seqused_k(&used).splits(1);
    assert_eq!(hopper(&decode).1.schedule.counter, 0);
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
    assert!(!with(96, 1, 131_072, |call| call.window(512, 0)));
    assert!(!with(32, 1, 2048, |call| call));
    assert!(!with(96, 1, 512, |call| call));
    assert!(!with(1, 1, 131_072, |call| call));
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
    assert_eq!(runs([4, 1, 8], None), Some((16, 2)));
    assert_eq!(runs([200, 2, 1], None), Some((132, 2)));
    assert_eq!(runs([200, 1, 8], None), None);
    assert_eq!(runs([4, 300, 8], None), None);
    assert_eq!(runs([4, 1, 8], Some(4)), None);
}

#[test]
fn a_margin_keeps_the_grid_off_that_many_sms() {
    let x = f16(&[4, 2048, 16, 64]);
    let blocks =
        |margin| plan(&Attention::new(&x, &x, &x).sm_margin(margin)).attend.unwrap().blocks;
    assert_eq!([0, 12, 131].map(blocks), [132, 120, 1]);
}

#[test]
fn a_paged_map_copies_chunks_that_straddle_no_page() {
    let (q, k, table) = (f16(&[2, 1, 4, 64]), f16(&[9, 48, 2, 64]), i32(&[2, 3]));
    let ([_, map, _], forward) = hopper(&Attention::new(&q, &k, &k).block_table(&table));
    assert_eq!((forward.problem.pages.chunk_rows.get(), forward.problem.keys.rows), (16, 144));
    assert_eq!(map.base, ADDRESS);
    assert_eq!(map.dims(), [64, 48, 2, 9]);
    assert_eq!(map.strides_bytes(), [256, 128, 48 * 256]);
    assert_eq!(map.box_dims(), [64, 16, 1, 1]);
}

#[test]
fn strides_that_nothing_steps_along_are_dropped() {
    let q = RawTensor::new(ADDRESS, DType::F16, &[1, 5, 1, 64], &[3, 64, usize::MAX, 1]).unwrap();
    let no_keys = RawTensor::contiguous(0, DType::F16, &[1, 0, 1, 64]).unwrap();
    let ([q_map, k_map, _], _) = hopper(&Attention::new(&q, &no_keys, &no_keys));
    assert_eq!(q_map.strides_bytes(), [0, 128, 0]);
    assert_eq!((k_map.base, k_map.strides_bytes()), (ADDRESS, &[0; 3][..]));
}

#[test]
fn the_parts_of_the_workspace_follow_each_other() {
    let (q, k, new) = (f16(&[99, 1, 9, 64]), f16(&[99, 512, 3, 64]), f16(&[99, 1, 3, 64]));
    let (used, angles) = (i32(&[99]), f16(&[512, 16]));
    let v = RawTensor::contiguous(ADDRESS + (1 << 30), DType::F16, k.shape()).unwrap();
    let call = Attention::new(&q, &k, &v).seqused_k(&used).append(&new, &new).splits(3);
    let call = call.rotary(&angles, &angles, crate::RotaryLayout::Halves);
    let Forward { problem, partial, schedule, .. } = hopper(&call).1;
    let rows = 99 * 9;
    assert_eq!(problem.q.address, WORKSPACE);
    assert_eq!(partial.outs, problem.q.address + rows * 64 * 2);
    assert_eq!(partial.totals, partial.outs + rows * 3 * 64 * 4);
    assert_eq!(schedule.counter, (partial.totals + rows * 3 * 8).next_multiple_of(16));
    assert_eq!(plan(&call).workspace_bytes() as u64, schedule.counter + 16 - WORKSPACE);
}

#[test]
fn extreme_sizes_are_planned_or_refused_without_overflow() {
    let sizes = [0, 1, 65_537, 1 << 29];
    let broadcast =
        |shape: &[usize]| RawTensor::new(ADDRESS, DType::F16, shape, &[0, 0, 0, 1]).unwrap();
    for case in 0..4usize.pow(5) {
        let [batch, queries, keys, heads, mode] = [0, 2, 4, 6, 8].map(|bit| case >> bit & 3);
        let [batch, queries, keys, heads] = [batch, queries, keys, heads].map(|at| sizes[at]);
        let (q, k) = (broadcast(&[batch, queries, heads, 256]), broadcast(&[batch, keys, 1, 256]));
        let call =
            Attention::new(&q, &k, &k).causal(mode & 1 == 1).splits((mode > 1).then_some(256));
        match ForwardPlan::new(validate::forward(&call).unwrap(), H100, &KERNELS, None) {
            Ok(plan) => {
                let is_empty = [batch, queries, heads].contains(&0);
                assert_eq!(plan.launches(Output::default(), WORKSPACE).is_empty(), is_empty);
            }
            Err(error) => {
                assert!(matches!(error, Error::Unsupported { argument: "q", .. }), "{error}");
                assert!(batch as u128 * queries as u128 * heads as u128 >= 1 << 29);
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
