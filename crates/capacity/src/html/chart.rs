//! One plot, as inline SVG.

use plotters::prelude::*;

use super::escape::escaped;

pub const BLUE: RGBColor = RGBColor(0x25, 0x63, 0xeb);
pub const GREEN: RGBColor = RGBColor(0x14, 0x99, 0x5a);
pub const ORANGE: RGBColor = RGBColor(0xe0, 0x8a, 0x00);
pub const RED: RGBColor = RGBColor(0xc2, 0x2f, 0x2f);
const GRID: RGBColor = RGBColor(0xec, 0xef, 0xf2);
const LABEL: RGBColor = RGBColor(0x55, 0x60, 0x70);
/// In a series. More are thinned evenly.
const MAX_POINTS: usize = 1_500;

pub struct Series {
    name: &'static str,
    colour: RGBColor,
    points: Vec<(f64, f64)>,
    is_line: bool,
}

impl Series {
    pub fn line(name: &'static str, colour: RGBColor, points: impl IntoIterator<Item = (f64, f64)>) -> Self {
        let points: Vec<_> = points.into_iter().filter(|(x, y)| x.is_finite() && y.is_finite()).collect();
        let points = points.iter().copied().step_by(points.len().div_ceil(MAX_POINTS).max(1)).collect();
        Self { name, colour, points, is_line: true }
    }

    pub fn dots(name: &'static str, colour: RGBColor, points: impl IntoIterator<Item = (f64, f64)>) -> Self {
        Self { is_line: false, ..Self::line(name, colour, points) }
    }
}

/// Both axes start at zero. `limit` is drawn across it as the SLO.
pub fn chart(title: &str, x_label: &str, mut series: Vec<Series>, limit: Option<f64>) -> String {
    let width = series.iter().flat_map(|series| &series.points).map(|point| point.0).fold(1e-3, f64::max) * 1.02;
    series.extend(limit.map(|limit| Series::line("SLO", RED, [(0.0, limit), (width, limit)])));
    series.retain(|series| !series.points.is_empty());
    let mut svg = String::new();
    if let Err(error) = draw(&mut svg, x_label, width, &series) {
        svg = escaped(&format!("It cannot be drawn: {error}"));
    }
    let key = |&Series { name, colour: RGBColor(red, green, blue), .. }: &Series| {
        format!("<small><i style=\"background:rgb({red},{green},{blue})\"></i>{name}</small> ")
    };
    format!(
        "<figure><figcaption>{} {}</figcaption>{svg}</figure>",
        escaped(title),
        series.iter().map(key).collect::<String>()
    )
}

fn draw(svg: &mut String, x_label: &str, width: f64, series: &[Series]) -> anyhow::Result<()> {
    let height = series.iter().flat_map(|series| &series.points).map(|point| point.1).fold(1e-3, f64::max) * 1.08;
    let area = SVGBackend::with_string(svg, (560, 300)).into_drawing_area();
    let mut chart = ChartBuilder::on(&area)
        .margin(10)
        .x_label_area_size(38)
        .y_label_area_size(48)
        .build_cartesian_2d(0.0..width, 0.0..height)?;
    let (font, number) =
        (("sans-serif", 15).into_font().color(&LABEL), |value: &f64| format!("{}", (value * 1e4).round() / 1e4));
    let mut mesh = chart.configure_mesh();
    mesh.x_desc(x_label)
        .label_style(font)
        .x_labels(8)
        .y_labels(6)
        .x_label_formatter(&number)
        .y_label_formatter(&number);
    mesh.max_light_lines(0).bold_line_style(GRID).axis_style(LABEL.mix(0.4)).draw()?;
    for Series { colour, points, is_line, .. } in series {
        if *is_line {
            chart.draw_series(LineSeries::new(points.iter().copied(), colour.stroke_width(2)).point_size(0))?;
        } else {
            chart.draw_series(points.iter().map(|&point| Circle::new(point, 3, colour.mix(0.55).filled())))?;
        }
    }
    Ok(area.present()?)
}
