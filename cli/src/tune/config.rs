//! A search's configuration file. Every mistake in it is named with its line.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::fs::File;
use std::io::Read;
use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use flashcore_kernels::variants::{self, Refusal, Variant};
use itertools::Itertools;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use toml::Spanned;

use super::search::Budget;
use super::shape::{self, Shape};
use super::space::{Axis, Parameters, Space, describe, with_parameters};
use crate::kernels::sizes_and_scores;

const FORMAT: u32 = 1;
const FAMILIES: [&str; 3] = ["tiled", "ampere", "hopper"];
const MOST_BYTES: u64 = 1 << 20;
const MOST_CANDIDATES: usize = 20_000;

pub struct Config {
    pub path: PathBuf,
    /// What its output files are called after.
    pub name: String,
    pub text: String,
    pub shape: Shape,
    pub seed: u64,
    pub budget: Budget,
    pub trial: Trial,
    /// Shipped kernels that the finalists are timed beside.
    pub rivals: Vec<String>,
    /// A shipped kernel with the fixed parameters applied.
    pub base: Variant,
    pub space: Space,
}

/// How each candidate is tried.
#[derive(Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Trial {
    #[serde(deserialize_with = "tolerance")]
    pub tolerance: f64,
    pub samples: Within<100, 10_000>,
    pub timeout_s: Within<1, 3600>,
    pub finalists: Within<1, 100>,
    pub profile: Profiled,
}

/// Which candidates Nsight Compute measures.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Profiled {
    None,
    Finalists,
    All,
}

impl Default for Trial {
    fn default() -> Self {
        Self {
            tolerance: 1e-3,
            samples: Within(100),
            timeout_s: Within(20),
            finalists: Within(3),
            profile: Profiled::Finalists,
        }
    }
}

/// A whole number in a range.
#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(try_from = "i64")]
pub struct Within<const LEAST: u32, const MOST: u32>(pub u32);

impl<const LEAST: u32, const MOST: u32> TryFrom<i64> for Within<LEAST, MOST> {
    type Error = String;

    fn try_from(number: i64) -> Result<Self, String> {
        let within = u32::try_from(number).ok().filter(|number| (LEAST..=MOST).contains(number));
        within.map(Self).ok_or(format!("{number} is not from {LEAST} to {MOST}"))
    }
}

fn tolerance<'de, D: serde::Deserializer<'de>>(input: D) -> Result<f64, D::Error> {
    let tolerance = Some(f64::deserialize(input)?).filter(|&value| value > 0.0 && value < 1.0);
    tolerance.ok_or_else(|| serde::de::Error::custom("a tolerance must be above 0 and below 1"))
}

type Table<T> = BTreeMap<Spanned<String>, T>;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Sections {
    #[serde(rename = "format")]
    _format: Option<u32>,
    family: Spanned<String>,
    #[serde(default)]
    seed: u64,
    #[serde(default)]
    rivals: Vec<Spanned<String>>,
    shape: Option<Spanned<shape::Section>>,
    #[serde(default)]
    budget: Budget,
    #[serde(default)]
    trial: Trial,
    #[serde(default)]
    fixed: Table<Value>,
    space: Spanned<Table<Vec<Spanned<Value>>>>,
    #[serde(default)]
    first_generation: Table<Vec<Spanned<Value>>>,
}

/// The text of a file, which turns a place in it into a line number.
struct Source<'a> {
    path: &'a Path,
    text: &'a str,
}

impl Config {
    pub fn read(path: &Path) -> Result<Self> {
        let mut text = String::new();
        File::open(path)
            .and_then(|file| file.take(MOST_BYTES + 1).read_to_string(&mut text))
            .with_context(|| format!("cannot read {}", path.display()))?;
        ensure!(text.len() as u64 <= MOST_BYTES, "{} has over {MOST_BYTES} bytes", path.display());
        Self::parse(path, &text)
    }

