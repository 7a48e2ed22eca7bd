//! Tuning tables: for some shapes and cards, the parameters of the kernel that was fastest.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use flashcore_kernels::abi::MAX_ROWS;
use flashcore_kernels::variants::{self, Variant};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::{Arch, Error, Result};

const FORMAT: u32 = 1;
/// Every call goes through all the entries, so there must be few.
const MOST_BYTES: u64 = 1 << 20;
const FAMILIES: [&str; 2] = ["hopper", "ampere"];

/// The content of a table's file.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct TuningTable {
    /// Of two that are equally near to a shape, the first counts.
    pub entries: Vec<TuningEntry>,
    pub(crate) faulty: Vec<Faulty>,
}

/// An entry that cannot be used. It is kept, so that saving the table loses nothing.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Faulty {
    /// Its place in the file, counted from 1.
    number: usize,
    record: Value,
    cause: String,
}

/// The fastest kernel for one shape on one kind of card.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TuningEntry {
    /// The architecture of the cards that it applies to.
    pub arch: String,
    /// Their number of SMs.
    pub sm_count: u32,
    /// What was measured.
    pub shape: TunedShape,
    /// The kernel's family.
    pub family: String,
    /// What the kernel's configuration must have; it may have more.
    pub parameters: Map<String, Value>,
    /// The card, the commit and the time, for the reader.
    #[serde(default)]
    pub note: String,
}

/// A dense batch, with no modifiers and no window.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[allow(missing_docs)]
pub struct TunedShape {
    pub batch: u32,
    pub heads: u32,
    pub kv_heads: u32,
    pub seq_q: u32,
    pub seq_k: u32,
    pub dim: u32,
    pub dim_v: u32,
    pub causal: bool,
}

/// The name of a variant's family, and the fields of its configuration.
pub fn family_and_parameters(variant: &Variant) -> Option<(String, Map<String, Value>)> {
    let Ok(Value::Object(kernel)) = serde_json::to_value(variant.kernel) else { return None };
    match kernel.into_iter().next()? {
        (family, Value::Object(parameters)) => Some((family, parameters)),
        _ => None,
    }
}

impl TuningTable {
    /// The table in the library, which `flashcore tune --shipped` writes.
    pub fn shipped() -> Self {
        Self::parse(include_str!("../tuning.json")).expect("a test reads the shipped table")
    }

    /// Reads a file. Only a fault outside its entries is an error; see [`warnings`](Self::warnings).
    pub fn read(path: &Path) -> Result<Self> {
        let mut text = String::new();
        File::open(path)
            .and_then(|file| file.take(MOST_BYTES + 1).read_to_string(&mut text))
            .map_err(|error| error.to_string())
            .and_then(|_| Self::parse(&text))
            .map_err(|cause| Error::InvalidArgument {
                argument: "tuning",
                reason: format!("is {}: {cause}", path.display()),
            })
    }

    /// A line for each entry that is faulty, or that names none of these kernels.
    pub(crate) fn warnings(&self, loaded: impl Iterator<Item = Variant>) -> Vec<String> {
        let loaded: Vec<_> = loaded.filter_map(|variant| family_and_parameters(&variant)).collect();
        let mut faulty = self.faulty.iter().peekable();
        let mut entries = self.entries.iter();
        let warning = |number| {
            let cause = match faulty.next_if(|faulty| faulty.number == number) {
                Some(faulty) => faulty.cause.clone(),
                None => entries.next()?.check_among(&loaded).err()?,
            };
            Some(format!("entry {number} is passed over: {cause}"))
        };
        (1..=self.entries.len() + self.faulty.len()).filter_map(warning).collect()
    }

    /// Adds an entry, in place of any for the same shape and kind of card. If it is of a family that
    /// only dispatch's own rules pick, the shape is left to those.
    pub fn insert(&mut self, entry: TuningEntry) {
        let key = |entry: &TuningEntry| (entry.arch.clone(), entry.sm_count, entry.shape);
        if !FAMILIES.contains(&&*entry.family) {
            return self.entries.retain(|known| key(known) != key(&entry));
        }
        match self.entries.iter_mut().find(|known| key(known) == key(&entry)) {
            Some(known) => *known = entry,
            None => self.entries.push(entry),
        }
    }

