//! Guesses a sequence's next token from where its latest tokens have come before.

use std::collections::VecDeque;
use std::sync::Arc;

use aloft_types::TokenId;
use aloft_types::guess::Basis;

/// Longer repeats are not told apart.
const LONGEST_COMPARED: usize = 24;
/// Of a prompt's end, or of an answer's.
const MOST_SEARCHED_TOKENS: usize = 1 << 17;
const RECENT_TOKENS: usize = 1 << 15;
const MOST_SCOPES: usize = 64;
/// So many of a prompt's last tokens are kept before its answer, for the next answer's start to match.
const PROMPT_TAIL: usize = 4;
const END_OF_ANSWER: TokenId = TokenId::MAX;

#[derive(Clone)]
pub struct Lookup {
    prompt: Arc<[TokenId]>,
    generated: Vec<TokenId>,
    recent: Arc<[TokenId]>,
    best: Option<Repeat>,
}

#[derive(Clone, Copy)]
struct Repeat {
    text: Text,
    /// The place of the token that followed it.
    next: usize,
    length: usize,
}

#[derive(Clone, Copy, PartialEq)]
enum Text {
    Generated,
    Prompt,
    Recent,
}

impl Lookup {
    pub fn new(prompt: &Arc<[TokenId]>, generated: &[TokenId], recent: Arc<[TokenId]>) -> Self {
        let mut lookup = Self { prompt: Arc::clone(prompt), generated: generated.to_vec(), recent, best: None };
        lookup.search();
        lookup
    }

    /// The tokens that it has been given, after the prompt.
    pub fn generated(&self) -> usize {
        self.generated.len()
    }

    pub fn guess(&self) -> Option<(TokenId, Basis)> {
        let Repeat { text, next, length } = self.best?;
        let token = self.text(text).get(next).filter(|&&token| token != END_OF_ANSWER)?;
        Some((*token, Basis::Repeat { length, is_from_another_answer: text == Text::Recent }))
    }

    /// The longest repeat stays the longest for as long as it goes on.
    pub fn push(&mut self, token: TokenId) {
        let goes_on = self.guess().is_some_and(|(guess, _)| guess == token);
        self.generated.push(token);
        self.best =
            self.best.filter(|_| goes_on).map(|best| Repeat { next: best.next + 1, length: best.length + 1, ..best });
        if self.guess().is_none() {
            self.search();
        }
    }

    /// Of repeats that are equally long, it takes the latest in the nearest text.
    fn search(&mut self) {
        let latest = Vec::from_iter(self.prompt.iter().chain(&self.generated).rev().take(LONGEST_COMPARED).copied());
        let mut best: Option<Repeat> = None;
        'texts: for text in [Text::Generated, Text::Prompt, Text::Recent] {
            let tokens = self.text(text);
            let first = tokens.len().saturating_sub(MOST_SEARCHED_TOKENS) + 1;
            for next in (first..tokens.len()).rev().filter(|&next| tokens[next - 1] == latest[0]) {
                let length = tokens[..next].iter().rev().zip(&latest).take_while(|(a, b)| a == b).count();
                if best.is_none_or(|best| length > best.length) && tokens[next] != END_OF_ANSWER {
                    best = Some(Repeat { text, next, length });
                    if length == latest.len() {
                        break 'texts;
                    }
                }
            }
        }
        self.best = best;
    }

    fn text(&self, text: Text) -> &[TokenId] {
        match text {
            Text::Generated => &self.generated,
            Text::Prompt => &self.prompt,
            Text::Recent => &self.recent,
        }
    }
}

/// The latest answers in each cache scope, with the scope that answered last at the back.
#[derive(Default)]
pub struct RecentAnswers(VecDeque<Scope>);

struct Scope {
    name: Arc<str>,
    tokens: VecDeque<TokenId>,
    /// A copy of those, made when one is first wanted.
    shared: Option<Arc<[TokenId]>>,
}

impl RecentAnswers {
    pub fn of(&mut self, scope: &str) -> Arc<[TokenId]> {
        let Some(Scope { tokens, shared, .. }) = self.0.iter_mut().find(|own| &*own.name == scope) else {
            return Arc::default();
        };
        Arc::clone(shared.get_or_insert_with(|| tokens.iter().copied().collect()))
    }

    pub fn add(&mut self, name: Arc<str>, prompt: &[TokenId], answer: &[TokenId]) {
        let known = self.0.iter().position(|own| own.name == name).and_then(|index| self.0.remove(index));
        let mut tokens = known.map(|scope| scope.tokens).unwrap_or_default();
        let answer = &answer[..answer.len().min(RECENT_TOKENS / 2)];
        tokens.extend(prompt[prompt.len().saturating_sub(PROMPT_TAIL)..].iter().chain(answer).chain([&END_OF_ANSWER]));
        tokens.drain(..tokens.len().saturating_sub(RECENT_TOKENS));
        if self.0.len() == MOST_SCOPES {
            self.0.pop_front();
        }
        self.0.push_back(Scope { name, tokens, shared: None });
    }
}
