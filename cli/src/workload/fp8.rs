//! Workloads with e4m3 tensors.

use flashcore_reference::{Fp8, Problem, Tensor};

use super::{Inputs, Latent, Workload};

/// How a workload uses FP8.
#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Fp8Use {
    /// K and V are e4m3.
    Cache,
    /// Q, K, V and any new keys and values are e4m3.
    All,
    /// The call itself quantises Q, K and V.
    Quantize,
}

impl Workload {
    pub fn fp8(self, usage: Fp8Use) -> Self {
        Self { fp8: Some(usage), ..self }
    }

    /// Whether the input of this name is e4m3.
    pub fn is_e4m3(&self, name: &str) -> bool {
        match name {
            "k" | "v" | "kv" => matches!(self.fp8, Some(Fp8Use::Cache | Fp8Use::All)),
            "q" | "k_new" | "v_new" | "k_written" | "v_written" => self.fp8 == Some(Fp8Use::All),
            _ => false,
        }
    }

    /// Whether its weights may be rounded to e4m3, and so the FP8 bound applies.
    pub fn multiplies_in_fp8(&self) -> bool {
        matches!(self.fp8, Some(Fp8Use::All | Fp8Use::Quantize))
    }

    /// Scales from 0.8 to 1.25, so that the values keep about their distribution. A write to slots
    /// knows no sequences, so they then share their scales.
    pub(super) fn descales(&self, mut normal: impl FnMut([usize; 4]) -> Tensor) -> Option<Fp8> {
        let shape = [1, 1, if self.written.is_some() { 1 } else { self.batch }, self.kv_heads];
        let mut descale =
            |name| self.is_e4m3(name).then(|| normal(shape).map(|x| 1.25f32.powf(x.tanh())));
        let mut fp8 = Fp8::default();
        (fp8.q_descale, fp8.k_descale, fp8.v_descale) = (descale("q"), descale("k"), descale("v"));
        if self.latent == Some(Latent::Qv) {
            fp8.v_descale = fp8.k_descale.clone();
        }
        fp8.new_rows_are_stored = self.is_e4m3("k_new");
        self.is_e4m3("k").then_some(fp8)
    }

    /// Rounds each input that is e4m3.
    pub fn round_to_e4m3(&self, Inputs { problem, append, write, .. }: &mut Inputs) {
        let mut all = vec![("q", &mut problem.q), ("k", &mut problem.k), ("v", &mut problem.v)];
        all.extend(
            append.iter_mut().flat_map(|new| [("k_new", &mut new.k), ("v_new", &mut new.v)]),
        );
        all.extend(write.iter_mut().flat_map(|new| [("k_new", &mut new.k), ("v_new", &mut new.v)]));
        for (_, tensor) in all.into_iter().filter(|(name, _)| self.is_e4m3(name)) {
            *tensor = tensor.map(Fp8::round);
        }
    }
}

/// The problem that is left once a call has quantised it.
pub(super) fn quantized(problem: Problem) -> Problem {
    let [q, k, v] = [&problem.q, &problem.k, &problem.v].map(|x| x.map(Fp8::round_unbounded));
    Problem { q, k, v, ..problem }
}

/// Tokens for numbered slots, as the cache stores them.
pub(super) fn stored(fp8: Option<&Fp8>, mut k: Tensor, mut v: Tensor) -> [Tensor; 2] {
    if let Some(fp8) = fp8 {
        for index @ [.., kv_head] in k.row_indices() {
            fp8.store(0, kv_head, k.row_mut(index), v.row_mut(index));
        }
    }
    [k, v]
}
