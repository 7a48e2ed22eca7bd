//! Flags that `run` and `bench` share.

use clap::ValueEnum;

/// What decides the scores, which keys a query sees, and how much of the GPU a call takes.
#[derive(clap::Args)]
#[command(next_help_heading = "Attention")]
pub struct ScoreOptions {
    /// Hide the keys after each query's position
    #[arg(long)]
    pub causal: bool,
    /// The corner of the score matrix that the diagonal runs through
    #[arg(long, default_value = "bottom-right")]
    pub align: Align,
    /// What each product of a query and a key is multiplied by [default: dim^-0.5]
    #[arg(long, value_name = "X", allow_hyphen_values = true)]
    pub scale: Option<f32>,
    /// See at most this many keys before each query's position
    #[arg(long, value_name = "N", allow_negative_numbers = true, value_parser = reach)]
    pub window_left: Option<usize>,
    /// See at most this many keys after each query's position
    #[arg(long, value_name = "N", allow_negative_numbers = true, value_parser = reach)]
    pub window_right: Option<usize>,
    /// Cut the positions into chunks of N, and see only the keys in each query's own
    #[arg(long, value_name = "N")]
    pub chunk: Option<usize>,
    /// Leave N SMs free (Hopper only)
    #[arg(long, value_name = "N")]
    pub sm_margin: Option<usize>,
    /// Bound each score to X * tanh(score / X)
    #[arg(long, value_name = "X", allow_hyphen_values = true)]
    pub softcap: Option<f32>,
    /// Drop each softmax weight with this probability, and scale the others up
    #[arg(long, value_name = "P", allow_hyphen_values = true)]
    pub dropout: Option<f32>,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Align {
    /// The last query lines up with the last key
    BottomRight,
    /// The first query lines up with the first key, as in PyTorch
    TopLeft,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum AxisOrder {
    /// batch, seq, heads, dim
    Bshd,
    /// batch, heads, seq, dim, as in PyTorch
    Bhsd,
}

fn reach(text: &str) -> Result<usize, &'static str> {
    let reach = text.parse::<u32>().map(|reach| reach as usize);
    reach.map_err(|_| "expected a whole number below 2^32; leave the flag out for no limit")
}

/// A 16-bit type.
#[derive(Clone, Copy, ValueEnum)]
pub enum Dtype {
    F16,
    Bf16,
}
