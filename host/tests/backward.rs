//! What the backward pass does with lengths that the host cannot check.

use flashcore::{Arch, Attention, Device, Tensor, f16, unstable};

/// The simulator reports any access out of bounds, and any wait for a turn that never comes.
#[test]
fn starts_that_go_backwards_neither_fault_nor_hang() {
    const ROWS: usize = 400;
    // With many SMs, blocks of keys are cut into shares.
    for (arch, sms, dim) in [
        (Arch::Sm90a, 2, 8),
        (Arch::Sm90a, 132, 128),
        (Arch::Sm90a, 132, 192),
        (Arch::Sm86, 2, 8),
        (Arch::Sm86, 72, 64),
    ] {
        let device = unstable::with_sm_count(&Device::simulator(arch), sms);
        let of_heads = |heads| {
            let values = vec![f16::from_f32(0.25); ROWS * heads * dim];
            Tensor::from_slice(&device, &values, &[ROWS, heads, dim]).unwrap()
        };
        let (q, k) = (of_heads(4), of_heads(1));
        for starts in [[0, 390, 10, 400], [300, 0, 400, 5], [-7, 900, 130, i32::MAX]] {
            let starts = Tensor::from_slice(&device, &starts, &[4]).unwrap();
            let call = Attention::new(&q, &k, &k).cu_seqlens_q(&starts).cu_seqlens_k(&starts);
            let call = call.causal(true).deterministic(true);
            let output = call.forward().unwrap();
            let gradients = call.backward(&output.out, &output.lse, &q).unwrap();
            assert_eq!(gradients.dq.shape(), q.shape());
            if dim == 8 && arch == Arch::Sm86 {
                let bias = Tensor::zeros(&device, q.dtype(), &[1, 70]).unwrap();
                let call = call.bias(&bias).bias_gradient(true);
                let dbias = call.backward(&output.out, &output.lse, &q).unwrap().dbias;
                assert_eq!(dbias.unwrap().shape(), bias.shape());
            }
        }
    }
}
