//! A workload in a few words, for tables and failure reports.

use std::fmt;

use flashcore_reference::{Alignment, Element};

use super::{Distribution, Extent, Layout, Workload};

/// Longer lists of lengths are summed up, not spelled out.
const LONGEST_LIST: usize = 8;

impl fmt::Display for Workload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let element = match self.element {
            Element::F16 => "f16",
            Element::Bf16 => "bf16",
        };
        let heads = pair(self.heads, '/', self.kv_heads);
        let (seq, dim) = (pair(self.seq_q, 'x', self.seq_k), pair(self.dim, '/', self.dim_v));
        write!(f, "{element} B={} H={heads} S={seq} D={dim}", self.batch)?;
        self.options().into_iter().flatten().try_for_each(|option| write!(f, " {option}"))
    }
}

impl Workload {
    fn options(&self) -> Vec<Option<String>> {
        let flag = |on: bool, name: &str| on.then(|| name.to_owned());
        let value = |name: &str, value: &dyn fmt::Debug| format!("{name}={value:?}").to_lowercase();
        let extent = |name, extent: Option<Extent>| extent.map(|extent| value(name, &extent));
        let lengths = |name: &str, lengths: &Option<Vec<usize>>| {
            lengths.as_ref().map(|lengths| match lengths.len() {
                ..=LONGEST_LIST => format!("{name}={lengths:?}").replace(' ', ""),
                _ => format!("{name}={}-in-all", lengths.iter().sum::<usize>()),
            })
        };
        vec![
            self.fp8.map(|usage| value("fp8", &usage)),
            self.latent.map(|form| value("latent", &form)),
            self.chosen.map(|lists| value("chosen", &lists)),
            self.window_left.map(|reach| value("left", &reach)),
            self.window_right.map(|reach| match reach {
                0 => "causal".to_owned(),
                _ => value("right", &reach),
            }),
            flag(self.alignment == Alignment::TopLeft, "top-left"),
            lengths("packed", &self.packed_q),
            lengths("keys", &self.packed_k).filter(|_| self.packed_k != self.packed_q),
            flag(!self.length_hints && self.packed_q.is_some(), "no-hints"),
            (self.spare_rows > 0).then(|| value("spare", &self.spare_rows)),
            lengths("used-queries", &self.used_q),
            lengths("used", &self.used_k),
            lengths("padding", &self.left_padding),
            flag(self.indexed_cache, "indexed"),
            self.page_size.map(|size| value("pages", &size)),
            self.appended.map(|rows| value("append", &rows)),
            lengths("new", &self.packed_new),
            self.written.map(|slots| value("write-cache", &slots)),
            self.rotary.map(|rotation| value("rotary", &rotation)),
            flag(self.own_rotary_starts, "own-positions"),
            self.chunk.map(|positions| value("chunk", &positions)),
            self.tree.map(|tree| value("tree", &tree)),
            self.scale.map(|scale| value("scale", &scale)),
            self.softcap.map(|softcap| value("softcap", &softcap)),
            flag(self.alibi.is_some(), "alibi"),
            flag(self.sinks, "sinks"),
            extent("mask", self.mask),
            self.pattern.map(|pattern| value("pattern", &pattern)),
            self.listing.map(|listing| value("block-mask", &listing)),
            extent(if self.f32_bias { "f32-bias" } else { "bias" }, self.bias),
            self.dropout.map(|probability| value("dropout", &probability)),
            flag(self.backward, "backward"),
            flag(self.bias_gradient, "bias-gradient"),
            flag(self.dlse, "dlse"),
            flag(self.deterministic, "deterministic"),
            self.dout_layout.map(|layout| value("dout", &layout)),
            self.splits.map(|splits| value("splits", &splits)),
            self.sm_margin.map(|sms| value("sm-margin", &sms)),
            (self.layout != Layout::Contiguous).then(|| value("layout", &self.layout)),
            (self.values != Distribution::Normal)
                .then(|| value("values", &self.values).replace(' ', "")),
        ]
    }
}

fn pair(first: usize, separator: char, second: usize) -> String {
    if first == second { first.to_string() } else { format!("{first}{separator}{second}") }
}
