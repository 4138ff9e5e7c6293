//! The SGLang driver against a server whose replies have the shapes in SGLang 1.0.1's source. None is a recording.

use std::sync::Arc;
use std::time::Duration;

use crate::AdapterLocator;
use aloft_types::model::PAGE_TOKENS;
use aloft_types::protocol::{Ending, Files, Replica, Score, Sequence, Update};
use aloft_types::{
    BatchLimits, BatchSettings, EngineCapacity, EngineKind, EngineLaunch, EngineReport, EngineRequest, EngineSettings,
    FinishReason, KvPrecision, Precision, PrefixHashes, Priority, Source, Task, TokenId,
};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::process::Command;
use tokio::sync::mpsc::unbounded_channel;
use tokio::time::timeout;

use crate::driver::{Driver, Job, Setup};
use crate::host::Gpu;
use crate::process::private_folder;
use crate::progress::{Progress, Reporter};

const WAIT_LIMIT: Duration = Duration::from_secs(30);
const KV_PAGES: usize = 500;

struct Prepared {
    command: Command,
    driver: Arc<dyn Driver>,
    _folder: TempDir,
}

/// A driver, and a server on the port that it chose.
struct Fake {
    prepared: Prepared,
    listener: TcpListener,
}

struct Request {
    path: String,
    authorization: String,
    body: Value,
    connection: BufReader<TcpStream>,
}

/// All that came of one job.
struct Run {
    request: Request,
    outcome: Result<FinishReason, Ending>,
    outputs: Vec<Update>,
    /// Cached, prefill and decode.
    work: Vec<(usize, usize, usize)>,
}

fn prepare(gpus: usize, change: impl FnOnce(&mut Replica, &mut EngineLaunch)) -> Result<Prepared, String> {
    let source = Source::Hub { repo: "org/model".into(), revision: "abc".into(), gguf: None };
    let mut replica = Replica {
        model: "chat".into(),
        files: Files { source: source.clone(), digests: Vec::new() },
        precision: Precision::Stored,
        kv_precision: KvPrecision::default(),
        batch: BatchLimits::default(),
        context: 4_096,
        kv_pages: KV_PAGES,
        engine: None,
        draft: None,
        adapter_bytes: 0,
    };
    let mut launch = EngineLaunch {
        settings: EngineSettings::new(EngineKind::Sglang),
        task: Task::Generate,
        takes_tokens: true,
        memory_bytes: 8 << 30,
        kv_bytes: 1 << 30,
        is_kv_fixed: false,
        is_context_fixed: false,
        batch: BatchSettings::default(),
        adapter_slots: None,
    };
    change(&mut replica, &mut launch);
    let gpus: Vec<Gpu> = (0..gpus).map(|id| Gpu { id: id.to_string(), memory_bytes: 80 << 30 }).collect();
    let folder = private_folder()?;
    let locate_adapter: AdapterLocator = Arc::new(|_| Err("there is none".into()));
    let (command, driver) = super::prepare(&Setup {
        replica: &replica,
        launch: &launch,
        source: &source,
        gpus: &gpus,
        threads: 1,
        folder: folder.path(),
        locate_adapter: &locate_adapter,
        progress: &unbounded_channel().0,
    })?;
    Ok(Prepared { command, driver, _folder: folder })
}

impl Prepared {
    fn words(&self) -> Vec<&str> {
        self.command.as_std().get_args().map(|word| word.to_str().unwrap()).collect()
    }

    fn value(&self, flag: &str) -> Option<&str> {
        self.words().into_iter().skip_while(|word| *word != flag).nth(1)
    }

    fn key(&self) -> String {
        let config = std::fs::read_to_string(self.value("--config").unwrap()).unwrap();
        config.strip_prefix("api-key: \"").and_then(|rest| rest.strip_suffix("\"\n")).unwrap().into()
    }
}

impl Fake {
    async fn start() -> Self {
        let prepared = prepare(1, |_, _| {}).unwrap();
        let address = format!("{}:{}", prepared.value("--host").unwrap(), prepared.value("--port").unwrap());
        Self { listener: TcpListener::bind(address).await.unwrap(), prepared }
    }

