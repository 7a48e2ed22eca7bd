//! Single instructions on values at their edges.

use crate::harness::Test;

/// Runs each snippet, whose answer is in `%r0`, `%d0`, `%h0` or `%p0`: whichever it names last.
#[track_caller]
pub fn check(cases: &[(&str, u64)]) {
    for &(snippet, expected) in cases {
        let stores = [
            ("%r0", "st.global.b32 [%out], %r0;"),
            ("%d0", "st.global.b64 [%out], %d0;"),
            ("%h0", "st.global.b16 [%out], %h0;"),
            ("%p0", "@%p0 st.global.b32 [%out], 1;"),
        ];
        let (_, store) = stores.into_iter().max_by_key(|(name, _)| snippet.rfind(name)).unwrap();
        let words = Test::new(&format!("{snippet};\n{store}")).words();
        let result = u64::from(words[1]) << 32 | u64::from(words[0]);
        assert_eq!(result, expected, "`{snippet}` gives {result:#x}, not {expected:#x}");
    }
}

fn float(value: f32) -> u64 {
    value.to_bits().into()
}

#[test]
fn integers_wrap_and_keep_their_sign() {
    check(&[
        ("add.s32 %r0, -1, 2", 1),
        ("add.s64 %d0, 0xffffffff, 1", 1 << 32),
        ("sub.s16 %h0, 1, 2", 0xffff),
        ("neg.s64 %d0, 1", u64::MAX),
        ("abs.s32 %r0, -5", 5),
        ("min.s32 %r0, -1, 1", 0xffff_ffff),
        ("min.u32 %r0, -1, 1", 1),
        ("min.relu.s32 %r0, -1, 1", 0),
        ("max.relu.s32 %r0, -1, 2", 2),
        ("max.u64 %d0, -1, 1", u64::MAX),
        ("mul.lo.s32 %r0, 0x10001, 0x10001", 0x2_0001),
        ("mul.hi.u32 %r0, -1, 4", 3),
        ("mul.hi.s32 %r0, -1, 4", 0xffff_ffff),
        ("mul.hi.u64 %d0, -1, 4", 3),
        ("mul.hi.s64 %d0, -1, 4", u64::MAX),
        ("mul.wide.s32 %d0, -2, 3", -6i64 as u64),
        ("mul.wide.u32 %d0, -1, 2", 0x1_ffff_fffe),
        ("mul.wide.u16 %r0, 0xffff, 2", 0x1_fffe),
        ("mad.lo.s32 %r0, 3, 4, -2", 10),
        ("mad.wide.u32 %d0, -1, 2, 2", 1 << 33),
        ("div.s32 %r0, -7, 2", 0xffff_fffd),
        ("div.u32 %r0, -7, 2", 0x7fff_fffc),
        ("rem.s32 %r0, -7, 2", 0xffff_ffff),
        ("rem.u64 %d0, 0x100000001, 7", 5),
        ("add.s16 %h1, 0xffff, 3; cvt.u32.u16 %r0, %h1", 2),
    ]);
}

#[test]
fn shifts_and_fields_clamp_their_counts() {
    check(&[
        ("shl.b32 %r0, 1, 32", 0),
        ("shl.b64 %d0, 1, 40", 1 << 40),
        ("shr.u32 %r0, -1, 28", 15),
        ("shr.s32 %r0, -8, 100", 0xffff_ffff),
        ("shr.s16 %h0, 0x8000, 4", 0xf800),
        ("shf.l.wrap.b32 %r0, 0x80000000, 1, 33", 3),
        ("shf.r.clamp.b32 %r0, 1, 2, 40", 2),
        ("bfe.u32 %r0, 0xabcd, 4, 8", 0xbc),
        ("bfe.s32 %r0, 0xabcd, 4, 8", 0xffff_ffbc),
        ("bfe.s32 %r0, 0x80000000, 28, 8", 0xffff_fff8),
        ("bfe.s32 %r0, -1, 4, 0", 0),
        ("bfi.b32 %r0, 0xff, 0x1000, 4, 4", 0x10f0),
        ("prmt.b32 %r0, 0x33221100, 0x77665580, 0xc417", 0xff80_1177),
        ("szext.clamp.s32 %r0, 0x1f, 5", 0xffff_ffff),
        ("lop3.b32 %r0, 0xf0, 0xcc, 0xaa, 0x6a", 0x6a),
        ("not.b16 %h0, 1", 0xfffe),
        ("clz.b32 %r0, 1", 31),
        ("clz.b64 %r0, 0", 64),
        ("popc.b32 %r0, -1", 32),
        ("brev.b32 %r0, 6", 0x6000_0000),
        ("bfind.u32 %r0, 0", 0xffff_ffff),
        ("bfind.shiftamt.u32 %r0, 4", 29),
    ]);
}

