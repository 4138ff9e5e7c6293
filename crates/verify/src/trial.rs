//! Running the prompts on one model.

use std::time::{Duration, Instant};

use aloft_engine::{Engine, Forced, run_forced};
use aloft_text::{Detokenizer, ModelText};
use aloft_types::model::{Model, ModelError};
use aloft_types::protocol::{Report, Sequence, SequenceId, Update};
use aloft_types::{BatchLimits, Conversation, Cut, Format, TokenId};

use crate::agreement::{Agreement, Trace};
use crate::cases::{Case, pairs};
use crate::outcome::{Outcome, share};
use crate::transcript::{Answer, Position, Transcript};

/// A model's side of the prompts. It can be made before the model is loaded.
pub struct Subject<'a> {
    text: &'a ModelText,
    cases: &'a [Case],
    prompts: Vec<Vec<TokenId>>,
    /// 0 for an encoder.
    answer_tokens: usize,
}

/// What the reference made of each prompt.
pub struct Reference {
    prompts: Vec<Vec<TokenId>>,
    answers: Vec<Vec<TokenId>>,
    texts: Vec<String>,
    /// For each token of each answer in turn, or for each of an encoder's texts.
    traces: Vec<Trace>,
}

/// A model that has answered every prompt.
struct Run {
    model: Box<dyn Model>,
    answers: Vec<Vec<TokenId>>,
    time: Duration,
}

impl<'a> Subject<'a> {
    pub fn new(
        text: &'a ModelText,
        cases: &'a [Case],
        context: usize,
        answer_tokens: usize,
        reads_pairs: bool,
    ) -> Result<Self, String> {
        let inputs: Vec<(&Case, Option<String>)> = match reads_pairs {
            true => pairs(cases).map(|(case, document)| (case, Some(document))).collect(),
            false => cases.iter().map(|case| (case, None)).collect(),
        };
        let cut = Some(Cut::at(context));
        let prompt = |(case, document): (&Case, Option<String>)| {
            let tokens = match document {
                Some(document) => {
                    text.encoder_input(Some(&case.text()), None, cut, context).and_then(|input| input.encode(&document))
                }
                _ if answer_tokens == 0 => {
                    text.encoder_input(None, None, cut, context).and_then(|input| input.encode(&case.text()))
                }
                _ if text.can_chat() => text
                    .encode_chat(&Conversation::from(case.messages.clone()), &Format::Text, context)
                    .map(|prompt| prompt.tokens),
                _ => text.encode_prompt(&case.text(), context),
            };
            match tokens.map_err(|error| format!("the prompt on {}: {error}", case.place))? {
                tokens if !tokens.is_empty() && tokens.len() + answer_tokens <= context => Ok(tokens),
                tokens => Err(format!(
                    "the prompt on {} has {} tokens, and with its answer must fit a context of {context}",
                    case.place,
                    tokens.len()
                )),
            }
        };
        Ok(Self { text, cases, prompts: inputs.into_iter().map(prompt).collect::<Result<_, _>>()?, answer_tokens })
    }

    /// The most tokens that any prompt and its answer have.
    pub fn longest(&self) -> usize {
        self.prompts.iter().map(Vec::len).max().unwrap_or_default() + self.answer_tokens
    }

    pub fn set_reference(
        &self,
        model: Box<dyn Model>,
        batch: BatchLimits,
        kv_pages: usize,
    ) -> Result<(Reference, Outcome), ModelError> {
        let Run { mut model, answers, time } = self.answer(model, batch, kv_pages)?;
        let (mut traces, is_encoder) = (Vec::new(), model.is_encoder());
        let mut trace =
            |row: &[f32]| traces.push(if is_encoder { Trace::Vector(row.into()) } else { Trace::of_logits(row) });
        lead(&mut *model, (batch, kv_pages), &self.prompts, &answers, &mut trace)?;
        let texts = answers.iter().map(|answer| self.spell(answer)).collect();
        let reference = Reference { prompts: self.prompts.clone(), answers, texts, traces };
        let outcome = self.outcome(&reference, &reference.answers, time, None);
        Ok((reference, outcome))
    }

