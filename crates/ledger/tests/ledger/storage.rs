use aloft_ledger::{
    Attachments, Batch, BatchStatus, Deployment, File, Holder, Key, Ledger, LineOutcome, LineResult, Override, Page,
    Recorder, Rental, RequestRow, StoredKind, StoredResponse,
};
use aloft_types::{HourlyRate, NanoUsd, Usage};
use jiff::Timestamp;

use crate::{HOUR, at, machine, on_both, report, row};

on_both!(
    files_come_back_whole_and_in_pages_to_their_own_workload,
    a_batch_counts_each_line_once_and_ends_with_its_files,
    responses_are_swept_oldest_first,
    keys_overrides_and_the_deployment_come_back,
    a_rental_keeps_its_bill_through_a_change_of_price,
);

async fn upload(ledger: &Ledger, id: &str, name: &str, content: &[u8]) -> File {
    let mut writer = ledger.begin_file("w", id.into()).await.unwrap();
    writer.write(content).await.unwrap();
    writer.finish(name.into(), "batch".into(), HOUR).await.unwrap()
}

async fn files_come_back_whole_and_in_pages_to_their_own_workload(ledger: Ledger) {
    let content: Vec<u8> = std::iter::repeat_with({
        let mut random = fastrand::Rng::with_seed(1);
        move || random.u8(..)
    })
    .take(700_000)
    .collect();
    for id in ["file-1", "file-2", "file-a"] {
        let file = upload(&ledger, id, "it's\0 ?$1", &content).await;
        assert_eq!(ledger.file("w", id).await.unwrap(), None);
        ledger.publish_file(&file).await.unwrap();
    }
    let (mut reader, mut read) = (ledger.read_file("file-2").await.unwrap(), Vec::new());
    while let Some(part) = reader.next().await.unwrap() {
        read.extend(part);
    }
    assert!(read == content && ledger.file("other", "file-2").await.unwrap().is_none());
    assert_eq!(ledger.file("w", "file-2").await.unwrap().unwrap().name, "it's\u{fffd} ?$1");
    assert_eq!(ledger.file("w", "\0").await.unwrap(), None);

    let page = Page { after: Some("file-a".into()), limit: 5, is_ascending: false };
    let ids = async |purpose| {
        ledger.files("w", purpose, &page).await.unwrap().into_iter().map(|file| file.id).collect::<Vec<_>>()
    };
    assert_eq!((ids(None).await, ids(Some("other")).await.len()), (vec!["file-2".into(), "file-1".into()], 0));
    ledger.delete_file("file-2").await.unwrap();
    ledger.sweep_files(Timestamp::now()).await.unwrap();
    assert!(ledger.read_file("file-2").await.is_err() && ledger.file_bytes("w").await.unwrap() / 700_000 == 2);
}

async fn a_batch_counts_each_line_once_and_ends_with_its_files(ledger: Ledger) {
    let now = at("2026-01-01T00:00Z");
    let batch = Batch {
        id: "b".into(),
        workload: "w".into(),
        input_file: "in".into(),
        created_at: now,
        expires_at: now + HOUR,
        ..Batch::default()
    };
    assert!(!ledger.add_batch(&batch).await.unwrap());
    ledger.publish_file(&upload(&ledger, "in", "in", b"{}").await).await.unwrap();
    assert!(ledger.add_batch(&batch).await.unwrap());
    assert_eq!(ledger.unfinished_batches().await.unwrap(), [batch]);
    ledger.describe_batch("b", 3, Some("m"), None).await.unwrap();
    assert!(
        !ledger.move_batch("b", BatchStatus::Finalizing).await.unwrap()
            && ledger.move_batch("b", BatchStatus::InProgress).await.unwrap()
    );

    let (recorder, machine) = (Recorder::start(ledger.clone(), HOUR), machine("a", 1.0, now));
    for (id, line, cost) in [(0, 2, None), (1, 1, Some(NanoUsd(5))), (2, 1, Some(NanoUsd(6)))] {
        let result = Some(LineResult { line, is_error: false, text: format!("answer {id}") });
        let line = Some(LineOutcome {
            batch: "b".into(),
            usage: Usage { completion_tokens: 10, cost, ..Usage::default() },
            result,
        });
        let request = RequestRow { custom_id: Some("\0".into()), ..row(id, &machine, "w", Timestamp::now(), 0) };
        recorder.record_with(vec![request], Attachments { line, response: None }).await.unwrap();
    }
    let texts: Vec<_> = ledger.results_after("b", 0).await.unwrap().into_iter().map(|result| result.text).collect();
    assert!(texts == ["answer 1", "answer 0"] && ledger.finished_lines("b").await.unwrap() == [1, 2].into());

    assert_eq!(ledger.stored_bytes(StoredKind::Results).await.unwrap()["w"], 16);
    assert_eq!(ledger.stored_bytes(StoredKind::Files).await.unwrap()["w"], 2 + 4096);

    let output = upload(&ledger, "out", "out", b"{}").await;
    assert!(!ledger.end_batch("b", BatchStatus::Completed, [Some(output.clone()), None]).await.unwrap());
    assert!(ledger.end_batch("b", BatchStatus::Expired, [Some(output), None]).await.unwrap());
    let ended = ledger.batches("w", &Page { after: None, limit: 1, is_ascending: true }).await.unwrap().remove(0);
    assert_eq!(
        (ended.completed, ended.failed, ended.usage.completion_tokens, ended.usage.cost),
        (2, 1, 20, Some(NanoUsd(11)))
    );
    assert!(
        ended.status == BatchStatus::Expired && ledger.file("w", &ended.output_file.unwrap()).await.unwrap().is_some()
    );
    ledger.sweep_batches(Timestamp::now() + HOUR).await.unwrap();
    assert_eq!(ledger.batch("w", "b").await.unwrap(), None);
}

