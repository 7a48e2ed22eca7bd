//! Which variants a command works on: rows of the table, and variations of them.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use flashcore_kernels::variants::{self, Variant};
use serde_json::Value;

use crate::files;

/// The table's variants that match any of `filters`, or all of them if there is no filter.
pub fn from_table(filters: &[String]) -> Result<Vec<Variant>> {
    if filters.is_empty() {
        return distinct(variants::shipped().collect());
    }
    let matches: Result<Vec<_>> = filters.iter().map(|filter| matching(filter)).collect();
    distinct(matches?.concat())
}

/// The variant called `filter`, or else those whose names contain it.
pub fn by_name(variants: &[Variant], filter: &str) -> Result<Vec<Variant>> {
    if let Some(&exact) = variants.iter().find(|variant| variant.to_string() == filter) {
        return Ok(vec![exact]);
    }
    let found: Vec<_> =
        variants.iter().filter(|v| v.to_string().contains(filter)).copied().collect();
    ensure!(
        !found.is_empty(),
        "no variant's name contains `{filter}`; `cargo xtask build-ptx --list` lists them"
    );
    Ok(found)
}

fn matching(filter: &str) -> Result<Vec<Variant>> {
    by_name(&variants::shipped().collect::<Vec<_>>(), filter)
}

/// The variants that `BASE,field=a/b,field=c` describes: the first row of the table that matches
/// `BASE`, with each combination of the values.
pub fn expand(spec: &str) -> Result<Vec<Variant>> {
    let mut parts = spec.split(',').map(str::trim);
    let base = matching(parts.next().unwrap_or_default())?[0];
    let mut records = vec![serde_json::to_value(base)?];
    for setting in parts {
        let (field, values) =
            setting.split_once('=').with_context(|| format!("`{setting}` is not field=value"))?;
        let vary = |record| {
            values.split('/').map(move |value| with_field(record, field.trim(), value.trim()))
        };
        records = records.iter().flat_map(vary).collect::<Result<_>>()?;
    }
    let parse = |record| serde_json::from_value(record).with_context(|| format!("in `{spec}`"));
    records.into_iter().map(parse).collect()
}

/// The variants in a JSON list, of which each item is a record or a string for [`expand`].
pub fn from_file(path: &Path) -> Result<Vec<Variant>> {
    let not_a_list = || format!("{} is not a JSON list", path.display());
    let items: Vec<Value> = serde_json::from_str(&files::read(path)?).with_context(not_a_list)?;
    let mut variants = Vec::new();
    for (number, item) in (1..).zip(items) {
        let found = match item {
            Value::String(spec) => expand(&spec),
            record => serde_json::from_value(record).map(|one| vec![one]).map_err(Into::into),
        };
        variants.extend(found.with_context(|| format!("item {number} of {}", path.display()))?);
    }
    Ok(variants)
}

/// `variants` without repeats. Names become file names, so two variants may not share one.
pub fn distinct(variants: Vec<Variant>) -> Result<Vec<Variant>> {
    let mut seen = std::collections::HashMap::new();
    let mut kept = Vec::new();
    for variant in variants {
        match seen.insert(variant.to_string(), variant) {
            None => kept.push(variant),
            Some(other) if other == variant => {}
            Some(other) => bail!("two variants are called {variant}:\n{other:?}\n{variant:?}"),
        }
    }
    Ok(kept)
}

fn with_field(record: &Value, field: &str, text: &str) -> Result<Value> {
    let mut record = record.clone();
    let mut fields = fields_of(&mut record);
    let Some((_, slot)) = fields.iter_mut().find(|(name, _)| *name == field) else {
        let names: Vec<_> = fields.iter().map(|(name, _)| *name).collect();
        bail!("there is no field `{field}`; there are {}", names.join(", "));
    };
    **slot = serde_json::from_str(text).unwrap_or_else(|_| text.into());
    Ok(record)
}

/// The plain fields of a record, at any depth.
fn fields_of(record: &mut Value) -> Vec<(&str, &mut Value)> {
    let members = record.as_object_mut().into_iter().flatten();
    members
        .flat_map(
            |(name, value)| {
                if value.is_object() { fields_of(value) } else { vec![(name.as_str(), value)] }
            },
        )
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn names(variants: Result<Vec<Variant>>) -> Vec<String> {
        variants.unwrap().iter().map(Variant::to_string).collect()
    }

    #[test]
    fn every_row_of_the_table_is_picked_alone_by_its_name() {
        for variant in from_table(&[]).unwrap() {
            assert_eq!(matching(&variant.to_string()).unwrap(), [variant]);
        }
    }

    #[test]
    fn values_multiply() {
        let names =
            names(expand("hopper_f16, element=bf16, block_m=128, block_n=32/48, stages=1/5"));
        assert_eq!(names.len(), 4);
        for (name, tile) in names.iter().zip(["128x32_s1", "128x32_s5", "128x48_s1", "128x48_s5"]) {
            assert!(name.starts_with("hopper_bf16") && name.contains(tile), "{name}");
        }
    }

    #[test]
    fn mistakes_are_named() {
        for (spec, cause) in [
            ("nothing", "contains `nothing`"),
            ("hopper,blok_n=1", "no field `blok_n`; there are "),
            ("hopper,block_n", "not field=value"),
            ("hopper,block_n=-1", "expected u32"),
            ("hopper,element=f64", "unknown variant `f64`"),
        ] {
            let error = format!("{:#}", expand(spec).unwrap_err());
            assert!(error.contains(cause), "{error}");
        }
    }

    #[test]
    fn a_list_holds_records_and_strings_and_may_come_from_windows() {
        let first = from_table(&[]).unwrap()[0];
        let record = serde_json::to_string(&first).unwrap();
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("list.json");
        files::write(&path, format!("\u{feff}[\r\n{record},\r\n\"{first}\"\r\n]\r\n")).unwrap();
        assert_eq!(from_file(&path).unwrap(), [first, first]);
    }
}
