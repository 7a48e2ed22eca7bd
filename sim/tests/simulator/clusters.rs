//! Blocks of a cluster that reach into each other's shared memory.

use flashcore_sim::FaultKind::{
    BufferInFlight, Deadlock, Divergence, InvalidOperand, Misaligned, OutOfBounds, Race,
};
use flashcore_sim::{Kernel, LaunchError, Swizzle};

use crate::harness::{Map, Test, assert_mentions};

const START: &str = "barrier.cluster.arrive; barrier.cluster.wait;";
const END: &str = "barrier.cluster.arrive.release.aligned; barrier.cluster.wait.acquire.aligned;";
const COUNTED: &str = "mbarrier::complete_tx::bytes";

/// Waits for a phase of the mbarrier at `%s + offset`.
fn wait(offset: u32, parity: u32) -> String {
    format!(
        "{{ again: mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 %p0, [%s+{offset}], {parity}; @!%p0 bra again; }}"
    )
}

/// Two blocks that run `body` between barriers, with an mbarrier of one arrival at `%s + 1024`.
fn pair(body: &str) -> Test {
    Test::with_result(&format!(
        "@%first mbarrier.init.shared.b64 [%s+1024], 1;
        fence.mbarrier_init.release.cluster;
        {START}
        {body}
        {END}"
    ))
    .cluster(2)
}

#[test]
fn a_block_knows_its_place_in_its_cluster() {
    let test = Test::with_result(
        "mad.lo.u32 %r0, %nclusterid.x, 10, %clusterid.x; mad.lo.u32 %r0, %r0, 10, %cluster_nctarank;
        mad.lo.u32 %result, %r0, 10, %cluster_ctarank;",
    )
    .cluster(3)
    .blocks(15);
    test.gives(|t| 5030 + t / 96 * 100 + t / 32 % 3);
    assert_eq!(test.counters().blocks, 15);
    let Err(LaunchError::Invalid(reason)) = test.blocks(4).run(0) else { panic!("accepted") };
    assert_mentions(reason, "[4, 1, 1] is no multiple of the kernel's cluster of 3");
}

#[test]
fn what_is_not_modelled_is_refused_by_name() {
    let ptx = pair("").ptx();
    for (old, new, message) in [
        ("2, 1, 1", "2, 2", "blocks along x, not [2, 2, 1]"),
        ("2, 1, 1", "16", "1 to 8 blocks"),
        (".reqnctapercluster", ".maxclusterrank", "`.maxclusterrank`"),
        ("mapa.shared::cluster.u32", "mapa.u64", "`mapa.u64`"),
    ] {
        assert_mentions(Kernel::parse(&ptx.replace(old, new), "test").unwrap_err(), message);
    }
    for access in [
        "ld.shared::cluster.u32 %r0, [%theirs];",
        "st.shared::cluster.u32 [%theirs], 0;",
        "red.shared::cluster.add.u32 [%theirs], 1;",
        "mbarrier.arrive.shared::cta.b64 _, [%theirs+1024];",
        "mbarrier.test_wait.parity.shared.b64 %p0, [%theirs+1024], 0;",
    ] {
        assert_mentions(pair(access).fails_at(InvalidOperand, access), "reaches only by");
    }
}

#[test]
fn the_barrier_orders_what_precedes_the_arrival() {
    let test = Test::with_result(&format!(
        "@%warp0 st.shared.u32 [%s], -1; bar.sync 0;
        @%first st.shared.u32 [%s], %rank; {START} ld.shared.u32 %result, [%s];"
    ))
    .threads(64)
    .cluster(8);
    test.gives(|t| t / 64);
    test.without("barrier.cluster.arrive;")
        .with("@%first", "barrier.cluster.arrive; @%first")
        .fails(Race);
    test.without("barrier.cluster.wait;").fails(Race);
    let relaxed = "fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed;";
    test.with("barrier.cluster.arrive;", relaxed).fails(Race);
}

