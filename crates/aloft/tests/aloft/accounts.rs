use std::collections::HashMap;
use std::os::unix::fs::PermissionsExt;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use aloft_testkit::eventually;
use aloft_testkit::http::Client;
use aloft_testkit::webhook::Webhook;
use serde_json::{Value, json};

use crate::process::{POOL, Serving, aloft, json_of, project, stdout};

const MODEL: &str = "[models.m]\nsource = '.'\n";

#[test]
fn keys_work_the_same_whether_or_not_the_gateway_runs() {
    let project = project(&format!("{POOL}{MODEL}[workloads.search]"));
    let folder = project.path();
    let create = || stdout(&mut aloft(folder, &["keys", "create", "search"])).strip_suffix('\n').unwrap().to_owned();
    let before = create();
    let server = Serving::start(folder, &[]);
    let during = create();
    let status = |key: &str| server.client.with_key(key).get("/v1/models").status;
    assert_eq!([status(&before), status(&during), status("")], [200, 200, 401]);

    let first_id = json_of(folder, &["keys", "list"])["keys"][0]["id"].take();
    stdout(&mut aloft(folder, &["keys", "revoke", first_id.as_str().unwrap()]));
    assert_eq!([status(&before), status(&during)], [401, 200]);

    let admin_key = folder.join(".aloft/admin.key");
    assert_eq!(admin_key.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    let (elsewhere, url) = (tempfile::tempdir().unwrap(), format!("http://{}/v1", server.client.address));
    let remote = |key: &str| {
        aloft(elsewhere.path(), &["keys", "revoke", &during, "--url", &url])
            .env("ALOFT_ADMIN_KEY", key)
            .output()
            .unwrap()
    };
    assert!(String::from_utf8_lossy(&remote("wrong").stderr).contains("needs the admin key"));
    assert!(remote(&std::fs::read_to_string(admin_key).unwrap()).status.success() && status(&during) == 401);

    let second = aloft(folder, &["serve", "--listen", "0"]).output().unwrap();
    assert!(String::from_utf8_lossy(&second.stderr).contains("another gateway is using"));
    drop(server);
    assert!(
        json_of(folder, &["keys", "list"])["keys"].as_array().unwrap().iter().all(|key| key["revoked_at"].is_string())
    );
    let entries = [".aloft", ".aloft/aloft.journal"].map(|name| std::fs::read_dir(folder.join(name)).unwrap());
    for path in entries.into_iter().flatten().map(|entry| entry.unwrap().path()).filter(|path| path.is_file()) {
        assert!(!String::from_utf8_lossy(&std::fs::read(path).unwrap()).contains(&before));
    }
    // With keys, it may listen anywhere.
    std::fs::write(folder.join("models.toml"), format!("{POOL}{MODEL}[server]\nlisten = '0.0.0.0:1'")).unwrap();
    stdout(&mut aloft(folder, &["check"]));
}

#[test]
fn one_command_overrides_a_budget_and_tells_the_owner() {
    let webhook = Webhook::start();
    let workload = "[workloads.default]\nowner = 'ops@example.com'\nbudget = { usd = 0 }";
    let project = project(&format!("{POOL}{MODEL}{workload}\n[notifications]\nwebhook_url = '{}'", webhook.url));
    let grant = || {
        stdout(
            aloft(project.path(), &["budget", "override", "default", "--usd", "2.5", "--reason", "launch"])
                .env("USER", "finance"),
        )
    };
    let server = Serving::start(project.path(), &[]);
    let ask = || server.client.post("/v1/completions", &json!({ "model": "m", "prompt": "hi" }));
    ask().error(429, "insufficient_quota");
    grant();
    ask().ok();
    assert!(webhook.texts(2)[0].contains("has used all of its budget"));
    drop(server);
    assert!(grant().contains("$5.00"));
    assert!(
        webhook.texts(3)[1..]
            .iter()
            .all(|text| text.contains("ops@example.com") && text.contains("$2.50 more for this period by finance"))
    );
}

#[test]
fn after_twenty_kills_under_load_every_answer_is_in_the_ledger_once() {
    const CLIENTS: usize = 6;
    let project = project(&format!("{}{MODEL}", POOL.replace("0.1", "977.3")));
    let (sent, mut answered) = (AtomicUsize::new(0), HashMap::new());
    for round in 0..20 {
        let (mut server, count) = (Serving::start(project.path(), &[]), AtomicUsize::new(0));
        let load = |client: Client| {
            let answers = std::iter::from_fn(|| {
                let number = sent.fetch_add(1, Relaxed);
                ask(&client, number).map(|nanos| (number.to_string(), nanos))
            });
            answers.take(5_000).inspect(|_| _ = count.fetch_add(1, Relaxed)).collect::<Vec<_>>()
        };
        std::thread::scope(|scope| {
            let clients = [(); CLIENTS].map(|()| server.client.clone()).map(|client| scope.spawn(|| load(client)));
            eventually(|| (count.load(Relaxed) > 3 * round).then_some(()));
            server.child.kill().unwrap();
            answered.extend(clients.into_iter().flat_map(|client| client.join().unwrap()));
        });
    }

    let report = json_of(project.path(), &["cost", "--by", "tag:number"]);
    let nanos = |fields: &Value, name: &str| fields[format!("{name}_nano_usd")].as_u64().unwrap();
    let rows = report["rows"].as_array().unwrap();
    assert!(rows.iter().all(|row| row["requests"] == 1));
    let mut recorded: HashMap<_, _> =
        rows.iter().map(|row| (row["tag:number"].as_str().unwrap(), nanos(row, "used"))).collect();
    assert!(answered.len() > 500 && answered.iter().all(|(number, &told)| recorded.remove(&**number) == Some(told)));
    // What is left was committed in the instant before a kill, and its reply never left.
    assert!(recorded.len() <= 20 * CLIENTS);
    assert_eq!(nanos(&report, "used"), answered.values().sum::<u64>() + recorded.values().sum::<u64>());
    assert_eq!(nanos(&report, "used") + nanos(&report, "idle"), nanos(&report, "billed"));
    let rounding = 20.0 + report["billed_usd"].as_f64().unwrap() * 1e-3;
    assert!(
        (report["machine_seconds"].as_f64().unwrap() / 3600.0 * 977.3e9 - nanos(&report, "billed") as f64).abs()
            < rounding
    );
}

/// The cost that the client was told, if it got its whole answer. Some are streamed, and some are hits.
fn ask(client: &Client, number: usize) -> Option<u64> {
    let stream = number.is_multiple_of(2);
    let request = json!({
        "model": "m", "prompt": (number % 50).to_string(), "temperature": number % 3, "max_tokens": 8,
        "stream": stream, "stream_options": { "include_usage": true }, "metadata": { "number": number },
    });
    let reply = client.try_post("/v1/completions", &request)?;
    let last = if stream { reply.chunks().pop()? } else { reply.ok() };
    Some((last["usage"]["cost"].as_f64()? * 1e9).round() as u64)
}
