//! The gateway, a worker and the GPU path, with the emulator as the GPU.

use std::path::Path;
use std::sync::Arc;

use aloft_checkpoint::{Allotment, Checkpoint, Footprint, Hub, Manifest};
use aloft_emulator::{Emulator, sanitized};
use aloft_fleet::{DeploymentInfo, Sizing};
use aloft_gateway::{Gateway, ModelInfo, Notifier, ResolvedRegistry, Server, Setup};
use aloft_kernels::{Cpu, Isa};
use aloft_ledger::Ledger;
use aloft_models::load_on_gpu;
use aloft_registry::Registry;
use aloft_testkit::http::Client;
use aloft_testkit::webhook::Webhook;
use aloft_testkit::{reference, tiny};
use aloft_text::{ModelText, Overrides};
use aloft_types::Kernels;
use aloft_types::protocol::{Hello, Replica};
use aloft_worker::{Loader, Worker};
use candle_core::DType;
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::runtime::Runtime;

const CHAT: &str = "/v1/chat/completions";

struct Served {
    client: Client,
    emulator: Emulator,
    _runtime: Runtime,
    _data_dir: TempDir,
}

/// What `aloft serve` does for a GPU, with the model `m` of these settings.
fn serve(settings: &str) -> Served {
    let text = format!("[cache]\nsize = 0\n[pools.local]\nhourly_usd = 3600\n[models.m]\n{settings}");
    let registry = Registry::parse(&text, Path::new("models.toml")).unwrap();
    let manifest = Manifest::of(&registry.models[0].source, &Hub::from_env()).unwrap();
    let architecture = Checkpoint::describe(&registry.models[0].source, &Hub::from_env()).unwrap();
    let sizing = Sizing::new(&registry, vec![architecture.into()]).unwrap();
    let text = ModelText::new(&manifest.text_origin, &manifest.text, Overrides::default()).unwrap();
    let resolved = ResolvedRegistry {
        registry: registry.clone(),
        sizing,
        models: vec![ModelInfo { text: Some(text), manifest, draft: None }.into()],
        adapters: Vec::new(),
    };

    let emulator = Emulator::new(DType::BF16);
    let (gpu, cpu) = (emulator.gpu(), Arc::new(Cpu::new(Isa::available()[0], 1).unwrap()));
    let loader: Loader = Arc::new(move |replica: &Replica, _: &mut _| {
        let &Replica { precision, kv_precision, batch, context, kv_pages, .. } = replica;
        let checkpoint = Checkpoint::open(&replica.files.source, &Hub::from_env()).unwrap();
        let footprint = Footprint::of(&checkpoint.architecture, precision, kv_precision, batch);
        let memory = Allotment { footprint, batch, kv_pages, context };
        Ok(load_on_gpu(gpu.clone(), &cpu, &[], &checkpoint, precision, &memory).unwrap())
    });
    let hello = Hello {
        version: Some(aloft_types::protocol::ALOFT_VERSION.into()),
        device: "emulator".into(),
        devices: 1,
        memory_bytes: 1 << 30,
        threads: 1,
        kernels: Kernels::Cuda,
        arithmetic: 1,
        capabilities: aloft_types::Capabilities::all(),
    };
    let worker = Arc::new(Worker::spawn(vec![loader], None, None).unwrap());

    let (runtime, data_dir) = (Runtime::new().unwrap(), TempDir::new().unwrap());
    let client = runtime.block_on(async {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (client, notifier) =
            (Client::new(listener.local_addr().unwrap()), Notifier::webhook(Webhook::start().url).unwrap());
        let setup = Setup {
            admin_key: "admin".into(),
            metrics_key: None,
            notifier,
            leadership: Default::default(),
            adviser: None,
        };
        let gateway = Gateway::start(&registry, Ledger::open(data_dir.path()).await.unwrap(), setup).await.unwrap();
        let server = Server::new(&registry.server).unwrap();
        gateway.serve_on(&server);
        tokio::spawn(server.run(listener, std::future::pending::<()>()));

        let (deployment, secret, data_dir) = ("test".into(), "secret".into(), data_dir.path().into());
        let urls = vec![format!("http://{}", client.address)];
        let info = DeploymentInfo {
            deployment,
            join_urls: urls.clone(),
            local_urls: urls,
            leadership: Default::default(),
            secret,
            data_dir,
        };
        let (catalog, obedient) = (gateway.prepare(resolved, info, |_, _| None).await.unwrap(), Arc::clone(&worker));
        let session = catalog.embed(hello, move |command| obedient.obey(command)).await.unwrap();
        worker.connect(Box::new(move |message| session.deliver(message)));
        gateway.publish(catalog).await;
        gateway.started().await;
        client
    });
    Served { client, emulator, _runtime: runtime, _data_dir: data_dir }
}

