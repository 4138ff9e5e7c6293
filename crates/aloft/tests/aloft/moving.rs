//! Restoring a ledger, and moving it to PostgreSQL.

use std::path::Path;

use aloft_testkit::http::batch_input;
use aloft_testkit::postgres::Postgres;
use serde_json::json;

use crate::process::{POOL, Serving, aloft, json_of, project, stdout};

const MODEL: &str = "[models.m]\nsource = '.'\n";
const COMPLETIONS: &str = "/v1/completions";

fn new_key(folder: &Path) -> String {
    stdout(&mut aloft(folder, &["keys", "create", "default"])).trim().to_owned()
}

fn status(server: &Serving, key: &str) -> u16 {
    server.client.with_key(key).post(COMPLETIONS, &json!({ "model": "m", "prompt": "hi" })).status
}

#[track_caller]
fn refusal(folder: &Path, arguments: &[&str]) -> String {
    let output = aloft(folder, arguments).output().unwrap();
    assert!(!output.status.success());
    String::from_utf8(output.stderr).unwrap()
}

#[test]
fn a_restore_brings_the_books_back_but_no_revoked_key_and_a_lost_ledger_opens_no_door() {
    let project = project(&format!("{POOL}{MODEL}"));
    let folder = project.path();
    let (kept, leaked) = (new_key(folder), new_key(folder));
    let server = Serving::start(folder, &[]);
    assert_eq!(status(&server, &kept), 200);
    stdout(&mut aloft(folder, &["ledger", "backup", "backup.db"]));
    assert_eq!(status(&server, &kept), 200);
    stdout(&mut aloft(folder, &["keys", "revoke", &leaked]));
    assert!(refusal(folder, &["ledger", "restore", "backup.db"]).contains("stop the gateway first"));
    drop(server);

    std::fs::write(folder.join("empty.db"), "").unwrap();
    for file in ["models.toml", "empty.db"] {
        assert!(refusal(folder, &["ledger", "restore", file]).contains("not a backup"));
    }
    stdout(&mut aloft(folder, &["ledger", "restore", "backup.db"]));
    assert_eq!(json_of(folder, &["cost"])["requests"], 1);
    let server = Serving::start(folder, &[]);
    assert_eq!([status(&server, &kept), status(&server, &leaked)], [200, 401]);
    server.stop();

    std::fs::remove_file(folder.join(".aloft/aloft.db")).unwrap();
    assert!(refusal(folder, &["serve", "--listen", "127.0.0.1:0"]).contains("aloft ledger restore"));
}

mod postgres {
    use super::*;

    #[test]
    #[ignore = "needs PostgreSQL"]
    fn everything_moves_and_until_it_has_the_gateway_does_not_start() {
        let (database, registry) = (Postgres::start(), format!("{POOL}{MODEL}"));
        let (project, url) = (project(&registry), database.url());
        let (folder, key) = (project.path(), new_key(project.path()));
        let server = Serving::start(folder, &[]);
        let client = server.client.with_key(&key);
        let batch =
            client.start_batch(COMPLETIONS, "24h", &batch_input(COMPLETIONS, [json!({ "model": "m", "prompt": "é" })]));
        let outcome = client.batch_outcome(&batch);
        server.stop();
        let books = || json_of(folder, &["cost", "--by", "key,tag", "--since", "2020-01-01", "--until", "2100-01-01"]);
        let before = books();

        std::fs::write(folder.join("models.toml"), format!("[server]\ndatabase = '{url}'\n{registry}")).unwrap();
        assert!(refusal(folder, &["serve", "--listen", "127.0.0.1:0"]).contains("aloft ledger copy"));
        stdout(&mut aloft(folder, &["ledger", "copy", "--to", &url]));
        assert_eq!(books(), before);
        let server = Serving::start(folder, &[]);
        assert_eq!(server.client.with_key(&key).batch_outcome(&batch), outcome);
        assert_eq!([status(&server, &key), status(&server, "made-up")], [200, 401]);
        stdout(&mut aloft(folder, &["ledger", "backup", "backup.db"]));
        server.stop();

        std::fs::write(folder.join("models.toml"), format!("[server]\ndatabse = '{url}'\n{registry}")).unwrap();
        assert!(refusal(folder, &["keys", "revoke", &key]).contains("has moved to PostgreSQL"));

        database.execute("CREATE ROLE finance LOGIN");
        database.execute("GRANT SELECT ON ALL TABLES IN SCHEMA public TO finance");
        let elsewhere =
            crate::process::project(&format!("[server]\ndatabase = '{}'", url.replace("aloft@", "finance@")));
        assert_eq!(json_of(elsewhere.path(), &["cost"])["requests"], 2);
        assert!(json_of(elsewhere.path(), &["keys", "list"])["keys"][0]["last_used_at"].is_string());

        let other = Postgres::start();
        std::fs::write(folder.join("models.toml"), format!("[server]\ndatabase = '{}'\n{registry}", other.url()))
            .unwrap();
        stdout(&mut aloft(folder, &["ledger", "restore", "backup.db"]));
        assert_eq!(json_of(folder, &["cost"])["requests"], 2);
    }
}
