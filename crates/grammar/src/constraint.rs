//! Which tokens a grammar allows next.

use std::collections::VecDeque;
use std::sync::{Arc, LazyLock};

use aloft_types::TokenId;
use aloft_types::draw::Allowed;
use aloft_types::protocol::TokenBytes;
use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};

/// The latest grammars of each model stay compiled.
const KEPT_GRAMMARS: usize = 16;
/// At 1 to 2 KiB each, for each sequence.
const MAX_LEXER_STATES: usize = 50_000;
const MAX_QUOTED_CHARACTERS: usize = 300;

/// Compiles grammars for one vocabulary.
pub struct Compiler {
    factory: ParserFactory,
    kept: VecDeque<(Arc<str>, Matcher)>,
}

/// One sequence's place in its grammar.
pub struct Constraint {
    matcher: Matcher,
    end_token: TokenId,
}

impl Compiler {
    pub fn new(TokenBytes { tokens, end_tokens }: &TokenBytes) -> Result<Self, String> {
        let mut words: Vec<Vec<u8>> = tokens.iter().map(|bytes| bytes.to_vec()).collect();
        for &end in end_tokens {
            words[end as usize] = [&[TokTrie::SPECIAL_TOKEN_MARKER], format!("<end{end}>").as_bytes()].concat();
        }
        let trie = TokTrie::from(&TokRxInfo::new(words.len() as u32, end_tokens[0]), &words);
        let environment: TokEnv = Arc::new(ApproximateTokEnv::new(trie.with_eos_tokens(end_tokens)));
        Ok(Self { factory: factory(&environment)?, kept: VecDeque::new() })
    }

    /// `generated` is what the sequence has said so far.
    pub fn start(&mut self, grammar: &Arc<str>, generated: &[TokenId]) -> Result<Constraint, String> {
        let known = self.kept.iter().position(|(other, _)| other == grammar).and_then(|index| self.kept.remove(index));
        let fresh = known.map_or_else(|| compile(&self.factory, grammar), |(_, fresh)| Ok(fresh))?;
        // A shallow clone would share the lexer's limit on states with other requests.
        let mut constraint = Constraint { matcher: fresh.deep_clone(), end_token: self.factory.tok_env().eos_token() };
        self.kept.truncate(KEPT_GRAMMARS - 1);
        self.kept.push_front((Arc::clone(grammar), fresh));
        generated.iter().try_for_each(|&token| constraint.advance(token)).map(|()| constraint)
    }
}

impl Constraint {
    pub fn allowed(&mut self) -> Result<Allowed, String> {
        let bits = self.matcher.compute_mask_or_eos().map_err(complaint)?.as_slice().to_vec();
        if bits.iter().all(|&word| word == 0) {
            return Err("the model has no token that it allows next".into());
        }
        Ok(Allowed { bits, end_token: self.end_token })
    }

    /// Takes any token but an end token.
    pub fn advance(&mut self, token: TokenId) -> Result<(), String> {
        self.matcher.consume_token(token).map_err(complaint)
    }
}

/// Whether a grammar compiles, which does not depend on the model.
pub(crate) fn check(grammar: &str) -> Result<(), String> {
    static BYTES: LazyLock<Result<ParserFactory, String>> =
        LazyLock::new(|| factory(&ApproximateTokEnv::single_byte_env()));
    compile(BYTES.as_ref()?, grammar).map(drop)
}

fn factory(environment: &TokEnv) -> Result<ParserFactory, String> {
    let mut factory = ParserFactory::new_simple(environment).map_err(complaint)?;
    let limits = factory.quiet().limits_mut();
    // A verbose error quotes the answer so far.
    limits.verbose_errors = false;
    limits.max_lexer_states = MAX_LEXER_STATES;
    Ok(factory)
}

fn compile(factory: &ParserFactory, grammar: &str) -> Result<Matcher, String> {
    let matcher = Matcher::new(factory.create_parser(TopLevelGrammar::from_lark(grammar.into())));
    matcher.get_error().map_or(Ok(matcher), |error| Err(complaint(error)))
}

/// llguidance's words, less its place in our grammar and its advice about options that clients cannot set.
fn complaint(error: impl ToString) -> String {
    let text = error.to_string();
    let cause = text.split_once("failed to compile JSON schema: ").map_or(&*text, |(_, cause)| cause);
    let is_quotation =
        |line: &&str| line.trim_start().trim_start_matches(char::is_numeric).trim_start().starts_with('|');
    let cause = cause.lines().take_while(|line| !is_quotation(line)).map(str::trim).collect::<Vec<_>>().join(" ");
    if cause.starts_with("oneOf constraints") {
        return "the keyword `oneOf` has branches that may overlap; use `anyOf`".into();
    }
    if cause.contains("NoExtensionBias") {
        return "it allows no value from here on, as when a `$ref` leads only to itself".into();
    }
    let cause =
        cause.replace("Unimplemented keys:", "it has the keywords").replace("Unknown format:", "it has the `format`");
    cause.chars().take(MAX_QUOTED_CHARACTERS).collect()
}
