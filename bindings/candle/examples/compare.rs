//! Compares every function, and its gradients, with unfused attention in candle on the first GPU.
//!
//! It prints JSON, and exits with 1 if a result misses FlashCore's accuracy bound or a bad call is
//! not refused.

use std::process::ExitCode;

use candle_core::{D, DType, Device, Result, Tensor, Var};
use flashcore_candle as ours;
use serde_json::{Value, json};

const BATCH: usize = 2;
const SEQ_Q: usize = 150;
const SEQ_K: usize = 224;
const HEADS: usize = 4;
const KV_HEADS: usize = 2;
const DIM: usize = 64;
const PAGE: usize = 32;
const SCALE: f32 = 0.15;
const SLOPES: [f32; HEADS] = [0.25, 0.06, 0.01, 0.0];

type Attend<'a> = &'a dyn Fn(&Tensor, &Tensor, &Tensor) -> Result<Tensor>;

/// What a call is expected to compute.
#[derive(Clone, Copy, Default)]
struct Options {
    left: Option<usize>,
    right: Option<usize>,
    alibi: bool,
    softcap: Option<f64>,
}

impl Options {
    /// ALiBi and the window, as what they add to each score.
    fn bias(&self, device: &Device) -> Result<Tensor> {
        let mut bias = Vec::new();
        for slope in SLOPES.map(|slope| if self.alibi { slope } else { 0.0 }) {
            for position in SEQ_K - SEQ_Q..SEQ_K {
                let first = self.left.map_or(0, |left| position.saturating_sub(left));
                let seen = first..=self.right.map_or(SEQ_K, |right| position + right);
                bias.extend((0..SEQ_K).map(|key| match seen.contains(&key) {
                    true => -slope * position.abs_diff(key) as f32,
                    false => f32::NEG_INFINITY,
                }));
            }
        }
        Tensor::from_vec(bias, (HEADS, SEQ_Q, SEQ_K), device)
    }

    /// Attention in the tensors' own type, with the softmax in `f32`.
    fn unfused(&self, q: &Tensor, k: &Tensor, v: &Tensor) -> Result<Tensor> {
        let for_each_head = |cache: &Tensor| {
            let shape = (BATCH, KV_HEADS, HEADS / KV_HEADS, SEQ_K, DIM);
            cache
                .transpose(1, 2)?
                .unsqueeze(2)?
                .broadcast_as(shape)?
                .reshape((BATCH, HEADS, SEQ_K, DIM))
        };
        let products = q.transpose(1, 2)?.contiguous()?.matmul(&for_each_head(k)?.t()?)?;
        let mut scores = (products * f64::from(SCALE))?;
        if let Some(softcap) = self.softcap {
            scores = ((scores / softcap)?.tanh()? * softcap)?;
        }
        let scores = scores.to_dtype(DType::F32)?.broadcast_add(&self.bias(q.device())?)?;
        let powers = scores.broadcast_sub(&scores.detach().max_keepdim(D::Minus1)?)?.exp()?;
        let weights = powers.broadcast_div(&powers.sum_keepdim(D::Minus1)?)?.to_dtype(q.dtype())?;
        weights.matmul(&for_each_head(v)?)?.transpose(1, 2)
    }
}

/// Q, K, V and the gradient of the output.
struct Inputs([Tensor; 4]);

impl Inputs {
    fn new(dtype: DType, device: &Device) -> Result<Self> {
        let normal = |seq, heads| {
            Tensor::randn(0f32, 1.0, (BATCH, seq, heads, DIM), device)?.to_dtype(dtype)
        };
        let (queries, keys) = (|| normal(SEQ_Q, HEADS), || normal(SEQ_K, KV_HEADS));
        Ok(Self([queries()?, keys()?, keys()?, queries()?]))
    }

