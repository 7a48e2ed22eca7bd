//! Loads, stores and atomics, with their bounds, their counters and memory that nobody wrote.

use flashcore_sim::FaultKind::{Misaligned, OutOfBounds, Uninitialized};
use flashcore_sim::InstructionClass;

use crate::harness::{SHARED_BYTES, Test, assert_mentions};

#[test]
fn narrow_loads_extend_and_vectors_keep_their_order() {
    let load = |body: &str| Test::with_result(body).input([0x80ff, 1, 2, 3, 4, 5, 6, 7]);
    load("ld.global.s8 %result, [%in+1];").gives(|_| 0xffff_ff80);
    load("ld.global.nc.L1::no_allocate.L2::128B.u16 %result, [%in];").gives(|_| 0x80ff);
    load("ld.v4.b32 {%r0, %r1, %result, %r2}, [%in];").gives(|_| 0x5_0004);
    load("ld.global.v2.b64 {%d0, %d1}, [%in]; mov.b64 {_, %result}, %d1;").gives(|_| 0x7_0006);
    Test::new("st.global.u8 [%mine+2], %t; st.global.v2.u8 [%mine], {1, 2};")
        .gives(|t| t << 16 | 0x201);
}

#[test]
fn generic_addresses_reach_every_space_and_stacks_are_private() {
    Test::with_result(
        ".local .align 8 .b8 frame[24];
        mov.u64 %d0, frame; cvta.local.u64 %d1, %d0;
        st.u32 [%d1+20], %t;
        ld.local.u32 %r0, [%d0+20];
        mad.lo.u32 %r1, %t, 4, %s; cvt.u64.u32 %d2, %r1; cvta.shared.u64 %d2, %d2;
        st.u32 [%d2], %r0;
        ld.shared.u32 %r2, [%r1];
        ld.u64 %d3, [%map+136]; sub.u64 %d3, %mine, %d3; cvt.u32.u64 %r3, %d3;
        add.u32 %result, %r2, %r3;",
    )
    .gives(|t| 5 * t);
}

#[test]
fn an_access_out_of_bounds_is_reported_in_every_space() {
    let test = Test::with_result("mad.wide.u32 %d0, %t, 2, %in; ld.global.u16 %result, [%d0];");
    test.clone().input(0..32).gives(|t| t);
    let fault = test.clone().input(0..31).fails_at(OutOfBounds, "ld.global");
    assert_eq!(fault.thread, [31, 0, 0]);
    assert_mentions(fault, "at offset 62 of allocation 0, which has 62 bytes");
    assert_mentions(
        Test::new("st.global.u32 [%out+-4], 0;").fails(OutOfBounds),
        "offset -4 of allocation 1",
    );
    Test::new("and.b64 %d0, %out, 0xffffffff; st.global.u32 [%d0], 0;").fails(OutOfBounds);
    Test::new(&format!("st.shared.u8 [%s+{SHARED_BYTES}], 0;")).fails(OutOfBounds);
    Test::new("ld.shared.u32 %r0, [%s+-4];").fails(OutOfBounds);
    Test::new(".local .b32 frame[3]; st.local.u32 [frame+12], 0;").fails(OutOfBounds);
    Test::new("ld.u64 %d0, [%map+144];").fails(OutOfBounds);
}

#[test]
fn a_misaligned_access_is_reported() {
    assert_eq!(Test::new("st.global.v2.b32 [%mine], {0, 0};").fails(Misaligned).thread, [1, 0, 0]);
    Test::new("ld.shared.u16 %h0, [%s+1];").fails(Misaligned);
    Test::new("ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%r0}, [%s+8];").fails(Misaligned);
    Test::new("mbarrier.init.shared.b64 [%s+4], 1;").fails(Misaligned);
}

/// Lanes 16 and up load a word that nobody wrote into `%r1`; `%p0` holds in the others.
fn half_written(then: &str) -> Test {
    Test::with_result(&format!(
        "setp.lt.u32 %p0, %t, 16; mad.lo.u32 %r0, %t, 4, %s;
        @%p0 st.shared.u32 [%r0], %t;
        ld.shared.u32 %r1, [%r0];
        {then}"
    ))
}

