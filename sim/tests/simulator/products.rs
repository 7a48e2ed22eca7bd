//! `mma` and `wgmma` against a plain matrix product.

use flashcore_sim::FaultKind::{BufferInFlight, Deadlock, Race, RegisterInFlight, Uninitialized};
use half::{bf16, f16};

use crate::harness::{Test, assert_mentions};

/// Small integers, so that every sum is exact.
fn a(row: usize, k: usize) -> f32 {
    ((row * 7 + k * 3 + row * k) % 13) as f32 - 6.0
}

fn b(column: usize, k: usize) -> f32 {
    ((column * 5 + k * k + column / 8) % 11) as f32 - 5.0
}

fn encode(ty: &str, value: f32) -> u16 {
    if ty == "f16" { f16::from_f32(value).to_bits() } else { bf16::from_f32(value).to_bits() }
}

/// Where B starts in the input and in shared memory, in bytes. A starts at 0.
const B_START: usize = 8192;
const IMAGE_BYTES: usize = 3 * B_START;

/// How a matrix lies in shared memory.
#[derive(Clone, Copy)]
struct Layout {
    /// 16 means no swizzle.
    span_bytes: usize,
    transposed: bool,
}

const DENSE: Layout = Layout { span_bytes: 16, transposed: false };

impl Layout {
    /// The leading and the stride byte offset.
    fn offsets(self) -> (usize, usize) {
        match self {
            Self { span_bytes: 16, .. } => (128, 256),
            Self { span_bytes, transposed: false } => (16, 8 * span_bytes),
            Self { span_bytes, transposed: true } => (16 * span_bytes, 8 * span_bytes),
        }
    }

    /// The byte offset of an element. A swizzled matrix is a plain array with rows of one span.
    fn place(self, outer: usize, k: usize) -> usize {
        let (span, per_span) = (self.span_bytes, self.span_bytes / 2);
        let plain = match (span, self.transposed) {
            (16, false) => outer / 8 * 256 + k / 8 * 128 + outer % 8 * 16 + k % 8 * 2,
            (16, true) => outer / 8 * 256 + k * 16 + outer % 8 * 2,
            (_, false) => outer * span + k * 2,
            (_, true) => (outer / per_span * 16 + k) * span + outer % per_span * 2,
        };
        plain ^ (plain / 128 % (span / 16) * 16)
    }

    /// PTX that puts the descriptor of a matrix at `%s + start` into `register`.
    fn descriptor(self, register: &str, start: usize) -> String {
        let (leading, stride) = self.offsets();
        let mode = [16, 128, 64, 32].iter().position(|&span| span == self.span_bytes).unwrap();
        let fields = mode << 62 | (stride / 16) << 32 | (leading / 16) << 16 | (start / 16);
        format!(
            "shr.u32 %r0, %s, 4; cvt.u64.u32 {register}, %r0; add.u64 {register}, {register}, {fields:#x};"
        )
    }
}

/// A kernel that copies A and B to shared memory, runs `body`, and stores `columns / 2` registers a
/// thread from `%r10` on. `%r1` is the address that a lane gives `ldmatrix` for its warp's rows of a dense A.
fn product(ty: &str, layouts: [Layout; 2], columns: usize, body: &str) -> Test {
    let mut image = vec![0; IMAGE_BYTES / 2];
    for (outer, k) in (0..columns.max(64)).flat_map(|outer| (0..16).map(move |k| (outer, k))) {
        image[layouts[0].place(outer % 64, k) / 2] = encode(ty, a(outer % 64, k));
        image[(B_START + layouts[1].place(outer, k)) / 2] = encode(ty, b(outer, k));
    }
    let stores: String = (0..columns / 2)
        .map(|at| format!("st.global.b32 [%mine+{}], %r{};\n", 512 * at, 10 + at))
        .collect();
    Test::new(&format!(
        "mul.lo.u32 %r0, %t, 16;
        copy: cvt.u64.u32 %d0, %r0; add.u64 %d0, %d0, %in; add.u32 %r1, %r0, %s;
        ld.global.v2.b64 {{%d1, %d2}}, [%d0];
        st.shared.v2.b64 [%r1], {{%d1, %d2}};
        add.u32 %r0, %r0, 2048; setp.lt.u32 %p0, %r0, {IMAGE_BYTES}; @%p0 bra copy;
        fence.proxy.async;
        bar.sync 0;
        and.b32 %r0, %t, 7; mad.lo.u32 %r1, %r0, 16, %s;
        bfe.u32 %r0, %t, 3, 1; mad.lo.u32 %r1, %r0, 256, %r1;
        bfe.u32 %r0, %t, 4, 1; mad.lo.u32 %r1, %r0, 128, %r1;
        shr.u32 %r0, %t, 5; mad.lo.u32 %r1, %r0, 512, %r1;
        {body}
        {stores}"
    ))
    .threads(128)
    .input(image)
}

