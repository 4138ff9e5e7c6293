//! What only a shared database has: the lease, and outages.

use aloft_ledger::{Attachments, Claim, Deployment, Leadership, Lease, Ledger, Recorder, StoredResponse};
use aloft_testkit::postgres::Postgres;
use jiff::Timestamp;
use tempfile::TempDir;

use crate::{HOUR, machine, report, row};

async fn connect(server: &Postgres, data_dir: &TempDir) -> Ledger {
    let ledger = Ledger::connect(&server.url()).await.unwrap();
    ledger.deployment(&Deployment { id: "d".into(), secret: "s".into() }).await.unwrap();
    ledger.with_data_dir(data_dir.path()).await.unwrap()
}

async fn claim(server: &Postgres, data_dir: &TempDir, comes_first: Option<bool>) -> Ledger {
    connect(server, data_dir).await.claim_journal(comes_first).await.unwrap()
}

async fn win(mut lease: Lease) -> Leadership {
    loop {
        if let Ok(Claim::Won(leadership)) = lease.claim().await {
            return leadership;
        }
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn one_of_many_rivals_gets_the_lease_each_time_that_it_is_given_up() {
    let server = Postgres::start();
    let (ledger, mut rivals) = (Ledger::connect(&server.url()).await.unwrap(), tokio::task::JoinSet::new());
    (0..6).for_each(|name| _ = rivals.spawn(win(ledger.lease(name.to_string(), None).unwrap())));
    for term in 1..=6 {
        let leadership = rivals.join_next().await.unwrap().unwrap();
        let mut onlooker = ledger.lease("onlooker".into(), None).unwrap();
        while !matches!(onlooker.claim().await.unwrap(), Claim::Held) {}
        assert!(leadership.term() == Some(term) && leadership.is_valid() && rivals.try_join_next().is_none());
        leadership.give_up().await;
        assert!(!leadership.is_valid());
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn gateways_that_start_together_behind_pgbouncer_migrate_once_and_agree() {
    let server = Postgres::start();
    let pooler = server.pooler();
    let start = async |number: usize| {
        let own = Deployment { id: number.to_string(), secret: "s".into() };
        Ledger::connect(&pooler.url).await.unwrap().deployment(&own).await.unwrap().id
    };
    let ids = futures_util::future::join_all((0..5).map(start)).await;
    assert!(ids.iter().all(|id| *id == ids[0]), "{ids:?}");
    let ledger = Ledger::connect(&pooler.url).await.unwrap();
    assert_eq!(win(ledger.lease("only".into(), None).unwrap()).await.term(), Some(1));
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn rows_wait_on_disk_through_an_outage_and_a_restart() {
    outage_and_restart(None).await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn they_do_so_too_when_the_journal_comes_first() {
    outage_and_restart(Some(true)).await;
}

async fn outage_and_restart(comes_first: Option<bool>) {
    let (server, folder, now) = (Postgres::start(), TempDir::new().unwrap(), Timestamp::now());
    let open = async || claim(&server, &folder, comes_first).await;
    let (ledger, machine) = (open().await, machine("a", 1.0, now));
    let recorder = Recorder::start(ledger.clone(), HOUR);
    let record = async |ids: std::ops::Range<u32>| {
        for id in ids {
            let response = Some(StoredResponse { id: id.to_string(), input: "[]".into(), response: "{}".into() });
            recorder
                .record_with(vec![row(id, &machine, "w", now, 1)], Attachments { response, line: None })
                .await
                .unwrap();
        }
    };
    let recorded =
        async |ledger: &Ledger| report(ledger, "workload", now - HOUR, now + HOUR).await.all_requests().used().0;

    record(0..10).await;
    assert_eq!(ledger.waiting_requests(), if comes_first.is_some() { 10 } else { 0 });
    assert_eq!(recorded(&connect(&server, &folder).await).await, 10);
    server.stop();
    record(10..200).await;
    ledger.outage().wait_for(Option::is_some).await.unwrap();
    assert!(ledger.catch_up().await.is_err());
    assert!(ledger.waiting_requests() == 190 && recorder.failure().borrow().is_none());
    server.resume();
    record(200..210).await;
    ledger.caught_up().await;
    assert!(recorded(&ledger).await == 210 && ledger.outage().borrow().is_none());

    server.stop();
    record(210..220).await;
    assert!(recorder.close().await);
    ledger.close().await;
    server.resume();
    let ledger = open().await;
    assert!(recorded(&ledger).await == 220 && ledger.response("w", "219", now - HOUR).await.unwrap().is_some());
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_row_that_the_database_refuses_holds_up_no_other_and_is_not_lost() {
    let (server, folder, now) = (Postgres::start(), TempDir::new().unwrap(), Timestamp::now());
    let open = async || claim(&server, &folder, None).await;
    let recorded =
        async |ledger: Ledger| report(&ledger, "workload", now - HOUR, now + HOUR).await.all_requests().used().0;
    let (ledger, machine) = (open().await, machine("a", 1.0, now));
    let recorder = Recorder::start(ledger.clone(), HOUR);
    server.execute("ALTER TABLE requests ADD CONSTRAINT fussy CHECK (id NOT IN ('2', '7'))");
    for id in 0..10 {
        if id == 5 {
            server.stop();
        }
        recorder.record_with(vec![row(id, &machine, "w", now, 1)], Attachments::default()).await.unwrap();
    }
    server.resume();
    ledger.caught_up().await;
    assert!(recorder.close().await);
    assert_eq!([recorded(ledger).await, recorded(open().await).await], [8, 8]);
    server.execute("ALTER TABLE requests DROP CONSTRAINT fussy");
    assert_eq!(recorded(open().await).await, 10);
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_database_that_will_not_do_is_refused_in_plain_words() {
    let server = Postgres::start();
    let problem =
        async |name| Ledger::connect(&format!("{}?dbname={name}", server.url())).await.err().unwrap().to_string();
    server.execute("CREATE DATABASE latin ENCODING 'LATIN1' LOCALE 'C' TEMPLATE template0");
    assert!(problem("latin").await.starts_with("its encoding is LATIN1"));
    assert_eq!(problem("absent").await, "database \"absent\" does not exist");

    let ledger = Ledger::connect(&server.url()).await.unwrap();
    let _holder = win(ledger.lease("first".into(), None).unwrap()).await;
    server.execute("ALTER DATABASE postgres SET default_transaction_read_only = on");
    let look = ledger.lease("second".into(), None).unwrap().claim().await;
    assert!(look.err().unwrap().to_string().contains("read-only"));
}