    async fn accept(&self) -> Request {
        let mut connection = BufReader::new(self.listener.accept().await.unwrap().0);
        let mut head = String::new();
        while !head.ends_with("\r\n\r\n") {
            assert!(connection.read_line(&mut head).await.unwrap() > 0);
        }
        let header = |name: &str| head.lines().find_map(|line| line.strip_prefix(name)).unwrap_or_default();
        let mut body = vec![0; header("content-length: ").parse().unwrap_or(0)];
        connection.read_exact(&mut body).await.unwrap();
        Request {
            path: head.split(' ').nth(1).unwrap().into(),
            authorization: header("authorization: ").into(),
            body: serde_json::from_slice(&body).unwrap_or_default(),
            connection,
        }
    }

    async fn answer(&self, status: u16, body: &str) -> Request {
        let mut request = self.accept().await;
        request.begin_reply(status, body).await;
        request.connection.shutdown().await.unwrap();
        request
    }

    async fn inspect(&self, ready: u16, info: u16, about: &Value) -> Result<Option<EngineReport>, String> {
        let server = async {
            assert_eq!(self.answer(ready, "").await.path, "/ready");
            assert_eq!(self.answer(info, &about.to_string()).await.path, "/server_info");
        };
        timeout(WAIT_LIMIT, async { tokio::join!(self.prepared.driver.inspect(), server).0 }).await.unwrap()
    }
}

impl Request {
    async fn begin_reply(&mut self, status: u16, body: &str) {
        let reply = format!("HTTP/1.1 {status} Status\r\nconnection: close\r\n\r\n{body}");
        self.connection.write_all(reply.as_bytes()).await.unwrap();
    }
}

impl Run {
    async fn of(sequence: Sequence, reply: &str) -> Self {
        let (fake, job, (sender, mut progress)) = (Fake::start().await, job(sequence), unbounded_channel());
        let mut reporter = Reporter::new(job.id, sender);
        let both = async { tokio::join!(fake.prepared.driver.run(&job, &mut reporter), fake.answer(200, reply)) };
        let (outcome, request) = timeout(WAIT_LIMIT, both).await.unwrap();
        assert_eq!(request.authorization, format!("Bearer {}", fake.prepared.key()));
        let mut run = Self { request, outcome, outputs: Vec::new(), work: Vec::new() };
        while let Ok(each) = progress.try_recv() {
            match each {
                Progress::Output(_, update) => run.outputs.push(update),
                Progress::Work(work) => run.work.push((work.cached, work.prefill, work.decode)),
                _ => panic!("this driver reports only output and work"),
            }
        }
        run
    }

    fn tokens(&self) -> Vec<(TokenId, Option<Score>)> {
        let token = |update: &Update| match update {
            Update::Token { id, score } => (*id, score.clone()),
            other => panic!("{other:?} is no token"),
        };
        self.outputs.iter().map(token).collect()
    }

    fn chunks(&self) -> Vec<Value> {
        let chunk = |update: &Update| match update {
            Update::Chunk { json, .. } => serde_json::from_str(json).unwrap(),
            other => panic!("{other:?} is no chunk"),
        };
        self.outputs.iter().map(chunk).collect()
    }

    fn fault(&self) -> &str {
        match &self.outcome {
            Err(Ending::ReplicaFault(problem)) => problem,
            other => panic!("{other:?} is no fault"),
        }
    }
}

fn job(sequence: Sequence) -> Job {
    Job { id: 16, sequence, vocabulary: None }
}

fn tokens_in() -> Sequence {
    Sequence::greedy(0, &[1, 2, 3, 4, 5], 8)
}

fn rendered(path: &str, body: Value) -> Sequence {
    let request = EngineRequest { path: path.into(), body: body.to_string(), prefixes: PrefixHashes::default() };
    Sequence { request: Some(Arc::new(request)), ..tokens_in() }
}

fn events(chunks: &[Value]) -> String {
    chunks.iter().map(|chunk| format!("data: {chunk}\n\n")).collect()
}

fn stream(chunks: &[Value]) -> String {
    events(chunks) + "data: [DONE]\n\n"
}

/// An event of `/generate`.
fn step(ids: &[TokenId], total: usize, finish: Value) -> Value {
    let about = json!({
        "id": "r", "finish_reason": finish, "prompt_tokens": 5, "completion_tokens": total, "cached_tokens": 2,
    });
    json!({ "text": "x", "output_ids": ids, "meta_info": about })
}

