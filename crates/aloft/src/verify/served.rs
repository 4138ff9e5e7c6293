//! A model that is asked over OpenAI's API: an upstream directly, or any other through the running gateway.

use std::time::{Duration, Instant};

use aloft_checkpoint::Task;
use aloft_gateway::UpstreamClient;
use aloft_registry::{Parameter, ParameterValue, Price, Registry, Upstream};
use aloft_types::{ApiError, ErrorKind, NanoUsd, Usage};
use aloft_verify::{Case, Transcript, pairs};
use aloft_wire::Endpoint;
use aloft_wire::upstream::{Outgoing, UsageCounter};
use anyhow::{Context, Result, anyhow, bail, ensure};
use futures_util::{StreamExt, TryStreamExt, stream};
use serde_json::{Value, json};

use super::report::{Backend, Row};
use crate::{block_on, cluster, data_dir, variable};

pub const CONCURRENT_REQUESTS: usize = 8;
/// The alternatives to ask for at each position, until the server takes one of these. OpenAI gives 20, and some give 5.
const ALTERNATIVES: [usize; 2] = [20, 5];
/// For the request that finds that out.
const PROBE_TOKENS: u16 = 16;
const KEY_VARIABLE: &str = "OPENAI_API_KEY";
/// For each request. The gateway may first have to rent a machine and start an engine.
const GATEWAY_LIMIT: Duration = Duration::from_secs(30 * 60);
/// Before a request that met a busy or failing server is sent again. It doubles.
const RETRY_PAUSE: Duration = Duration::from_secs(1);
/// Of an upstream's equivalent servers, the first is measured.
const SERVER: usize = 0;

pub struct Served {
    settings: Upstream,
    backend: Backend,
    /// A reply that names another model came from a fallback. A split's replies name any of its models.
    must_answer_itself: bool,
}

/// A served model that has answered a trial request.
pub struct Reached {
    served: Served,
    endpoint: Endpoint,
}

impl Served {
    pub fn upstream(settings: Upstream) -> Self {
        Self { settings, backend: Backend::Upstream, must_answer_itself: false }
    }

    /// `url` is the gateway's, if the user gave it.
    pub fn through_gateway(registry: &Registry, name: &str, url: Option<&str>) -> Result<Self> {
        let url = match url {
            Some(url) => Some(url.to_owned()),
            None if registry.server.database.is_some() => cluster::active_gateway(registry)?,
            None => data_dir::running_gateway(&registry.server.data_dir)?,
        };
        let url = url.with_context(|| {
            format!("`{name}` is asked through the gateway, and none is running\n  help: start one with `aloft serve`, or name one with --url")
        })?;
        let no_cache = Parameter { name: "cache-control".into(), value: ParameterValue::Text("no-store".into()) };
        let settings = Upstream {
            api_key_env: variable(KEY_VARIABLE).map(|_| KEY_VARIABLE.into()),
            headers: vec![no_cache],
            timeout: GATEWAY_LIMIT,
            ..Upstream::new(name, vec![format!("{url}/v1")])
        };
        let must_answer_itself = registry.splits.iter().all(|split| split.name != name);
        Ok(Self { settings, backend: Backend::Gateway, must_answer_itself })
    }

    /// Finds out what kind of work it does. That also warms it up, before it is timed.
    pub fn reach(self) -> Result<Reached> {
        let Upstream { name, timeout, api_key_env, .. } = &self.settings;
        let trial = block_on(async { Ok(self.client()?.trial(&self.settings, SERVER, None, *timeout).await) })?;
        match trial {
            Ok(Some(endpoint)) => Ok(Reached { served: self, endpoint }),
            Ok(None) => bail!("`{name}` is busy, or refuses a plain request"),
            Err(problem) if self.backend == Backend::Gateway && api_key_env.is_none() => {
                bail!("{problem}\n  help: if the gateway has keys, put a workload's key in {KEY_VARIABLE}")
            }
            Err(problem) => bail!("{problem}"),
        }
    }

    /// Its connections belong to the runtime that first uses it.
    fn client(&self) -> Result<UpstreamClient> {
        UpstreamClient::new(&self.settings).map_err(|problem| anyhow!(problem))
    }
}

impl Reached {
    pub fn task(&self) -> Task {
        match self.endpoint {
            Endpoint::Embeddings => Task::Embed,
            Endpoint::Rerank => Task::Rerank,
            _ => Task::Generate,
        }
    }