    /// The output and, if `backward`, the gradients of Q, K and V; computed in `dtype`.
    fn results(&self, attend: Attend, dtype: DType, backward: bool) -> Result<Vec<Vec<f32>>> {
        let variable = |index: usize| Var::from_tensor(&self.0[index].to_dtype(dtype)?);
        let (q, k, v, dout) =
            (variable(0)?, variable(1)?, variable(2)?, self.0[3].to_dtype(dtype)?);
        let mut results = vec![attend(&q, &k, &v)?.reshape(dout.shape())?];
        if backward {
            let gradients = (&results[0] * dout)?.sum_all()?.backward()?;
            results.extend(
                [q, k, v].iter().map(|input| gradients.get(input).expect("it is used").clone()),
            );
        }
        results.iter().map(|result| result.to_dtype(DType::F32)?.flatten_all()?.to_vec1()).collect()
    }

    fn compare(&self, name: &str, options: Options, attend: Attend) -> Result<Value> {
        let (dtype, backward) = (self.0[0].dtype(), !name.contains("paged"));
        let unfused: Attend = &|q, k, v| options.unfused(q, k, v);
        let exact = self.results(unfused, DType::F32, backward)?;
        let (rounded, fused) =
            (self.results(unfused, dtype, backward)?, self.results(attend, dtype, backward)?);

        let epsilon = if dtype == DType::F16 { 2f32.powi(-10) } else { 2f32.powi(-7) };
        let mut record = json!({ "call": name, "dtype": dtype.as_str(), "passed": true });
        for (i, result) in ["out", "dq", "dk", "dv"].into_iter().enumerate().take(exact.len()) {
            let (times, floor) = if i == 0 { (2.0, 1e-5) } else { (3.0, 2e-4) };
            let step = epsilon * largest(exact[i].iter().copied()).log2().floor().exp2();
            let error_of =
                |values: &[f32]| largest(values.iter().zip(&exact[i]).map(|(a, b)| a - b));
            let (error, bound) =
                (error_of(&fused[i]), times * error_of(&rounded[i]) + step + floor);
            record[result] = json!({ "error": error, "bound": bound });
            if error > bound || !bound.is_finite() {
                record["passed"] = false.into();
            }
        }
        Ok(record)
    }
}

/// The largest magnitude; infinite if there is a NaN.
fn largest(values: impl Iterator<Item = f32>) -> f32 {
    values.map(|x| if x.is_nan() { f32::INFINITY } else { x.abs() }).fold(0.0, f32::max)
}