fn server_info(version: &str) -> Value {
    json!({
        "version": version, "context_length": null, "max_running_requests": null, "status": "ready",
        "max_total_num_tokens": 8_000, "max_req_len": 4_096, "max_req_input_len": 4_090,
        "internal_states": [{ "effective_max_running_requests_per_dp": 48 }],
    })
}

#[test]
fn settings_become_flags_and_what_is_not_set_is_left_to_sglang() {
    let set = prepare(2, |replica, launch| {
        (replica.precision, replica.kv_precision) = (Precision::Bf16, KvPrecision::Q8);
        (launch.is_context_fixed, launch.batch) = (true, BatchSettings { tokens: Some(512), sequences: Some(8) });
    });
    let (set, unset) = (set.unwrap(), prepare(1, |_, _| {}).unwrap());
    let optional = [
        ("--tp-size", "2"),
        ("--context-length", "4096"),
        ("--chunked-prefill-size", "512"),
        ("--max-running-requests", "8"),
        ("--dtype", "bfloat16"),
        ("--kv-cache-dtype", "fp8_e4m3"),
    ];
    for (flag, value) in optional {
        assert_eq!((set.value(flag), unset.value(flag)), (Some(value), None), "{flag}");
    }
    assert_eq!((unset.value("--model-path"), unset.value("--revision")), (Some("org/model"), Some("abc")));
    assert_eq!(unset.value("--max-total-tokens").unwrap(), (KV_PAGES * PAGE_TOKENS).to_string());
    assert!(unset.words().contains(&"--incremental-streaming-output") && unset.value("--device").is_none());
}

#[test]
fn an_encoder_keeps_no_prefixes_and_runs_on_the_cpu_without_a_gpu() {
    let encoder = prepare(0, |_, launch| launch.task = Task::Embed).unwrap();
    assert!(encoder.words().contains(&"--is-embedding") && encoder.words().contains(&"--disable-radix-cache"));
    assert_eq!(encoder.value("--device"), Some("cpu"));
}

#[test]
fn each_engine_has_its_own_loopback_port_and_a_key_that_is_in_no_flag() {
    let [first, second] = [(); 2].map(|()| prepare(1, |_, _| {}).unwrap());
    assert_eq!((first.value("--host"), first.key().len()), (Some("127.0.0.1"), 48));
    assert!(first.key() != second.key() && first.value("--port") != second.value("--port"));
    assert!(!first.words().concat().contains(&first.key()));

    let clash = prepare(1, |_, launch| launch.settings.args = vec!["--config".into(), "own.yaml".into()]);
    assert!(clash.err().unwrap().contains("only one --config"));
}

#[tokio::test]
async fn it_is_ready_after_its_warm_up_with_a_context_that_an_answer_can_be_resumed_in() {
    assert_eq!(prepare(1, |_, _| {}).unwrap().driver.inspect().await, Ok(None));
    let (fake, about) = (Fake::start().await, server_info("1.0.1"));
    assert_eq!(fake.inspect(503, 200, &about).await, Ok(None));
    let capacity = EngineCapacity { kv_tokens: 8_000, batch_sequences: 48 };
    let report = EngineReport::new("1.0.1", None, 4_091, capacity);
    assert_eq!(fake.inspect(200, 200, &about).await, Ok(Some(report)));
}

#[tokio::test]
async fn another_version_is_warned_of_and_an_engine_that_hides_its_limits_does_not_start() {
    let fake = Fake::start().await;
    let report = fake.inspect(404, 200, &server_info("0.5.9")).await.unwrap().unwrap();
    assert!(report.warning.unwrap().contains("supports SGLang 1.0"));
    assert!(fake.inspect(200, 200, &json!({ "version": "2.0" })).await.unwrap_err().contains("its limits"));
    assert!(fake.inspect(200, 401, &json!({ "error": "Unauthorized" })).await.unwrap_err().contains("API keys"));
}