    /// Its row is that of a model which is compared with none.
    pub fn run(&self, cases: &[Case], max_tokens: u16) -> Result<(Row, Transcript)> {
        let Served { settings: Upstream { name, urls, .. }, backend, .. } = &self.served;
        eprintln!("Asking {name} at {}.", urls[SERVER]);
        let (answered, time) = block_on(self.ask_all(cases, max_tokens))?;
        let (replies, usages): (Vec<Value>, Vec<Usage>) = answered.into_iter().unzip();
        let mut transcript = Transcript::of_replies(&replies, time).map_err(|problem| anyhow!("`{name}` {problem}"))?;
        transcript.tokens = usages.iter().map(Usage::total_tokens).sum();
        let row = Row {
            model: name.clone(),
            backend: *backend,
            cost: self.cost(&replies, &usages, time),
            outcome: transcript.outcome(cases),
            is_judged: false,
        };
        Ok((row, transcript))
    }

    async fn ask_all(&self, cases: &[Case], max_tokens: u16) -> Result<(Vec<(Value, Usage)>, Duration)> {
        let (client, name) = (self.served.client()?, &self.served.settings.name);
        let alternatives = self.most_alternatives(&client).await;
        let ask = async |(case, body): (&Case, Value)| {
            let answered = self.ask(&client, body).await;
            let (reply, usage) =
                answered.map_err(|error| anyhow!("`{name}`, on the prompt on {}: {error}", case.place))?;
            ensure!(
                !self.served.must_answer_itself || reply["model"] == **name,
                "`{name}` did not answer the prompt on {}: its fallback {} did",
                case.place,
                reply["model"]
            );
            Ok((reply, usage))
        };
        let bodies: Vec<(&Case, Value)> = match self.endpoint {
            Endpoint::Embeddings => cases.iter().map(|case| (case, json!({ "input": case.text() }))).collect(),
            Endpoint::Rerank => pairs(cases)
                .map(|(case, document)| (case, json!({ "query": case.text(), "documents": [document] })))
                .collect(),
            _ => cases.iter().map(|case| (case, self.generation(case, max_tokens, alternatives))).collect(),
        };
        let started = Instant::now();
        let answered = stream::iter(bodies).map(&ask).buffered(CONCURRENT_REQUESTS).try_collect().await?;
        Ok((answered, started.elapsed()))
    }

    async fn most_alternatives(&self, client: &UpstreamClient) -> usize {
        // None of the user's prompts, which would then be timed with a warm prefix cache.
        let case = Case::of_prompt("Say OK.");
        for alternatives in ALTERNATIVES.into_iter().filter(|_| self.endpoint.generates()) {
            if self.ask(client, self.generation(&case, PROBE_TOKENS, alternatives)).await.is_ok() {
                return alternatives;
            }
        }
        0
    }

    fn generation(&self, case: &Case, max_tokens: u16, alternatives: usize) -> Value {
        let mut body = json!({ "temperature": 0, "max_tokens": max_tokens });
        if self.endpoint == Endpoint::Completions {
            body["prompt"] = case.text().into();
            if alternatives > 0 {
                body["logprobs"] = alternatives.into();
            }
        } else {
            let messages =
                case.messages.iter().map(|message| json!({ "role": message.role, "content": message.content }));
            body["messages"] = messages.collect();
            if alternatives > 0 {
                (body["logprobs"], body["top_logprobs"]) = (true.into(), alternatives.into());
            }
        }
        body
    }

    async fn ask(&self, client: &UpstreamClient, body: Value) -> Result<(Value, Usage), ApiError> {
        let Upstream { model, timeout, retries, .. } = &self.served.settings;
        let request = Outgoing::new(self.endpoint, model, body)?;
        let mut failures = 0;
        loop {
            match client.ask(SERVER, request.clone(), *timeout).await {
                Ok(reply) => {
                    let mut counter = UsageCounter::default();
                    counter.add(&reply);
                    return Ok((reply, counter.usage(&request)));
                }
                Err(ApiError { kind: ErrorKind::UpstreamBusy | ErrorKind::UpstreamFailed, .. })
                    if failures < *retries =>
                {
                    tokio::time::sleep(RETRY_PAUSE * (1 << failures)).await;
                    failures += 1;
                }
                Err(error) => return Err(error),
            }
        }
    }

    fn cost(&self, replies: &[Value], usages: &[Usage], time: Duration) -> Option<NanoUsd> {
        let costs: Option<Vec<NanoUsd>> = match (self.served.backend, self.served.settings.price) {
            (Backend::Gateway, _) => {
                replies.iter().map(|reply| NanoUsd::from_usd(reply["usage"]["cost"].as_f64()?)).collect()
            }
            (_, Some(Price::Tokens(prices))) => {
                let cost =
                    |usage: &Usage| prices.cost(usage.prompt_tokens, usage.cached_tokens, usage.completion_tokens);
                Some(usages.iter().map(cost).collect())
            }
            (_, Some(Price::Hourly(rate))) => Some(vec![rate.cost(time)]),
            (_, None) => None,
        };
        costs.map(|costs| NanoUsd(costs.iter().map(|cost| cost.0).sum()))
    }
}
