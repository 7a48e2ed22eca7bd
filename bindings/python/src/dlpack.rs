//! DLPack's C exchange API, by which PyTorch 2.10 and later describe a tensor in one call.

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::slice;

use flashcore::DType;
use pyo3::ffi::PyObject;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyCapsule, PyType};

use crate::view::{MAX_RANK, Place, View};

const MAJOR_VERSION: u32 = 1;

type Describe = unsafe extern "C" fn(*mut PyObject, *mut DlTensor) -> c_int;

/// The start of `DLPackExchangeAPI`.
#[repr(C)]
struct ExchangeApi {
    version: [u32; 2],
    previous_api: usize,
    owning_functions: [usize; 3],
    dltensor_from_py_object_no_sync: Option<Describe>,
}

/// `DLTensor`.
#[repr(C)]
struct DlTensor {
    data: usize,
    device_type: i32,
    device_id: i32,
    ndim: i32,
    type_code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
}

/// Describes a plain `torch.Tensor`, if this PyTorch can and the library has a use for it.
pub fn view(tensor: &Bound<PyAny>) -> Option<View> {
    static EXCHANGE: PyOnceLock<Option<(Py<PyType>, Describe)>> = PyOnceLock::new();
    let py = tensor.py();
    let (class, describe) = EXCHANGE.get_or_init(py, || look_up(py)).as_ref()?;
    if tensor.get_type_ptr().cast() != class.as_ptr() {
        return None;
    }
    let mut described = MaybeUninit::uninit();
    // SAFETY: the object has the class that gave the function, and the thread is attached.
    if unsafe { describe(tensor.as_ptr(), described.as_mut_ptr()) } != 0 {
        drop(PyErr::take(py));
        return None;
    }
    // SAFETY: the call has filled it in, and no Python code has run since.
    unsafe { described.assume_init().view() }
}

fn look_up(py: Python) -> Option<(Py<PyType>, Describe)> {
    let class = py.import("torch").ok()?.getattr("Tensor").ok()?.cast_into::<PyType>().ok()?;
    let capsule = class.getattr("__dlpack_c_exchange_api__").ok()?.cast_into::<PyCapsule>().ok()?;
    let api = capsule.pointer_checked(Some(c"dlpack_exchange_api")).ok()?.cast::<ExchangeApi>();
    // SAFETY: the table lasts as long as the process. It starts with its version, whose major
    // number fixes the rest of the layout.
    let describe = unsafe {
        if api.cast::<u32>().read() != MAJOR_VERSION {
            return None;
        }
        api.as_ref().dltensor_from_py_object_no_sync?
    };
    Some((class.unbind(), describe))
}

impl DlTensor {
    /// # Safety
    /// The tensor has not changed since it was described.
    unsafe fn view(&self) -> Option<View> {
        let rank = self.ndim as usize;
        if !(1..=MAX_RANK).contains(&rank) {
            return None;
        }
        let copy = |integers: *const i64| {
            // SAFETY: the shape and the strides have `ndim` elements each.
            let integers = unsafe { slice::from_raw_parts(integers, rank) };
            std::array::from_fn(|axis| integers.get(axis).map_or(0, |&integer| integer as usize))
        };
        Some(View {
            place: self.place()?,
            dtype: Some(self.dtype()?),
            address: self.data as u64 + self.byte_offset,
            rank,
            shape: copy(self.shape),
            strides: copy(self.strides),
        })
    }

    fn place(&self) -> Option<Place> {
        const CPU: i32 = 1;
        const CUDA: i32 = 2;
        match self.device_type {
            CPU => Some(Place::Cpu),
            CUDA => Some(Place::Gpu(self.device_id)),
            _ => None,
        }
    }

    fn dtype(&self) -> Option<DType> {
        const INT: u8 = 0;
        const FLOAT: u8 = 2;
        const BFLOAT: u8 = 4;
        const BOOL: u8 = 6;
        const FLOAT8_E4M3FN: u8 = 10;
        match (self.type_code, self.bits, self.lanes) {
            (FLOAT, 16, 1) => Some(DType::F16),
            (BFLOAT, 16, 1) => Some(DType::Bf16),
            (FLOAT, 32, 1) => Some(DType::F32),
            (INT, 32, 1) => Some(DType::I32),
            (INT, 64, 1) => Some(DType::I64),
            (FLOAT8_E4M3FN, 8, 1) => Some(DType::E4m3),
            (BOOL, 8, 1) => Some(DType::Bool),
            _ => None,
        }
    }
}
