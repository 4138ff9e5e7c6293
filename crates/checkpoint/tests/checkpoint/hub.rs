use std::fs;

use aloft_checkpoint::{Checkpoint, Hub, Manifest};
use aloft_testkit::{fixture, tiny};
use aloft_types::Source;
use aloft_types::protocol::Files;
use serde_json::json;
use tempfile::TempDir;

use crate::fake_hub::{COMMIT, FakeHub};

struct Setup {
    origin: TempDir,
    fake: FakeHub,
    hub: Hub,
    _cache: TempDir,
}

impl Setup {
    fn new() -> Self {
        Self::serving(tiny::folder(&json!({}), 0))
    }

    fn serving(origin: TempDir) -> Self {
        let cache = TempDir::new().unwrap();
        let fake = FakeHub::serving(origin.path());
        let hub = Hub { endpoint: fake.endpoint.clone(), token: None, cache: cache.path().to_owned(), offline: false };
        Self { origin, fake, hub, _cache: cache }
    }

    fn open_with(&self, hub: &Hub) -> Result<Checkpoint, String> {
        Checkpoint::open(&Source::hub("org/tiny"), hub).map_err(|error| error.to_string())
    }

    fn open(&self) -> Result<Checkpoint, String> {
        self.open_with(&self.hub)
    }

    fn open_offline(&self) -> Result<Checkpoint, String> {
        self.open_with(&Hub { offline: true, ..self.hub.clone() })
    }

    /// Returns the size of the weights.
    #[track_caller]
    fn assert_opens_whole(&self) -> usize {
        let weights = fs::read(self.origin.path().join("model.safetensors")).unwrap();
        assert!(fs::read(self.open().unwrap().folder.join("model.safetensors")).unwrap() == weights);
        weights.len()
    }
}

#[test]
fn a_fetched_model_is_in_the_standard_layout_and_needs_no_network() {
    let setup = Setup::new();
    assert!(setup.open_offline().err().unwrap().contains("HF_HUB_OFFLINE"));
    let (checkpoint, root) = (setup.open().unwrap(), setup.hub.cache.join("models--org--tiny"));
    assert_eq!(checkpoint.folder, root.join("snapshots").join(COMMIT));
    assert_eq!(fs::read_to_string(root.join("refs/main")).unwrap(), COMMIT);
    assert!(fs::read_link(checkpoint.folder.join("config.json")).unwrap().starts_with("../../blobs"));

    let requests = setup.fake.state.lock().requests;
    setup.assert_opens_whole();
    // As another client leaves the cache.
    fs::remove_dir_all(root.join(".no_exist")).unwrap();
    setup.open_offline().unwrap();
    assert_eq!(setup.fake.state.lock().requests, requests);
}

#[test]
fn a_gateway_starts_offline_from_what_an_earlier_version_cached_without_weights() {
    let (setup, source) = (Setup::new(), Source::hub("org/tiny"));
    let identity = Manifest::of(&source, &setup.hub).unwrap().identity;
    for name in ["modules.json", "chat_template.json"] {
        fs::remove_file(setup.hub.cache.join("models--org--tiny/.no_exist").join(COMMIT).join(name)).unwrap();
    }
    assert_eq!(Manifest::of(&source, &Hub { offline: true, ..setup.hub.clone() }).unwrap().identity, identity);
    assert!(setup.open_offline().err().unwrap().contains("HF_HUB_OFFLINE"));
}

#[test]
fn an_interrupted_download_is_no_model_and_resumes_where_it_stopped() {
    for ignore_ranges in [false, true] {
        let setup = Setup::new();
        setup.fake.state.lock().stall_at = Some(5_000);
        assert!(setup.open().err().unwrap().contains("after 5000 of"));
        assert!(setup.open_offline().err().unwrap().contains("model.safetensors"));

        setup.fake.state.lock().stall_at = None;
        setup.fake.state.lock().ignore_ranges = ignore_ranges;
        let size = setup.assert_opens_whole();
        assert_eq!(setup.fake.state.lock().weight_bytes_sent, if ignore_ranges { 5_000 + size } else { size });
    }
}

