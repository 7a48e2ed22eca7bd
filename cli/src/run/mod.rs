//! `flashcore run`: attention from one safetensors file to another.

mod block_mask;
mod file;
mod lengths;
mod tensors;

use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use flashcore::{
    Alignment, Attention, CacheWrite, DType, Error, Gradients, Output, RotaryLayout, Tensor,
    unstable,
};
use itertools::Itertools;
use safetensors::tensor::TensorView;

use self::tensors::{Tensors, file_dtype};
use crate::options::{Align, AxisOrder, Dtype, ScoreOptions};
use crate::{device, progress};

#[derive(clap::Args)]
#[command(after_help = "\
Reads q, k and v (f16, bf16 or e4m3), and writes out and lse. Optional inputs: q_descale, \
k_descale, v_descale (f32); cu_seqlens_q, \
cu_seqlens_k, seqused_q, seqused_k, block_table, key_indices (i32); qv; alibi_slopes, sinks (f32); mask, tree_mask \
(bool); block_mask (bool), or tiles (i32) with partial_tiles; bias; kv, in place of k and v; k_new and v_new, which add the cache to the output, with \
slots or with cu_seqlens_k_new, rotary_cos, rotary_sin and rotary_seqlens; \
dout, which adds dq, dk, dv and, with sinks, dsinks to the output; dlse (f32), with dout.")]
pub struct Args {
    /// The safetensors file to read
    input: PathBuf,
    /// The safetensors file to write
    #[arg(long, short)]
    output: PathBuf,
    /// The order of the axes of q, k, v, out and their gradients
    #[arg(long, default_value = "bshd")]
    layout: AxisOrder,
    /// Run this kernel, of either pass, not the one that dispatch picks
    #[arg(long, value_name = "VARIANT")]
    kernel: Option<String>,
    /// Add up dQ in a fixed order, so that it has the same bits on every run
    #[arg(long)]
    deterministic: bool,
    /// Add dbias, the gradient of bias, to the output
    #[arg(long)]
    bias_gradient: bool,
    /// Decides which weights --dropout drops
    #[arg(long, default_value = "0", requires = "dropout")]
    seed: u64,
    /// Split each query's keys into this many parts, so that its bits do not depend on the batch
    #[arg(long, value_name = "N")]
    splits: Option<usize>,
    /// Rotate neighbouring columns together, as GPT-J does, not the two halves
    #[arg(long)]
    rotary_interleaved: bool,
    /// The type of the output, if q is e4m3 [default: bf16]
    #[arg(long, value_name = "TYPE")]
    out_dtype: Option<Dtype>,
    /// Round q, k and v to e4m3, and multiply them on the FP8 tensor cores
    #[arg(long)]
    quantize: bool,
    #[command(flatten)]
    scores: ScoreOptions,
}

pub fn run(args: &Args, options: &device::Options) -> Result<()> {
    let bytes = file::read(&args.input)?;
    let contents = file::parse(&bytes, &args.input)?;
    let destination = file::destination(&args.output, &args.input)?;
    let device = options.open()?;
    let tensors = Tensors::upload(&device, &contents, args.layout)?;

    ensure!(
        tensors.dout.is_some() || tensors.optional("dlse").is_none(),
        "there is a `dlse`, but no `dout`; give zeros if only the LSE has a gradient"
    );
    ensure!(tensors.dout.is_some() || !args.bias_gradient, "--bias-gradient needs a `dout`");

    let block_mask = block_mask::build(&tensors)?;
    let kernel = args.kernel.as_deref();
    let attention = if device.backward_kernel_names().any(|name| Some(name) == kernel) {
        ensure!(tensors.dout.is_some(), "--kernel names a backward kernel, but there is no `dout`");
        describe(&tensors, args)?.backward_kernel(kernel)
    } else {
        describe(&tensors, args)?.kernel(kernel)
    };
    attention.plan(&device).or_else(|error| explain(error, &tensors, args.layout))?;
    let [longest_q, longest_k] = lengths::check(&tensors)?;
    let attention =
        attention.max_seqlen_q(longest_q).max_seqlen_k(longest_k).block_mask(&block_mask);
    attention.plan(&device)?;
    if let Some(dout) = &tensors.dout {
        check_backward(&attention, &tensors.q, dout)?;
    }
    write_to_slots(&tensors)?;

    options.announce(&device);
    let ignored = tensors::ignored(&contents);
    if !ignored.is_empty() {
        eprintln!("note: attention has no use for these tensors: {ignored}");
    }
    let compute = || compute(&attention, tensors.dout.as_ref(), args.layout);
    let mut results = progress::while_simulating(&device, compute)?;
    if tensors.optional("k_new").is_some() {
        results.extend(tensors.cache(args.layout)?);
    }
    destination.write(&serialize(&results)?)
}

