use aloft_testkit::eventually;
use serde_json::{Value, json};

use crate::harness::Server;

fn path(file: &Value) -> String {
    format!("/v1/files/{}", file["id"].as_str().unwrap())
}

#[test]
fn a_file_comes_back_as_it_went_in_and_only_to_its_workload() {
    let server = Server::babbling("[workloads.a]\n[workloads.b]");
    let [a, b] = ["a", "b"].map(|workload| server.client_of(workload));
    let long: String = (0..100_000).map(|number| format!("{number}\r\n--edg")).collect();
    let files = [&*long, "", "é"].map(|content| {
        let file = a.upload(content.as_bytes()).ok();
        assert_eq!((&file["bytes"], &file["filename"]), (&json!(content.len()), &json!("in.jsonl")));
        assert!(a.get(&(path(&file) + "/content")).body == content);
        file
    });
    let page = a.get("/v1/files?limit=2").ok();
    assert_eq!((&page["data"], &page["has_more"]), (&json!([files[2], files[1]]), &json!(true)));
    assert_eq!(
        a.get(&format!("/v1/files?after={}", page["last_id"].as_str().unwrap())).ok()["data"],
        json!([files[0]])
    );
    assert_eq!(
        [b.get("/v1/files").ok()["data"].take(), a.get("/v1/files?purpose=vision").ok()["data"].take()],
        [json!([]), json!([])]
    );

    let order = json!({ "input_file_id": files[0]["id"], "endpoint": "/v1/embeddings", "completion_window": "24h" });
    for reply in [
        b.get(&path(&files[0])),
        b.get(&(path(&files[0]) + "/content")),
        b.delete(&path(&files[0])),
        b.post("/v1/batches", &order),
    ] {
        reply.error(404, "not_found");
    }
    files.iter().for_each(|file| assert_eq!(a.delete(&path(file)).ok()["deleted"], true));
    a.get(&path(&files[0])).error(404, "not_found");
    eventually(|| server.sql("SELECT file FROM file_parts").is_empty().then_some(()));
}

#[test]
fn a_bad_upload_is_refused_with_its_cause_and_leaves_nothing() {
    let server = Server::babbling("[batches]\nmax_storage = '2 MiB'");
    let form = server.client.with_header("content-type", "multipart/form-data; boundary=edge");
    let file = "--edge\r\ncontent-disposition: form-data; name=\"file\"\r\n\r\nabc";
    for (reply, cause) in [
        (server.client.post("/v1/files", &json!({})), "multipart/form-data"),
        (form.send("POST", "/v1/files", format!("{file}\r\n--edge--").as_bytes()).finish(), "`purpose`"),
        (form.send("POST", "/v1/files", file.as_bytes()).finish(), "incomplete"),
        (form.send("POST", "/v1/files", &vec![b'a'; 3 << 20]).finish(), "boundary"),
        (server.client.get("/v1/files?limit=0"), "`limit`"),
    ] {
        assert!(reply.error(400, "invalid_value")["message"].as_str().unwrap().contains(cause), "{}", reply.body);
    }
    assert!(
        server.client.upload(&vec![0; 5 << 20]).error(429, "insufficient_quota")["message"]
            .as_str()
            .unwrap()
            .contains("max_storage")
    );
    eventually(|| server.sql("SELECT id FROM files").is_empty().then_some(()));
    server.client.upload(&vec![0; 1 << 20]).ok();
}
