//! The log of a search: a CSV file with a row for each candidate, from which the search resumes.

use std::collections::BTreeMap;
use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use itertools::Itertools;

use super::space::Parameters;
use crate::files::Destination;

const FORMAT: &str = "1";

/// The columns before the family's other parameters, and those after them.
const LEADING: &str = "commit_sha generation variant_id BLOCK_M NUM_WARPS VEC_WIDTH SMEM_STAGE \
    USE_WMMA REDUCE time_us sdpa_us speedup correct build_ok ncu_sm_busy ncu_dram_util \
    ncu_tensor_active timestamp";
const TRAILING: &str = "registers spill_bytes shared_bytes occupancy ncu_occupancy \
    ncu_eligible_warps max_error final_us baseline baseline_us failure card search_id format";

/// A candidate's cells, by column. What was not measured is missing.
#[derive(Clone, Default, serde::Serialize)]
pub struct Row(BTreeMap<String, String>);

impl Row {
    pub fn set(&mut self, column: &str, value: impl ToString) {
        self.0.insert(column.to_owned(), value.to_string());
    }

    pub fn set_number(&mut self, column: &str, value: f64) {
        self.set(column, format!("{value:.3}"));
    }

    pub fn set_parameters(&mut self, parameters: &Parameters) {
        for (name, value) in parameters.iter().filter(|(_, value)| !value.is_null()) {
            self.set(&column_of(name), value.as_str().map_or(value.to_string(), str::to_owned));
        }
    }

    pub fn text(&self, column: &str) -> &str {
        self.0.get(column).map_or("", String::as_str)
    }

    pub fn number(&self, column: &str) -> Option<f64> {
        self.text(column).parse().ok()
    }

    /// A spreadsheet saves it in capitals.
    pub fn is_true(&self, column: &str) -> bool {
        self.text(column).eq_ignore_ascii_case("true")
    }
}

/// Families differ in what they call the same thing.
fn column_of(parameter: &str) -> String {
    match parameter {
        "stages" => "SMEM_STAGE".into(),
        "warps" => "NUM_WARPS".into(),
        _ => parameter.to_uppercase(),
    }
}

pub struct Log {
    /// None if nothing is to be written.
    file: Option<Destination>,
    columns: Vec<String>,
    /// What tells this search from one with another configuration, card or commit.
    search_id: String,
    pub rows: Vec<Row>,
}

impl Log {
    pub fn in_memory(parameters: &Parameters, search_id: String) -> Self {
        let own = parameters.keys().map(|name| column_of(name));
        let words = |list: &'static str| list.split_whitespace().map(str::to_owned);
        let columns = words(LEADING).chain(own).chain(words(TRAILING)).unique().collect();
        Self { file: None, columns, search_id, rows: Vec::new() }
    }

    /// Keeps the log in a file. If that holds this search's rows, they are taken up, unless it is to
    /// `restart`. Anything else in it moves to another name, which is returned.
    pub fn keep_in(&mut self, path: &Path, restart: bool) -> Result<Option<PathBuf>> {
        self.file = Some(Destination::new(path)?);
        let bytes = match fs::read(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            bytes => bytes.with_context(|| format!("cannot read {}", path.display()))?,
        };
        if let Some(rows) = self.own_rows(&bytes).filter(|_| !restart) {
            self.rows = rows;
            return Ok(None);
        }
        let mut names = (1u32..).map(|number| path.with_extension(format!("{number}.csv")));
        let free = names.find(|name| !name.exists()).context("there is no free name")?;
        fs::rename(path, &free).with_context(|| format!("cannot rename {}", path.display()))?;
        Ok(Some(free))
    }

    /// The whole rows of a file, if they are all from this search. The last may have been cut.
    fn own_rows(&self, bytes: &[u8]) -> Option<Vec<Row>> {
        let mut reader = csv::ReaderBuilder::new().flexible(true).from_reader(bytes);
        let header =
            reader.headers().ok().filter(|header| header.iter().eq(&self.columns))?.clone();
        let row = |record: csv::StringRecord| {
            Row(header.iter().zip(&record).map(|(name, cell)| (name.into(), cell.into())).collect())
        };
        let mut rows: Vec<Row> = reader.into_records().map_ok(row).try_collect().ok()?;
        rows.pop_if(|last| last.text("format").is_empty());
        let is_own =
            |row: &Row| (row.text("search_id"), row.text("format")) == (&self.search_id, FORMAT);
        rows.iter().all(is_own).then_some(rows)
    }

    pub fn find(&self, kernel: &str) -> Option<&Row> {
        self.rows.iter().find(|row| row.text("variant_id") == kernel)
    }

    pub fn find_mut(&mut self, kernel: &str) -> Option<&mut Row> {
        self.rows.iter_mut().find(|row| row.text("variant_id") == kernel)
    }

    pub fn push(&mut self, mut row: Row) -> Result<()> {
        row.set("search_id", &self.search_id);
        row.set("format", FORMAT);
        self.rows.push(row);
        self.save()
    }

    /// Replaces the file in one step, so that a search killed at any time loses no finished row.
    pub fn save(&self) -> Result<()> {
        let Some(file) = &self.file else { return Ok(()) };
        let mut writer = csv::Writer::from_writer(Vec::new());
        writer.write_record(&self.columns)?;
        for row in &self.rows {
            writer.write_record(self.columns.iter().map(|column| row.text(column)))?;
        }
        file.write(&writer.into_inner()?)
    }
}
