//! Two gateways on a real PostgreSQL, under load.

use std::collections::HashSet;
use std::io::copy;
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::process::{Child, Stdio};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use aloft_testkit::cloud::Cloud;
use aloft_testkit::http::{Client, batch_input};
use aloft_testkit::postgres::Postgres;
use aloft_testkit::{eventually, signal};
use serde_json::{Value, json};
use sqlx::{Connection, PgConnection};
use tempfile::TempDir;

use crate::process::{aloft, json_of, project, stdout};

const ADMIN_KEY: &str = "one-admin-key-for-both";
const COMPLETIONS: &str = "/v1/completions";

struct Cluster {
    gateways: [Option<Child>; 2],
    addresses: [SocketAddr; 2],
    cloud: Cloud,
    project: TempDir,
    database: Postgres,
}

impl Cluster {
    /// The first gateway is active, and reaches the database at the port that `route` gives.
    fn start(route: impl FnOnce(u16) -> u16) -> Self {
        let (database, cloud) = (Postgres::start(), Cloud::start(env!("CARGO_BIN_EXE_aloft").as_ref()));
        let addresses =
            [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap()).map(|free| free.local_addr().unwrap());
        let project = project(&format!(
            "[server]\ndatabase = 'postgres://aloft@127.0.0.1/postgres'\n[fleet]\njoin_url = ['{}', '{}']\n[models.m]\nsource = '.'\n\
             [workloads.default]\nbudget = {{ usd = 1e6, per = 'month' }}\n[pools.cloud]\nhourly_usd = 3600\nthreads = 1\n{}",
            addresses[0],
            addresses[1],
            cloud.provider()
        ));
        let mut cluster = Self { gateways: [None, None], addresses, cloud, project, database };
        cluster.run(0, route(cluster.database.port));
        cluster.await_role(0, "active");
        cluster.run(1, cluster.database.port);
        cluster.await_role(1, "standby");
        eventually(|| (cluster.client(0).get("/ready?model=m").status == 200).then_some(()));
        cluster
    }

    fn run(&mut self, gateway: usize, port: u16) {
        let arguments =
            ["serve", "--listen", &self.addresses[gateway].to_string(), "--data-dir", &format!("data{gateway}")];
        let mut command = aloft(self.project.path(), &arguments);
        command.env("ALOFT_ADMIN_KEY", ADMIN_KEY).env("PGPORT", port.to_string()).stderr(Stdio::null());
        self.gateways[gateway] = Some(command.spawn().unwrap());
    }

    fn client(&self, gateway: usize) -> Client {
        Client::new(self.addresses[gateway])
    }

    fn await_role(&self, gateway: usize, role: &str) {
        eventually(|| TcpStream::connect(self.addresses[gateway]).ok());
        eventually(|| (self.client(gateway).get("/health").ok()["role"] == role).then_some(()));
    }

    fn signal(&self, gateway: usize, name: &str) {
        assert!(signal(self.gateways[gateway].as_ref().unwrap().id(), name));
    }

    fn exit_code(&mut self, gateway: usize) -> Option<i32> {
        self.gateways[gateway].take().unwrap().wait().unwrap().code()
    }

    fn command(&self, arguments: &[&str]) -> String {
        stdout(
            aloft(self.project.path(), arguments)
                .env("ALOFT_ADMIN_KEY", ADMIN_KEY)
                .env("PGPORT", self.database.port.to_string()),
        )
    }