#[test]
fn the_barrier_does_not_wait_for_warps_that_have_exited() {
    let test = pair("mov.u32 %result, 1; // here").threads(64);
    test.with("// here", "@%warp0 ret;").gives(|t| t / 32 % 2);
    test.with("// here", "@%warp0 barrier.cluster.arrive; @%warp0 ret;").gives(|t| t / 32 % 2);
    test.with("// here", "@%rank0 ret;").gives(|t| t / 64);
}

#[test]
fn a_misused_barrier_is_reported() {
    assert_mentions(pair("barrier.cluster.arrive;").fails(InvalidOperand), "arrives twice");
    assert_mentions(
        pair("barrier.cluster.wait;").fails(InvalidOperand),
        "no barrier.cluster.arrive",
    );
    pair("@%first barrier.cluster.arrive;").fails(Divergence);
}

#[test]
fn a_deadlock_covers_the_whole_cluster() {
    let test = pair(&format!("@%rank0 bra done; {} done:", wait(1024, 0)));
    let fault = test.fails_at(Deadlock, "barrier.cluster.wait");
    assert_mentions(&fault, "in block [0, 0, 0] of rank 0, warps [0] wait");
    assert_mentions(&fault, "the cluster's barrier (it lacks warps [0] of rank 1)");
    assert_mentions(&fault, "in block [1, 0, 0] of rank 1, warps [0] wait");
    assert_mentions(&fault, "phase 0 lacks 1 of 1 arrivals");
    let fault = test.with("bra done", "ret").fails_at(Deadlock, "try_wait");
    assert_eq!(fault.block, [1, 0, 0]);
    assert_mentions(fault, "block [0, 0, 0] of rank 0 has exited");
}

const SIGNAL: &str = "@%leader mbarrier.arrive.shared::cluster.b64 _, [%theirs+1024];";

#[test]
fn another_blocks_mbarrier_must_be_known_to_be_initialised() {
    // Rank 0 spins on global memory, which orders nothing, so that it comes second.
    let test = pair(SIGNAL).with(
        START,
        "@!%rank0 st.volatile.global.u32 [%out+512], 1;
        spin: ld.volatile.global.u32 %r0, [%out+512]; setp.eq.u32 %p0, %r0, 0; @%p0 bra spin;",
    );
    assert_mentions(test.fails_at(Race, SIGNAL), "initialised by warp 0 of rank 1");
    let fault = pair(SIGNAL).with("theirs+1024", "theirs+1032").fails(InvalidOperand);
    assert_mentions(fault, "in the block of rank 1, no mbarrier");
    let beyond = pair(&format!("mapa.shared::cluster.u32 %theirs, %s, 2; {SIGNAL}"));
    assert_mentions(beyond.fails(OutOfBounds), "rank 2, in a cluster of 2");
}

#[test]
fn a_relaxed_arrival_passes_on_the_mbarriers_that_were_fenced() {
    let test = pair(SIGNAL).with("barrier.cluster.arrive;", "barrier.cluster.arrive.relaxed;");
    test.gives(|_| 0);
    test.without("fence.mbarrier_init.release.cluster;").fails_at(Race, SIGNAL);
}

#[test]
fn a_block_must_outlive_arrivals_from_others() {
    let test = pair(SIGNAL);
    test.gives(|_| 0);
    test.with(END, &format!("@%rank0 ret; {}", wait(1024, 0))).gives(|_| 0);
    test.without(END).fails(Race);
    let late = pair(&format!("@!%rank0 ret; {START}\n{SIGNAL}"));
    assert_mentions(late.fails_at(Race, SIGNAL), "rank 1 has exited");
    let unordered = test.with(END, &format!("@%rank0 ret; {START}"));
    assert_mentions(unordered.fails(Race), "used by warp 0 of rank 0 on line");
    let invalidated = test
        .with(END, &format!("@%rank0 ret; {START} @%first mbarrier.inval.shared.b64 [%s+1024];"));
    invalidated.fails_at(Race, "mbarrier.inval");
}

