//! What the library refuses before anything runs, and memory as the host sees it.

use std::sync::Mutex;

use flashcore_sim::{
    Element, Kernel, Launch, LaunchError, Memory, MemoryError, Swizzle, TensorMap,
};

use crate::harness::{Test, assert_mentions};

#[test]
fn what_is_unknown_is_named_with_its_line() {
    for (statement, message) in [
        ("sad.u32 %r0, 1, 2, 3;", "`sad.u32`: unknown instruction"),
        ("add.rz.f32 %r0, 1.0, 2.0;", "unknown modifier `.rz`"),
        ("add.f64 %d0, %d0, %d0;", "`add.f64`: unknown type"),
        ("add.u32 %r200, 1, 2;", "`%r200` is not a register"),
        ("mov.u32 %r0, %clock;", "`%clock` is not declared"),
        ("add.u32 %r0, 1;", "too few operands"),
        ("neg.s32 %r0, 1, 2;", "too many operands"),
        ("ld.global.v4.b32 {%r0, %r1}, [%in];", "expected 4 registers, found 2"),
        ("bra nowhere;", "no label is called `nowhere`"),
        ("call.uni helper, ();", "only functions that never return"),
        ("add.u32 %r0, 1 2;", "expected `;`, found `2`"),
    ] {
        let ptx = Test::new(statement).ptx();
        let error = Kernel::parse(&ptx, "test").unwrap_err();
        assert_eq!(ptx.lines().nth(error.line as usize - 1), Some(statement));
        assert_mentions(error, message);
    }
    assert_mentions(
        Kernel::parse(&Test::new("").ptx(), "other").unwrap_err(),
        r#"the module has ["test"]"#,
    );
}

#[test]
fn text_cut_short_anywhere_is_an_error() {
    let ptx = Test::new(
        r#"{ .pragma "nounroll"; /* é */ x: @!%p0 bra x; ld.v2.b32 {%r0, _}, [%in+-8]; }"#,
    )
    .ptx();
    let ptx = ptx.trim_end();
    assert!(ptx.char_indices().all(|(end, _)| Kernel::parse(&ptx[..end], "test").is_err()));
    assert!(Kernel::parse(&format!("\u{feff}{}", ptx.replace('\n', "\r\n")), "test").is_ok());
}

#[test]
fn text_that_lacks_any_one_word_gives_a_result_and_no_panic() {
    let ptx = Test::new(
        "@%first mbarrier.init.shared.b64 [ %s ] , 32 ; bar.sync 0 , 32 ;
        cp.async.ca.shared.global [ %s +16 ] , [ %in ] , 4 , 0 ;
        mov.b64 { %r0 , %r1 } , %out ; shfl.sync.idx.b32 %r0 | %p0 , %t , 0 , 31 , -1 ;
        @%p0 bra end ; end: @%p0 ret ;",
    )
    .ptx()
    .replace("\nret;", "");
    let words: Vec<_> = ptx.split_ascii_whitespace().collect();
    let parse_without =
        |at| Kernel::parse(&[&words[..at], &words[at + 1..]].concat().join(" "), "test");
    let kernels: Vec<_> = (0..words.len()).filter_map(|at| parse_without(at).ok()).collect();
    assert!((1..words.len() / 4).contains(&kernels.len()), "{} still parse", kernels.len());
    for kernel in kernels {
        let result = kernel.launch(&mut Memory::new(), &Launch::new([1; 3], [1; 3], 64, &[0; 144]));
        assert!(!matches!(result, Err(LaunchError::Invalid(_))));
    }
}

#[test]
fn a_launch_that_the_driver_would_refuse_is_refused() {
    let kernel = Kernel::parse(&Test::new("").ptx(), "test").unwrap();
    let parameters = [0; 144];
    for (launch, message) in [
        (Launch::new([0, 1, 1], [32, 1, 1], 0, &parameters), "grid [0, 1, 1]"),
        (Launch::new([1, 65_536, 1], [32, 1, 1], 0, &parameters), "grid [1, 65536, 1]"),
        (Launch::new([1; 3], [32, 13, 1], 0, &parameters), "more than 384 threads"),
        (Launch::new([1; 3], [1; 3], 227 * 1024 + 1, &parameters), "shared memory"),
        (Launch::new([1; 3], [1; 3], 0, &parameters[1..]), "144 bytes, but 143"),
    ] {
        let Err(LaunchError::Invalid(reason)) = kernel.launch(&mut Memory::new(), &launch) else {
            panic!("accepted: {message}")
        };
        assert_mentions(reason, message);
    }
}

