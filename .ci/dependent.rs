//! A program of someone who depends on `flashcore`; `.ci/installs` builds it outside the checkout.

use flashcore::{Arch, Attention, Device, Tensor, f16};

fn main() -> flashcore::Result<()> {
    // This links the driver's functions in, and must not stop the program where there is no driver.
    let device = Device::gpu(0).unwrap_or_else(|_| Device::simulator(Arch::Sm90a));
    let two_rows = |values: [f32; 2]| {
        let rows = values.map(|value| [f16::from_f32(value); 8]);
        Tensor::from_slice(&device, rows.as_flattened(), &[1, 2, 1, 8])
    };
    let (zeros, v) = (two_rows([0.0, 0.0])?, two_rows([1.0, 3.0])?);
    let out = Attention::new(&zeros, &zeros, &v).causal(true).forward()?.out;
    assert_eq!(out.to_vec::<f16>()?, two_rows([1.0, 2.0])?.to_vec::<f16>()?);
    println!("attention is right on {}", device.name());
    Ok(())
}