#[rustfmt::skip]
fn compare_all(dtype: DType, device: &Device) -> Result<Vec<Value>> {
    let inputs = Inputs::new(dtype, device)?;
    let slopes = &Tensor::new(&SLOPES, device)?;
    let starts = |seq: usize| Tensor::from_iter((0..=BATCH).map(|i| (i * seq) as u32), device);
    let (sq, sk) = (&starts(SEQ_Q)?, &starts(SEQ_K)?);
    let packed = |tensor: &Tensor| tensor.flatten_to(1);
    // The pages are in reverse order.
    let pages = BATCH * SEQ_K / PAGE;
    let reversed = Tensor::from_iter((0..pages as u32).rev(), device)?;
    let table = &reversed.reshape((BATCH, ()))?;
    let paged = |cache: &Tensor| cache.reshape((pages, PAGE, KV_HEADS, DIM))?.index_select(&reversed, 0);
    let heads_first = |tensor: &Tensor| tensor.transpose(1, 2)?.contiguous()?.transpose(1, 2);
    let misaligned = |tensor: &Tensor| tensor.pad_with_zeros(3, 1, 0)?.narrow(3, 1, DIM);

    let (left, right) = (Some(40), Some(7));
    let (full, causal) = (Options::default(), Options { right: Some(0), ..Options::default() });
    let (window, alibi) = (Options { left, right, ..full }, Options { alibi: true, ..causal });
    let both = Options { alibi: true, ..window };
    let all = Options { softcap: Some(2.0), ..both };
    let calls: [(&str, Options, Attend); 12] = [
        ("flash_attn", causal, &|q, k, v| ours::flash_attn(q, k, v, SCALE, true)),
        ("flash_attn on views", full, &|q, k, v| ours::flash_attn(&heads_first(q)?, &heads_first(k)?, &misaligned(v)?, SCALE, false)),
        ("flash_attn_windowed", window, &|q, k, v| ours::flash_attn_windowed(q, k, v, SCALE, left, right)),
        ("flash_attn_alibi", alibi, &|q, k, v| ours::flash_attn_alibi(q, k, v, slopes, SCALE, true)),
        ("flash_attn_alibi_windowed", both, &|q, k, v| ours::flash_attn_alibi_windowed(q, k, v, slopes, SCALE, left, right)),
        ("flash_attn_alibi_windowed_softcap", all, &|q, k, v| ours::flash_attn_alibi_windowed_softcap(q, k, v, Some(slopes), SCALE, left, right, 2.0)),
        ("flash_attn_varlen", causal, &|q, k, v| ours::flash_attn_varlen(&packed(q)?, &packed(k)?, &packed(v)?, sq, sk, SEQ_Q, SEQ_K, SCALE, true)),
        ("flash_attn_varlen_windowed", window, &|q, k, v| ours::flash_attn_varlen_windowed(&packed(q)?, &packed(k)?, &packed(v)?, sq, sk, SEQ_Q, SEQ_K, SCALE, left, right)),
        ("flash_attn_varlen_alibi", alibi, &|q, k, v| ours::flash_attn_varlen_alibi(&packed(q)?, &packed(k)?, &packed(v)?, slopes, sq, sk, SEQ_Q, SEQ_K, SCALE, true)),
        ("flash_attn_varlen_alibi_windowed", both, &|q, k, v| ours::flash_attn_varlen_alibi_windowed(&packed(q)?, &packed(k)?, &packed(v)?, slopes, sq, sk, SEQ_Q, SEQ_K, SCALE, left, right)),
        ("flash_attn_varlen_alibi_windowed_softcap", all, &|q, k, v| ours::flash_attn_varlen_alibi_windowed_softcap(&packed(q)?, &packed(k)?, &packed(v)?, Some(slopes), sq, sk, SEQ_Q, SEQ_K, SCALE, left, right, 2.0)),
        ("flash_attn_varlen_paged_windowed", window, &|q, k, v| ours::flash_attn_varlen_paged_windowed(&packed(q)?, &paged(k)?, &paged(v)?, sq, sk, table, None, SEQ_Q, SEQ_K, SCALE, left, right, PAGE, None)),
    ];
    let refusals: [(&str, Attend); 4] = [
        ("f32", &|q, _, _| q.to_dtype(DType::F32).and_then(|q| ours::flash_attn(&q, &q, &q, SCALE, false))),
        ("1024", &|q, _, _| q.repeat((1, 1, 1, 16)).and_then(|q| ours::flash_attn(&q, &q, &q, SCALE, false))),
        ("NVIDIA GPUs", &|q, _, _| q.to_device(&Device::Cpu).and_then(|q| ours::flash_attn(&q, &q, &q, SCALE, false))),
        ("mm_prefix_ranges", &|q, k, v| ours::flash_attn_varlen_paged_windowed(q, k, v, sq, sk, table, Some(table), SEQ_Q, SEQ_K, SCALE, left, right, PAGE, None)),
    ];

    let compared = calls.map(|(name, options, attend)| {
        inputs.compare(name, options, attend).unwrap_or_else(|error| json!({ "call": name, "passed": false, "error": error.to_string() }))
    });
    let refused = refusals.map(|(cause, attend)| {
        let message = inputs.results(attend, dtype, false).err();
        // A backtrace may follow the first line.
        let message = message.map(|error| error.to_string().lines().take(1).collect::<String>());
        json!({ "refused": message, "passed": message.as_ref().is_some_and(|message| message.contains(cause)) })
    });
    Ok(compared.into_iter().chain(refused).collect())
}

fn main() -> Result<ExitCode> {
    let (device, own_stream) = (Device::new_cuda(0)?, Device::new_cuda_with_stream(0)?);
    let results =
        [compare_all(DType::F16, &device)?, compare_all(DType::BF16, &own_stream)?].concat();
    let passed = results.iter().all(|result| result["passed"] == true);
    let gpu = flashcore::Device::gpu(0).map_err(candle_core::Error::wrap)?;
    let report = json!({ "format": "flashcore-candle", "version": 1, "device": gpu.name(), "passed": passed, "results": results });
    println!("{report:#}");
    Ok(if passed { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