async fn responses_are_swept_oldest_first(ledger: Ledger) {
    let (now, recorder) = (Timestamp::now(), Recorder::start(ledger.clone(), HOUR * 99));
    for age in 0..4 {
        let response = Some(StoredResponse { id: age.to_string(), input: "[]".into(), response: "x".repeat(98) });
        let request = row(age, &machine("a", 1.0, now), "w", now - HOUR * age, 0);
        recorder.record_with(vec![request], Attachments { response, line: None }).await.unwrap();
    }
    ledger.sweep_responses(Timestamp::UNIX_EPOCH, 250).await.unwrap();
    assert_eq!(ledger.stored_bytes(StoredKind::Responses).await.unwrap()["w"], 200);
    assert!(ledger.delete_response("w", "0", Timestamp::UNIX_EPOCH).await.unwrap());
    for (workload, id, is_kept) in [("w", "0", false), ("w", "1", true), ("other", "1", false), ("w", "2", false)] {
        assert_eq!(ledger.response(workload, id, Timestamp::UNIX_EPOCH).await.unwrap().is_some(), is_kept, "{id}");
    }
}

async fn keys_overrides_and_the_deployment_come_back(ledger: Ledger) {
    let now = at("2026-01-01T00:00Z");
    let event =
        |at, action: &str| aloft_ledger::Event { at, ..aloft_ledger::Event::new("ops", action, "k", String::new()) };
    let key = Key { created_at: now, ..Key::new("k", "h".into(), Holder::Pool("p".into())) };
    ledger.add_key(&key, &event(now, "key.create")).await.unwrap();
    ledger.revoke_key("k", &event(now + HOUR, "key.revoke")).await.unwrap();
    let events = ledger.events(&(now..now + HOUR * 2), None, 9).await.unwrap();
    assert_eq!(events, [event(now + HOUR, "key.revoke"), event(now, "key.create")]);
    assert_eq!(ledger.keys().await.unwrap(), [Key { revoked_at: Some(now + HOUR), ..key }]);
    let grant =
        Override { granted_at: now, workload: "w".into(), nano_usd: -5, granted_by: "ops".into(), reason: None };
    ledger.add_override(&grant, &event(now, "budget.override")).await.unwrap();
    assert_eq!(ledger.overrides("w").await.unwrap(), [grant]);
    for proposal in ["first", "second"] {
        let Deployment { id, secret } =
            ledger.deployment(&Deployment { id: proposal.into(), secret: proposal.into() }).await.unwrap();
        assert_eq!([id, secret], ["first"; 2]);
    }
}

async fn a_rental_keeps_its_bill_through_a_change_of_price(ledger: Ledger) {
    let start = at("2026-01-01T00:00Z");
    let mut rental = Rental::new(machine("a", 9.0, start));
    ledger.save_rental(&rental).await.unwrap();
    (rental.bill, rental.instance) = (rental.machine.repriced(HourlyRate::from_usd(2.0), start), Some("i-1".into()));
    ledger.save_rental(&rental).await.unwrap();
    ledger.presume_running(&rental.bill.id, HOUR * 3, start + HOUR * 2).await.unwrap();
    assert_eq!(report(&ledger, "pool", start, start + HOUR * 9).await.all_machines().billed.usd(), 4.0);
    assert_eq!(ledger.rentals().await.unwrap(), [rental.clone()]);
    ledger.close_rental(&rental.machine.id).await.unwrap();
    assert_eq!(ledger.rentals().await.unwrap(), []);
}