    /// Runs the prompts, and keeps no more than OpenAI's API would show.
    pub fn transcribe(
        &self,
        model: Box<dyn Model>,
        batch: BatchLimits,
        kv_pages: usize,
    ) -> Result<Transcript, ModelError> {
        let (reference, Outcome { tokens, time, .. }) = self.set_reference(model, batch, kv_pages)?;
        let mut transcript = Transcript { tokens, time, ..Transcript::default() };
        let mut distributions = Vec::new();
        for trace in reference.traces {
            match trace {
                Trace::Tokens(likeliest) => distributions.push(likeliest),
                Trace::Vector(values) => transcript.vectors.push(values),
            }
        }
        let vocabulary = self.text.vocabulary();
        let bytes =
            |token: TokenId| if vocabulary.is_special(token) { Vec::new() } else { vocabulary.bytes(token).to_vec() };
        let position = |(&token, likeliest): (&TokenId, Vec<(usize, f64)>)| {
            let alternatives = likeliest.into_iter().map(|(other, probability)| (bytes(other as TokenId), probability));
            Position::new(&bytes(token), alternatives)
        };
        let mut distributions = distributions.into_iter();
        for (tokens, text) in reference.answers.iter().zip(reference.texts).filter(|_| self.answer_tokens > 0) {
            // Even an empty answer has the row of its first token.
            let own: Vec<_> = distributions.by_ref().take(tokens.len().max(1)).collect();
            transcript.answers.push(Answer { text, positions: tokens.iter().zip(own).filter_map(position).collect() });
        }
        Ok(transcript)
    }

    /// `is_comparable` says that the model's rows mean what the reference's do.
    pub fn compare(
        &self,
        model: Box<dyn Model>,
        batch: BatchLimits,
        kv_pages: usize,
        reference: &Reference,
        is_comparable: bool,
    ) -> Result<Outcome, ModelError> {
        let Run { mut model, answers, time } = self.answer(model, batch, kv_pages)?;
        let mut agreement = Agreement::default();
        let mut traces = reference.traces.iter();
        if is_comparable {
            let mut compare = |row: &[f32]| {
                if let Some(trace) = traces.next() {
                    agreement.add(trace, row);
                }
            };
            lead(&mut *model, (batch, kv_pages), &self.prompts, &reference.answers, &mut compare)?;
        }
        Ok(self.outcome(reference, &answers, time, is_comparable.then_some(agreement)))
    }

    /// Whether its tokenizer gave the very tokens that the reference's did, for the same text.
    pub fn shares_tokens_with(&self, reference: &Reference) -> bool {
        let is_spelt_alike =
            reference.answers.iter().zip(&reference.texts).all(|(answer, text)| self.spell(answer) == *text);
        if self.answer_tokens == 0 { self.prompts == reference.prompts } else { is_spelt_alike }
    }

    fn answer(&self, model: Box<dyn Model>, batch: BatchLimits, kv_pages: usize) -> Result<Run, ModelError> {
        let mut engine = Engine::new(model, batch, kv_pages);
        let mut report = Report::new();
        for (index, prompt) in self.prompts.iter().enumerate() {
            let end_tokens = self.text.end_tokens().to_vec();
            let sequence = Sequence { end_tokens, ..Sequence::greedy(index as u64, prompt, self.answer_tokens) };
            engine.start(sequence, None, &mut report);
        }
        let (started, mut answers) = (Instant::now(), vec![Vec::new(); self.prompts.len()]);
        while engine.urgency().is_some() {
            engine.step(&mut |more| report.extend(more), &mut |_| false);
        }
        for (SequenceId(index), update) in report {
            match update {
                Update::Token { id, .. } => answers[index as usize].push(id),
                Update::Ended(ref ending) if let Some(problem) = ending.problem() => return Err(problem.into()),
                _ => {}
            }
        }
        Ok(Run { model: engine.into_model(), answers, time: started.elapsed() })
    }

    fn outcome(
        &self,
        reference: &Reference,
        answers: &[Vec<TokenId>],
        time: Duration,
        agreement: Option<Agreement>,
    ) -> Outcome {
        let texts: Vec<String> =
            answers.iter().filter(|_| self.answer_tokens > 0).map(|answer| self.spell(answer)).collect();
        Outcome {
            agreement,
            same_answers: share(texts.iter().zip(&reference.texts).map(|(ours, theirs)| ours == theirs)),
            accuracy: share(self.cases.iter().zip(&texts).filter_map(|(case, text)| case.is_met_by(text))),
            tokens: self.prompts.iter().chain(answers).map(Vec::len).sum(),
            time,
        }
    }

    fn spell(&self, tokens: &[TokenId]) -> String {
        let mut detokenizer = Detokenizer::fresh(self.text.vocabulary());
        tokens.iter().map(|&token| detokenizer.push(token, None).text).collect::<String>() + &detokenizer.finish().text
    }
}

/// Hands `emit` the row that predicts each token of each answer, or an encoder's one row for each prompt.
fn lead(
    model: &mut dyn Model,
    room: (BatchLimits, usize),
    prompts: &[Vec<TokenId>],
    answers: &[Vec<TokenId>],
    emit: &mut dyn FnMut(&[f32]),
) -> Result<(), ModelError> {
    for (prompt, answer) in prompts.iter().zip(answers) {
        let all = [prompt, &answer[..answer.len().saturating_sub(1)]].concat();
        let sequence = Forced { prompt: &all, logits_from: prompt.len() - 1, decoded: &[] };
        run_forced(model, room, &[sequence], emit, &|| ())?;
    }
    Ok(())
}
