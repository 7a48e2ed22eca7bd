//! Values with one element for each lane of a warp, and loops over them.

pub const WARP_SIZE: usize = 32;

pub type Lanes<T = u32> = [T; WARP_SIZE];

/// A set of lanes, one bit each.
pub type Mask = u32;
pub const ALL_LANES: Mask = !0;

/// The positions of the bits that are set, lowest first.
pub fn each(mut mask: Mask) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lane = (mask != 0).then(|| first(mask));
        mask &= mask.wrapping_sub(1);
        lane
    })
}

pub fn first(mask: Mask) -> usize {
    mask.trailing_zeros() as usize % WARP_SIZE
}

pub fn contains(mask: Mask, lane: usize) -> bool {
    mask & 1 << lane != 0
}

#[inline(always)]
pub fn mask_where(holds: impl Fn(usize) -> bool) -> Mask {
    let mut mask = 0;
    for lane in 0..WARP_SIZE {
        mask |= Mask::from(holds(lane)) << lane;
    }
    mask
}

/// [`std::array::from_fn`], as a plain loop that is sure to be inlined into [`vectorized`] code.
#[inline(always)]
pub fn array_of<T: Copy + Default, const N: usize>(element: impl Fn(usize) -> T) -> [T; N] {
    let mut array = [T::default(); N];
    for (index, slot) in array.iter_mut().enumerate() {
        *slot = element(index);
    }
    array
}

/// `yes` in the lanes of `mask`, and `no` in the others.
#[inline(always)]
pub fn blend(mask: Mask, yes: &Lanes, no: &Lanes) -> Lanes {
    array_of(|lane| no[lane] ^ (no[lane] ^ yes[lane]) & (mask >> lane & 1).wrapping_neg())
}

/// Runs `work` compiled for AVX2 and FMA where the CPU has them. The result is the same either way.
///
/// Only inlined code gains, so mark the closure `#[inline(always)]`. Its loops should fill arrays of
/// its own: the compiler cannot tell that captured ones do not overlap.
#[inline(always)]
pub fn vectorized<R>(work: impl FnOnce() -> R) -> R {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") {
        #[target_feature(enable = "avx2,fma")]
        fn with_avx2<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        // SAFETY: the CPU has both features.
        return unsafe { with_avx2(work) };
    }
    work()
}
