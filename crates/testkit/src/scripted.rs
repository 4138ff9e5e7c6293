//! A model that says what it is told to, when it is told to.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use aloft_types::TokenId;
use aloft_types::model::{Chunk, Model, ModelError, PAGE_TOKENS, PageId, Pass, Work};
use parking_lot::{Condvar, Mutex};

use crate::tiny::{END, VOCABULARY};

/// It keeps tokens where a real model keeps keys and values, and reads its context back from there.
/// So a mistake in paging changes what it says.
#[derive(Clone)]
pub struct Scripted {
    script: Script,
    pages: HashMap<PageId, [TokenId; PAGE_TOKENS]>,
    controls: Controls,
}

#[derive(Clone)]
enum Script {
    Babble,
    Fixed(Vec<TokenId>),
    Computed { vocabulary: usize, next: Arc<NextToken> },
}

type NextToken = dyn Fn(&[TokenId]) -> TokenId + Send + Sync;

#[derive(Clone, Default)]
pub struct Controls(Arc<(Mutex<State>, Condvar)>);

#[derive(Default)]
struct State {
    /// `None` for no limit.
    allowed_steps: Option<usize>,
    fault: Option<Fault>,
    /// The fault is repeated at every step.
    is_fault_lasting: bool,
    fails_next_resize: bool,
    is_lost: bool,
    /// For each step that has begun, the number of tokens in each chunk.
    steps: Vec<Vec<usize>>,
}

#[derive(Clone, Copy)]
pub enum Fault {
    Error,
    /// An error that the device does not recover from.
    Lost,
    NotANumber,
    Panic,
}

impl Scripted {
    /// Says `script`, then the tiny tokenizer's end token.
    pub fn saying(script: &[TokenId]) -> Self {
        Self { script: Script::Fixed(script.to_vec()), ..Self::babbling() }
    }

    /// Says letters for ever, with odds that depend on the whole context.
    pub fn babbling() -> Self {
        Self { script: Script::Babble, pages: HashMap::new(), controls: Controls::default() }
    }

    /// For any tokenizer. `next` gives the token that follows a context.
    pub fn computing(vocabulary: usize, next: impl Fn(&[TokenId]) -> TokenId + Send + Sync + 'static) -> Self {
        Self { script: Script::Computed { vocabulary, next: Arc::new(next) }, ..Self::babbling() }
    }

    pub fn controls(&self) -> Controls {
        self.controls.clone()
    }

    fn logits(&self, context: &[TokenId]) -> Vec<f32> {
        let vocabulary = if let Script::Computed { vocabulary, .. } = self.script { vocabulary } else { VOCABULARY };
        let mut logits = vec![-50.0; vocabulary];
        match &self.script {
            Script::Babble => {
                let mut hasher = DefaultHasher::new();
                context.hash(&mut hasher);
                let mut random = fastrand::Rng::with_seed(hasher.finish());
                logits[usize::from(b'a')..=usize::from(b'z')].fill_with(|| random.f32() * 3.0);
            }
            Script::Fixed(script) => {
                let said = (0..=script.len()).rfind(|&count| context.ends_with(&script[..count])).unwrap_or(0);
                logits[script.get(said).copied().unwrap_or(END) as usize] = 0.0;
            }
            Script::Computed { next, .. } => logits[next(context) as usize] = 0.0,
        }
        logits
    }
}

impl Model for Scripted {
    fn forward(
        &mut self,
        chunks: &[Chunk<'_>],
        emit: &mut dyn FnMut(&[f32]),
        interrupt: &mut dyn FnMut() -> bool,
    ) -> Result<Pass, ModelError> {
        // A worker times a new model on token 0, and that is no step.
        if chunks.iter().flat_map(|chunk| chunk.tokens).all(|&token| token == 0) {
            return Ok(Pass::Complete);
        }
        let fault = self.controls.begin_step(chunks);
        if interrupt() {
            return Ok(Pass::Interrupted);
        }
        for chunk in chunks {
            match fault {
                Some(Fault::Error | Fault::Lost) => return Err("scripted fault".into()),
                Some(Fault::Panic) => panic!("scripted fault"),
                Some(Fault::NotANumber) | None => {}
            }
            for (position, &token) in chunk.positions().zip(chunk.tokens) {
                self.pages.entry(chunk.pages[position / PAGE_TOKENS]).or_default()[position % PAGE_TOKENS] = token;
            }
            let context: Vec<TokenId> =
                chunk.pages[..chunk.end().div_ceil(PAGE_TOKENS)].iter().flat_map(|page| self.pages[page]).collect();
            for position in chunk.logit_positions() {
                emit(&if fault.is_some() { vec![f32::NAN; VOCABULARY] } else { self.logits(&context[..=position]) });
            }
        }
        Ok(Pass::Complete)
    }

    fn resize_cache(&mut self, kv_pages: usize) -> Result<(), ModelError> {
        if std::mem::take(&mut self.controls.0.0.lock().fails_next_resize) {
            return Err("scripted fault".into());
        }
        self.pages.retain(|&page, _| (page as usize) < kv_pages);
        Ok(())
    }

    fn is_lost(&self) -> bool {
        self.controls.0.0.lock().is_lost
    }

    fn work(&self) -> Work {
        Work { per_token: 1_000, per_attended_position: 1, per_logit_row: 100 }
    }
}

impl Controls {
    /// Lets the model run until `steps` steps in all have ended. The next one begins, and waits.
    pub fn allow_until(&self, steps: usize) {
        self.edit(|state| state.allowed_steps = Some(steps));
    }

    pub fn allow_all(&self) {
        self.edit(|state| state.allowed_steps = None);
    }

    /// The next step to be let through goes wrong.
    pub fn inject(&self, fault: Fault) {
        self.edit(|state| state.fault = Some(fault));
    }

    /// Every step goes wrong, until [`Self::recover`].
    pub fn keep_failing(&self, fault: Fault) {
        self.edit(|state| (state.fault, state.is_fault_lasting) = (Some(fault), true));
    }

    pub fn recover(&self) {
        self.edit(|state| (state.fault, state.is_fault_lasting) = (None, false));
    }

    pub fn fail_next_resize(&self) {
        self.edit(|state| state.fails_next_resize = true);
    }

    /// For each step that has begun, the number of tokens in each chunk.
    pub fn steps(&self) -> Vec<Vec<usize>> {
        self.0.0.lock().steps.clone()
    }

    pub fn await_steps_begun(&self, count: usize) {
        crate::eventually(|| (self.steps().len() >= count).then_some(()));
    }

    fn edit(&self, edit: impl FnOnce(&mut State)) {
        edit(&mut self.0.0.lock());
        self.0.1.notify_all();
    }

    fn begin_step(&self, chunks: &[Chunk<'_>]) -> Option<Fault> {
        let mut state = self.0.0.lock();
        state.steps.push(chunks.iter().map(|chunk| chunk.tokens.len()).collect());
        self.0.1.wait_while(&mut state, |state| state.allowed_steps.is_some_and(|allowed| state.steps.len() > allowed));
        state.is_lost |= matches!(state.fault, Some(Fault::Lost));
        if state.is_fault_lasting { state.fault } else { state.fault.take() }
    }
}
