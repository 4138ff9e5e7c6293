//! Comparing two models by no more than OpenAI's API shows: answers, each token's likeliest alternatives, and vectors.
//!
//! That API cannot lead a model through another's answer. So two answers are compared for as long as they are the same,
//! and at the token where they part.

use std::time::Duration;

use serde_json::Value;

use crate::agreement::{Agreement, Likeliest, Trace};
use crate::cases::Case;
use crate::outcome::{Outcome, share};

/// Keeps a score of exactly 0 or 1 from having infinite odds.
const LEAST_PROBABILITY: f32 = 1e-7;

/// All that a model made of the prompts.
#[derive(Default)]
pub struct Transcript {
    pub(crate) answers: Vec<Answer>,
    /// An encoder's. A reranker's each hold one logit.
    pub(crate) vectors: Vec<Vec<f32>>,
    pub tokens: usize,
    pub time: Duration,
}

pub(crate) struct Answer {
    pub text: String,
    /// Empty if the model gave no logprobs.
    pub positions: Vec<Position>,
}

pub(crate) struct Position {
    token: Vec<u8>,
    likeliest: Likeliest,
}

impl Transcript {
    /// `replies` are whole replies from one endpoint, in the order of the prompts.
    pub fn of_replies(replies: &[Value], time: Duration) -> Result<Self, String> {
        let mut transcript = Self { time, ..Self::default() };
        let mut scores = Vec::new();
        for reply in replies {
            if let Some(choice) = reply["choices"].get(0) {
                transcript.answers.push(answer(choice));
            } else if let Some(values) = reply["data"][0]["embedding"].as_array() {
                transcript.vectors.push(values.iter().filter_map(Value::as_f64).map(|value| value as f32).collect());
            } else {
                let score = reply["results"][0]["relevance_score"].as_f64();
                scores.push(score.ok_or("gave a reply with no answer, no list of numbers and no score")? as f32);
            }
        }
        // llama-server's scores are logits already.
        let are_probabilities = scores.iter().all(|score| (0.0..=1.0).contains(score));
        transcript
            .vectors
            .extend(scores.into_iter().map(|score| vec![if are_probabilities { logit(score) } else { score }]));
        Ok(transcript)
    }

    /// As the reference, or for a model that is compared with none.
    pub fn outcome(&self, cases: &[Case]) -> Outcome {
        Outcome {
            agreement: None,
            same_answers: share(self.answers.iter().map(|_| true)),
            accuracy: share(cases.iter().zip(&self.answers).filter_map(|(case, answer)| case.is_met_by(&answer.text))),
            tokens: self.tokens,
            time: self.time,
        }
    }

    /// Also says why there is no agreement, if there is none.
    pub fn compare(&self, reference: &Self, cases: &[Case]) -> (Outcome, Option<&'static str>) {
        let agreement = self.agreement(reference);
        let same_answers = share(self.pairs(reference).map(|(ours, theirs)| ours.is_same_text(theirs)));
        (Outcome { agreement: agreement.ok(), same_answers, ..self.outcome(cases) }, agreement.err())
    }

    fn agreement(&self, reference: &Self) -> Result<Agreement, &'static str> {
        let mut agreement = Agreement::default();
        for (ours, theirs) in self.vectors.iter().zip(&reference.vectors) {
            if ours.len() != theirs.len() {
                return Err("the two models' embeddings differ in length");
            }
            agreement.add(&Trace::Vector(theirs.clone()), ours);
        }
        if self.answers.is_empty() {
            return Ok(agreement);
        }
        match (reference.has_logprobs(), self.has_logprobs()) {
            (true, true) => {}
            (true, false) => return Err("the other model gives no logprobs"),
            (false, true) => return Err("the reference gives no logprobs"),
            (false, false) => return Err("neither model gives logprobs"),
        }
        let same_texts = self.pairs(reference).filter(|(ours, theirs)| ours.is_same_text(theirs));
        if share(same_texts.map(|(ours, theirs)| ours.is_split_like(theirs))).is_some_and(|alike| alike < 0.5) {
            return Err("the two models split the same text into different tokens");
        }
        for (ours, theirs) in self.pairs(reference) {
            for (ours, theirs) in ours.positions.iter().zip(&theirs.positions) {
                agreement.add_likeliest(&theirs.likeliest, &ours.likeliest, ours.token == theirs.token);
                if ours.token != theirs.token {
                    break;
                }
            }
        }
        agreement.top_1().map(|_| agreement).ok_or("no prompt has logprobs from both models")
    }

    fn has_logprobs(&self) -> bool {
        self.answers.iter().any(|answer| !answer.positions.is_empty())
    }

    fn pairs<'a>(&'a self, reference: &'a Self) -> impl Iterator<Item = (&'a Answer, &'a Answer)> {
        self.answers.iter().zip(&reference.answers)
    }
}

impl Answer {
    fn is_same_text(&self, other: &Self) -> bool {
        self.text.trim() == other.text.trim()
    }

    fn is_split_like(&self, other: &Self) -> bool {
        self.positions.iter().zip(&other.positions).all(|(ours, theirs)| ours.token == theirs.token)
    }
}