    pub fn parse(path: &Path, text: &str) -> Result<Self> {
        let source = Source { path, text: text.trim_start_matches('\u{feff}') };
        source.check_format()?;
        let file: Sections = source.deserialize()?;
        let shape = match &file.shape {
            Some(section) => source.blame(section, section.get_ref().shape())?,
            None => shape::Section::default().shape()?,
        };
        let mut base = source.blame(&file.family, shipped_base(file.family.get_ref(), &shape))?;
        for (name, value) in &file.fixed {
            base = source.blame(name, with_parameters(base, &option(name.get_ref(), value)))?;
        }
        let space = Space::new(base, source.axes(&file, base)?)?;
        source.check_possible(&file, &space)?;
        Ok(Self {
            path: path.to_owned(),
            name: path.file_stem().unwrap_or_default().to_string_lossy().into_owned(),
            text: text.to_owned(),
            shape,
            seed: file.seed,
            rivals: file
                .rivals
                .iter()
                .filter_map(|name| source.rival(name).transpose())
                .try_collect()?,
            budget: file.budget,
            trial: file.trial,
            base,
            space,
        })
    }
}

impl Source<'_> {
    fn error(&self, span: Range<usize>, cause: impl Display) -> anyhow::Error {
        let line = 1 + self.text.bytes().take(span.start).filter(|&byte| byte == b'\n').count();
        anyhow!("{}, line {line}: {cause:#}", self.path.display())
    }

    fn blame<T, R>(&self, place: &Spanned<T>, result: Result<R>) -> Result<R> {
        result.map_err(|cause| self.error(place.span(), cause))
    }

    fn deserialize<T: serde::de::DeserializeOwned>(&self) -> Result<T> {
        toml::from_str(self.text).map_err(|e| self.error(e.span().unwrap_or(0..0), e.message()))
    }

    /// Comes first, since a later format's keys would otherwise be taken for misspellings.
    fn check_format(&self) -> Result<()> {
        #[derive(Deserialize)]
        struct Header {
            format: Option<Spanned<u32>>,
        }
        match self.deserialize::<Header>()?.format {
            Some(format) if *format.get_ref() != FORMAT => {
                Err(self.error(format.span(), format!("this program reads only format {FORMAT}")))
            }
            _ => Ok(()),
        }
    }

    /// The name of a shipped kernel. One that an earlier release may have shipped is left out.
    fn rival(&self, name: &Spanned<String>) -> Result<Option<String>> {
        let text = name.get_ref();
        if variants::shipped().any(|variant| variant.to_string() == *text) {
            return Ok(Some(text.clone()));
        }
        let error = self.error(name.span(), format!("no shipped kernel is called `{text}`"));
        ensure!(text.split_once('_').is_some_and(|(family, _)| FAMILIES.contains(&family)), error);
        eprintln!("warning: {error}, so that rival is left out");
        Ok(None)
    }

    /// The axes, in the order of the file.
    fn axes(&self, file: &Sections, base: Variant) -> Result<Vec<Axis>> {
        let mut taken = file.fixed.keys().map(|name| name.get_ref().clone()).collect_vec();
        let mut axes = Vec::new();
        for (name, values) in file.space.get_ref().iter().sorted_by_key(|(k, _)| k.span().start) {
            let checked = |value: &Spanned<Value>| {
                let option = option(name.get_ref(), value.get_ref());
                self.blame(value, with_parameters(base, &option)).map(|_| option)
            };
            let options: Vec<_> = values.iter().map(checked).try_collect()?;
            for parameter in options.iter().flat_map(Parameters::keys).unique() {
                if taken.contains(parameter) {
                    return Err(self.error(name.span(), format!("`{parameter}` is set twice")));
                }
                taken.push(parameter.clone());
            }
            let first_values = file.first_generation.get_key_value(name).unwrap_or((name, values));
            let at_first = self.indices(first_values, values)?;
            axes.push(Axis { name: name.get_ref().clone(), options, at_first });
        }
        let is_stray = |name: &&Spanned<String>| !file.space.get_ref().contains_key(*name);
        if let Some(name) = file.first_generation.keys().find(is_stray) {
            return Err(self.error(name.span(), format!("[space] has no `{name}`")));
        }
        let size = axes.iter().fold(1usize, |size, axis| size.saturating_mul(axis.options.len()));
        if size > MOST_CANDIDATES {
            let cause = format!("the space has over {MOST_CANDIDATES} combinations");
            return Err(self.error(file.space.span(), cause));
        }
        Ok(axes)
    }

    /// Where some of an axis's values stand among all of them.
    fn indices(
        &self,
        (name, some): (&Spanned<String>, &Vec<Spanned<Value>>),
        all: &[Spanned<Value>],
    ) -> Result<Vec<usize>> {
        if some.is_empty() {
            return Err(self.error(name.span(), format!("`{name}` has no values")));
        }
        let index = |value: &Spanned<Value>| {
            let index = all.iter().position(|known| known == value);
            self.blame(value, index.with_context(|| format!("[space] has no {value} for `{name}`")))
        };
        some.iter().map(index).collect()
    }

    /// Refuses a value with which every candidate breaks a rule of the family.
    fn check_possible(&self, file: &Sections, space: &Space) -> Result<()> {
        let fixed = file.fixed.iter().map(|(name, value)| (name.span(), name, value, None));
        let mut values = fixed.collect_vec();
        for (name, options) in file.space.get_ref() {
            let axis = space.axes.iter().position(|axis| axis.name == *name.get_ref());
            for (value, at) in options.iter().zip(0..).unique_by(|(value, _)| value.to_string()) {
                values.push((value.span(), name, value.get_ref(), axis.zip(Some(at))));
            }
        }
        let impossible = values.into_iter().filter_map(|(span, name, value, at)| {
            let rule = common_rule(space, at)?;
            let is_about_it = option(name.get_ref(), value).keys().any(|key| rule.contains(key));
            Some((!is_about_it, self.error(span, format!("`{name}` cannot be {value}: {rule}"))))
        });
        impossible.min_by_key(|(is_bystander, _)| *is_bystander).map_or(Ok(()), |(_, e)| Err(e))
    }
}