#[track_caller]
fn check(test: &Test, columns: usize, factor: f32) {
    let words = test.words();
    for (at, &word) in words[..64 * columns].iter().enumerate() {
        let (register, thread) = (at / 128, at % 128);
        let row = thread / 32 * 16 + thread % 32 / 4 + register / 2 % 2 * 8;
        let column = register / 4 * 8 + thread % 4 * 2 + register % 2;
        let expected: f32 = (0..16).map(|k| a(row, k) * b(column, k)).sum();
        assert_eq!(f32::from_bits(word), factor * expected, "row {row}, column {column}");
    }
}

const LOAD_A: &str = "ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%r2, %r3, %r4, %r5}, [%r1];";

fn mma(ty: &str, transposed: bool) -> Test {
    let trans = if transposed { ".trans" } else { "" };
    let mma = format!(
        "mma.sync.aligned.m16n8k16.row.col.f32.{ty}.{ty}.f32 {{%r10, %r11, %r12, %r13}}, {{%r2, %r3, %r4, %r5}}, {{%r6, %r7}}"
    );
    let body = format!(
        "{LOAD_A}
        and.b32 %r0, %t, 15; mad.lo.u32 %r0, %r0, 16, %s;
        ldmatrix.sync.aligned.m8n8.x2{trans}.shared.b16 {{%r6, %r7}}, [%r0+{B_START}];
        {mma}, {{0f00000000, 0f00000000, 0f00000000, 0f00000000}};
        {mma}, {{%r10, %r11, %r12, %r13}};"
    );
    product(ty, [DENSE, Layout { transposed, ..DENSE }], 8, &body)
}

#[test]
fn mma_multiplies_what_ldmatrix_loads() {
    check(&mma("f16", false), 8, 2.0);
    check(&mma("bf16", true), 8, 2.0);
    assert_eq!(mma("f16", false).counters().tensor_flops, 2 * 2 * 64 * 8 * 16);
}

/// Two products in a row, of which the first ignores the accumulators. Without a layout, A is in registers.
fn wgmma(ty: &str, a: Option<Layout>, b: Layout, columns: usize) -> Test {
    let accumulators: Vec<_> = (0..columns / 2).map(|at| format!("%r{}", 10 + at)).collect();
    let (operand, a_transposed) = match a {
        Some(a) => ("%d3", format!(", {}", u8::from(a.transposed))),
        None => ("{%r2, %r3, %r4, %r5}", String::new()),
    };
    let issue = |accumulates| {
        let (accumulators, b_transposed) = (accumulators.join(", "), u8::from(b.transposed));
        format!(
            "wgmma.mma_async.sync.aligned.m64n{columns}k16.f32.{ty}.{ty} {{{accumulators}}}, \
            {operand}, %d4, {accumulates}, 1, 1{a_transposed}, {b_transposed};"
        )
    };
    let a = a.unwrap_or(DENSE);
    let body = format!(
        "{LOAD_A} {} {}
        mov.b32 %r10, 0x7fc00000; mov.pred %p1, 1;
        wgmma.fence.sync.aligned;
        {}
        {}
        wgmma.commit_group.sync.aligned;
        // in flight
        wgmma.wait_group.sync.aligned 0;
        // finished",
        a.descriptor("%d3", 0),
        b.descriptor("%d4", B_START),
        issue("0"),
        issue("%p1"),
    );
    product(ty, [a, b], columns, &body)
}

