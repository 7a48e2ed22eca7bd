//! Shows reports as text.

use std::collections::BTreeSet;

use flashcore_kernels::occupancy::Sm;

use super::mix::{LoopMix, Mix};
use super::report::{Fit, Report};

/// The width at which lists wrap.
const COLUMNS: usize = 100;
const LABEL_COLUMNS: usize = 18;

/// Everything about one kernel.
pub fn details(report: &Report) -> String {
    let mut text = format!("{}, with machine code for {}\n", report.name, report.arch);
    for (label, value) in facts(report) {
        text += &wrapped(&label, &value);
    }
    for (label, mix) in mixes(report).into_iter().filter(|(_, mix)| mix.total() > 0) {
        text += &wrapped(label, &format!("{} in all: {mix}", mix.total()));
    }
    text
}

/// A row for each kernel, of what it takes from an SM.
pub fn resources_table(reports: &[Report]) -> String {
    let head = ["variant", "threads", "registers", "spilled B", "shared B"];
    let head = head.into_iter().chain(Sm::ALL.iter().map(|sm| sm.name)).map(str::to_owned);
    let row = |report: &Report| {
        let fit_on = |arch| report.fits.iter().find(|fit| fit.arch == arch);
        let shown = fit_on(report.arch);
        let numbers = [
            Some(report.threads),
            shown.map(|fit| fit.registers),
            shown.map(|fit| fit.spill_bytes),
            Some(report.shared_bytes),
        ];
        let numbers = numbers.map(|number| number.map_or_else(String::new, |n| n.to_string()));
        let occupancies = Sm::ALL.iter().map(|sm| fit_on(sm.name).map_or("-".into(), occupancy));
        [report.name.clone()].into_iter().chain(numbers).chain(occupancies).collect()
    };
    table(head.collect(), reports.iter().map(row))
}

/// A row for each kernel, of what its code does.
pub fn code_table(reports: &[Report]) -> String {
    let head = ["variant", "PTX loop", "SASS loop", "bank conflicts", "most of the SASS loop"];
    let row = |report: &Report| {
        vec![
            report.name.clone(),
            length(&report.ptx_loop),
            length(&report.sass_loop),
            conflicts(report),
            report.sass_loop.every_trip.ranked().into_iter().take(4).collect::<Vec<_>>().join(", "),
        ]
    };
    table(head.map(str::to_owned).into(), reports.iter().map(row))
}

/// A row for each kernel, of where its shared memory goes and how it loads.
pub fn memory_table(reports: &[Report]) -> String {
    let head = ["variant", "shared B by tile", "loads"];
    let row = |report: &Report| vec![report.name.clone(), tiles(report), report.loads.to_string()];
    table(head.map(str::to_owned).into(), reports.iter().map(row))
}

/// Two kernels side by side: their facts, then the instruction counts that differ.
pub fn difference(a: &Report, b: &Report) -> String {
    let head = |label: &str| vec![label.to_owned(), a.name.clone(), b.name.clone()];
    let row = |((label, a), (_, b))| vec![label, a, b];
    let mut text = table(head(""), facts(a).into_iter().zip(facts(b)).map(row));
    for ((label, a), (_, b)) in mixes(a).into_iter().zip(mixes(b)) {
        if a.total() + b.total() > 0 {
            text += "\n";
            text += &table(head(label), changed_counts(a, b).into_iter());
        }
    }
    text
}

fn changed_counts(a: &Mix, b: &Mix) -> Vec<Vec<String>> {
    let count = |mix: &Mix, kind| mix.0.get(kind).copied().unwrap_or(0);
    let kinds: BTreeSet<_> = a.0.keys().chain(b.0.keys()).collect();
    let mut rows: Vec<_> =
        kinds.into_iter().map(|kind| (kind.as_str(), count(a, kind), count(b, kind))).collect();
    rows.retain(|(_, a, b)| a != b);
    rows.sort_by_key(|(_, a, b)| std::cmp::Reverse(a.abs_diff(*b)));
    rows.insert(0, ("all", a.total(), b.total()));
    rows.iter().map(|(kind, a, b)| vec![kind.to_string(), a.to_string(), b.to_string()]).collect()
}