#[test]
fn a_connection_that_keeps_dropping_still_finishes_once_for_two_processes() {
    let setup = Setup::new();
    setup.fake.state.lock().bytes_per_connection = Some(9_000);
    let sizes = std::thread::scope(|scope| {
        [(); 2].map(|()| scope.spawn(|| setup.assert_opens_whole())).map(|t| t.join().unwrap())
    });
    assert_eq!(setup.fake.state.lock().weight_bytes_sent, sizes[0]);
}

#[test]
fn a_corrupt_download_is_discarded() {
    let setup = Setup::new();
    setup.fake.state.lock().corrupt = true;
    assert!(setup.open().err().unwrap().contains("checksum"));
    setup.fake.state.lock().corrupt = false;
    setup.assert_opens_whole();
}

/// Weights of several MiB, in `count` shards.
fn sharded(count: usize) -> Setup {
    let setup = Setup::serving(tiny::folder(&json!({ "intermediate_size": 16_384 }), 0));
    let origin = setup.origin.path();
    let tensors = tiny::open(origin).unwrap().architecture.tensors();
    let mut weight_map = json!({});
    for (number, shard) in tensors.chunks(tensors.len().div_ceil(count)).enumerate() {
        let file = format!("model-{number}.safetensors");
        tiny::write_weights(&origin.join(&file), shard, 0);
        shard.iter().for_each(|(name, _)| weight_map[name] = json!(file));
    }
    fs::remove_file(origin.join("model.safetensors")).unwrap();
    tiny::write_json(origin, "model.safetensors.index.json", &json!({ "weight_map": weight_map }));
    setup
}

#[test]
fn weights_are_read_while_they_arrive_and_trusted_only_once_they_are_checked() {
    for (shards, corrupt) in [(1, false), (7, false), (7, true)] {
        let setup = sharded(shards);
        let original = tiny::open(setup.origin.path()).unwrap();
        setup.fake.state.lock().corrupt = corrupt;
        setup.fake.state.lock().bytes_per_connection = Some(1 << 20);
        let files = Files { source: Source::hub("org/tiny"), digests: Vec::new() };
        let opened = Checkpoint::open_while_arriving(&files, None, &setup.hub);
        if corrupt {
            assert!(opened.and_then(|(_, arrivals)| arrivals.finish()).unwrap_err().to_string().contains("checksum"));
            assert!(setup.open_offline().is_err());
            continue;
        }
        let (checkpoint, arrivals) = opened.unwrap();
        assert!(!arrivals.is_empty());
        for (name, shape) in original.architecture.tensors() {
            let values =
                |checkpoint: &Checkpoint| checkpoint.tensors.get(&name, &shape).unwrap().values(0..shape[0]).unwrap();
            assert!(values(&checkpoint) == values(&original), "{name}");
        }
        arrivals.finish().unwrap();
        setup.open_offline().unwrap();
    }
}

#[test]
fn a_download_that_breaks_off_fails_the_reader_that_waits_for_it() {
    let setup = sharded(1);
    setup.fake.state.lock().stall_at = Some(3 << 20);
    let files = Files { source: Source::hub("org/tiny"), digests: Vec::new() };
    let (checkpoint, _arrivals) = Checkpoint::open_while_arriving(&files, None, &setup.hub).unwrap();
    let wait = |(name, shape): &(String, Vec<usize>)| checkpoint.tensors.get(name, shape).unwrap().wait_until_here();
    let problem = checkpoint.architecture.tensors().iter().try_for_each(wait).unwrap_err();
    assert!(problem.to_string().contains("after 3145728 of"), "{problem}");
}

#[test]
fn a_gated_model_needs_the_token() {
    let setup = Setup::new();
    setup.fake.state.lock().required_token = Some("secret");
    assert!(setup.open().err().unwrap().contains("HF_TOKEN"));
    setup.open_with(&Hub { token: Some("secret".into()), ..setup.hub.clone() }).unwrap();
}

