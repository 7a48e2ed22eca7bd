//! A chart of the best time against the number of candidates tried.

use anyhow::Result;
use itertools::Itertools;
use plotters::prelude::*;

use super::log::Row;

const INK: RGBColor = RGBColor(0x1f, 0x5f, 0xbf);
const FAINT: RGBColor = RGBColor(0x88, 0x88, 0x88);

/// The chart as SVG, or none if nothing was timed.
pub fn progress(title: &str, rows: &[Row]) -> Result<Option<String>> {
    let timed = |(nth, row): (usize, &Row)| Some((nth + 1, row.number("time_us")?));
    let points = rows.iter().enumerate().filter_map(timed).collect_vec();
    let Some(last) = rows.last().filter(|_| !points.is_empty()) else { return Ok(None) };
    let baseline_us = last.number("baseline_us").unwrap_or(points[0].1);
    let times = points.iter().map(|&(_, time_us)| time_us).chain([baseline_us]);
    let most = times.fold(0.0, f64::max);
    let end = rows.len() + 1;

    let mut svg = String::new();
    {
        let area = SVGBackend::with_string(&mut svg, (720, 400)).into_drawing_area();
        area.fill(&WHITE)?;
        let mut chart = ChartBuilder::on(&area)
            .caption(title, ("sans-serif", 18))
            .margin(12)
            .x_label_area_size(40)
            .y_label_area_size(56)
            .build_cartesian_2d(0..end, 0.0..1.1 * most)?;
        chart.configure_mesh().max_light_lines(1).x_desc("candidates tried").y_desc("µs").draw()?;
        let dots = points.iter().map(|&point| Circle::new(point, 3, FAINT.filled()));
        chart.draw_series(dots)?;
        for (label, colour, line) in [
            ("best so far", INK, staircase(&points, end)),
            (last.text("baseline"), FAINT, vec![(0, baseline_us), (end, baseline_us)]),
        ] {
            let style = colour.stroke_width(2);
            let key = move |(x, y)| PathElement::new([(x, y), (x + 16, y)], style);
            chart.draw_series(LineSeries::new(line, style))?.label(label).legend(key);
        }
        let mut legend = chart.configure_series_labels();
        legend.position(SeriesLabelPosition::UpperRight).background_style(WHITE).draw()?;
        area.present()?;
    }
    Ok(Some(svg))
}

/// The corners of the line that keeps to the least time so far.
fn staircase(points: &[(usize, f64)], end: usize) -> Vec<(usize, f64)> {
    let mut best = points[0].1;
    let mut corners = Vec::new();
    for &(nth, time_us) in points {
        corners.extend([(nth, best), (nth, best.min(time_us))]);
        best = best.min(time_us);
    }
    corners.push((end, best));
    corners.dedup();
    corners
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_line_only_falls_and_nothing_is_drawn_without_times() {
        let corners = [(1, 9.0), (2, 9.0), (4, 9.0), (4, 5.0), (5, 5.0)];
        assert_eq!(staircase(&[(1, 9.0), (2, 12.0), (4, 5.0)], 5), corners);

        let mut row = Row::default();
        assert_eq!(progress("evo", &[row.clone()]).unwrap(), None);
        row.set("time_us", 9.0);
        assert!(progress("evo", &[row]).unwrap().unwrap().contains("best so far"));
    }
}
