//! Attention and its gradients in float64, and the accuracy bound that FlashCore's kernels are held to.
//!
//! This crate shares no code with the kernels. It computes one output row at a time, so a problem
//! of any size can be checked on a sample of its rows. It trusts its caller: shapes that disagree
//! are a panic.
//!
//! ```
//! use flashcore_reference::{Element, Problem, Row, Tensor};
//!
//! let zeros = Tensor::filled([1, 2, 1, 8], 0.0);
//! let v = Tensor::from_fn([1, 2, 1, 8], |[_, key, _, _]| key as f32);
//! let problem = Problem::new(Element::F16, zeros.clone(), zeros, v);
//! let expected = problem.expect(Row { sequence: 0, query: 0, head: 0 });
//! assert_eq!(expected.out, [0.5; 8]);
//! assert_eq!(expected.lse, 2f64.ln());
//! ```

mod accuracy;
mod backward;
mod bias_gradient;
mod cache;
mod dropout;
mod element;
mod forward;
mod fp8;
mod problem;
mod serving;
mod tensor;

pub use accuracy::{Accuracy, Actual, Bound, Mismatch, Place};
pub use backward::{ExpectedGradients, GradientRow};
pub use cache::{Append, Rotary, write_cache};
pub use dropout::Dropout;
pub use element::Element;
pub use forward::Expected;
pub use fp8::Fp8;
pub use problem::{Alignment, Problem, Row, Sequences};
pub use serving::Serving;
pub use tensor::Tensor;
