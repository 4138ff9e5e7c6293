//! Reading an engine's output, to say why it failed.

use std::collections::VecDeque;

const KEPT_LINES: usize = 40;
const KEPT_CAUSES: usize = 3;
const MAX_CAUSE_CHARACTERS: usize = 400;
/// What argparse, pydantic and llama.cpp put in a line that gives a cause.
const SIGNS: [&str; 6] = ["error: ", "Value error, ", "error loading", "error while", "failed to ", "GGML_ASSERT"];

#[derive(Default)]
pub struct EngineLog {
    tail: VecDeque<String>,
    /// The earliest, since later ones mostly say that something else has failed.
    causes: Vec<String>,
    /// From then on, its last line is likely to be a routine one.
    has_worked: bool,
}

impl EngineLog {
    pub fn add(&mut self, line: &str) {
        if let Some(cause) = cause_in(line).map(shortened)
            && self.causes.len() < KEPT_CAUSES
            && !self.causes.contains(&cause)
        {
            self.causes.push(cause);
        }
        if !line.trim().is_empty() {
            self.tail.truncate(KEPT_LINES - 1);
            self.tail.push_front(line.trim_end().into());
        }
    }

    /// For once the engine has proved to work, whatever it complained of on the way.
    pub fn forget(&mut self) {
        *self = Self { has_worked: true, ..Self::default() };
    }

    /// The engine's own words for what went wrong, or else the last line of one that never worked.
    pub fn cause(&self) -> Option<String> {
        if self.causes.is_empty() {
            return self
                .tail
                .front()
                .filter(|_| !self.has_worked)
                .map(|line| format!("its last line was: {}", shortened(line)));
        }
        Some(self.causes.join("; "))
    }

    pub fn tail(&self) -> String {
        self.tail.iter().rev().map(String::as_str).collect::<Vec<_>>().join("\n")
    }
}

fn cause_in(line: &str) -> Option<&str> {
    let message = without_prefix(line);
    let is_exception = message
        .split_once(": ")
        .is_some_and(|(name, _)| !name.contains(' ') && (name.ends_with("Error") || name.ends_with("Exception")));
    let is_aside = line.contains("WARNING") || line.contains("warning:") || message.starts_with("    ");
    (!is_aside && (is_exception || SIGNS.iter().any(|sign| message.contains(sign)))).then(|| message.trim())
}

/// vLLM starts a line with `(PROCESS pid=N) `, and then perhaps `ERROR DATE [FILE:LINE] `.
fn without_prefix(line: &str) -> &str {
    let after = |text: &'_ str, start: &str, end: &str| text.starts_with(start).then(|| text.find(end)).flatten();
    let line = after(line, "(", ") ").map_or(line, |end| &line[end + 2..]);
    after(line, "ERROR ", "] ").map_or(line, |end| &line[end + 2..])
}

fn shortened(text: &str) -> String {
    text.trim().chars().take(MAX_CAUSE_CHARACTERS).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cause(output: &str) -> String {
        let mut log = EngineLog::default();
        output.lines().for_each(|line| log.add(line));
        log.cause().unwrap_or_default()
    }

    #[test]
    fn the_earliest_error_comes_first_and_warnings_and_source_lines_are_left_out() {
        let output = "WARNING 12-29 [a.py:1] failed to import x: ImportError: no x
(EngineCore pid=7) ERROR 12-29 06:00:00 [core.py:9]     raise ValueError(\"failed to \" + what)
(EngineCore pid=7) ERROR 12-29 06:00:00 [core.py:9] ValueError: No available memory for the cache blocks.
(EngineCore pid=7) ValueError: No available memory for the cache blocks.
(APIServer pid=5) RuntimeError: Engine core initialization failed.";
        assert_eq!(
            cause(output),
            "ValueError: No available memory for the cache blocks.; RuntimeError: Engine core initialization failed."
        );
    }

    #[test]
    fn other_programs_causes_are_found_and_the_last_line_stands_in_for_none() {
        assert_eq!(cause("usage: x\nx: error: unrecognized arguments: --y"), "x: error: unrecognized arguments: --y");
        assert_eq!(
            cause("a\n/bin/python3: No module named vllm\n\n"),
            "its last line was: /bin/python3: No module named vllm"
        );
        assert_eq!(cause(""), "");
    }
}
