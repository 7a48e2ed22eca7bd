//! Tensors and their views.

use flashcore::{Arch, DType, Device, Error, Tensor};

fn counting(shape: &[usize]) -> Tensor {
    let values: Vec<_> = (0..shape.iter().product::<usize>() as i32).collect();
    Tensor::from_slice(&Device::simulator(Arch::Sm90a), &values, shape).unwrap()
}

fn values(view: flashcore::Result<Tensor>) -> Vec<i32> {
    view.unwrap().to_vec().unwrap()
}

#[test]
fn views_download_in_their_own_order() {
    let x = counting(&[2, 3]);
    assert_eq!(values(x.transpose(0, 1)), [0, 3, 1, 4, 2, 5]);
    assert_eq!(values(x.narrow(1, 1, 2)), [1, 2, 4, 5]);
    assert_eq!(values(x.narrow(1, 2, 1).unwrap().broadcast_to(&[1, 2, 2])), [2, 2, 5, 5]);
    assert_eq!(values(x.as_strided(4, &[], &[])), [4]);
    assert_eq!(values(x.narrow(0, 2, 0)), [0; 0]);
    assert_eq!(values(counting(&[2, 1000]).narrow(1, 7, 2)), [7, 8, 1007, 1008]);
}

#[test]
fn a_write_through_a_view_reaches_only_its_elements() {
    let x = counting(&[2, 3]);
    x.narrow(1, 1, 2).unwrap().transpose(0, 1).unwrap().write(&[-1, -2, -3, -4]).unwrap();
    assert_eq!(x.to_vec::<i32>().unwrap(), [0, -1, -3, 3, -2, -4]);
}

#[test]
fn any_nonzero_byte_is_true() {
    let device = Device::simulator(Arch::Sm90a);
    let mask = Tensor::from_bytes(&device, DType::Bool, &[0, 1, 255], &[3]).unwrap();
    assert_eq!(mask.to_vec::<bool>().unwrap(), [false, true, true]);
}

#[test]
fn no_view_leaves_its_allocation() {
    let x = counting(&[2, 3]);
    assert!(x.as_strided(1, &[6], &[1]).is_err());
    assert!(x.as_strided(usize::MAX, &[1], &[1]).is_err());
    assert!(x.as_strided(0, &[3], &[usize::MAX / 2 + 1]).is_err());
    assert!(x.narrow(1, 2, usize::MAX).is_err());
    assert!(x.narrow(2, 0, 1).is_err());
    assert!(x.transpose(0, 2).is_err());
    assert!(x.broadcast_to(&[4, 3]).is_err());
}

#[test]
fn wrong_types_and_sizes_are_errors() {
    let x = counting(&[2, 3]);
    assert!(x.to_vec::<f32>().is_err());
    assert!(x.write(&[1, 2, 3]).is_err());
    assert!(Tensor::from_slice(x.device(), &[1.0f32], &[2]).is_err());
    assert!(Tensor::zeros(x.device(), DType::F16, &[1; 5]).is_err());
    let too_large = Tensor::zeros(x.device(), DType::F16, &[1 << 50]);
    assert!(matches!(too_large, Err(Error::OutOfMemory { bytes, .. }) if bytes == 1 << 51));
    let too_large = x.broadcast_to(&[1 << 60, 2, 3]).unwrap().to_bytes();
    assert!(matches!(too_large, Err(Error::OutOfMemory { .. })));
}