    /// Four clients try both gateways until `disturb` is done. Returns the ids and costs of the answers, and how often
    /// neither gateway gave one.
    fn under_load(&self, disturb: impl FnOnce()) -> (Vec<(String, i64)>, usize) {
        let (is_done, outcomes) = (AtomicBool::new(false), Mutex::new(Vec::new()));
        let (clients, request) = ([0, 1].map(|gateway| self.client(gateway)), json!({ "model": "m", "prompt": "hi" }));
        let await_answers = |count: usize| {
            let answered = || outcomes.lock().unwrap().iter().flatten().count();
            let before = answered();
            eventually(|| (answered() >= before + count).then_some(()));
        };
        thread::scope(|scope| {
            for _ in 0..4 {
                scope.spawn(|| {
                    let started = Instant::now();
                    while !is_done.load(Relaxed) && started.elapsed() < Duration::from_secs(150) {
                        let answer = clients.iter().find_map(|client| {
                            client.try_post(COMPLETIONS, &request).filter(|reply| reply.status == 200)
                        });
                        let cost = |reply: &Value| (reply["usage"]["cost"].as_f64().unwrap() * 1e9).round() as i64;
                        outcomes
                            .lock()
                            .unwrap()
                            .push(answer.map(|reply| (reply.header("x-request-id").to_owned(), cost(&reply.ok()))));
                        thread::sleep(Duration::from_millis(20));
                    }
                });
            }
            await_answers(50);
            disturb();
            await_answers(50);
            is_done.store(true, Relaxed);
        });
        let outcomes = outcomes.into_inner().unwrap();
        (outcomes.iter().flatten().cloned().collect(), outcomes.iter().filter(|outcome| outcome.is_none()).count())
    }

    /// Every answer is there at its price, the sums are those of the rows, and one machine did it all.
    fn check_books(&self, answers: &[(String, i64)]) {
        let rows: Vec<(String, i64)> = tokio::runtime::Runtime::new().unwrap().block_on(async {
            let select = sqlx::query_as("SELECT id, CAST(SUM(used_nano_usd) AS BIGINT) FROM requests GROUP BY id");
            select.fetch_all(&mut PgConnection::connect(&self.database.url()).await.unwrap()).await.unwrap()
        });
        assert!(HashSet::<_>::from_iter(answers).is_subset(&rows.iter().collect()));
        let cost: Value = serde_json::from_str(&self.command(&["cost", "--json", "--until", "2999-01-01"])).unwrap();
        let [billed, used, idle, carried] =
            ["billed", "used", "idle", "carried_in"].map(|part| cost[format!("{part}_nano_usd")].as_i64().unwrap());
        assert_eq!([used, used + idle, carried], [rows.iter().map(|row| row.1).sum(), billed, 0]);
        let cloud = self.cloud.state();
        assert_eq!((cloud.created, cloud.machines.len()), (1, 1));
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        self.gateways.iter_mut().flatten().for_each(|gateway| _ = gateway.kill().and_then(|()| gateway.wait()));
    }
}

#[test]
#[ignore = "needs PostgreSQL"]
fn a_standby_takes_over_from_a_killed_gateway_and_the_books_balance() {
    let mut cluster = Cluster::start(|port| port);
    cluster.client(1).get("/ready").error(503, "standby");
    assert!(cluster.client(1).get("/metrics").body.contains("aloft_active 0"));
    let (answers, _) = cluster.under_load(|| {
        let killed_at = Instant::now();
        cluster.signal(0, "KILL");
        eventually(|| {
            (cluster.client(1).post(COMPLETIONS, &json!({ "model": "m", "prompt": "hi" })).status == 200).then_some(())
        });
        println!("the standby answered after {:.1?}", killed_at.elapsed());
        assert!(killed_at.elapsed() < Duration::from_secs(15), "the lease's own time limits add up to 9 s");
    });
    cluster.check_books(&answers);

    // A batch and a key, made through one gateway, go on with the other after a clean hand-over.
    cluster.exit_code(0);
    cluster.run(0, cluster.database.port);
    cluster.await_role(0, "standby");
    let key = cluster.command(&["keys", "create", "default", "--data-dir", "data0"]);
    let lines = (0..600)
        .map(|seed| json!({ "model": "m", "prompt": "hi", "seed": seed, "max_tokens": 48, "ignore_eos": true }));
    let path = cluster.client(1).with_key(key.trim()).start_batch(COMPLETIONS, "24h", &batch_input(COMPLETIONS, lines));
    cluster.signal(1, "TERM");
    assert_eq!(cluster.exit_code(1), Some(0));
    cluster.await_role(0, "active");
    assert_eq!(cluster.client(0).with_key(key.trim()).batch_outcome(&path).1.len(), 600);
    assert_eq!(cluster.cloud.state().created, 1);
}