/// The same labels for every kernel, in the same order.
fn facts(report: &Report) -> Vec<(String, String)> {
    let mut facts = vec![
        ("threads".into(), report.threads.to_string()),
        ("shared memory".into(), format!("{} B: {}", report.shared_bytes, tiles(report))),
    ];
    for sm in Sm::ALL {
        let fit = report.fits.iter().find(|fit| fit.arch == sm.name);
        facts.push((sm.name.into(), fit.map_or("-".into(), fit_in_words)));
    }
    facts.push(("bank conflicts".into(), conflicts(report)));
    facts
}

fn mixes(report: &Report) -> [(&'static str, &Mix); 5] {
    [
        ("loads", &report.loads),
        ("PTX, every trip", &report.ptx_loop.every_trip),
        ("PTX, some trips", &report.ptx_loop.some_trips),
        ("SASS, every trip", &report.sass_loop.every_trip),
        ("SASS, some trips", &report.sass_loop.some_trips),
    ]
}

fn length(main_loop: &LoopMix) -> String {
    format!("{} + {}", main_loop.every_trip.total(), main_loop.some_trips.total())
}

fn fit_in_words(fit: &Fit) -> String {
    let Fit { registers, spill_bytes, stack_bytes, blocks_per_sm, .. } = fit;
    let stack = if *stack_bytes > 0 { format!(", stack {stack_bytes} B") } else { String::new() };
    format!(
        "{registers} registers, spills {spill_bytes} B{stack}, {blocks_per_sm} per SM, {}",
        occupancy(fit)
    )
}

fn occupancy(fit: &Fit) -> String {
    match fit.blocks_per_sm {
        0 => format!("no fit ({})", fit.limiters.join("+")),
        _ => format!("{:.0}% ({})", fit.occupancy_percent, fit.limiters.join("+")),
    }
}

fn tiles(report: &Report) -> String {
    let tiles = report.shared_tiles.iter().map(|(tile, bytes)| format!("{tile} {bytes}"));
    tiles.collect::<Vec<_>>().join(", ")
}

fn conflicts(report: &Report) -> String {
    let absent = if report.shared_bytes == 0 { "no shared memory" } else { "not simulated" };
    report.simulated.as_ref().map_or(absent.into(), |counters| {
        format!("{} of {}", counters.bank_conflicts, counters.shared_wavefronts)
    })
}

/// A labelled list, broken after its commas.
fn wrapped(label: &str, list: &str) -> String {
    let mut lines = vec![format!("  {label:<LABEL_COLUMNS$}")];
    for item in list.split_inclusive(", ") {
        if lines.last().is_some_and(|line| line.chars().count() + item.len() > COLUMNS) {
            lines.push(" ".repeat(LABEL_COLUMNS + 2));
        }
        lines.last_mut().expect("there is a first line").push_str(item);
    }
    lines.iter().flat_map(|line| [line.trim_end(), "\n"]).collect()
}

/// A Markdown table that also lines up as plain text.
fn table(head: Vec<String>, body: impl Iterator<Item = Vec<String>>) -> String {
    let mut rows: Vec<_> = [head].into_iter().chain(body).collect();
    let width =
        |column: usize| rows.iter().map(|row| row[column].chars().count()).fold(3, usize::max);
    let widths: Vec<_> = (0..rows[0].len()).map(width).collect();
    rows.insert(1, widths.iter().map(|&width| "-".repeat(width)).collect());
    let line = |row: &Vec<String>| {
        let cells = row.iter().zip(&widths).map(|(cell, &width)| format!("| {cell:<width$} "));
        cells.collect::<String>() + "|\n"
    };
    rows.iter().map(line).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_difference_lists_only_what_changed_with_the_largest_change_first() {
        let mix = |kinds: &str| kinds.split(' ').map(str::to_owned).collect::<Mix>();
        let rows = changed_counts(&mix("BAR FFMA LDS LDS LDS"), &mix("BAR HMMA LDS"));
        let expected = "\
| op   | a   | b   |
| ---- | --- | --- |
| all  | 5   | 3   |
| LDS  | 3   | 1   |
| FFMA | 1   | 0   |
| HMMA | 0   | 1   |
";
        assert_eq!(table(["op", "a", "b"].map(str::to_owned).into(), rows.into_iter()), expected);
    }
}