/// Each block sends the other its rank plus 7.
fn exchange() -> Test {
    pair(&format!(
        "add.u32 %r1, %rank, 7;
        @%first st.async.shared::cluster.{COUNTED}.b32 [%theirs], %r1, [%theirs+1024];
        @%first mbarrier.arrive.expect_tx.shared.b64 _, [%s+1024], 4;
        {}
        ld.shared.u32 %result, [%s];",
        wait(1024, 0)
    ))
}

#[test]
fn an_async_store_reaches_another_block() {
    let test = exchange();
    test.gives(|t| 8 - t / 32);
    test.without(END).gives(|t| 8 - t / 32);
    test.with("expect_tx.shared.b64 _, [%s", "expect_tx.shared::cluster.b64 _, [%theirs")
        .gives(|t| 8 - t / 32);
    test.with("b32 [%theirs], %r1", "v2.b32 [%theirs], {%t, %r1}")
        .with("], 4;", "], 8;")
        .with("[%s];", "[%s+4];")
        .gives(|t| 8 - t / 32);
    test.with("[%theirs],", "[%s],").fails(InvalidOperand);
    test.with("[%theirs],", "[%theirs+2],").fails(Misaligned);
    test.cluster(1).fails(InvalidOperand);
}

#[test]
fn an_async_store_is_in_flight_until_its_wait() {
    let unwaited = exchange().with(&wait(1024, 0), START);
    let fault = unwaited.fails_at(BufferInFlight, "ld.shared");
    assert_mentions(&fault, &format!("st.async of rank {}", 1 - fault.block[0]));
    let unread = unwaited.without("ld.shared.u32 %result, [%s];");
    assert_mentions(unread.fails(BufferInFlight), "the block exits without a wait");
    let late = exchange().with("add.u32", &format!("@!%rank0 ret; {START} add.u32"));
    assert_mentions(late.fails_at(BufferInFlight, "st.async"), "rank 1 has exited");
}

#[test]
fn an_async_store_must_wait_for_the_other_blocks_warps() {
    // Warp 1 reads the word and exits, which lets the barrier open but passes nothing on.
    let test = exchange().threads(64).with(
        "add.u32",
        &format!("@!%warp0 ld.shared.u32 %r0, [%s]; @!%warp0 ret; {START} add.u32"),
    );
    let fault = test.fails_at(Race, "st.async");
    assert_mentions(&fault, &format!("read by warp 1 of rank {}", 1 - fault.block[0]));
}

#[test]
fn bytes_from_another_block_must_not_count_for_an_earlier_phase() {
    let send = |at| {
        format!(
            "@%leader st.async.shared::cluster.{COUNTED}.b32 [%theirs+{at}], 1, [%theirs+1024];"
        )
    };
    let receive = |parity| {
        format!(
            "{{ @%rank0 bra done; @%first mbarrier.arrive.expect_tx.shared.b64 _, [%s+1024], 4; {} done: }}",
            wait(1024, parity)
        )
    };
    let (first, second) = (send(0) + &receive(0), send(16) + &receive(1));
    pair(&format!("{first} {START} {second}")).gives(|_| 0);
    let both_queued = pair(&format!("{} {} {START} {}", send(0), send(16), receive(0)));
    assert_mentions(both_queued.fails(Race), "phase 0 of the mbarrier at 0x800 does not expect");
    // An exit lets the barrier open, but passes nothing on.
    let unknown = pair(&format!(
        "@!%warp0 bra other; {first} @!%rank0 ret; {START} {} ret; other: {START} {END}",
        send(16)
    ));
    assert_mentions(unknown.threads(64).fails(Race), "does not know it to be over");
}

const RELEASE: &str = "@%p1 mbarrier.arrive.shared::cluster.b64 _, [%r3+1032];";

