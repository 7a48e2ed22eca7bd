//! The candidates of a search: every combination of some values for a family's parameters.

use anyhow::{Result, anyhow, bail};
use flashcore::unstable::family_and_parameters;
use flashcore_kernels::variants::{Refusal, Variant};
use itertools::Itertools;
use serde_json::{Map, Value, json};

/// Values for fields of a kernel's configuration, by name.
pub type Parameters = Map<String, Value>;

/// One way in which candidates differ. An option may set several parameters that belong together.
pub struct Axis {
    pub name: String,
    pub options: Vec<Parameters>,
    /// The indices of the options that generation 0 may use.
    pub at_first: Vec<usize>,
}

pub struct Candidate {
    pub variant: Variant,
    pub name: String,
    /// Its option on each axis.
    pub point: Vec<usize>,
    /// What its budgets say against building it.
    pub refusal: Option<Refusal>,
}

pub struct Space {
    pub axes: Vec<Axis>,
    /// In the order of a grid, in which the last axis changes fastest.
    pub candidates: Vec<Candidate>,
}

impl Space {
    /// The variations of `base` along the axes.
    pub fn new(base: Variant, axes: Vec<Axis>) -> Result<Self> {
        let candidate = |point: Vec<usize>| {
            let mut options = axes.iter().zip(&point).map(|(axis, &at)| &axis.options[at]);
            let variant = options.try_fold(base, with_parameters)?;
            let refusal = variant.check_budgets().err();
            Ok(Candidate { variant, name: variant.to_string(), point, refusal })
        };
        let grid = axes.iter().map(|axis| 0..axis.options.len()).multi_cartesian_product();
        let all: Vec<_> = grid.map(candidate).collect::<Result<_>>()?;
        let candidates = all.into_iter().unique_by(|candidate| candidate.variant).collect();
        Ok(Self { axes, candidates })
    }

    pub fn allows_at_first(&self, candidate: &Candidate) -> bool {
        self.axes.iter().zip(&candidate.point).all(|(axis, at)| axis.at_first.contains(at))
    }

    pub fn within_budgets(&self) -> impl Iterator<Item = &Candidate> {
        self.candidates.iter().filter(|candidate| candidate.refusal.is_none())
    }
}

/// The family and the parameters of an attention kernel.
pub fn describe(variant: &Variant) -> (String, Parameters) {
    family_and_parameters(variant).unwrap_or_default()
}

/// `variant` with some parameters changed. The word `none` leaves an optional one out.
pub fn with_parameters(variant: Variant, changes: &Parameters) -> Result<Variant> {
    let (family, mut parameters) = describe(&variant);
    let mut changed = variant;
    for (name, value) in changes {
        if !parameters.contains_key(name) {
            bail!("`{family}` has no parameter `{name}`; it has {}", parameters.keys().join(", "));
        }
        parameters[name] = if value == "none" { Value::Null } else { value.clone() };
        changed.kernel = serde_json::from_value(json!({ &family: parameters }))
            .map_err(|error| anyhow!("`{name}` cannot be {value}: {error}"))?;
    }
    Ok(changed)
}

/// Reads `name=value`, as the command line gives a parameter.
pub fn setting(text: &str) -> Result<(String, Value), &'static str> {
    let (name, value) = text.split_once('=').ok_or("expected NAME=VALUE")?;
    let value = serde_json::from_str(value).unwrap_or_else(|_| value.trim().into());
    Ok((name.trim().to_lowercase(), value))
}