#[test]
fn a_wrong_or_refusing_endpoint_spoils_nothing() {
    let (setup, nothing) = (Setup::new(), TempDir::new().unwrap());
    let wrong = Hub { endpoint: FakeHub::serving(nothing.path()).endpoint, ..setup.hub.clone() };
    Checkpoint::describe(&Source::hub("org/tiny"), &setup.hub).unwrap();
    assert!(setup.open_with(&wrong).is_err());
    let checkpoint = setup.open().unwrap();
    let source = Source::hub("org/tiny");
    let identity = |hub| Manifest::of(&source, hub).unwrap().identity;
    let whole = identity(&setup.hub);

    // Weights without their template, as another client may leave them.
    fs::remove_file(checkpoint.folder.join("tokenizer_config.json")).unwrap();
    assert_ne!(identity(&wrong), whole);
    setup.fake.state.lock().required_token = Some("secret");
    setup.open().unwrap();
    setup.fake.state.lock().required_token = None;
    assert_eq!(identity(&setup.hub), whole);
}

#[test]
fn an_unsupported_model_is_refused_before_its_weights_are_fetched() {
    let setup = Setup::new();
    tiny::write_json(setup.origin.path(), "config.json", &json!({ "model_type": "t5" }));
    assert!(setup.open().err().unwrap().contains("`t5`"));
    assert_eq!(setup.fake.state.lock().weight_bytes_sent, 0);
}

#[test]
fn a_gateway_pins_a_commit_and_fetches_no_weights() {
    let setup = Setup::new();
    let manifest = Manifest::of(&Source::hub("org/tiny"), &setup.hub).unwrap();
    assert!(matches!(manifest.files.source, Source::Hub { revision, .. } if revision.len() == 40));
    assert_eq!(setup.fake.state.lock().weight_bytes_sent, 0);
}

#[test]
fn a_gguf_on_the_hub_is_described_from_its_header_and_then_fetched_like_any_file() {
    let setup = Setup::new();
    fs::copy(fixture("sentencepiece.gguf"), setup.origin.path().join("tiny.gguf")).unwrap();
    fs::remove_file(setup.origin.path().join("config.json")).unwrap();
    let source = Source::Hub { repo: "org/tiny".into(), revision: "main".into(), gguf: Some("q4/tiny.gguf".into()) };
    let manifest = Manifest::of(&source, &setup.hub).unwrap();
    let architecture = Checkpoint::describe(&source, &setup.hub).unwrap();
    assert!(architecture.vocabulary == 500 && !setup.hub.cache.join("models--org--tiny/blobs").exists());

    Checkpoint::open(&source, &setup.hub).unwrap();
    let offline = Hub { offline: true, ..setup.hub.clone() };
    assert!(
        Checkpoint::open(&source, &offline).is_ok()
            && Manifest::of(&source, &offline).unwrap().identity == manifest.identity
    );
}

#[test]
fn a_rate_limit_is_waited_out_if_that_takes_under_five_minutes() {
    for (method, headers) in [("HEAD", "ratelimit: \"resolvers\";r=0;t=1\r\n"), ("GET", "retry-after: 1\r\n")] {
        let setup = Setup::new();
        setup.fake.state.lock().limited = Some((3, method, headers));
        setup.assert_opens_whole();
    }
    let setup = Setup::new();
    setup.fake.state.lock().limited = Some((1, "HEAD", "retry-after: 3600\r\n"));
    assert!(setup.open().err().unwrap().contains("rate limit"));
}

#[test]
fn a_redirect_to_another_host_is_followed_without_the_token() {
    let mut setup = Setup::new();
    let other = FakeHub::serving(setup.origin.path());
    setup.fake.state.lock().moved_to = Some(other.endpoint.replace("127.0.0.1", "localhost"));
    setup.hub.token = Some("secret".into());
    setup.assert_opens_whole();
    assert!(setup.fake.state.lock().requests_with_token > 0 && other.state.lock().requests_with_token == 0);
}