/// Each block brings half of a buffer to both, twice. Between the two, lanes 0 and 1 of every warp
/// release it to ranks 0 and 1. `%result` sums the thread's word of each.
fn ring(read: &str) -> Test {
    let lap = |lap: u32| {
        format!(
            "@%first mbarrier.arrive.expect_tx.shared.b64 _, [%s+1024], 512;
            mad.lo.u32 %r2, %rank, 16, {};
            @%first cp.async.bulk.tensor.2d.shared::cluster.global.{COUNTED}.multicast::cluster.L2::cache_hint [%r1], [%map, {{0, %r2}}], [%s+1024], %h0, %d7;
            {}
            ld.shared.u32 %r5, [%r4]; add.u32 %result, %result, %r5;",
            32 * lap,
            wait(1024, lap)
        )
    };
    let (dims, strides_bytes, box_dims) = (vec![8, 64], vec![16], vec![8, 16]);
    pair(&format!(
        "mov.b16 %h0, 3; mad.lo.u32 %r1, %rank, 256, %s; mad.lo.u32 %r4, %t, 4, %s;
        mapa.shared::cluster.u32 %r3, %s, %laneid; setp.lt.u32 %p1, %laneid, 2;
        {}
        {read}
        {RELEASE}
        {}
        {}",
        lap(0),
        wait(1032, 0),
        lap(1)
    ))
    .with("fence.mbarrier", "@%first mbarrier.init.shared.b64 [%s+1032], 8; fence.mbarrier")
    .threads(128)
    .input((0..256).flat_map(|word| [word, 0]))
    .map(Map {
        in_output: false,
        offset: 0,
        dims,
        strides_bytes,
        box_dims,
        swizzle: Swizzle::None,
    })
}

#[test]
fn a_multicast_fills_every_block_and_reads_once() {
    let test = ring("");
    test.gives(|t| 2 * (t % 128) + 128);
    assert_eq!(test.counters().sectors_read, 1024 / 32);
    assert_mentions(test.with("%h0, 3", "%h0, 1").fails(Deadlock), "512 bytes");
    assert_mentions(test.with("%h0, 3", "%h0, 7").fails(InvalidOperand), "mask 0b111");
    test.with(&wait(1024, 0), START).fails_at(BufferInFlight, "ld.shared");
}

#[test]
fn a_bulk_load_may_go_to_another_block_alone() {
    pair(&format!(
        "mad.wide.u32 %d0, %rank, 16, %in;
        @%first cp.async.bulk.shared::cluster.global.{COUNTED} [%theirs], [%d0], 16, [%theirs+1024];
        @%first mbarrier.arrive.expect_tx.shared.b64 _, [%s+1024], 16;
        {}
        ld.shared.u16 %result, [%s];",
        wait(1024, 0)
    ))
    .input(0..16)
    .gives(|t| 8 - t / 32 * 8);
}

#[test]
fn a_multicast_must_wait_for_the_readers_of_every_block() {
    let test = ring("").with(RELEASE, &format!("{RELEASE} @!%rank0 ld.shared.u32 %r5, [%s];"));
    // Rank 1 reads after its release, before or after the next copy starts.
    for seed in 0..8 {
        let Err(LaunchError::Fault(fault)) = test.run(seed) else { panic!("seed {seed} passes") };
        assert!(matches!(fault.kind, Race | BufferInFlight), "{fault}");
        assert_mentions(&fault, &format!("of rank {} on line", 1 - fault.block[0]));
    }
}

#[test]
fn a_multicast_must_wait_for_the_wgmma_of_every_block() {
    // Rank 1 multiplies by the half that rank 0 brings.
    let test = ring(
        "@%rank0 bra done; mov.b64 %d0, 0x1000080040;
        wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%r10, %r11, %r12, %r13}, {%t, %t, %t, %t}, %d0, 0, 1, 1, 0;
        wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0; done:",
    );
    test.gives(|t| 2 * (t % 128) + 128);
    let fault = test.with("aligned 0;", "aligned 1;").fails_at(BufferInFlight, "multicast");
    assert_mentions(&fault, "in the block of rank 1, shared address 0x400 is written here");
    assert_mentions(&fault, "read by the wgmma of warpgroup 0 of rank 1");
}
