//! Lanes that part, meet again and exchange values.

use flashcore_sim::FaultKind::{Divergence, InvalidOperand, Trap, Uninitialized};

use crate::harness::{Test, assert_mentions};

#[test]
fn shuffles_stay_within_their_segment() {
    let shuffle = |form: &str| Test::with_result(&format!("shfl.sync.{form}, -1;"));
    shuffle("bfly.b32 %result, %t, 5, 31").gives(|t| t ^ 5);
    shuffle("idx.b32 %result, %t, 3, 0x181f").gives(|t| t / 8 * 8 + 3);
    shuffle("up.b32 %result, %t, 2, 0x1000").gives(|t| if t % 16 < 2 { t } else { t - 2 });
    shuffle("down.b32 %result, %t, 2, 31").gives(|t| if t < 30 { t + 2 } else { t });
    Test::with_result("shfl.sync.down.b32 %r0|%p0, %t, 2, 31, -1; selp.b32 %result, 1, 0, %p0;")
        .gives(|t| u32::from(t < 30));
}

#[test]
fn votes_and_reductions_count_only_members() {
    let halves = |body: &str| {
        Test::with_result(&format!(
            "setp.lt.u32 %p0, %t, 16; selp.b32 %r0, 0xffff, 0xffff0000, %p0; setp.lt.u32 %p1, %t, 20; {body}"
        ))
    };
    let by_half = |low, high| move |t| if t < 16 { low } else { high };
    halves("vote.sync.ballot.b32 %result, !%p1, %r0;").gives(by_half(0, 0xfff0_0000));
    halves("vote.sync.all.pred %p2, %p1, %r0; selp.b32 %result, 1, 0, %p2;").gives(by_half(1, 0));
    halves("vote.sync.any.pred %p2, !%p1, %r0; selp.b32 %result, 1, 0, %p2;").gives(by_half(0, 1));
    halves("redux.sync.add.u32 %result, %t, %r0;").gives(by_half(120, 376));
    halves("sub.s32 %r1, 20, %t; redux.sync.min.s32 %result, %r1, %r0;")
        .gives(by_half(5, -11i32 as u32));
    halves("elect.sync _|%p2, -1; selp.b32 %result, 1, 0, %p2;").gives(|t| u32::from(t == 0));
}

#[test]
fn lanes_meet_again_after_a_loop_and_a_path_that_lies_out_of_line() {
    Test::new(
        "again: add.u32 %result, %result, 1;
        setp.le.u32 %p0, %result, %t;
        @%p0 bra again;
        @%first bra rare;
        back: activemask.b32 %r0;
        add.u32 %result, %result, %r0;
        st.global.b32 [%mine], %result;
        ret;
        rare: add.u32 %result, %result, 100;
        bra back;",
    )
    .gives(|t| if t == 0 { 100 } else { t });
}

#[test]
fn an_indexed_branch_sends_each_lane_its_own_way() {
    let test = Test::with_result(
        "rem.u32 %r0, %t, 3;
        table: .branchtargets zero, one, two;
        brx.idx %r0, table;
        two: add.u32 %result, %result, 10;
        one: add.u32 %result, %result, 10;
        zero:",
    );
    test.gives(|t| t % 3 * 10);
    assert_eq!(test.with("%t, 3", "%t, 4").fails_at(InvalidOperand, "brx").thread, [3, 0, 0]);
}

#[test]
fn inner_scopes_have_their_own_registers_and_labels() {
    let count = "{ .reg .b32 %t; mov.b32 %t, 0; /* a } in a comment */
        again: add.u32 %t, %t, 1; add.u32 %result, %result, 1; setp.lt.u32 %p0, %t, 3; @%p0 bra again; }\n";
    Test::with_result(&format!("{count}{count} add.u32 %result, %result, %t;")).gives(|t| t + 6);
}

#[test]
fn a_partial_warp_has_only_its_own_lanes() {
    let test = Test::with_result("bar.sync 0; activemask.b32 %result;").threads(40);
    test.gives(|t| if t < 32 { !0 } else { 0xff });
    assert_eq!(test.words()[40], 0);
}

#[test]
fn a_shuffle_copied_into_both_arms_of_a_branch_is_reported() {
    let fault = Test::new(
        "@%first bra other;
        shfl.sync.bfly.b32 %r0, %t, 1, 31, -1;
        ret;
        other: shfl.sync.bfly.b32 %r0, %t, 1, 31, -1;",
    )
    .fails_at(Divergence, "shfl");
    assert_mentions(fault, "lanes 0xfffffffe are on line");
}

#[test]
fn an_aligned_instruction_reached_by_part_of_a_warp_is_reported() {
    Test::new("@%first bar.sync 0;").fails_at(Divergence, "bar.sync");
    Test::new("@%first bra skip;\n wgmma.fence.sync.aligned;\n skip:")
        .fails_at(Divergence, "wgmma.fence");
    Test::new("shfl.sync.idx.b32 %r0, %t, 0, 31, 1;").fails_at(Divergence, "shfl");
}

#[test]
fn a_shuffle_from_a_lane_that_has_exited_is_undefined() {
    let test = Test::with_result("@%first ret; shfl.sync.idx.b32 %result, %t, 1, 31, -1;");
    test.gives(|t| t.min(1));
    test.with("%t, 1", "%t, 0").fails_at(Uninitialized, "st.global");
}

#[test]
fn a_fault_names_kernel_line_thread_and_the_first_block() {
    let fault = Test::new(
        "mov.u32 %r0, %ctaid.x; mad.lo.u32 %r0, %r0, 64, %t; setp.ge.u32 %p0, %r0, 229;
        @%p0 trap;",
    )
    .threads(64)
    .blocks(8)
    .fails_at(Trap, "trap");
    let place = format!(
        "trap in test, PTX line {} (`trap`), block [3, 0, 0], thread [37, 0, 0]",
        fault.line
    );
    assert_mentions(fault, &place);
}