#[test]
fn every_block_and_thread_runs_once_and_progress_counts_them() {
    let ptx = ".entry count(.param .u64 out) {
        .reg .b32 %index; .reg .b64 %out;
        mad.lo.u32 %index, %ctaid.z, %nctaid.y, %ctaid.y; mad.lo.u32 %index, %index, %nctaid.x, %ctaid.x;
        mad.lo.u32 %index, %index, %ntid.z, %tid.z; mad.lo.u32 %index, %index, %ntid.y, %tid.y;
        mad.lo.u32 %index, %index, %ntid.x, %tid.x;
        ld.param.u64 %out, [out]; mad.wide.u32 %out, %index, 4, %out; red.add.u32 [%out], 1;
    }";
    let (mut memory, mut counts) = (Memory::new(), [0; 4 * 24 * 42]);
    let out = memory.allocate(counts.len() as u64).unwrap();
    let (parameters, reports) = (out.to_le_bytes(), Mutex::new(Vec::new()));
    let report = |done, total| reports.lock().unwrap().push((done, total));
    let mut launch = Launch::new([2, 3, 4], [7, 3, 2], 0, &parameters);
    launch.progress = Some(&report);
    Kernel::parse(ptx, "count").unwrap().launch(&mut memory, &launch).unwrap();
    memory.read(out, &mut counts).unwrap();
    assert!(counts.chunks(4).all(|count| count == [1, 0, 0, 0]));
    assert_eq!(*reports.lock().unwrap(), Vec::from_iter((1..=24).map(|done| (done, 24))));
}

#[test]
fn a_huge_allocation_is_zero_and_writable_anywhere() {
    let mut memory = Memory::new();
    let bytes = 64 << 30;
    let start = memory.allocate(bytes).unwrap();
    let middle = start + bytes / 2;
    memory.fill(start, bytes, 0).unwrap();
    memory.fill(middle - 3, 6, 9).unwrap();
    memory.write(middle - 1, &[1, 2]).unwrap();
    let mut found = [7; 8];
    memory.read(middle - 4, &mut found).unwrap();
    assert_eq!(found, [0, 9, 9, 1, 2, 9, 9, 0]);
    assert_eq!(memory.allocate(u64::MAX), Err(MemoryError::TooLarge(u64::MAX)));
}

#[test]
fn the_host_cannot_reach_past_an_allocation_or_into_a_freed_one() {
    let mut memory = Memory::new();
    let start = memory.allocate(5).unwrap();
    assert_eq!(
        memory.write(start + 4, &[1, 2]),
        Err(MemoryError::OutOfBounds { address: start + 4, bytes: 2 })
    );
    assert_eq!(memory.free(start + 1), Err(MemoryError::NotAllocated(start + 1)));
    memory.free(start).unwrap();
    assert_ne!(memory.allocate(5), Ok(start));
    assert!(memory.read(start, &mut [0]).is_err() && memory.free(start).is_err());
}

#[test]
fn tensor_maps_have_the_drivers_limits() {
    let map = TensorMap {
        element: Element::Bf16,
        base: 16,
        dims: &[64, 1 << 32],
        strides_bytes: &[0],
        box_dims: &[64, 256],
        swizzle: Swizzle::Bytes128,
    };
    assert!(map.encode().is_ok());
    for (bad, message) in [
        (TensorMap { base: 8, ..map }, "base"),
        (TensorMap { dims: &[1; 6], ..map }, "rank 6"),
        (TensorMap { dims: &[64, 0], ..map }, "dims"),
        (TensorMap { strides_bytes: &[], ..map }, "needs 1 strides"),
        (TensorMap { strides_bytes: &[136], ..map }, "strides"),
        (TensorMap { strides_bytes: &[1 << 40], ..map }, "strides"),
        (TensorMap { box_dims: &[64, 257], ..map }, "box dims"),
        (TensorMap { box_dims: &[4, 1], ..map }, "multiple of 16"),
        (TensorMap { swizzle: Swizzle::Bytes64, ..map }, "swizzle"),
    ] {
        assert_mentions(bad.encode().unwrap_err(), message);
    }
}