/// A broken rule, if every candidate with this option of this axis has one.
fn common_rule(space: &Space, place: Option<(usize, usize)>) -> Option<&'static str> {
    let candidates = space.candidates.iter();
    let having = candidates.filter(|c| place.is_none_or(|(axis, at)| c.point[axis] == at));
    let rules = having.map(|candidate| match candidate.refusal {
        Some(Refusal::Rule(rule)) => Some(rule),
        _ => None,
    });
    rules.collect::<Option<Vec<_>>>()?.first().copied()
}

/// What a value sets: the parameters in it if it is a table, and otherwise the one it is listed as.
fn option(name: &str, value: &Value) -> Parameters {
    let alone = || [(name.to_owned(), value.clone())].into_iter().collect();
    value.as_object().cloned().unwrap_or_else(alone)
}

/// The family's first shipped kernel among those with the smallest dims that fit.
fn shipped_base(family: &str, Shape { sizes, dtype }: &Shape) -> Result<Variant> {
    if !FAMILIES.contains(&family) {
        bail!("there is no family `{family}`; there are {}", FAMILIES.join(", "));
    }
    let own = variants::shipped().filter(|v| describe(v).0 == family && v.element == *dtype);
    let sized = own.filter_map(|variant| Some((sizes_and_scores(&variant)?.0, variant)));
    let fitting = sized.filter(|([dim, dim_v, ..], _)| *dim >= sizes.dim && *dim_v >= sizes.dim_v);
    let smallest = fitting.min_by_key(|([dim, dim_v, ..], _)| dim + dim_v);
    let (_, base) = smallest.with_context(|| format!("`{family}` cannot run this type and dim"))?;
    Ok(base)
}

#[cfg(test)]
mod tests {
    use super::*;

