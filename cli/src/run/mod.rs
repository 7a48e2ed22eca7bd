//! `flashcore run`: attention from one safetensors file to another.

mod file;
mod lengths;
mod tensors;

use std::path::PathBuf;

use anyhow::{Result, bail};
use flashcore::{Alignment, Attention, Error, Output};
use safetensors::tensor::TensorView;

use self::tensors::{Tensors, file_dtype};
use crate::options::{Align, AxisOrder, ScoreOptions};
use crate::{device, progress};

#[derive(clap::Args)]
#[command(after_help = "\
Reads q, k and v (f16 or bf16), and writes out and lse. Optional inputs: cu_seqlens_q, \
cu_seqlens_k, seqused_k, block_table (i32); alibi_slopes, sinks (f32); mask (bool); bias.")]
pub struct Args {
    /// The safetensors file to read
    input: PathBuf,
    /// The safetensors file to write
    #[arg(long, short)]
    output: PathBuf,
    /// The order of the axes of q, k, v and out
    #[arg(long, default_value = "bshd")]
    layout: AxisOrder,
    /// Run this kernel, not the one that dispatch picks
    #[arg(long, value_name = "VARIANT")]
    kernel: Option<String>,
    #[command(flatten)]
    scores: ScoreOptions,
}

pub fn run(args: &Args, options: &device::Options) -> Result<()> {
    let bytes = file::read(&args.input)?;
    let contents = file::parse(&bytes, &args.input)?;
    let destination = file::Destination::new(&args.output, &args.input)?;
    let device = options.open()?;
    let tensors = Tensors::upload(&device, &contents, args.layout)?;

    let attention = describe(&tensors, args);
    attention.plan(&device).or_else(|error| explain(error, &tensors, args.layout))?;
    let [longest_q, longest_k] = tensors.check_lengths()?;
    let attention = attention.max_seqlen_q(longest_q).max_seqlen_k(longest_k);
    attention.plan(&device)?;

    options.announce(&device);
    let ignored = tensors::ignored(&contents);
    if !ignored.is_empty() {
        eprintln!("note: attention has no use for these tensors: {ignored}");
    }
    let output = progress::while_simulating(&device, || attention.forward())?;
    destination.write(&serialize(&output, args.layout)?)
}

fn describe<'a>(tensors: &'a Tensors, args: &'a Args) -> Attention<'a> {
    let scores = &args.scores;
    Attention::new(&tensors.q, &tensors.k, &tensors.v)
        .kernel(args.kernel.as_deref())
        .causal(scores.causal)
        .alignment(match scores.align {
            Align::BottomRight => Alignment::BottomRight,
            Align::TopLeft => Alignment::TopLeft,
        })
        .window(scores.window_left, scores.window_right)
        .scale(scores.scale)
        .softcap(scores.softcap)
        .cu_seqlens_q(tensors.optional("cu_seqlens_q"))
        .cu_seqlens_k(tensors.optional("cu_seqlens_k"))
        .seqused_k(tensors.optional("seqused_k"))
        .block_table(tensors.optional("block_table"))
        .alibi_slopes(tensors.optional("alibi_slopes"))
        .sinks(tensors.optional("sinks"))
        .mask(tensors.optional("mask"))
        .bias(tensors.optional("bias"))
}

/// Adds to a complaint about K or V how their axes were read, since that is the usual mistake.
fn explain<T>(error: Error, tensors: &Tensors, layout: AxisOrder) -> Result<T> {
    let Error::InvalidArgument { argument: "k" | "v", .. } = error else { bail!(error) };
    let [q, k] = [&tensors.q, &tensors.k].map(flashcore::Tensor::shape);
    let (given, other) =
        if layout == AxisOrder::Bshd { ("bshd", "bhsd") } else { ("bhsd", "bshd") };
    bail!(
        "{error} (with --layout {given}, [batch, seq, heads, dim] is {q:?} for `q` and {k:?} for \
         `k`; the other layout is {other})"
    )
}

fn serialize(output: &Output, layout: AxisOrder) -> Result<Vec<u8>> {
    let out = tensors::reorder(output.out.clone(), layout)?;
    let (out_bytes, lse_bytes) = (out.to_bytes()?, output.lse.to_bytes()?);
    let view = |tensor: &flashcore::Tensor, bytes| {
        TensorView::new(file_dtype(tensor.dtype()), tensor.shape().to_vec(), bytes)
    };
    let views = [("out", view(&out, &out_bytes)?), ("lse", view(&output.lse, &lse_bytes)?)];
    Ok(safetensors::serialize(views, None)?)
}