#[test]
fn comparisons_know_signs_and_nans() {
    check(&[
        ("setp.lt.s32 %p0, -1, 0", 1),
        ("setp.lt.u32 %p0, -1, 0", 0),
        ("setp.hs.u64 %p0, -1, 1", 1),
        ("setp.eq.b64 %p0, 0x100000000, 0", 0),
        ("setp.ne.f32 %p0, 0f7FC00000, 1.0", 0),
        ("setp.neu.f32 %p0, 0f7FC00000, 1.0", 1),
        ("setp.nan.f32 %p0, 1.0, 0f7FC00000", 1),
        ("setp.eq.f32 %p0, 0f80000000, 0.0", 1),
        ("setp.gt.ftz.f32 %p0, 0f00000001, 0.0", 0),
        ("mov.pred %p1, -1; not.pred %p0, %p1", 0),
        ("mov.pred %p1, 0; not.pred %p2, %p1; xor.pred %p0, %p1, %p2", 1),
        ("mov.pred %p1, 0; or.pred %p2, %p1, !%p1; and.pred %p0, %p2, %p2", 1),
        ("mov.pred %p1, 0; selp.b64 %d0, 1, 0x200000000, %p1", 1 << 33),
    ]);
}

#[test]
fn floats_round_once_and_treat_nans_as_a_gpu_does() {
    check(&[
        ("fma.rn.f32 %r0, 0f3F800001, 0f3F7FFFFE, -1.0", float(-(2f32.powi(-46)))),
        ("sub.rn.f32 %r0, 0f7F800000, 0f7F800000", 0x7fff_ffff),
        ("mul.f32 %r0, 0f00800000, 0.5", 0x0040_0000),
        ("mul.ftz.f32 %r0, 0f00800000, -0.5", float(-0.0)),
        ("max.f32 %r0, 0f7FC00000, 2.0", float(2.0)),
        ("max.NaN.f32 %r0, 0f7FC00000, 2.0", 0x7fff_ffff),
        ("max.f32 %r0, 0f80000000, 0.0", 0),
        ("min.f32 %r0, 0.0, 0f80000000", float(-0.0)),
        ("min.f32 %r0, -3.0, 0f7FC00000", float(-3.0)),
        ("copysign.f32 %r0, -1.0, 2.0", float(-2.0)),
        ("div.rn.f32 %r0, 1.0, 3.0", float(1.0 / 3.0)),
        ("rcp.approx.ftz.f32 %r0, 0.0", float(f32::INFINITY)),
        ("ex2.approx.ftz.f32 %r0, -127.0", 0),
        ("ex2.approx.f32 %r0, -127.0", 0x0040_0000),
        ("lg2.approx.f32 %r0, 8.0", float(3.0)),
        ("tanh.approx.f32 %r0, 0fFF800000", float(-1.0)),
        ("mov.b32 %r1, 0x40003c00; fma.rn.f16x2 %r0, %r1, %r1, %r1", 0x4600_4000),
        ("mov.b16 %h1, 0x3f80; add.rn.bf16 %h0, %h1, %h1", 0x4000),
    ]);
}

#[test]
fn conversions_round_saturate_and_extend() {
    check(&[
        ("cvt.s64.s32 %d0, -2", -2i64 as u64),
        ("mov.b32 %r1, -2; cvt.u64.u32 %d0, %r1", 0xffff_fffe),
        ("mov.b32 %r1, 0x180; cvt.s32.s8 %r0, %r1", 0xffff_ff80),
        ("cvt.sat.u8.s32 %r0, 300", 255),
        ("cvt.rzi.s32.f32 %r0, -2.9", 0xffff_fffe),
        ("cvt.rni.u32.f32 %r0, 2.5", 2),
        ("cvt.rzi.u32.f32 %r0, -1.0", 0),
        ("cvt.rzi.s32.f32 %r0, 0f7F800000", 0x7fff_ffff),
        ("cvt.rzi.s32.f32 %r0, 0f7FC00000", 0),
        ("cvt.rmi.f32.f32 %r0, -0.5", float(-1.0)),
        ("cvt.rn.f32.s32 %r0, -3", float(-3.0)),
        ("cvt.rn.f32.u64 %r0, -1", float(2f32.powi(64))),
        ("cvt.rn.f16.f32 %h0, 65520.0", 0x7c00),
        ("cvt.rn.f16x2.f32 %r0, 1.0, -2.0", 0x3c00_c000),
        ("cvt.rn.bf16x2.f32 %r0, 0f7FC00000, 0f3F818000", 0x7fff_3f82),
        ("mov.b16 %h1, 1; cvt.f32.f16 %r0, %h1", float(2f32.powi(-24))),
    ]);
}

#[test]
fn vectors_pack_from_the_low_end() {
    check(&[
        ("mov.b32 %r1, 1; mov.b64 %d0, {%r1, 2}", 0x2_0000_0001),
        ("mov.b64 %d1, 0x200000001; mov.b64 {_, %r0}, %d1", 2),
        ("mov.b16 %h1, -1; mov.b16 %h2, 2; mov.b32 %r0, {%h1, %h2}", 0x2_ffff),
        ("mov.b64 %d1, 0x4000300020001; mov.b64 {%h1, %h2, %h3, %h0}, %d1", 4),
    ]);
}