#[test]
#[ignore = "needs PostgreSQL"]
fn no_request_fails_and_no_row_is_lost_while_the_database_is_stopped() {
    let cluster = Cluster::start(|port| port);
    let waiting =
        || cluster.client(0).with_key(ADMIN_KEY).get("/admin/status").ok()["ledger"]["waiting_requests"].as_u64();
    let (answers, failures) = cluster.under_load(|| {
        cluster.database.stop();
        thread::sleep(Duration::from_secs(30));
        assert!(cluster.command(&["status"]).contains("The database is away") && waiting() > Some(50));
        cluster.database.resume();
        eventually(|| (waiting() == Some(0)).then_some(()));
    });
    assert_eq!((failures, &cluster.client(0).get("/health").ok()["term"]), (0, &json!(1)));
    eventually(|| (waiting() == Some(0)).then_some(()));
    cluster.check_books(&answers);
}

#[test]
#[ignore = "needs PostgreSQL"]
fn a_gateway_that_is_cut_off_from_the_database_steps_down_and_hands_in_its_rows_later() {
    let links = Arc::new(Mutex::new(Some(Vec::new())));
    let mut cluster = Cluster::start(|port| relay(port, Arc::clone(&links)));
    let (answers, _) = cluster.under_load(|| {
        links.lock().unwrap().take().into_iter().flatten().for_each(|link| _ = link.shutdown(Shutdown::Both));
        eventually(|| TcpStream::connect(cluster.addresses[0]).err());
    });
    assert_eq!(cluster.exit_code(0), Some(1));
    cluster.run(0, cluster.database.port);
    cluster.await_role(0, "standby");
    cluster.check_books(&answers);

    let admin = |path| cluster.client(1).with_key(ADMIN_KEY).get(path).ok();
    let used = admin("/admin/cost?until=2999-01-01")["used_usd"].take();
    eventually(|| (admin("/admin/workloads")["workloads"][0]["budget"]["spent_usd"] == used).then_some(()));
}

#[test]
#[ignore = "needs PostgreSQL"]
fn a_frozen_gateway_wakes_to_find_its_leadership_lost_and_ends_no_machine() {
    let mut cluster = Cluster::start(|port| port);
    cluster.signal(0, "STOP");
    cluster.await_role(1, "active");
    eventually(|| (cluster.client(1).get("/ready?model=m").status == 200).then_some(()));
    cluster.signal(0, "CONT");
    assert_eq!(cluster.exit_code(0), Some(1));
    cluster.check_books(&cluster.under_load(|| ()).0);
}

#[test]
#[ignore = "needs PostgreSQL"]
fn commands_use_the_database_when_no_gateway_is_running() {
    let database = Postgres::start();
    let project = project(&format!("[server]\ndatabase = '{}'\n[models.m]\nsource = '.'", database.url()));
    let id = json_of(project.path(), &["keys", "create", "default"])["id"].take();
    assert_eq!(json_of(project.path(), &["keys", "list"])["keys"][0]["id"], id);
    assert!(json_of(project.path(), &["cost"])["billed_usd"] == 0.0 && !project.path().join(".aloft").exists());
}

/// Passes connections on to `port`, for as long as `links` is there to list them.
fn relay(port: u16, links: Arc<Mutex<Option<Vec<TcpStream>>>>) -> u16 {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let own = listener.local_addr().unwrap().port();
    thread::spawn(move || {
        for near in listener.incoming().flatten() {
            let Some(links) = &mut *links.lock().unwrap() else { return };
            let far = TcpStream::connect(("127.0.0.1", port)).unwrap();
            for (from, to) in [(&near, &far), (&far, &near)] {
                let [mut from, mut to] = [from, to].map(|socket| socket.try_clone().unwrap());
                to.set_nodelay(true).unwrap();
                thread::spawn(move || copy(&mut from, &mut to));
            }
            links.extend([near, far]);
        }
    });
    own
}