    const GOOD: &str = r#"format = 1
family = "tiled"
[shape]
heads = 4
[budget]
population = 5
[fixed]
unroll = 2
[space]
tile = [{ block_m = 64, num_warps = 4 }, { block_m = 96, num_warps = 6 }]
vec_width = [
    4,
    8,
]
max_registers = ["none", 96]
[first_generation]
vec_width = [4]
"#;

    fn parse(text: &str) -> Result<Config> {
        Config::parse(Path::new("my.toml"), text)
    }

    #[test]
    fn a_file_from_windows_gives_the_grid_in_its_own_order() {
        let space = parse(&format!("\u{feff}{}", GOOD.replace('\n', "\r\n"))).unwrap().space;
        let names = space.candidates.iter().map(|candidate| &*candidate.name).collect_vec();
        assert_eq!(names.len(), 8);
        assert_eq!(names[1], "tiled_f16_d64_64x64_w4_v4_s1_u2_serial_r96");
        assert_eq!(names[6], "tiled_f16_d64_96x64_w6_v8_s1_u2_serial");
        assert_eq!(space.candidates.iter().filter(|c| space.allows_at_first(c)).count(), 4);
    }

    #[test]
    fn mistakes_are_named_with_their_line() {
        for (right, wrong, cause) in [
            ("format = 1", "format = 2\nlater = 0", "line 1: this program reads only format 1"),
            ("\"tiled\"", "\"tyled\"", "line 2: there is no family `tyled`"),
            ("heads = 4", "heads = 0", "line 4: 0 is not from 1 to"),
            ("heads = 4", "kv_heads = 3", "line 3: `kv_heads` must divide"),
            ("heads = 4", "dim = 256", "line 2: `tiled` cannot run"),
            ("population", "populaton", "line 6: unknown field `populaton`"),
            ("unroll = 2", "unrol = 2", "line 8: `tiled` has no parameter `unrol`"),
            ("unroll = 2", "unroll = 3", "line 8: `unroll` cannot be 3: unroll must be a power"),
            ("unroll = 2", "block_m = 64", "line 10: `block_m` is set twice"),
            ("num_warps = 6", "num_warps = 5", "line 10: `tile` cannot be"),
            (
                "    8,",
                "    3,",
                "line 13: `vec_width` cannot be 3: vec_width must be 1, 2, 4 or 8",
            ),
            ("    8,", "    -8,", "line 13: `vec_width` cannot be -8"),
            ("[\"none\", 96]", "[]", "line 15: `max_registers` has no values"),
            ("[\"none\", 96]", "96", "line 15: invalid type"),
            ("vec_width = [4]", "vec_width = [2]", "line 17: [space] has no 2 for `vec_width`"),
            ("vec_width = [4]", "vecwidth = [4]", "line 17: [space] has no `vecwidth`"),
        ] {
            let error = parse(&GOOD.replace(right, wrong)).err().expect(wrong).to_string();
            assert!(error.starts_with("my.toml, ") && error.contains(cause), "{error}");
        }
    }

    #[test]
    fn a_rival_that_no_longer_ships_is_left_out() {
        let shipped = variants::shipped().next().unwrap().to_string();
        let config = parse(&format!("rivals = ['hopper_f16_d8_1x1', '{shipped}']\n{GOOD}"));
        assert_eq!(config.unwrap().rivals, [shipped]);
        let error = parse(&format!("rivals = ['cudnn']\n{GOOD}")).err().unwrap().to_string();
        assert!(error.ends_with("line 1: no shipped kernel is called `cudnn`"), "{error}");
    }

    #[test]
    fn the_configurations_in_the_repository_are_valid() {
        for text in [
            include_str!("../../../evo.toml"),
            include_str!("../../../tuning/registers.toml"),
            include_str!("../../../tuning/ampere.toml"),
            include_str!("../../../tuning/hopper.toml"),
        ] {
            assert!(parse(text).unwrap().space.within_budgets().count() >= 10);
        }
    }
}