#[test]
fn wgmma_reads_every_layout() {
    for (span_bytes, columns) in [(16, 24), (32, 256), (64, 96), (128, 128)] {
        let [plain, transposed] = [false, true].map(|transposed| Layout { span_bytes, transposed });
        check(&wgmma("f16", Some(plain), transposed, columns), columns, 2.0);
        check(&wgmma("bf16", Some(transposed), plain, columns), columns, 2.0);
        check(&wgmma("f16", None, transposed, columns), columns, 2.0);
    }
    check(&wgmma("f16", None, DENSE, 8).with("%p1, 1, 1", "%p1, -1, 1"), 8, 0.0);
}

#[test]
fn registers_are_in_flight_until_the_wait() {
    let test = wgmma("f16", None, DENSE, 8);
    let fault =
        test.with("// in flight", "add.f32 %r0, %r11, 1.0;").fails_at(RegisterInFlight, "add.f32");
    assert_mentions(fault, "%r11 is read before the wait for the wgmma of warpgroup 0 on line");
    test.with("// in flight", "mov.b32 %r3, 0;").fails_at(RegisterInFlight, "mov.b32 %r3");
    test.with("aligned 0;", "aligned 1;").fails_at(RegisterInFlight, "st.global");
    test.without("wgmma.commit_group.sync.aligned;").fails_at(RegisterInFlight, "st.global");
}

#[test]
fn a_copy_of_an_accumulator_is_in_flight_too() {
    let test = wgmma("f16", None, DENSE, 8);
    check(
        &test.with("// in flight", "mov.b32 %r9, %r10;").with("// finished", "mov.b32 %r10, %r9;"),
        8,
        2.0,
    );
    test.with("// in flight", "mov.b32 %r9, %r10;\nneg.f32 %r9, %r9;")
        .fails_at(RegisterInFlight, "neg.f32");
}

#[test]
fn operands_in_shared_memory_are_in_flight_until_the_wait() {
    let (test, overwrite) =
        (wgmma("f16", Some(DENSE), DENSE, 8), format!("@%first st.shared.u32 [%s+{B_START}], 0;"));
    check(&test.with("// finished", &overwrite), 8, 2.0);
    assert_mentions(
        test.with("// in flight", &overwrite).fails(BufferInFlight),
        "read by the wgmma",
    );
    test.without("fence.proxy.async;").fails_at(Race, "wgmma.mma_async");
}

#[test]
fn a_wgmma_needs_its_whole_warpgroup() {
    let test = wgmma("f16", None, DENSE, 8).with("wgmma.fence", "@%warp0 ret; wgmma.fence");
    assert_mentions(test.fails(Deadlock), "the rest of warpgroup 0");
}

#[test]
fn an_unwritten_row_or_column_spoils_only_itself() {
    // The first eight elements of row 9 of A, or of column 3 of B, are never copied.
    for (address, thread) in [(DENSE.place(9, 0), 4), (B_START + DENSE.place(3, 0), 1)] {
        for test in
            [mma("f16", false), wgmma("f16", Some(DENSE), DENSE, 8), wgmma("f16", None, DENSE, 8)]
        {
            let test =
                test.with("st.shared", &format!("setp.ne.u32 %p0, %r0, {address}; @%p0 st.shared"));
            let fault = test.fails(Uninitialized);
            assert_eq!(fault.thread[0] % 32, thread, "{fault}");
            let spared = if thread == 4 { "shr.u32 %r0, %t, 2;" } else { "and.b32 %r0, %t, 3;" };
            let masked =
                format!("{spared} setp.eq.u32 %p0, %r0, 1; @%p0 ret; st.global.b32 [%mine+0]");
            assert!(test.with("st.global.b32 [%mine+0]", &masked).run(0).is_ok());
        }
    }
}
