//! From a client's regular expression, choices or grammar to a rule in a grammar.

use aloft_types::{ApiError, ErrorKind, Pattern};
use llguidance::regex_to_lark;

use crate::constraint::check;
use crate::gbnf;

const MAX_BYTES: usize = 64 << 10;

/// An error says why the pattern cannot be enforced.
pub fn rule(pattern: &Pattern) -> Result<String, ApiError> {
    let (what, bytes) = match pattern {
        Pattern::Regex(regex) => ("regular expression", regex.len()),
        Pattern::Choice(choices) => ("list of choices", choices.iter().map(|choice| choice.len() + 1).sum()),
        Pattern::Grammar(grammar) => ("grammar", grammar.len()),
    };
    let refusal = |problem: String| {
        ApiError::new(ErrorKind::Unsupported, format!("the {what} cannot be enforced: {problem}")).at("response_format")
    };
    if bytes > MAX_BYTES {
        return Err(refusal(format!("it is larger than {} KiB", MAX_BYTES >> 10)));
    }
    let grammar = lark(pattern).map_err(refusal)?;
    // A grammar that compiles by itself has balanced braces, so it cannot reach the rules around it.
    check(&grammar).map_err(refusal)?;
    Ok(format!("%lark {{\n{grammar}\n}}"))
}

fn lark(pattern: &Pattern) -> Result<String, String> {
    Ok(match pattern {
        // `\d` and `\w` are ASCII, as in a schema's `pattern`.
        Pattern::Regex(regex) => format!("start: /{}/", regex_to_lark(regex, "dw")),
        Pattern::Choice(choices) => {
            let literals: Vec<String> = choices.iter().map(|choice| gbnf::lark_literal(choice)).collect();
            format!("start: CHOICE\nCHOICE: {}", literals.join(" | "))
        }
        Pattern::Grammar(grammar) if gbnf::is_gbnf(grammar) => gbnf::to_lark(grammar)?,
        Pattern::Grammar(grammar) => grammar.clone(),
    })
}
