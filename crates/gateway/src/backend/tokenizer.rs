//! `/tokenize` and `/detokenize`: by the gateway where it knows a model's text, and otherwise by the model's server.

use std::sync::Arc;

use aloft_types::{ApiError, ErrorKind};
use aloft_wire::Envelope;
use aloft_wire::tokenizer::{Spelling, Subject, Text, TokenizerReply, TokenizerRequest};
use serde_json::{Value, json};

use super::any::{Backend, Work};
use crate::accounts::WorkloadState;
use crate::resources::Held;

const TOKENIZE: &str = "/tokenize";
const DETOKENIZE: &str = "/detokenize";

impl Backend {
    /// The reply's JSON.
    pub async fn run_tokenizer(
        &self,
        request: Held<TokenizerRequest>,
        workload: &WorkloadState,
    ) -> Result<Held<String>, ApiError> {
        let Held { value: TokenizerRequest { subject, spelling, .. }, memory } = request;
        let size = memory.bytes();
        let reply = match (subject, self) {
            (Subject::Text(text), Self::Native(model)) if model.has_text() => {
                model.tokenize_text(text, spelling, workload).await?
            }
            (Subject::Tokens(ids), Self::Native(model)) if model.has_text() => model.detokenize(ids, workload).await?,
            (Subject::Text(text), _) => self.ask_for_tokens(text.body(), spelling, workload).await?,
            (Subject::Tokens(ids), _) => {
                let reply = self.ask(DETOKENIZE, json!({ "tokens": ids }), workload).await?;
                TokenizerReply::of_detokenize(&reply).ok_or_else(|| self.lacks(DETOKENIZE))?
            }
            (Subject::Chat(envelope), _) => {
                self.tokenize_chat(&Arc::new(Held { value: *envelope, memory }), spelling, workload).await?
            }
        };
        let (resources, context) = (workload.resources(), self.context());
        let json = resources.cpu.run_on_json(size, move || reply.render(spelling, context)).await?;
        Ok(Held { memory: resources.hold_answer(json.len()), value: json })
    }

    /// It is prepared as a chat completion is, so it passes the same checks and gets the same prompt.
    async fn tokenize_chat(
        &self,
        envelope: &Arc<Held<Envelope>>,
        spelling: Spelling,
        workload: &WorkloadState,
    ) -> Result<TokenizerReply, ApiError> {
        let (cpu, size) = (workload.resources().cpu, envelope.memory.bytes());
        let prompt = match self.prepare(envelope, &workload.settings.name, cpu).await?.work {
            Work::Native { model, request, .. } => return model.tokenize_chat(request, spelling, workload).await,
            Work::Rendered { request, .. } => cpu.run_on_json(size, move || Ok(request.prompt())).await?,
            Work::Upstream { request, .. } => cpu.run_on_json(size, move || Ok(request.prompt())).await?,
        };
        match self.ask_for_tokens(prompt.clone(), spelling, workload).await? {
            // llama-server finds nothing to tokenize in `messages`, and has another route that renders them.
            TokenizerReply::Tokens { ids, .. } if ids.is_empty() => {
                let rendered = self.ask("/apply-template", prompt, workload).await?;
                let text = rendered["prompt"].as_str().ok_or_else(|| self.lacks("way to tokenize `messages`"))?;
                let text = Text { text: text.into(), adds_special_tokens: true };
                self.ask_for_tokens(text.body(), spelling, workload).await
            }
            reply => Ok(reply),
        }
    }

    async fn ask_for_tokens(
        &self,
        mut body: Value,
        spelling: Spelling,
        workload: &WorkloadState,
    ) -> Result<TokenizerReply, ApiError> {
        if let Some(key) = spelling.key() {
            body[key] = true.into();
        }
        let reply = self.ask(TOKENIZE, body, workload).await?;
        TokenizerReply::of_tokenize(&reply, spelling).ok_or_else(|| self.lacks(TOKENIZE))
    }

    async fn ask(&self, path: &str, body: Value, workload: &WorkloadState) -> Result<Value, ApiError> {
        match self {
            Self::Native(model) => model.ask_engine(path, body, workload).await,
            Self::Upstream(upstream) => upstream.ask(path, body, workload).await,
        }
    }

    fn lacks(&self, what: &str) -> ApiError {
        ApiError::new(ErrorKind::Unsupported, format!("the server of `{}` has no {what}", self.name())).at("model")
    }
}