#[tokio::test]
async fn tokens_come_in_order_and_their_work_is_counted() {
    let stop = json!({ "type": "stop", "matched": 9 });
    let reply = stream(&[step(&[6], 1, Value::Null), step(&[7, 8], 3, Value::Null), step(&[9], 4, stop)]);
    let sequence = Sequence { end_tokens: vec![9], priority: Priority::Background, ..tokens_in() };
    let run = Run::of(sequence.clone(), &reply).await;
    assert_eq!(run.outcome, Ok(FinishReason::Stop));
    assert_eq!(run.tokens(), [6, 7, 8, 9].map(|id| (id, None)));
    assert_eq!(run.work, [(2, 3, 0), (0, 0, 2), (0, 0, 1)]);

    let Request { path, body, .. } = &run.request;
    let sampling = &body["sampling_params"];
    assert_eq!((path.as_str(), &body["priority"]), ("/generate", &json!(2)));
    assert_eq!(body["cache_salt"], job(sequence).cache_salt());
    assert_eq!((&sampling["stop_token_ids"], &sampling["ignore_eos"]), (&json!([9]), &json!(false)));
    assert_eq!(sampling["sampling_seed"], Value::Null);
}

#[tokio::test]
async fn a_resumed_answer_is_input_and_has_only_its_remaining_tokens() {
    let sequence = Sequence { generated: vec![6, 7], max_tokens: 3, seed: 40, is_seeded: true, ..tokens_in() };
    let sequence = Sequence { min_tokens: 3, ..sequence };
    let run = Run::of(sequence, &stream(&[step(&[8], 1, json!({ "type": "length", "length": 1 }))])).await;
    assert_eq!((run.tokens(), &run.outcome), (vec![(8, None)], &Ok(FinishReason::Length)));
    let sampling = &run.request.body["sampling_params"];
    assert_eq!(run.request.body["input_ids"], json!([1, 2, 3, 4, 5, 6, 7]));
    assert_eq!((&sampling["max_new_tokens"], &sampling["sampling_seed"]), (&json!(1), &json!(42)));
    assert_eq!(sampling["min_new_tokens"], 1);
}

#[tokio::test]
async fn each_token_of_a_chunk_has_its_own_score() {
    let mut chunk = step(&[6, 7], 2, json!({ "type": "length", "length": 2 }));
    chunk["meta_info"]["output_token_logprobs"] = json!([[-0.5, 6, null], [-2.0, 7, null]]);
    chunk["meta_info"]["output_top_logprobs"] = json!([[[-0.5, 6, null]], [[-0.25, 3, null]]]);
    let run = Run::of(Sequence { logprobs: Some(1), ..tokens_in() }, &stream(&[chunk])).await;
    let score = |logprob, top| Some(Score { logprob, top: vec![top] });
    assert_eq!(run.tokens(), [(6, score(-0.5, (6, -0.5))), (7, score(-2.0, (3, -0.25)))]);
    assert_eq!((&run.request.body["return_logprob"], &run.request.body["top_logprobs_num"]), (&json!(true), &json!(1)));
}

#[tokio::test]
async fn a_stream_that_is_aborted_cut_short_or_out_of_step_is_a_fault_and_repeats_no_token() {
    let first = || step(&[6], 1, Value::Null);
    let abort = json!({ "type": "abort", "message": "Aborted", "status_code": null, "err_type": null });
    let cases = [
        (stream(&[first(), step(&[6], 1, abort)]), "it aborted the answer: Aborted"),
        (events(&[first()]), "it ended its stream in mid-answer"),
        (stream(&[first(), step(&[6, 7], 2, Value::Null)]), "it sent 3 tokens, and counted 2"),
        (stream(&[first(), step(&[8], 3, Value::Null)]), "it sent 2 tokens, and counted 3"),
    ];
    for (reply, problem) in cases {
        let run = Run::of(tokens_in(), &reply).await;
        assert_eq!((run.fault(), run.tokens()), (problem, vec![(6, None)]));
    }
}

#[tokio::test]
async fn a_bad_request_is_refused_and_is_no_fault_of_the_replica() {
    let by_server = json!({ "error": { "message": "too long", "type": "invalid_request_error", "code": 400 } });
    let by_scheduler = step(&[], 0, json!({ "type": "abort", "message": "too long", "status_code": 400 }));
    for chunk in [by_server, by_scheduler] {
        let outcome = Run::of(tokens_in(), &stream(&[chunk])).await.outcome;
        assert!(matches!(&outcome, Err(Ending::Refused { status: 400, body }) if body.contains("too long")));
    }
}