impl Position {
    /// `None` if there are no alternatives.
    pub fn new(token: &[u8], alternatives: impl Iterator<Item = (Vec<u8>, f64)>) -> Option<Self> {
        let mut likeliest = Likeliest::new();
        for (token, probability) in alternatives {
            *likeliest.entry(plain(&token)).or_default() += probability;
        }
        (!likeliest.is_empty()).then(|| Self { token: plain(token), likeliest })
    }
}

/// Some servers spell a special token out and some leave it empty, so here all of them are empty.
fn plain(token: &[u8]) -> Vec<u8> {
    let is_special = (token.starts_with(b"<|") && token.ends_with(b"|>")) || token == b"</s>";
    if is_special { Vec::new() } else { token.to_vec() }
}

fn answer(choice: &Value) -> Answer {
    let content = &choice["message"]["content"];
    let parts = list(content).filter(|part| part["type"] == "text").map(|part| &part["text"]);
    let text = [&choice["text"], content].into_iter().chain(parts).filter_map(Value::as_str).collect();

    let logprobs = &choice["logprobs"];
    let of_chat = list(&logprobs["content"]).map(|entry| {
        let alternative = |other: &Value| Some((bytes(other), other["logprob"].as_f64()?.exp()));
        Position::new(&bytes(entry), list(&entry["top_logprobs"]).filter_map(alternative))
    });
    let of_completion = list(&logprobs["tokens"]).zip(list(&logprobs["top_logprobs"])).map(|(token, others)| {
        let alternative = |(token, logprob): (&String, &Value)| Some((token.clone().into(), logprob.as_f64()?.exp()));
        Position::new(token.as_str()?.as_bytes(), others.as_object()?.iter().filter_map(alternative))
    });
    Answer { text, positions: of_chat.chain(of_completion).map_while(|position| position).collect() }
}

fn bytes(entry: &Value) -> Vec<u8> {
    match entry["bytes"].as_array() {
        Some(bytes) => bytes.iter().filter_map(|byte| u8::try_from(byte.as_u64()?).ok()).collect(),
        None => entry["token"].as_str().unwrap_or_default().into(),
    }
}

fn list(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

fn logit(probability: f32) -> f32 {
    let probability = probability.clamp(LEAST_PROBABILITY, 1.0 - LEAST_PROBABILITY);
    (probability / (1.0 - probability)).ln()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// At each position the first token is the one chosen.
    fn chat(positions: &[&[(&str, f64)]]) -> Transcript {
        let entry = |&(token, probability): &(&str, f64)| json!({ "token": token, "logprob": probability.ln() });
        let position = |tokens: &&[(&str, f64)]| json!({ "token": tokens[0].0, "top_logprobs": tokens.iter().map(entry).collect::<Value>() });
        let text: String = positions.iter().map(|tokens| tokens[0].0).collect();
        let logprobs = json!({ "content": positions.iter().map(position).collect::<Value>() });
        of(json!({ "choices": [{ "message": { "content": text }, "logprobs": logprobs }] }))
    }

    fn of(reply: Value) -> Transcript {
        Transcript::of_replies(&[reply], Duration::ZERO).unwrap()
    }

    #[test]
    fn answers_are_compared_up_to_the_token_where_they_part() {
        let (same, after): (&[_], &[_]) = (&[("A", 0.9)], &[("z", 0.1)]);
        let reference = chat(&[same, &[("b", 0.5), ("c", 0.25)], same]);
        let agreement = chat(&[same, &[("c", 0.5), ("b", 0.25)], after]).agreement(&reference).unwrap();
        assert!((agreement.divergence() - 0.25 * 2_f64.ln() / 2.0).abs() < 1e-9 && agreement.top_1() == Some(0.5));
    }

    #[test]
    fn a_likely_token_that_the_other_model_does_not_list_counts_against_it() {
        let other = chat(&[&[("x", 0.98), ("y", 0.01)]]);
        assert!(other.agreement(&chat(&[&[("a", 0.99)]])).unwrap().divergence() > 4.0);
    }

    #[test]
    fn what_cannot_be_compared_is_named() {
        let (whole, halves) = (chat(&[&[("ab", 0.9)]]), chat(&[&[("a", 0.9)], &[("b", 0.9)]]));
        let silent = of(json!({ "choices": [{ "text": "ab" }] }));
        let [short, long] = [json!([1]), json!([1, 0])].map(|vector| of(json!({ "data": [{ "embedding": vector }] })));
        for (ours, reference, cause) in
            [(&halves, &whole, "different tokens"), (&silent, &whole, "no logprobs"), (&short, &long, "length")]
        {
            assert!(ours.agreement(reference).unwrap_err().contains(cause));
        }
        assert_eq!(silent.compare(&whole, &[]).0.same_answers, Some(1.0));
    }

    #[test]
    fn a_rerankers_score_means_the_same_as_a_probability_or_as_a_logit() {
        let [probability, logit] =
            [0.9, 9_f64.ln()].map(|score| of(json!({ "results": [{ "relevance_score": score }] })));
        assert!(probability.agreement(&logit).unwrap().divergence() < 1e-6);
    }
}
