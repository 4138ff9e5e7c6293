//! Which tokens a grammar allows next.

use std::collections::VecDeque;
use std::ops::ControlFlow;
use std::panic::catch_unwind;
use std::sync::{Arc, LazyLock, OnceLock};

use aloft_types::draw::Allowed;
use aloft_types::protocol::TokenBytes;
use aloft_types::{Priority, TokenId};
use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{CancellationHandle, Matcher, ParserFactory};
use parking_lot::Mutex;

use crate::pool::Pool;

/// The latest grammars of each model stay compiled.
const KEPT_GRAMMARS: usize = 16;
/// At 1 to 2 KiB each, for each sequence.
const MAX_LEXER_STATES: usize = 50_000;
/// Forced text allows only the tokens that spell its start, so a wider mask is not searched for any.
const WIDEST_FORCING_MASK: u32 = 256;
const MAX_QUOTED_CHARACTERS: usize = 300;

/// Compiles grammars for one vocabulary.
pub struct Compiler {
    factory: ParserFactory,
    kept: Mutex<VecDeque<(Arc<str>, Arc<Compiled>)>>,
}

/// The first thread to want a grammar compiles it, and holds up only those that want the same one.
type Compiled = OnceLock<Result<Mutex<Matcher>, String>>;

/// A [`Compiler`] that is built on a pool's thread, since indexing a vocabulary is slow.
pub struct LazyCompiler {
    token_bytes: Arc<TokenBytes>,
    compiler: OnceLock<Result<Compiler, String>>,
}

/// The first token of some text that a grammar forces.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Forced {
    pub token: TokenId,
    /// It is all of that text.
    pub is_last: bool,
}

/// One sequence's place in its grammar.
#[derive(Clone)]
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
        Ok(Self { factory: factory(&environment)?, kept: Mutex::default() })
    }

    /// `generated` is what the sequence has said so far.
    pub fn start(&self, grammar: &Arc<str>, generated: &[TokenId]) -> Result<Constraint, String> {
        let compiled = self.keep(grammar);
        let fresh = compiled.get_or_init(|| compile(&self.factory, grammar).map(Mutex::new)).as_ref()?;
        // A shallow clone would share the lexer's limit on states with other requests.
        let matcher = fresh.lock().deep_clone().into_cancellable();
        let mut constraint = Constraint { matcher, end_token: self.factory.tok_env().eos_token() };
        generated.iter().try_for_each(|&token| constraint.advance(token)).map(|()| constraint)
    }

    fn keep(&self, grammar: &Arc<str>) -> Arc<Compiled> {
        let mut kept = self.kept.lock();
        let known = kept.iter().position(|(other, _)| other == grammar).and_then(|index| kept.remove(index));
        let compiled = known.map_or_else(Arc::default, |(_, compiled)| compiled);
        kept.push_front((Arc::clone(grammar), Arc::clone(&compiled)));
        let evicted = if kept.len() > KEPT_GRAMMARS { kept.pop_back() } else { None };
        // Freeing a large grammar is slow, so the lock goes first.
        drop((kept, evicted));
        compiled
    }
}

impl LazyCompiler {
    /// The work begins at once, and at the highest priority, since every workload may wait for it.
    pub fn start(pool: &Arc<Pool>, token_bytes: Arc<TokenBytes>) -> Arc<Self> {
        let lazy = Arc::new(Self { token_bytes, compiler: OnceLock::new() });
        let own = Arc::clone(&lazy);
        pool.lane(&"".into(), Priority::Critical).submit(move || {
            let _ = own.get();
            ControlFlow::Break(())
        });
        lazy
    }

    pub(crate) fn get(&self) -> Result<&Compiler, String> {
        let token_bytes = &*self.token_bytes;
        let crashed = |_| Err("the grammar compiler failed on the model's vocabulary".into());
        let build = || catch_unwind(|| Compiler::new(token_bytes)).unwrap_or_else(crashed);
        self.compiler.get_or_init(build).as_ref().map_err(String::clone)
    }
}

impl Constraint {
    /// Lets another thread stop the work on a mask, for good.
    pub(crate) fn cancellation(&self) -> Option<CancellationHandle> {
        self.matcher.cancellation_handle()
    }

    pub fn allowed(&mut self) -> Result<Allowed, String> {
        let bits = self.matcher.compute_mask_or_eos().map_err(complaint)?.as_slice().to_vec();
        if bits.iter().all(|&word| word == 0) {
            return Err("the model has no token that it allows next".into());
        }
        Ok(Allowed { bits, end_token: self.end_token })
    }

    /// `allowed` is its present mask.
    pub(crate) fn forced(&self, allowed: &Allowed) -> Option<Forced> {
        if allowed.bits.iter().map(|word| word.count_ones()).sum::<u32>() > WIDEST_FORCING_MASK {
            return None;
        }
        // Finding the text moves a parser past it.
        let text = self.matcher.clone().compute_ff_bytes();
        let tokens = self.matcher.tok_env().ok()?.tok_trie().greedy_tokenize(&text);
        tokens.first().filter(|&&token| allowed.has(token)).map(|&token| Forced { token, is_last: tokens.len() == 1 })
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
    if cause.contains("NoExtensionBias") {
        return "it allows no value from here on, as when a `$ref` leads only to itself".into();
    }
    cause.chars().take(MAX_QUOTED_CHARACTERS).collect()
}
