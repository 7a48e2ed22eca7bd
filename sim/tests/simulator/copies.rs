//! Asynchronous copies: `cp.async` and the tensor memory accelerator.

use flashcore_sim::FaultKind::{
    BufferInFlight, Deadlock, InvalidOperand, Misaligned, OutOfBounds, Race, Uninitialized,
};
use flashcore_sim::Swizzle;

use crate::harness::{Map, Test, assert_mentions};

/// Two warps copy a word a thread, and each reads what the other copied.
fn async_copy() -> Test {
    Test::with_result(
        "mad.lo.u32 %r0, %t, 4, %s; mad.wide.u32 %d0, %t, 4, %in; xor.b32 %r1, %r0, 128;
        st.shared.u32 [%r0], -1; st.shared.u32 [%r0+256], -1; bar.sync 1;
        cp.async.ca.shared.global [%r0], [%d0], 4;
        cp.async.commit_group;
        cp.async.ca.shared.global [%r0+256], [%d0], 4;
        cp.async.commit_group;
        cp.async.wait_group 1;
        bar.sync 0;
        ld.shared.u32 %result, [%r1];",
    )
    .threads(64)
    .input((0..64).flat_map(|t| [t, 0]))
}

#[test]
fn an_async_copy_is_in_flight_until_its_wait_and_a_barrier() {
    let test = async_copy();
    test.gives(|t| t ^ 32);
    test.with("wait_group 1", "wait_group 2").fails_at(BufferInFlight, "ld.shared");
    test.with("[%r1]", "[%r1+256]").fails_at(BufferInFlight, "ld.shared");
    test.with("[%r1]", "[%r1+256]").with("wait_group 1", "wait_all").gives(|t| t ^ 32);
    test.without("bar.sync 0;")
        .with("cp.async.wait_group 1;", "bar.sync 0; cp.async.wait_group 1;")
        .fails(BufferInFlight);
}

#[test]
fn an_mbarrier_can_wait_for_async_copies() {
    let test = async_copy()
        .with("cp.async.wait_group 1;", "@%first mbarrier.init.shared.b64 [%s+1024], 64;")
        .with(
            "bar.sync 0;",
            "bar.sync 0; cp.async.mbarrier.arrive.noinc.shared.b64 [%s+1024];
        again: mbarrier.try_wait.parity.shared.b64 %p0, [%s+1024], 0; @!%p0 bra again;",
        );
    test.gives(|t| t ^ 32);
    test.with("cp.async.mbarrier.arrive.noinc.shared.b64", "mbarrier.arrive.shared.b64 _,")
        .fails(BufferInFlight);
}

#[test]
fn async_copies_that_report_to_an_mbarrier_need_no_proxy_fence() {
    let test = Test::new(
        "mad.lo.u32 %r0, %t, 16, %s; mad.wide.u32 %d0, %t, 16, %in;
        @%first mbarrier.init.shared.b64 [%s+1024], 32; bar.sync 0;
        cp.async.cg.shared.global [%r0], [%d0], 16;
        cp.async.mbarrier.arrive.noinc.shared.b64 [%s+1024];
        again: mbarrier.try_wait.parity.shared.b64 %p0, [%s+1024], 0; @!%p0 bra again;
        @%first cp.async.bulk.global.shared::cta.bulk_group [%out], [%s], 128;
        cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;",
    )
    .input((0..128).flat_map(|word| [word, 0]));
    test.gives(|t| t);
    let by_waiting = "cp.async.wait_all; mbarrier.arrive.shared.b64 _,";
    test.with("cp.async.mbarrier.arrive.noinc.shared.b64", by_waiting).fails(Race);
}

#[test]
fn an_async_copy_fills_with_zeros_and_reads_no_further() {
    let test = Test::with_result(
        "mad.lo.u32 %r0, %t, 16, %s; mad.wide.u32 %d0, %t, 16, %in; selp.b32 %r1, 6, 0, %first;
        cp.async.cg.shared.global.L2::128B [%r0], [%d0], 16, %r1;
        cp.async.wait_all;
        ld.shared.u32 %result, [%r0+4];",
    )
    .input([1, 2, 3]);
    test.gives(|t| if t == 0 { 3 } else { 0 });
    test.with("6, 0", "8, 0").fails(OutOfBounds);
    test.with("16, %r1", "16, !%first").input(1..=8).gives(|t| if t == 0 { 0x4_0003 } else { 0 });
}

