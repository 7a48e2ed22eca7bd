//! What the backward pass does with lengths that the host cannot check.

use flashcore::{Arch, Attention, Device, Tensor, f16, unstable};

/// The simulator reports any access out of bounds, and any wait for a turn that never comes.
#[test]
fn starts_that_go_backwards_neither_fault_nor_hang() {
    const ROWS: usize = 400;
    for arch in [Arch::Sm90a, Arch::Sm86] {
        let device = unstable::with_sm_count(&Device::simulator(arch), 2);
        let x = Tensor::from_slice(&device, &[f16::from_f32(0.25); ROWS * 8], &[ROWS, 1, 8]);
        let x = x.unwrap();
        for starts in [[0, 390, 10, 400], [300, 0, 400, 5], [-7, 900, 130, i32::MAX]] {
            let starts = Tensor::from_slice(&device, &starts, &[4]).unwrap();
            let call = Attention::new(&x, &x, &x).cu_seqlens_q(&starts).cu_seqlens_k(&starts);
            let call = call.causal(true).deterministic(true);
            let output = call.forward().unwrap();
            let gradients = call.backward(&output.out, &output.lse, &x).unwrap();
            assert_eq!(gradients.dq.shape(), x.shape());
        }
    }
}
