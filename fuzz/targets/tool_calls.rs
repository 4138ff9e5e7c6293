//! A model's text, divided into reasoning, text and calls. The first byte chooses the request's settings.
#![no_main]

use aloft_text::{Parser, StopScanner};
use aloft_types::{
    Choice, Delta, FinishReason, Format, Named, OutputFormat, Part, ReasoningState, Tool, ToolFormat, Tools,
};
use serde_json::json;

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let Some((&settings, text)) = data.split_first() else { return };
    let letters: Vec<char> = String::from_utf8_lossy(text).chars().collect();
    for &format in ToolFormat::ALL {
        let parse = |piece_letters| parse(settings, format, letters.chunks(piece_letters).map(String::from_iter));
        let whole = parse(usize::MAX);
        assert_eq!(whole, parse(1), "{format:?}");
        assert_eq!(whole, parse(2 + letters.len() % 13), "{format:?}");
    }
});

fn parse(settings: u8, format: ToolFormat, pieces: impl Iterator<Item = String>) -> Choice {
    let [is_open, is_closed, is_json, single, strict, has_stop, is_cut_short, has_no_tools] =
        std::array::from_fn(|bit| settings >> bit & 1 == 1);
    let parameters = json!({ "properties": { "a": { "type": "string" }, "n": { "type": ["array", "integer"] } } });
    let tool =
        |name: &str| Tool { name: name.into(), description: String::new(), parameters: parameters.clone(), strict };
    let offered = if has_no_tools { Vec::new() } else { vec![tool("f"), tool("g")] };
    let tools = Tools { offered, single, ..Tools::default() };
    let reasoning = match (is_open, is_closed) {
        (true, _) => ReasoningState::Open,
        (_, true) => ReasoningState::Closed,
        _ => ReasoningState::Possible,
    };
    let mut choice = Choice::default();
    let answer = if is_json { Format::Object } else { Format::Text };
    let Some(mut parser) = Parser::new(&tools, &answer, OutputFormat::new(format, reasoning)) else { return choice };
    // Only one, since the token that ends first decides between two that overlap.
    parser.stop_at(StopScanner::new(Vec::from_iter(has_stop.then(|| "e <t".into())), false));
    for piece in pieces {
        parser.push(Delta::new(Part::Text, piece)).into_iter().for_each(|delta| choice.add(delta));
        if parser.early_end().is_some() {
            break;
        }
    }
    let natural_end = if is_cut_short { FinishReason::Length } else { FinishReason::Stop };
    let (rest, reason) = parser.finish(parser.early_end().unwrap_or(natural_end));
    rest.into_iter().for_each(|delta| choice.add(delta));
    Choice { finish: Some(reason), ..choice }
}