/// One thread loads a box of `bytes` at `corner`, then copies shared memory as it is to the output.
fn box_load(map: Map, corner: &str) -> Test {
    let (rank, bytes) = (map.dims.len(), 2 * map.box_dims.iter().product::<u32>());
    Test::new(&format!(
        "mbarrier.init.shared.b64 [%s+16384], 1;
        prefetch.tensormap [%map];
        mbarrier.arrive.expect_tx.shared.b64 _, [%s+16384], {bytes};
        cp.async.bulk.tensor.{rank}d.shared::cluster.global.mbarrier::complete_tx::bytes [%s], [%map, {{{corner}}}], [%s+16384];
        again: mbarrier.try_wait.parity.shared.b64 %p0, [%s+16384], 0; @!%p0 bra again;
        cp.async.bulk.global.shared::cta.bulk_group [%out], [%s], {bytes};
        cp.async.bulk.commit_group;
        cp.async.bulk.wait_group.read 0;"
    ))
    .threads(1)
    .map(map)
}

/// A dense matrix in the input, read in boxes of 16 whole rows.
fn matrix(rows: u64, columns: u32, swizzle: Swizzle) -> Map {
    let (dims, strides_bytes) = (vec![columns.into(), rows], vec![2 * u64::from(columns)]);
    Map { in_output: false, offset: 0, dims, strides_bytes, box_dims: vec![columns, 16], swizzle }
}

#[test]
fn swizzles_permute_chunks_as_the_manual_draws_them() {
    let chunks = |columns: u32, swizzle| -> Vec<u16> {
        let halves = box_load(matrix(16, columns, swizzle), "0, 0").input(0..1024).halves();
        halves.into_iter().step_by(8).map(|element| element / 8).collect()
    };
    assert_eq!(chunks(64, Swizzle::None)[..128], Vec::from_iter(0..128));
    let wide = chunks(64, Swizzle::Bytes128);
    assert_eq!(wide[8..16], [9, 8, 11, 10, 13, 12, 15, 14]);
    assert_eq!(wide[56..66], [63, 62, 61, 60, 59, 58, 57, 56, 64, 65]);
    assert_eq!(chunks(32, Swizzle::Bytes64)[24..34], [27, 26, 25, 24, 31, 30, 29, 28, 32, 33]);
    assert_eq!(chunks(16, Swizzle::Bytes32)[6..18], [6, 7, 9, 8, 11, 10, 13, 12, 15, 14, 16, 17]);
}

#[test]
fn a_narrow_row_takes_the_whole_span_of_its_swizzle() {
    let test = box_load(matrix(16, 16, Swizzle::Bytes128), "0, 0").input(0..256);
    let starts_of_two_chunks = |offset: u32| {
        let halves = test.with("[%s], 512", &format!("[%s+{offset}], 32")).halves();
        [halves[0], halves[8]]
    };
    assert_eq!([0, 128, 256 + 32].map(starts_of_two_chunks), [[0, 8], [24, 16], [32, 40]]);
}

#[test]
fn a_box_is_zero_outside_its_tensor_and_touches_nothing_there() {
    // The third dimension repeats, and the fourth overlaps.
    let map = Map {
        in_output: false,
        offset: 0,
        dims: vec![11, 3, 2, 2, 1],
        strides_bytes: vec![32, 0, 16, 0],
        box_dims: vec![24, 3, 2, 2, 1],
        swizzle: Swizzle::None,
    };
    let test = box_load(map.clone(), "-8, 1, 0, 0, 0").input(1..=51);
    for (at, &found) in (0..288u16).zip(&test.halves()) {
        let (column, row, outer) = (at % 24, at / 24 % 3, at / 144);
        let inside = (8..19).contains(&column) && row < 2;
        assert_eq!(
            found,
            if inside { column + 9 + 16 * row + 8 * outer } else { 0 },
            "element {at}"
        );
    }
    assert_eq!(box_load(map, "0, 0, 0, 0, 7").input([1]).halves()[..288], [0; 288]);
    test.clone().input(1..=50).fails_at(OutOfBounds, "tensor.5d");
    test.with("-8, 1", "-4, 1").fails_at(Misaligned, "tensor.5d");
}

