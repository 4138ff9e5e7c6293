//! `/tokenize` and `/detokenize`, for a model whose text the gateway knows.

use std::sync::Arc;

use aloft_types::{ApiError, ErrorKind, Request, TokenId};
use aloft_wire::tokenizer::{Spelling, Text, TokenizerReply, piece};

use super::model::NativeModel;
use super::prompt::{self, LONG_INPUT_BYTES};
use crate::accounts::WorkloadState;

/// Clients tokenize a text to learn whether it fits, so it may have this many tokens even with a shorter context.
const LEAST_LIMIT_TOKENS: usize = 131_072;

impl NativeModel {
    pub async fn tokenize_text(
        self: &Arc<Self>,
        Text { text, adds_special_tokens }: Text,
        spelling: Spelling,
        workload: &WorkloadState,
    ) -> Result<TokenizerReply, ApiError> {
        let job = self.run_tokenizer(text.len() > LONG_INPUT_BYTES, workload, move |model| {
            let ids = match adds_special_tokens {
                true => model.text().encode_prompt(&text, model.token_limit()),
                false => model.text().encode_bare(&text, model.token_limit()),
            };
            model.spell(ids, spelling)
        });
        job.await
    }

    /// The prompt that a chat completion would have.
    pub async fn tokenize_chat(
        self: &Arc<Self>,
        request: Arc<Request>,
        spelling: Spelling,
        workload: &WorkloadState,
    ) -> Result<TokenizerReply, ApiError> {
        let job = self.run_tokenizer(prompt::is_long(&request), workload, move |model| {
            let chat = request.conversation().expect("it was read as a chat completion");
            let prompt = model.text().encode_chat(chat, &request.format, model.token_limit());
            model.spell(prompt.map(|prompt| prompt.tokens), spelling)
        });
        job.await
    }

    pub async fn detokenize(
        self: &Arc<Self>,
        ids: Vec<TokenId>,
        workload: &WorkloadState,
    ) -> Result<TokenizerReply, ApiError> {
        if ids.len() > self.token_limit() {
            return Err(self.too_many_tokens().at("tokens"));
        }
        let job = self.run_tokenizer(size_of_val(&ids[..]) > LONG_INPUT_BYTES, workload, move |model| {
            prompt::check_ids(model, ids.iter().copied()).map_err(|error| error.at("tokens"))?;
            model.text().decode(&ids).map(TokenizerReply::Text)
        });
        job.await
    }

    /// It takes a place in the queue, since that is what bounds tokenizing.
    async fn run_tokenizer(
        self: &Arc<Self>,
        is_long: bool,
        workload: &WorkloadState,
        job: impl FnOnce(&Self) -> Result<TokenizerReply, ApiError> + Send + 'static,
    ) -> Result<TokenizerReply, ApiError> {
        let _permit = self.enter_queue(&workload.arrival(1), "model")?;
        let model = Arc::clone(self);
        workload.resources().cpu.run(is_long, move |_| job(&model)).await
    }

    fn spell(&self, ids: Result<Vec<TokenId>, ApiError>, spelling: Spelling) -> Result<TokenizerReply, ApiError> {
        let ids = match ids {
            Ok(ids) if ids.len() <= self.token_limit() => ids,
            Err(error) if error.kind != ErrorKind::ContextLengthExceeded => return Err(error),
            _ => return Err(self.too_many_tokens()),
        };
        let spellings = match spelling {
            Spelling::None => Vec::new(),
            Spelling::Names => ids.iter().map(|&id| self.text().token_name(id).into()).collect(),
            Spelling::Pieces => ids.iter().map(|&id| piece(&self.text().vocabulary().bytes(id))).collect(),
        };
        Ok(TokenizerReply::Tokens { ids, spellings, context: None })
    }

    fn token_limit(&self) -> usize {
        self.context().max(LEAST_LIMIT_TOKENS)
    }

    fn too_many_tokens(&self) -> ApiError {
        let message = format!("the input has more than {} tokens; send it in parts", self.token_limit());
        ApiError::new(ErrorKind::InvalidValue, message)
    }
}