#[tokio::test]
async fn dropping_a_job_hangs_up() {
    let (fake, job, (sender, mut progress)) = (Fake::start().await, job(tokens_in()), unbounded_channel());
    let mut reporter = Reporter::new(job.id, sender);
    let first_token = async {
        let mut request = fake.accept().await;
        request.begin_reply(200, &events(&[step(&[6], 1, Value::Null)])).await;
        progress.recv().await.unwrap();
        request
    };
    let mut request = tokio::select! {
        outcome = fake.prepared.driver.run(&job, &mut reporter) => panic!("it ended by itself: {outcome:?}"),
        request = timeout(WAIT_LIMIT, first_token) => request.unwrap(),
    };
    assert_eq!(timeout(WAIT_LIMIT, request.connection.read(&mut [0])).await.unwrap().unwrap(), 0);
}

#[tokio::test]
async fn a_rendered_answer_is_counted_as_it_comes_and_an_abort_does_not_finish_it() {
    let chunk = |content: &str, generated: usize| {
        let usage = json!({
            "prompt_tokens": 5, "completion_tokens": generated, "prompt_tokens_details": { "cached_tokens": 2 },
        });
        json!({ "choices": [{ "index": 0, "delta": { "content": content }, "finish_reason": null }], "usage": usage })
    };
    let ending = |reason: &str| json!({ "choices": [{ "index": 0, "delta": {}, "finish_reason": reason }] });
    let sequence = Sequence { seed: 7, ..rendered("/v1/chat/completions", json!({ "messages": [], "stream": true })) };

    let chunks = [chunk("a", 1), chunk("bc", 3), ending("stop")];
    let run = Run::of(sequence.clone(), &stream(&chunks)).await;
    assert_eq!((&run.outcome, run.chunks()), (&Ok(FinishReason::Stop), chunks.to_vec()));
    assert_eq!(run.work, [(2, 3, 0), (0, 0, 2)]);
    let body = &run.request.body;
    assert_eq!(body["cache_salt"], job(sequence.clone()).cache_salt());
    assert_eq!((&body["priority"], &body["seed"]), (&json!(1), &json!(7)));
    assert_eq!(body["stream_options"]["continuous_usage_stats"], true);

    let run = Run::of(sequence, &stream(&[chunk("a", 1), ending("abort")])).await;
    assert_eq!((run.fault(), run.chunks().len()), ("it ended the answer with `abort`", 1));
}

#[tokio::test]
async fn embeddings_pass_through_and_are_counted() {
    let reply = json!({ "data": [{ "index": 0, "embedding": [0.5] }], "usage": { "prompt_tokens": 4 } });
    let run = Run::of(rendered("/v1/embeddings", json!({ "input": "a" })), &reply.to_string()).await;
    assert_eq!(run.request.body, json!({ "input": "a", "priority": 1 }));
    assert_eq!((run.chunks(), run.work), (vec![reply], vec![(0, 4, 0)]));
}

#[tokio::test]
async fn a_ranking_has_the_usual_format_and_every_document_is_counted() {
    let request = json!({ "query": "q", "documents": ["a", { "text": "b" }], "top_n": 1, "return_documents": true });
    let reply = json!([
        { "score": 0.0, "index": 1, "meta_info": { "prompt_tokens": 6 } },
        { "score": -3.0, "index": 0, "meta_info": { "prompt_tokens": 5 } },
    ]);
    let run = Run::of(rendered("/v1/rerank", request), &reply.to_string()).await;
    assert_eq!(run.request.body, json!({ "query": "q", "documents": ["a", "b"], "return_documents": false }));
    let ranking = json!({
        "results": [{ "index": 1, "relevance_score": 0.5, "document": { "text": "b" } }],
        "usage": { "prompt_tokens": 11, "total_tokens": 11 },
    });
    assert_eq!((run.chunks(), run.work), (vec![ranking], vec![(0, 11, 0)]));

    let request = json!({ "query": "q", "documents": ["a", "b"], "raw_scores": true });
    let run = Run::of(rendered("/v1/rerank", request), &reply.to_string()).await;
    assert_eq!(run.chunks()[0]["results"][1], json!({ "index": 0, "relevance_score": -3.0 }));
}
