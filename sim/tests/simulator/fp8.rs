//! Conversions of e4m3, and the precision of its products.

use crate::arithmetic::check;
use crate::harness::Test;

#[test]
fn conversions_round_and_saturate() {
    check(&[
        ("cvt.rn.satfinite.e4m3x2.f32 %h0, 1.0, -448.0", 0x38fe),
        ("cvt.rn.satfinite.e4m3x2.f32 %h0, 0f7f800000, 0f7fc00000", 0x7e7f),
        ("cvt.rn.satfinite.e4m3x2.f32 %h0, 0.001953125, 0.0009765625", 0x0100),
        ("cvt.rn.satfinite.e4m3x2.f16x2 %h0, 0x3c00fc00", 0x38fe),
        ("cvt.rn.f16x2.e4m3x2 %r0, 0x01fe", 0x1800_df00),
        ("cvt.rn.f16x2.e4m3x2 %r0, 0x7f80", 0x7fff_8000),
    ]);
}

/// `addend` plus the products of these pairs of e4m3, in every row and column.
fn dot(addend: f32, pairs: &[(u8, u8)]) -> f32 {
    let mut image = [0; 64];
    for (k, &(a, b)) in pairs.iter().enumerate() {
        (image[k], image[32 + k]) = (a, b);
    }
    let body = format!(
        "and.b32 %r0, %t, 3; mad.wide.u32 %d0, %r0, 4, %in;
        ld.global.b32 %r2, [%d0]; ld.global.b32 %r4, [%d0+16];
        bfe.u32 %r1, %t, 5, 1; mad.wide.u32 %d0, %r1, 16, %d0;
        ld.global.b32 %r5, [%d0+32];
        mad.lo.u32 %r0, %t, 4, %s; st.shared.b32 [%r0], %r5;
        fence.proxy.async; bar.sync 0;
        shr.u32 %r0, %s, 4; cvt.u64.u32 %d1, %r0; add.u64 %d1, %d1, 0x80000;
        mov.b32 %result, {:#x}; mov.b32 %r11, 0; mov.b32 %r12, 0; mov.b32 %r13, 0;
        wgmma.fence.sync.aligned;
        wgmma.mma_async.sync.aligned.m64n8k32.f32.e4m3.e4m3
            {{%result, %r11, %r12, %r13}}, {{%r2, %r2, %r4, %r4}}, %d1, 1, 1, 1;
        wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;",
        addend.to_bits()
    );
    let halves = image.chunks(2).map(|pair| u16::from_le_bytes([pair[0], pair[1]]));
    let words = Test::with_result(&body).threads(128).input(halves).words();
    assert!(words[..128].iter().all(|&word| word == words[0]));
    f32::from_bits(words[0])
}

const ONE: u8 = 0x38;
const MINUS: u8 = 0x80;

#[test]
fn a_product_has_32_terms() {
    // From 8 to 15, times 1, 2, 4 and 8.
    let pairs: Vec<_> = (0..32).map(|k| (0x50 + k % 8, ONE + k / 8 * 8)).collect();
    assert_eq!(dot(5.0, &pairs), 5.0 + 92.0 * 15.0);
}

#[test]
fn terms_are_cut_off_13_bits_below_the_largest() {
    assert_eq!(dot(8192.0, &[(ONE, ONE); 32]), 8224.0);
    assert_eq!(dot(16384.0, &[(ONE, ONE); 32]), 16384.0);
    assert_eq!(dot(16384.0, &[(ONE | MINUS, ONE); 32]), 16384.0);
    assert_eq!(dot(16385.0, &[]), 16384.0);
}

/// Each of these results from an H100 rules out a likely other way to round.
#[test]
fn sums_have_the_bits_that_a_card_gives() {
    // A product is aligned by its factors' exponents, even if its significand passes 2.
    assert_eq!(dot(0.005948711, &[(0x0e, 0xb6)]), -0.01797676);
    // A subnormal factor counts with the least normal exponent.
    assert_eq!(dot(0.0035301186, &[(0x81, 0xbf)]), 0.0071907043);
    // Terms are cut towards zero.
    assert_eq!(dot(-5.9887676, &[]), -5.9882812);
    // A sum that carries is cut again.
    assert_eq!(dot(498.18494, &[(0x35, 0x62)]), 530.625);
}
