//! A plan's launches: their grids, tensor maps and workspace.

use super::*;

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
fn older_cards_get_a_block_for_each_item_and_no_counter() {
    let x = f16(&[2, 4096, 16, 128]);
    let plan = plan_on(A100, &Attention::new(&x, &x, &x).causal(true));
    let launches = plan.launches(Output::default(), 0);
    assert!(matches!(launches[..], [Launch { blocks: 1024, .. }]));
    assert_eq!(plan.workspace_bytes(), 0);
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
fn a_margin_keeps_the_grid_off_that_many_sms() {
    let x = f16(&[4, 2048, 16, 64]);
    let blocks =
        |margin| plan(&Attention::new(&x, &x, &x).sm_margin(margin)).attend.unwrap().blocks;
    assert_eq!([0, 12, 131].map(blocks), [132, 120, 1]);
}

#[test]
fn a_paged_map_copies_chunks_that_straddle_no_page() {
    let (q, k, table) = (f16(&[2, 2, 4, 64]), f16(&[9, 48, 2, 64]), i32(&[2, 3]));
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
    for case in 0..2 * 4usize.pow(5) {
        let [batch, queries, keys, heads, mode] = [0, 2, 4, 6, 8].map(|bit| case >> bit & 3);
        let dim = 128 << (case >> 10);
        let [batch, queries, keys, heads] = [batch, queries, keys, heads].map(|at| sizes[at]);
        let (q, k) = (broadcast(&[batch, queries, heads, dim]), broadcast(&[batch, keys, 1, dim]));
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
