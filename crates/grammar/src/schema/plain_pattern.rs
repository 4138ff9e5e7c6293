//! Writing a pattern in the little syntax that every engine reads alike: anchored, and with no escapes outside classes.
//!
//! These engines match a pattern against a string as it is written in JSON, so nothing that JSON escapes may match.

use regex_syntax::hir::{Class, ClassUnicode, ClassUnicodeRange, Hir, HirKind, Look};

const ANYTHING: &str = r"[^\u0000-\u001F\u0022\u005C]*";
/// llama-server refuses to unroll many more.
pub const MAX_REPETITIONS: u32 = 1_000;
/// A tool's pattern is also part of the prompt.
const MAX_BYTES: usize = 4 << 10;

/// `None` if it cannot be written so.
pub fn write(pattern: &str) -> Option<String> {
    let tree = regex_syntax::parse(&llguidance::regex_to_lark(pattern, "dw")).ok()?;
    Some(format!("^{}$", search(&tree, true, true)?)).filter(|plain| plain.len() <= MAX_BYTES)
}

/// Anything may come before a piece that `is_first`, and after one that `is_last`, unless it has an anchor there.
fn search(tree: &Hir, is_first: bool, is_last: bool) -> Option<String> {
    let pad = |is_open: bool| if is_open { ANYTHING } else { "" };
    let padded = |piece: String| Some(format!("{}{piece}{}", pad(is_first), pad(is_last)));
    match tree.kind() {
        HirKind::Look(Look::Start) if is_first => Some(pad(is_last).into()),
        HirKind::Look(Look::End) if is_last => Some(pad(is_first).into()),
        HirKind::Look(_) | HirKind::Class(Class::Bytes(_)) => None,
        HirKind::Capture(group) => search(&group.sub, is_first, is_last),
        HirKind::Concat(pieces) => {
            let piece = |(index, piece)| search(piece, is_first && index == 0, is_last && index + 1 == pieces.len());
            pieces.iter().enumerate().map(piece).collect()
        }
        HirKind::Alternation(branches) => {
            let branches: Vec<_> =
                branches.iter().map(|branch| search(branch, is_first, is_last)).collect::<Option<_>>()?;
            let filled: Vec<_> = branches.iter().map(String::as_str).filter(|branch| !branch.is_empty()).collect();
            let optional = if filled.len() < branches.len() { "?" } else { "" };
            Some(if filled.is_empty() { String::new() } else { format!("({}){optional}", filled.join("|")) })
        }
        HirKind::Empty => Some(pad(is_first || is_last).into()),
        HirKind::Literal(bytes) => padded(str::from_utf8(&bytes.0).ok()?.chars().map(literal).collect::<Option<_>>()?),
        HirKind::Class(Class::Unicode(members)) => padded(class(members.clone())?),
        HirKind::Repetition(repetition) if repetition.max.unwrap_or(repetition.min) > MAX_REPETITIONS => None,
        HirKind::Repetition(repetition) => {
            let count = match (repetition.min, repetition.max) {
                (0, None) => "*".into(),
                (1, None) => "+".into(),
                (0, Some(1)) => "?".into(),
                (least, None) => format!("{{{least},}}"),
                (least, Some(most)) => format!("{{{least},{most}}}"),
            };
            padded(format!("({}){count}", search(&repetition.sub, false, false)?))
        }
    }
}

fn literal(letter: char) -> Option<String> {
    if letter.is_ascii_alphanumeric() {
        return Some(letter.into());
    }
    class(ClassUnicode::new([ClassUnicodeRange::new(letter, letter)]))
}

fn class(mut members: ClassUnicode) -> Option<String> {
    let escaped_in_json = [('\0', '\x1f'), ('"', '"'), ('\\', '\\')];
    members.difference(&ClassUnicode::new(escaped_in_json.map(|(start, end)| ClassUnicodeRange::new(start, end))));
    let is_negated = members.ranges().last()?.end() == char::MAX;
    if is_negated {
        members.negate();
    }
    let member = |letter: char| match letter.is_ascii() && !letter.is_ascii_alphanumeric() {
        true => format!(r"\u{:04X}", u32::from(letter)),
        false => letter.into(),
    };
    let range = |range: &ClassUnicodeRange| match range.start() == range.end() {
        true => member(range.start()),
        false => format!("{}-{}", member(range.start()), member(range.end())),
    };
    Some(format!("[{}{}]", if is_negated { "^" } else { "" }, members.iter().map(range).collect::<String>()))
}