fn describe<'a>(tensors: &'a Tensors, args: &'a Args) -> Result<Attention<'a>> {
    let scores = &args.scores;
    let mut attention = Attention::new(&tensors.q, &tensors.k, &tensors.v)
        .deterministic(args.deterministic)
        .out_dtype(args.out_dtype.map(|dtype| match dtype {
            Dtype::F16 => DType::F16,
            Dtype::Bf16 => DType::Bf16,
        }))
        .quantize(args.quantize)
        .qv(tensors.optional("qv"))
        .key_indices(tensors.optional("key_indices"))
        .q_descale(tensors.optional("q_descale"))
        .k_descale(tensors.optional("k_descale"))
        .v_descale(tensors.optional("v_descale"))
        .bias_gradient(args.bias_gradient)
        .dropout(scores.dropout.unwrap_or(0.0), args.seed, 0)
        .causal(scores.causal)
        .alignment(match scores.align {
            Align::BottomRight => Alignment::BottomRight,
            Align::TopLeft => Alignment::TopLeft,
        })
        .window(scores.window_left, scores.window_right)
        .attention_chunk(scores.chunk)
        .sm_margin(scores.sm_margin)
        .splits(args.splits)
        .scale(scores.scale)
        .softcap(scores.softcap)
        .cu_seqlens_q(tensors.optional("cu_seqlens_q"))
        .cu_seqlens_k(tensors.optional("cu_seqlens_k"))
        .cu_seqlens_k_new(tensors.optional("cu_seqlens_k_new"))
        .rotary_seqlens(tensors.optional("rotary_seqlens"))
        .seqused_q(tensors.optional("seqused_q"))
        .seqused_k(tensors.optional("seqused_k"))
        .block_table(tensors.optional("block_table"))
        .alibi_slopes(tensors.optional("alibi_slopes"))
        .sinks(tensors.optional("sinks"))
        .dlse(tensors.optional("dlse"))
        .mask(tensors.optional("mask"))
        .tree_mask(tensors.optional("tree_mask"))
        .bias(tensors.optional("bias"));
    if let (Some((k_new, v_new)), None) =
        (tensors.pair("k_new", "v_new")?, tensors.optional("slots"))
    {
        attention = attention.append(k_new, v_new);
    }
    Ok(match (tensors.pair("rotary_cos", "rotary_sin")?, args.rotary_interleaved) {
        (Some((cos, sin)), true) => attention.rotary(cos, sin, RotaryLayout::Interleaved),
        (Some((cos, sin)), false) => attention.rotary(cos, sin, RotaryLayout::Halves),
        (None, true) => bail!("--rotary-interleaved needs `rotary_cos` and `rotary_sin`"),
        (None, false) => attention,
    })
}

fn write_to_slots(tensors: &Tensors) -> Result<()> {
    let Some(slots) = tensors.optional("slots") else { return Ok(()) };
    let (k_new, v_new) =
        tensors.pair("k_new", "v_new")?.context("`slots` needs `k_new` and `v_new`")?;
    let descale = |name| tensors.optional(name).filter(|_| k_new.dtype() != DType::E4m3);
    let write = CacheWrite::new(k_new, v_new, &tensors.k, &tensors.v, slots)
        .descales(descale("k_descale"), descale("v_descale"));
    write.run().context("cannot write `k_new` and `v_new` to the cache")
}

/// Adds to a complaint about K or V how their axes were read, since that is the usual mistake.
fn explain<T>(error: Error, tensors: &Tensors, layout: AxisOrder) -> Result<T> {
    let Error::InvalidArgument { argument: "k" | "v", .. } = error else { bail!(error) };
    let [q, k] = [&tensors.q, &tensors.k].map(Tensor::shape);
    let (given, other) =
        if layout == AxisOrder::Bshd { ("bshd", "bhsd") } else { ("bhsd", "bshd") };
    bail!(
        "{error} (with --layout {given}, [batch, seq, heads, dim] is {q:?} for `q` and {k:?} for \
         `k`; the other layout is {other})"
    )
}

/// The output, the LSE and any gradients by name, with their axes in the file's order.
fn compute(
    attention: &Attention,
    dout: Option<&Tensor>,
    layout: AxisOrder,
) -> Result<Vec<(&'static str, Tensor)>> {
    let Output { out, lse, .. } = attention.forward()?;
    let gradients = dout.map(|dout| attention.backward(&out, &lse, dout)).transpose()?;
    let mut results = vec![("out", tensors::reorder(out, layout)?), ("lse", lse)];
    if let Some(Gradients { dq, dk, dv, dsinks, dbias, .. }) = gradients {
        for (name, gradient) in [("dq", dq), ("dk", dk), ("dv", dv)] {
            results.push((name, tensors::reorder(gradient, layout)?));
        }
        results.extend(dsinks.map(|dsinks| ("dsinks", dsinks)));
        results.extend(dbias.map(|dbias| ("dbias", dbias)));
    }
    Ok(results)
}

/// Refuses a bad backward call before the forward pass has taken its time.
fn check_backward(attention: &Attention, q: &Tensor, dout: &Tensor) -> Result<()> {
    let device = q.device();
    let plan = attention.plan(device)?;
    let out = unstable::unwritten(device, q.dtype(), plan.out_shape())?;
    let lse = unstable::unwritten(device, DType::F32, plan.lse_shape())?;
    attention.plan_backward(device, &out, &lse, dout)?;
    Ok(())
}

fn serialize(results: &[(&str, Tensor)]) -> Result<Vec<u8>> {
    let bytes: Vec<_> = results.iter().map(|(_, tensor)| tensor.to_bytes()).try_collect()?;
    let mut views = Vec::new();
    for ((name, tensor), bytes) in results.iter().zip(&bytes) {
        views.push((
            name,
            TensorView::new(file_dtype(tensor.dtype()), tensor.shape().to_vec(), bytes)?,
        ));
    }
    // The file is one more copy of the results, and `serialize` aborts if there is no room for it.
    Vec::<u8>::new()
        .try_reserve_exact(bytes.iter().map(Vec::len).sum())
        .context("out of memory for the output file")?;
    Ok(safetensors::serialize(views, None)?)
}
