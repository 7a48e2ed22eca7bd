//! Warps and blocks that wait for each other, or should have.

use std::collections::HashSet;

use flashcore_sim::FaultKind::{Deadlock, InvalidOperand, Race};

use crate::harness::{Test, assert_mentions};

/// Two warps swap their thread numbers through shared memory, with `barrier` between write and read.
fn swap(barrier: &str) -> Test {
    Test::with_result(&format!(
        "@%first mbarrier.init.shared.b64 [%s+1024], 64;
        mad.lo.u32 %r0, %t, 4, %s;
        st.shared.u32 [%r0], -1;
        bar.sync 7;
        st.shared.u32 [%r0], %t;
        {barrier}
        xor.b32 %r1, %r0, 128;
        ld.shared.u32 %result, [%r1];"
    ))
    .threads(64)
}

const MBARRIER: &str = "mbarrier.arrive.shared.b64 _, [%s+1024];
    again: mbarrier.try_wait.parity.shared.b64 %p0, [%s+1024], 0;
    @!%p0 bra again;";

#[test]
fn barriers_of_every_kind_order_shared_memory() {
    swap("bar.sync 0;").gives(|t| t ^ 32);
    swap("barrier.sync.aligned 3, 64;").gives(|t| t ^ 32);
    swap(MBARRIER).gives(|t| t ^ 32);
    swap(MBARRIER)
        .with("b64 _", "b64 %d0")
        .with("try_wait.parity", "test_wait")
        .with("], 0;", "], %d0;")
        .gives(|t| t ^ 32);
}

#[test]
fn a_missing_barrier_is_a_race_in_any_order() {
    assert_mentions(swap("").fails(Race), "with no barrier between");
    swap("bar.arrive 1, 64;").fails(Race);
    swap(MBARRIER).with("], 0;", "], 1;").fails(Race);
    swap("bar.sync 0; st.shared.u32 [%r0], 0;").fails(Race);
    swap(MBARRIER).without("bar.sync 7;").run(0).unwrap_err();
}

#[test]
fn neighbouring_bytes_of_two_warps_are_no_race() {
    Test::with_result(
        "shr.u32 %r0, %t, 5; add.u32 %r1, %r0, %s;
        st.shared.u8 [%r1], %r0; ld.shared.u8 %result, [%r1];",
    )
    .threads(128)
    .gives(|t| t / 32);
}

#[test]
fn a_barrier_does_not_wait_for_warps_that_have_exited() {
    Test::with_result(
        "@%warp0 st.shared.u32 [%s], 5; @%warp0 ret; bar.sync 0; ld.shared.u32 %result, [%s];",
    )
    .threads(96)
    .gives(|t| if t < 32 { 0 } else { 5 });
}

#[test]
fn a_deadlock_says_who_waits_for_what() {
    let fault = Test::new("@%warp0 bar.sync 1, 96;\n@!%warp0 bar.sync 2, 96;")
        .threads(96)
        .fails_at(Deadlock, "bar.sync 1");
    let line = fault.line;
    assert_mentions(
        &fault,
        &format!("warps [0] wait on line {line} for barrier 1 (it needs 3 warps, and has [0])"),
    );
    assert_mentions(&fault, "warps [1, 2] wait");
    let fault = swap(MBARRIER).with("], 64;", "], 65;").fails_at(Deadlock, "try_wait");
    assert_mentions(fault, "phase 0 lacks 1 of 65 arrivals and 0 bytes");
}

#[test]
fn misused_barriers_are_reported() {
    swap("selp.b32 %r2, 64, 96, %warp0; bar.sync 1, %r2;").fails(InvalidOperand);
    Test::new("bar.sync 1, %result;").fails(InvalidOperand);
    Test::new("bar.arrive 1, 64;\nbar.sync 1, 64;").fails_at(InvalidOperand, "bar.sync");
    Test::new("mbarrier.arrive.shared.b64 _, [%s];").fails(InvalidOperand);
    let clobbered = swap("bar.sync 0; @%first st.shared.u32 [%s+1028], 0;");
    assert_mentions(clobbered.fails(InvalidOperand), "destroys an mbarrier");
}

#[test]
fn a_block_may_spin_on_a_flag_from_an_earlier_block() {
    let relay = Test::new(
        "mov.u32 %r0, %ctaid.x;
        @!%first bra done;
        again: ld.acquire.gpu.global.u32 %r1, [%out];
        setp.ne.u32 %p0, %r1, %r0;
        @%p0 bra again;
        add.u32 %r1, %r1, 1;
        st.release.gpu.global.u32 [%out], %r1;
        done: bar.sync 0;",
    )
    .threads(64)
    .blocks(20);
    assert_eq!(relay.words()[0], 20);
    let fault = relay
        .with("%r1, %r1, 1", "%r1, %r1, 2")
        .with("%ctaid.x;", "%ctaid.x; shl.b32 %r0, %r0, 2;")
        .fails(Deadlock);
    assert_eq!(fault.block, [1, 0, 0]);
}

#[test]
fn blocks_that_draw_tickets_may_wait_for_one_another() {
    let relay = Test::new(
        "@!%first bra done;
        draw: atom.global.add.u32 %r0, [%out+4], 1;
        setp.ge.u32 %p0, %r0, 400;
        @%p0 bra done;
        again: ld.acquire.gpu.global.u32 %r1, [%out];
        setp.ne.u32 %p0, %r1, %r0;
        @%p0 bra again;
        add.u32 %r1, %r1, 1;
        st.release.gpu.global.u32 [%out], %r1;
        bra draw;
        done: bar.sync 0;",
    );
    assert_eq!(relay.blocks(4).words()[0], 400);
}

#[test]
fn a_warp_gets_only_the_registers_that_others_free() {
    let test = Test::with_result(
        "setp.lt.u32 %p0, %t, 128;
        @%p0 setmaxnreg.dec.sync.aligned.u32 24;
        @!%p0 setmaxnreg.inc.sync.aligned.u32 240;
        mov.u32 %result, 1;",
    )
    .threads(384);
    test.gives(|_| 1);
    test.with("24;", "32;").fails_at(Deadlock, "setmaxnreg.inc");
}

#[test]
fn the_seed_alone_decides_the_order_of_warps() {
    let tickets = Test::with_result("atom.global.add.u32 %result, [%out+4096], 1;").threads(384);
    let order = |seed| tickets.run(seed).unwrap().0;
    assert!(order(5) == order(5));
    assert!((0..8).map(order).collect::<HashSet<_>>().len() > 4);
}