    /// The text of its file, with one entry on each line.
    pub fn to_json(&self) -> String {
        let line = |entry| serde_json::to_string(entry).expect("an entry is plain data");
        let mut lines: Vec<_> =
            self.entries.iter().map(|entry| format!("\n{}", line(entry))).collect();
        for Faulty { number, record, .. } in &self.faulty {
            lines.insert(lines.len().min(number - 1), format!("\n{record}"));
        }
        format!("{{\"format\":{FORMAT},\"entries\":[{}\n]}}\n", lines.join(","))
    }

    fn parse(text: &str) -> Result<Self, String> {
        #[derive(Deserialize)]
        struct Header {
            format: u32,
        }
        #[derive(Deserialize)]
        #[serde(deny_unknown_fields)]
        struct Body {
            #[serde(rename = "format")]
            _format: u32,
            entries: Vec<Value>,
        }
        if text.len() as u64 > MOST_BYTES {
            return Err(format!("a table may have at most {MOST_BYTES} bytes"));
        }
        let text = text.trim_start_matches('\u{feff}');
        let Header { format } = serde_json::from_str(text).map_err(|error| error.to_string())?;
        if format != FORMAT {
            return Err(format!("it has format {format}, and this library reads format {FORMAT}"));
        }
        let Body { entries, .. } = serde_json::from_str(text).map_err(|error| error.to_string())?;
        let mut table = Self::default();
        for (number, record) in (1..).zip(entries) {
            match TuningEntry::parse(&record) {
                Ok(entry) => table.entries.push(entry),
                Err(cause) => table.faulty.push(Faulty { number, record, cause }),
            }
        }
        Ok(table)
    }
}

impl TuningEntry {
    /// Whether it names a kernel of this family with these parameters.
    pub(crate) fn names(&self, (family, parameters): &(String, Map<String, Value>)) -> bool {
        *family == self.family
            && self.parameters.iter().all(|(name, value)| parameters.get(name) == Some(value))
    }

    fn parse(record: &Value) -> Result<Self, String> {
        let entry = Self::deserialize(record).map_err(|error| error.to_string())?;
        entry.check().map(|()| entry)
    }

    /// Says why it names none of the `loaded` kernels, if that is so.
    fn check_among(&self, loaded: &[(String, Map<String, Value>)]) -> Result<(), String> {
        if loaded.iter().any(|kernel| self.names(kernel)) {
            return Ok(());
        }
        let Self { family, parameters, .. } = self;
        let (_, example) =
            loaded.iter().find(|(known, _)| known == family).ok_or("its family is not loaded")?;
        for (name, value) in parameters {
            let mut changed = example.clone();
            if changed.insert(name.clone(), value.clone()).is_none() {
                let names: Vec<_> = example.keys().map(String::as_str).collect();
                return Err(format!(
                    "`{family}` has no parameter `{name}`; it has {}",
                    names.join(", ")
                ));
            }
            variants::Kernel::deserialize(json!({ family: changed }))
                .map_err(|error| format!("`{name}` cannot be {value}: {error}"))?;
        }
        Err(format!(
            "no `{family}` kernel loaded so far has {}; load its folder first",
            json!(parameters)
        ))
    }