fn chat(content: &str, settings: Value) -> Value {
    tiny::merged(json!({ "model": "m", "messages": [{ "role": "user", "content": content }] }), &settings)
}

#[test]
#[ignore = "runs in the GPU emulator"]
fn the_gateway_answers_chat_requests_through_the_tuned_gpu_path() {
    sanitized(|| {
        let experts = json!({ "model_type": "qwen3_moe", "head_dim": 16, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16 });
        let folder = tiny::folder(&tiny::merged(experts, &json!({ "num_attention_heads": 4 })), 0);
        let Served { client, emulator, .. } = &serve(&format!("source = {:?}\ncontext = 256", folder.path()));
        // They are for the 256 sequences that a GPU of this size gets by default.
        assert_eq!(emulator.take_launched().iter().filter(|&&name| name == "record").count(), 19);

        let greedy = json!({ "temperature": 0, "max_tokens": 12, "ignore_eos": true });
        let question = "Is this question long enough for the tiled kernels?";
        let alone = client.post(CHAT, &chat(question, greedy.clone()));
        assert!(alone.ok()["system_fingerprint"].as_str().unwrap().ends_with("_q8_cuda"));
        assert_eq!(alone.ok()["usage"]["completion_tokens"], 12);

        let schema = json!({ "type": "object", "properties": { "on": { "type": "boolean" } }, "required": ["on"], "additionalProperties": false });
        let requests = [
            chat(question, tiny::merged(greedy, &json!({ "stream": true }))),
            chat(
                "Flag?",
                json!({ "response_format": { "type": "json_schema", "json_schema": { "name": "flag", "schema": schema } } }),
            ),
            chat(
                "More",
                json!({ "n": 3, "seed": 1, "top_p": 0.8, "presence_penalty": 1, "max_tokens": 9, "ignore_eos": true }),
            ),
        ];
        let [streamed, structured, sampled] =
            requests.map(|request| client.begin(CHAT, &request)).map(|pending| pending.finish());
        assert_eq!(streamed.texts(), alone.texts());
        assert!(serde_json::from_str::<Value>(&structured.texts()[0]).unwrap()["on"].is_boolean());
        assert_eq!(sampled.ok()["usage"]["completion_tokens"], 27);

        let launched = emulator.take_launched();
        for kernel in ["prefill_wgmma_64", "product_wgmma_64", "route", "graph", "fill_tokens", "sample_radix"] {
            assert!(launched.contains(&kernel), "{kernel} was never launched");
        }
        assert!(!launched.contains(&"record"), "a graph was recorded under traffic");
    });
}

#[test]
#[ignore = "runs in the GPU emulator"]
fn a_real_model_on_the_gpu_path_answers_as_transformers_does() {
    const TOKENS: usize = 6;
    let case = reference::cases(reference::SMALL).remove(0);
    reference::checkpoint(reference::SMALL);
    sanitized(|| {
        let served =
            serve(&format!("source = '{}'\nprecision = 'bf16'\ncontext = 128\nbatch_sequences = 1", reference::SMALL));
        let request = json!({ "model": "m", "messages": case.messages, "temperature": 0, "max_tokens": TOKENS });
        let reply = served.client.post(CHAT, &request);
        assert_eq!(reply.ok()["usage"]["completion_tokens"], TOKENS);
        assert!(
            reply.texts()[0].len() > TOKENS && case.greedy_text.starts_with(&reply.texts()[0]),
            "{:?}",
            reply.texts()
        );
    });
}
