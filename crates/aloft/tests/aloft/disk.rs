//! Backups, and a gateway on a file system that is really small.

use std::fs::File;
use std::io::Write;
use std::path::Path;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use aloft_testkit::eventually;
use serde_json::json;

use crate::process::{POOL, Serving, aloft, json_of, project, stdout};

const MODEL: &str = "[models.m]\nsource = '.'\n";
const MIB: usize = 1 << 20;
const IN_NAMESPACE: &str = "ALOFT_TEST_IN_NAMESPACE";

fn ask(server: &Serving) -> u16 {
    server.client.post("/v1/completions", &json!({ "model": "m", "prompt": "hi", "max_tokens": 1 })).status
}

fn recorded(folder: &Path, data_dir: &str) -> u64 {
    let row = json_of(folder, &["cost", "--data-dir", data_dir])["rows"][0].take();
    row["requests"].as_u64().unwrap() - row["failed_requests"].as_u64().unwrap()
}

#[test]
fn commands_and_backups_have_every_answered_request_while_the_gateway_runs_and_after_a_kill() {
    let project = project(&format!("{POOL}{MODEL}"));
    let (folder, server) = (project.path(), Serving::start(project.path(), &[]));
    let back_up = |name: &str| {
        std::fs::create_dir(folder.join(name)).unwrap();
        stdout(&mut aloft(folder, &["ledger", "backup", &format!("{name}/aloft.db")]));
        recorded(folder, name)
    };
    assert_eq!((ask(&server), recorded(folder, ".aloft")), (200, 1));
    assert_eq!((ask(&server), back_up("running")), (200, 2));
    assert_eq!(ask(&server), 200);
    drop(server);
    assert_eq!(back_up("killed"), 3);

    let again = aloft(folder, &["ledger", "backup", "running/aloft.db"]).output().unwrap();
    assert!(String::from_utf8_lossy(&again.stderr).contains("File exists") && recorded(folder, "running") == 2);
}

/// Runs the calling test again where it may mount a file system that nothing else sees. True if this is that run.
fn is_in_namespace() -> bool {
    if std::env::var_os(IN_NAMESPACE).is_some() {
        return true;
    }
    let mut unshare = Command::new("unshare");
    unshare.args(["--map-root-user", "--mount"]).arg(std::env::current_exe().unwrap()).env(IN_NAMESPACE, "1");
    let output = unshare.args(["--ignored", "--exact", std::thread::current().name().unwrap()]).output().unwrap();
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(text.contains("ok. 1 passed"), "{text}");
    false
}

/// Lets `work` use a project whose data_dir is a file system of `mib`.
fn on_small_disk(mib: usize, work: impl FnOnce(&Path)) {
    if is_in_namespace() {
        let project = project(&format!("{POOL}{MODEL}"));
        let data_dir = project.path().join(".aloft");
        std::fs::create_dir(&data_dir).unwrap();
        stdout(Command::new("mount").args(["-t", "tmpfs", "-o", &format!("size={mib}m"), "small"]).arg(&data_dir));
        work(project.path());
        stdout(Command::new("umount").arg(&data_dir));
    }
}

/// As another program would. Leaves `spare` bytes.
fn fill(path: &Path, spare: usize) {
    let mut file = File::create(path).unwrap();
    while file.write_all(&[0; 4096]).is_ok() {}
    file.set_len(file.metadata().unwrap().len() - spare as u64).unwrap();
}

#[test]
#[ignore = "needs a user namespace"]
fn uploads_leave_the_ledger_its_room_and_can_be_deleted_from_a_disk_that_is_nearly_full() {
    on_small_disk(160, |folder| {
        let server = Serving::start(folder, &[]);
        let upload = |mib: usize| server.client.upload(&vec![7; mib * MIB]);
        let replies = std::thread::scope(|scope| {
            [(); 8].map(|()| scope.spawn(|| upload(30))).map(|upload| upload.join().unwrap())
        });
        assert!(replies.iter().all(|reply| reply.status == 200 || reply.body.contains("the ledger's `reserve`")));
        let kept = replies.iter().find(|reply| reply.status == 200).map_or_else(|| upload(30).ok(), |reply| reply.ok());
        assert_eq!((upload(30).status, ask(&server)), (429, 200));

        let filler = folder.join(".aloft/filler");
        fill(&filler, 2 * MIB);
        eventually(|| upload(0).body.contains("no room left on the gateway's disk").then_some(()));
        let server = server.restart(folder, || {});
        assert_eq!((server.client.upload(b"{}").status, ask(&server)), (429, 200));
        server.client.delete(&format!("/v1/files/{}", kept["id"].as_str().unwrap())).ok();
        std::fs::remove_file(filler).unwrap();
        server.client.upload(&vec![7; 30 * MIB]).ok();
        assert_eq!(recorded(folder, ".aloft"), 2);
    });
}

#[test]
#[ignore = "needs a user namespace"]
fn an_upload_of_30_mib_with_47_free_is_refused() {
    on_small_disk(47, |folder| {
        let server = Serving::start(folder, &[]);
        server.client.upload(&vec![7; 30 * MIB]).error(429, "insufficient_quota");
        assert_eq!((ask(&server), recorded(folder, ".aloft")), (200, 1));
    });
}

#[test]
#[ignore = "needs a user namespace"]
fn a_disk_that_fills_loses_no_answered_request_even_to_a_kill() {
    on_small_disk(16, |folder| {
        let (mut server, filler, mut answered) = (Serving::start(folder, &[]), folder.join(".aloft/filler"), 0);
        for (spare, kills) in [(0, false), (4096, true), (5 * 4096, false), (40 * 4096, true)] {
            fill(&filler, spare);
            let is_full = AtomicBool::new(true);
            std::thread::scope(|scope| {
                // An answer that the journal cannot take waits for room, so the asking is done apart.
                let statuses = std::iter::from_fn(|| is_full.load(Relaxed).then(|| ask(&server)));
                let asking = scope.spawn(|| statuses.filter(|&status| status == 200).count());
                eventually(|| (server.client.get("/ready").status == 503).then_some(()));
                is_full.store(false, Relaxed);
                std::fs::remove_file(&filler).unwrap();
                answered += asking.join().unwrap() as u64;
            });
            eventually(|| (ask(&server) == 200).then_some(()));
            answered += 1;
            if kills {
                server = server.restart(folder, || {});
            }
            assert_eq!(recorded(folder, ".aloft"), answered);
        }
    });
}