    fn check(&self) -> Result<(), String> {
        self.arch.parse::<Arch>().map_err(|error| error.to_string())?;
        let TunedShape { batch, heads, kv_heads, seq_q, seq_k, dim, dim_v, .. } = self.shape;
        let sizes = [self.sm_count, batch, heads, kv_heads, seq_q, seq_k, dim, dim_v];
        if !FAMILIES.contains(&&*self.family) {
            Err(format!("`family` is {:?}; use one of {}", self.family, FAMILIES.join(", ")))
        } else if !sizes.iter().all(|size| (1..=MAX_ROWS).contains(size)) {
            Err(format!("`sm_count` and each size of `shape` must be from 1 to {MAX_ROWS}"))
        } else if !heads.is_multiple_of(kv_heads) {
            Err("`heads` must be a multiple of `kv_heads`".into())
        } else {
            Ok(())
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const VERSION_1: &str = r#"{"format":1,"entries":[
{"arch":"sm_90a","sm_count":132,"shape":{"batch":1,"heads":8,"kv_heads":2,"seq_q":512,"seq_k":512,"dim":64,"dim_v":64,"causal":true},"family":"hopper","parameters":{"block_m":128},"note":""}
]}
"#;

    #[test]
    fn a_table_is_written_as_it_was_read_even_from_windows() {
        let saved = format!("\u{feff}{}", VERSION_1.replace('\n', "\r\n"));
        let mut table = TuningTable::parse(&saved).unwrap();
        table.insert(table.entries[0].clone());
        assert_eq!(table.to_json(), VERSION_1);
    }

    #[test]
    fn a_winner_that_no_entry_can_name_removes_its_shapes_entry() {
        let mut table = TuningTable::parse(VERSION_1).unwrap();
        table.insert(TuningEntry { family: "lean".into(), ..table.entries[0].clone() });
        assert!(table.entries.is_empty());
    }

    #[test]
    fn a_file_that_is_no_table_is_refused() {
        for (right, wrong, cause) in [
            (r#"format":1"#, r#"format":2,"later":0"#, "has format 2"),
            ("entries", "entrys", "unknown field `entrys`"),
            ("]}", "", "at line 4"),
        ] {
            let error = TuningTable::parse(&VERSION_1.replace(right, wrong)).unwrap_err();
            assert!(error.contains(cause), "{error}");
        }
    }

    #[test]
    fn a_bad_entry_gets_a_warning_and_costs_neither_its_neighbours_nor_its_own_text() {
        let good = VERSION_1.lines().nth(1).unwrap();
        for (right, wrong, cause) in [
            ("block_m", "blok_m", "`hopper` has no parameter `blok_m`; it has "),
            (":128", r#":"128""#, r#"`block_m` cannot be "128": invalid type"#),
            (":128", ":127", r#"no `hopper` kernel loaded so far has {"block_m":127}"#),
            (":132", r#":"132""#, r#"invalid type: string "132", expected u32"#),
            ("seq_q", "seqq", "unknown field `seqq`"),
            (r#""dim":64,"#, "", "missing field `dim`"),
            ("sm_90a", "sm_70", "`arch` is \"sm_70\""),
            ("hopper", "tiled", "use one of hopper, ampere"),
            (r#"kv_heads":2"#, r#"kv_heads":0"#, "must be from 1"),
            (r#"kv_heads":2"#, r#"kv_heads":3"#, "multiple of `kv_heads`"),
            (good, "null", "invalid type: null"),
        ] {
            let bad = good.replace(right, wrong);
            let text = VERSION_1.replace(good, &[good, &bad, good, &bad].join(","));
            let table = TuningTable::parse(&text).unwrap();
            let warnings = table.warnings(variants::shipped());
            assert_eq!(warnings.len(), 2, "{wrong}: {warnings:?}");
            for (warning, start) in warnings.iter().zip(["entry 2 ", "entry 4 "]) {
                assert!(warning.starts_with(start) && warning.contains(cause), "{warning}");
            }
            let good = &TuningTable::parse(VERSION_1).unwrap().entries[0];
            assert_eq!(table.entries.iter().filter(|entry| *entry == good).count(), 2);
            let content = |text: &str| serde_json::from_str::<Value>(text).unwrap();
            assert_eq!(content(&table.to_json()), content(&text));
        }
    }

    #[test]
    fn every_shipped_entry_names_a_shipped_kernel() {
        let warnings = TuningTable::shipped().warnings(variants::shipped());
        assert!(warnings.is_empty(), "remove or measure again: {warnings:#?}");
    }
}