#[test]
fn a_box_that_leaves_its_tensor_needs_a_base_in_an_allocation() {
    let shifted = Map { offset: -16, ..matrix(17, 8, Swizzle::None) };
    let test = box_load(shifted, "0, 1").input(0..128);
    assert_eq!(test.halves()[..128], Vec::from_iter(0..128));
    assert_mentions(test.with("{0, 1}", "{0, 2}").fails(OutOfBounds), "is in no allocation");
}

#[test]
fn a_bulk_load_needs_its_wait_and_its_exact_byte_count() {
    let test = box_load(matrix(16, 64, Swizzle::Bytes128), "0, 0").input(0..1024);
    assert_eq!((test.counters().sectors_read, test.counters().sectors_written), (64, 64));
    let unwaited = test.with("16384], 0;", "16384], 1;");
    assert_mentions(
        unwaited.fails_at(BufferInFlight, "bulk_group"),
        "written by the bulk load on line",
    );
    assert_mentions(
        unwaited.with("[%out], [%s], 2048", "[%out], [%s], 0").fails(BufferInFlight),
        "block exits",
    );
    assert_mentions(
        test.with("16384], 2048", "16384], 2064").fails(Deadlock),
        "0 of 1 arrivals and 16 bytes",
    );
    test.with("bytes [%s]", "bytes [%s+64]").fails(Misaligned);
    test.with("2d", "3d").with("{0, 0}", "{0, 0, 0}").fails(InvalidOperand);
    test.with("[%map, ", "[%out, ").fails(InvalidOperand);
}

/// A warp writes 16 rows of 8 elements with `stmatrix`, and stores them to a tensor of 10 rows.
fn box_store() -> Test {
    Test::new(
        "mad.lo.u32 %r0, %t, 16, %s; mad.lo.u32 %r1, %t, 0x20002, 0x20001; add.u32 %r2, %r1, 0x400040;
        stmatrix.sync.aligned.m8n8.x2.shared.b16 [%r0], {%r1, %r2};
        fence.proxy.async.shared::cta;
        bar.warp.sync -1;
        @%first cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%map, {0, 0}], [%s];
        cp.async.bulk.commit_group;
        cp.async.bulk.wait_group.read 0;
        st.shared.u32 [%r0], 0;",
    )
    .map(Map { in_output: true, ..matrix(10, 8, Swizzle::None) })
}

#[test]
fn a_tensor_store_is_cut_to_the_tensor() {
    assert_eq!(box_store().halves()[..82], Vec::from_iter((1..=80).chain([0, 0])));
    let one_matrix = box_store().with(".x2", ".x1").with("%r1, %r2}", "%r1}");
    one_matrix.fails_at(Uninitialized, "tensor.2d");
    assert_eq!(one_matrix.with("{0, 0}", "{0, 2}").halves()[15..18], [0, 1, 2]);
    box_store().with("{0, 0}", "{0, -1}").fails(InvalidOperand);
}

#[test]
fn a_bulk_store_needs_a_fence_before_and_a_wait_after() {
    let test = box_store();
    assert_mentions(
        test.without("fence.proxy.async.shared::cta;").fails_at(Race, "tensor.2d"),
        "no fence.proxy.async",
    );
    test.without("cp.async.bulk.commit_group;").fails_at(BufferInFlight, "st.shared");
    test.with("read 0", "read 1").fails_at(BufferInFlight, "st.shared");
    test.with("read 0", "read 1")
        .without("st.shared.u32 [%r0], 0;")
        .fails_at(BufferInFlight, "ret");
}

#[test]
fn a_bulk_store_arrives_only_at_a_full_wait() {
    let test = box_store().with(
        "st.shared.u32 [%r0], 0;",
        "ld.global.u32 %r3, [%out]; st.global.u32 [%out+400], %r3;",
    );
    assert_eq!(test.words()[100], 0);
    assert_eq!(test.with(".read", "").words()[100], 0x2_0001);
}

#[test]
fn bulk_reductions_add_up_over_blocks() {
    Test::new(
        "mad.lo.u32 %r0, %t, 4, %s; cvt.rn.f32.u32 %r1, %t; st.shared.f32 [%r0], %r1;
        fence.proxy.async;
        bar.sync 0;
        @%first cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%out], [%s], 128;
        cp.async.bulk.commit_group;
        cp.async.bulk.wait_group 0;",
    )
    .blocks(10)
    .gives(|t| (10.0 * t as f32).to_bits());
}