#[test]
fn unwritten_shared_memory_is_reported_at_a_store_an_address_or_a_branch() {
    let fault = half_written("mul.f32 %result, %r1, 0.0;").fails_at(Uninitialized, "st.global");
    assert_eq!(fault.thread, [16, 0, 0]);
    assert_mentions(fault, "nobody wrote");
    half_written("ld.shared.u32 %r2, [%r1];").fails_at(Uninitialized, "[%r1]");
    half_written("setp.eq.u32 %p1, %r1, 0; @%p1 bra on; on:").fails_at(Uninitialized, "bra");
    half_written("st.shared.u32 [%r0+128], %r1; ld.shared.u32 %result, [%r0+128];")
        .fails(Uninitialized);
    half_written("shfl.sync.bfly.b32 %r2, %r1, 16, 31, -1; selp.b32 %result, %r2, 0, %p0;")
        .fails(Uninitialized);
}

#[test]
fn unwritten_shared_memory_may_be_read_and_thrown_away() {
    half_written("shfl.sync.bfly.b32 %r2, %r1, 1, 31, -1; selp.b32 %result, %r2, 99, %p0;")
        .gives(|t| if t < 16 { t ^ 1 } else { 99 });
    half_written("setp.eq.u32 %p1, %r1, 3; and.pred %p1, %p1, %p0; @%p1 mov.u32 %result, 1;")
        .gives(|t| u32::from(t == 3));
}

#[test]
fn a_block_does_not_inherit_shared_memory() {
    let test = half_written("mov.u32 %result, %r1;").blocks(4);
    let test =
        test.with("setp.lt.u32 %p0, %t, 16;", "mov.u32 %r0, %ctaid.x; setp.lt.u32 %p0, %r0, 3;");
    assert_eq!(test.fails(Uninitialized).block, [3, 0, 0]);
}

#[test]
fn atomics_lose_nothing_between_blocks() {
    let words = Test::new(
        "red.global.add.u32 [%out], 1;
        atom.relaxed.gpu.global.inc.u32 %r0, [%out+4], 99;
        atom.global.max.s32 %r0, [%out+8], %t;
        red.global.add.v2.f32 [%out+16], {1.0, 0.5};
        atom.global.cas.b32 %r0, [%out+12], 0, 7;
        setp.eq.u32 %p0, %r0, 0;
        @%p0 red.global.add.u32 [%out+24], 1;",
    )
    .blocks(64)
    .words();
    assert_eq!(words[..7], [2048, 48, 31, 7, 2048f32.to_bits(), 1024f32.to_bits(), 1]);
}

#[test]
fn bank_conflicts_depend_on_stride_and_width() {
    let cost = |stride: u32, access: &str| {
        let counters =
            Test::new(&format!("mad.lo.u32 %r0, %t, {stride}, %s; {access};")).counters();
        (counters.shared_wavefronts, counters.bank_conflicts)
    };
    let word = "ld.shared.b32 %r1, [%r0]";
    assert_eq!(
        [0, 4, 8, 128, 132].map(|stride| cost(stride, word)),
        [(1, 0), (1, 0), (2, 1), (32, 31), (1, 0)]
    );
    assert_eq!(cost(2, "st.shared.b16 [%r0], 0"), (1, 0));
    assert_eq!(cost(16, "st.shared.v4.b32 [%r0], {0, 0, 0, 0}"), (4, 0));
    let matrices = "ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%r1, %r2}, [%r0]";
    assert_eq!([128, 144].map(|stride| cost(stride, matrices)), [(16, 14), (2, 0)]);
}

#[test]
fn sectors_and_instructions_are_counted_for_each_warp() {
    let counters = Test::new(
        "mad.wide.u32 %d0, %t, 64, %out; ld.global.b32 %r0, [%d0+1024];
        ex2.approx.f32 %r0, %r0; st.global.b32 [%mine], %r0;",
    )
    .threads(64)
    .blocks(3)
    .counters();
    assert_eq!(
        (counters.blocks, counters.sectors_read, counters.sectors_written),
        (3, 6 * 32, 6 * 4)
    );
    let count = |wanted| counters.instructions().find(|&(class, _)| class == wanted).unwrap().1;
    assert_eq!([InstructionClass::Special, InstructionClass::Memory].map(count), [6, 12]);
}
