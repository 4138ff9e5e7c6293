BEGIN TRANSACTION;
CREATE TABLE _sqlx_migrations (
    version BIGINT PRIMARY KEY,
    description TEXT NOT NULL,
    installed_on TIMESTAMP NOT NULL DEFAULT CURRENT_TIMESTAMP,
    success BOOLEAN NOT NULL,
    checksum BLOB NOT NULL,
    execution_time BIGINT NOT NULL
);
INSERT INTO "_sqlx_migrations" VALUES(1,'ledger','2026-12-29 04:58:01',1,X'D2581A512F9F2B27DD3D3483CA86C2FC7C205F6E11A73B2271337D02E4FF2DA064682683E5E9529B3822875F115B029A',1785248);
INSERT INTO "_sqlx_migrations" VALUES(2,'storage','2026-12-29 04:58:01',1,X'59D2CC4549E91CC513DADD04E160146FE4A7A55804C4523AB2471AD90E7F46107168F0FE0125ADA5C0B529667E7D71D9',1791920);
INSERT INTO "_sqlx_migrations" VALUES(3,'cluster','2026-12-29 04:58:01',1,X'72DC561000858CE90EBEAAEC1CD389DA9FBB9BD6E501D95543DBC40F11E8DA53C70BA2C283FCFB3754B244BF20989625',1473893);
CREATE TABLE api_keys (
    id TEXT PRIMARY KEY,
    hash TEXT NOT NULL UNIQUE,
    -- An API key has a workload, and a join token has a pool.
    workload TEXT,
    pool TEXT,
    name TEXT,
    created_at BIGINT NOT NULL,
    revoked_at BIGINT
);
INSERT INTO "api_keys" VALUES('2eeef02d5ba6','22fdb2ed07a007ebf9b85bd37ded87b4cc3bbd00d6ed2a4eca123b222ee01c3c','search',NULL,'staging',1798520282022461,NULL);
INSERT INTO "api_keys" VALUES('f630aab1d93b','6c80a5f7058920aa1e90ca19b7dd008b30284c1cfe238cfe2b219921e13b8438','default',NULL,NULL,1798520282048844,1798520282072862);
INSERT INTO "api_keys" VALUES('b8b11a02fe90','eea61ad0589d6aa81e95badbc9ca533779911ee704fcf1640396900e89de0a0d',NULL,'rack',NULL,1798520282358536,NULL);
CREATE TABLE batch_results (
    batch TEXT NOT NULL,
    line BIGINT NOT NULL,
    failed BIGINT NOT NULL,
    text TEXT NOT NULL,
    PRIMARY KEY (batch, line)
);
INSERT INTO "batch_results" VALUES('batch_01a2c0299c22760d8b1e0b33828077e2',2,0,'{"id":"batch_req_01a2c0299c2f77609fb23691634c2cd7","custom_id":"line-1","response":{"status_code":200,"request_id":"01a2c0299c2f77609fb23691634c2cd7","body":{"id":"chatcmpl-01a2c0299c2f77609fb23691634c2cd7","object":"chat.completion","created":1798520282,"model":"hosted","usage":{"prompt_tokens":7,"completion_tokens":3,"total_tokens":10,"prompt_tokens_details":{"cached_tokens":0},"cost":0.000013},"choices":[{"index":0,"finish_reason":"stop","message":{"role":"assistant","content":"Hi."}}]}},"error":null}');
INSERT INTO "batch_results" VALUES('batch_01a2c0299c22760d8b1e0b33828077e2',1,0,'{"id":"batch_req_01a2c0299c2f77609fb23692d244ed44","custom_id":"line-0","response":{"status_code":200,"request_id":"01a2c0299c2f77609fb23692d244ed44","body":{"id":"chatcmpl-01a2c0299c2f77609fb23692d244ed44","object":"chat.completion","created":1798520282,"model":"hosted","usage":{"prompt_tokens":7,"completion_tokens":3,"total_tokens":10,"prompt_tokens_details":{"cached_tokens":0},"cost":0.000013},"choices":[{"index":0,"finish_reason":"stop","message":{"role":"assistant","content":"Hi."}}]}},"error":null}');
INSERT INTO "batch_results" VALUES('batch_01a2c0299ca873d2a3cbd68304cdce92',1,0,'{"id":"batch_req_01a2c0299cb073758f54e87c7c453c75","custom_id":"line-0","response":{"status_code":200,"request_id":"01a2c0299cb073758f54e87c7c453c75","body":{"id":"chatcmpl-01a2c0299cb073758f54e87c7c453c75","object":"chat.completion","created":1798520282,"model":"hosted","usage":{"prompt_tokens":7,"completion_tokens":3,"total_tokens":10,"prompt_tokens_details":{"cached_tokens":0},"cost":0.000013},"choices":[{"index":0,"finish_reason":"stop","message":{"role":"assistant","content":"Hi."}}]}},"error":null}');
CREATE TABLE batches (
    id TEXT PRIMARY KEY,
    workload TEXT NOT NULL,
    key_id TEXT,
    endpoint TEXT NOT NULL,
    input_file TEXT NOT NULL,
    completion_window TEXT NOT NULL,
    metadata TEXT NOT NULL,
    -- For its lines' rows in `requests`.
    tags TEXT NOT NULL,
    keep_output_us BIGINT,
    created_at BIGINT NOT NULL,
    expires_at BIGINT NOT NULL,
    status TEXT NOT NULL,
    in_progress_at BIGINT,
    finalizing_at BIGINT,
    cancelling_at BIGINT,
    ended_at BIGINT,
    model TEXT,
    -- A JSON list, for a batch that failed.
    errors TEXT,
    output_file TEXT,
    error_file TEXT,
    total BIGINT NOT NULL DEFAULT 0,
    completed BIGINT NOT NULL DEFAULT 0,
    failed BIGINT NOT NULL DEFAULT 0,
    input_tokens BIGINT NOT NULL DEFAULT 0,
    cached_tokens BIGINT NOT NULL DEFAULT 0,
    output_tokens BIGINT NOT NULL DEFAULT 0,
    reasoning_tokens BIGINT NOT NULL DEFAULT 0,
    -- Null until a line has had a price.
    used_nano_usd BIGINT
);
INSERT INTO "batches" VALUES('batch_01a2c0299c22760d8b1e0b33828077e2','search','2eeef02d5ba6','/v1/chat/completions','file-01a2c0299c1d73db85a277ba498720c5','7d','{"job":"nightly"}','{"batch":"batch_01a2c0299c22760d8b1e0b33828077e2","job":"nightly"}',NULL,1798520282146863,1799125082146863,'completed',1798520282155106,1798520282167605,NULL,1798520282171306,'hosted',NULL,'file-01a2c0299c3972a0997f72860a4b92d6',NULL,2,2,0,14,0,6,0,26000);
INSERT INTO "batches" VALUES('batch_01a2c0299c6772f8b0cd6589247a804a','search','2eeef02d5ba6','/v1/chat/completions','file-01a2c0299c62764ebdfbaab5a32047e4','7d','{"job":"nightly"}','{"batch":"batch_01a2c0299c6772f8b0cd6589247a804a","job":"nightly"}',NULL,1798520282215289,1799125082215289,'failed',NULL,NULL,NULL,1798520282219894,NULL,'[{"code":"mismatched_url","message":"line 1: `url` must be the batch''s endpoint, /v1/chat/completions, not \"/v1/embeddings\"","param":"url","line":1}]',NULL,NULL,0,0,0,0,0,0,0,NULL);
INSERT INTO "batches" VALUES('batch_01a2c0299ca873d2a3cbd68304cdce92','search','2eeef02d5ba6','/v1/chat/completions','file-01a2c0299ca470498bf55c773d09fbd9','7d','{"job":"nightly"}','{"batch":"batch_01a2c0299ca873d2a3cbd68304cdce92","job":"nightly"}',NULL,1798520282280690,1799125082280690,'in_progress',1798520282284942,NULL,NULL,NULL,'hosted',NULL,NULL,NULL,2,1,0,7,0,3,0,13000);
CREATE TABLE budget_overrides (
    granted_at BIGINT NOT NULL,
    workload TEXT NOT NULL,
    nano_usd BIGINT NOT NULL,
    granted_by TEXT NOT NULL,
    reason TEXT
);
INSERT INTO "budget_overrides" VALUES(1798520282095856,'search',5000000000,'ann','launch');
CREATE TABLE decisions (
    made_at BIGINT NOT NULL,
    action TEXT NOT NULL,
    subject TEXT NOT NULL,
    reason TEXT NOT NULL,
    PRIMARY KEY (made_at, action, subject)
);
INSERT INTO "decisions" VALUES(1798520281556165,'launch','cloud-f944d109','`chat` has 0 of its min_replicas = 1');
INSERT INTO "decisions" VALUES(1798520282027919,'join','cloud-f944d109','its worker has connected');
INSERT INTO "decisions" VALUES(1798520282028490,'load','cloud-f944d109','`chat` is kept loaded');
INSERT INTO "decisions" VALUES(1798520282034377,'ready','cloud-f944d109','it took 478 ms to boot');
CREATE TABLE deployment (
    singleton BIGINT PRIMARY KEY,
    id TEXT NOT NULL
, secret TEXT);
INSERT INTO "deployment" VALUES(1,'aloft-9cdbc6db25f63d5d','64d1c319ddf22933d5c49970699778bc221970dd59d2aef1');
CREATE TABLE file_parts (
    file TEXT NOT NULL,
    number BIGINT NOT NULL,
    content BYTEA NOT NULL,
    PRIMARY KEY (file, number)
);
INSERT INTO "file_parts" VALUES('file-01a2c0299c1d73db85a277ba498720c5',0,X'7B22637573746F6D5F6964223A20226C696E652D30222C20226D6574686F64223A2022504F5354222C202275726C223A20222F76312F636861742F636F6D706C6574696F6E73222C2022626F6479223A207B226D6F64656C223A2022686F73746564222C20226D65737361676573223A205B7B22726F6C65223A202275736572222C2022636F6E74656E74223A202248656C6C6F227D5D2C20226D61785F746F6B656E73223A20347D7D0A7B22637573746F6D5F6964223A20226C696E652D31222C20226D6574686F64223A2022504F5354222C202275726C223A20222F76312F636861742F636F6D706C6574696F6E73222C2022626F6479223A207B226D6F64656C223A2022686F73746564222C20226D65737361676573223A205B7B22726F6C65223A202275736572222C2022636F6E74656E74223A202248656C6C6F227D5D2C20226D61785F746F6B656E73223A20342C20226E223A20307D7D0A');
INSERT INTO "file_parts" VALUES('file-01a2c0299c3972a0997f72860a4b92d6',0,X'7B226964223A2262617463685F7265715F3031613263303239396332663737363039666232333639326432343465643434222C22637573746F6D5F6964223A226C696E652D30222C22726573706F6E7365223A7B227374617475735F636F6465223A3230302C22726571756573745F6964223A223031613263303239396332663737363039666232333639326432343465643434222C22626F6479223A7B226964223A2263686174636D706C2D3031613263303239396332663737363039666232333639326432343465643434222C226F626A656374223A22636861742E636F6D706C6574696F6E222C2263726561746564223A313739383532303238322C226D6F64656C223A22686F73746564222C227573616765223A7B2270726F6D70745F746F6B656E73223A372C22636F6D706C6574696F6E5F746F6B656E73223A332C22746F74616C5F746F6B656E73223A31302C2270726F6D70745F746F6B656E735F64657461696C73223A7B226361636865645F746F6B656E73223A307D2C22636F7374223A302E3030303031337D2C2263686F69636573223A5B7B22696E646578223A302C2266696E6973685F726561736F6E223A2273746F70222C226D657373616765223A7B22726F6C65223A22617373697374616E74222C22636F6E74656E74223A2248692E227D7D5D7D7D2C226572726F72223A6E756C6C7D0A7B226964223A2262617463685F7265715F3031613263303239396332663737363039666232333639313633346332636437222C22637573746F6D5F6964223A226C696E652D31222C22726573706F6E7365223A7B227374617475735F636F6465223A3230302C22726571756573745F6964223A223031613263303239396332663737363039666232333639313633346332636437222C22626F6479223A7B226964223A2263686174636D706C2D3031613263303239396332663737363039666232333639313633346332636437222C226F626A656374223A22636861742E636F6D706C6574696F6E222C2263726561746564223A313739383532303238322C226D6F64656C223A22686F73746564222C227573616765223A7B2270726F6D70745F746F6B656E73223A372C22636F6D706C6574696F6E5F746F6B656E73223A332C22746F74616C5F746F6B656E73223A31302C2270726F6D70745F746F6B656E735F64657461696C73223A7B226361636865645F746F6B656E73223A307D2C22636F7374223A302E3030303031337D2C2263686F69636573223A5B7B22696E646578223A302C2266696E6973685F726561736F6E223A2273746F70222C226D657373616765223A7B22726F6C65223A22617373697374616E74222C22636F6E74656E74223A2248692E227D7D5D7D7D2C226572726F72223A6E756C6C7D0A');
INSERT INTO "file_parts" VALUES('file-01a2c0299c62764ebdfbaab5a32047e4',0,X'7B22637573746F6D5F6964223A20226C696E652D30222C20226D6574686F64223A2022504F5354222C202275726C223A20222F76312F656D62656464696E6773222C2022626F6479223A207B226D6F64656C223A2022686F73746564222C20226D65737361676573223A205B7B22726F6C65223A202275736572222C2022636F6E74656E74223A202248656C6C6F227D5D2C20226D61785F746F6B656E73223A20347D7D0A');
INSERT INTO "file_parts" VALUES('file-01a2c0299ca470498bf55c773d09fbd9',0,X'7B22637573746F6D5F6964223A20226C696E652D30222C20226D6574686F64223A2022504F5354222C202275726C223A20222F76312F636861742F636F6D706C6574696F6E73222C2022626F6479223A207B226D6F64656C223A2022686F73746564222C20226D65737361676573223A205B7B22726F6C65223A202275736572222C2022636F6E74656E74223A202248656C6C6F227D5D2C20226D61785F746F6B656E73223A20347D7D0A7B22637573746F6D5F6964223A20226C696E652D31222C20226D6574686F64223A2022504F5354222C202275726C223A20222F76312F636861742F636F6D706C6574696F6E73222C2022626F6479223A207B226D6F64656C223A2022686F73746564222C20226D65737361676573223A205B7B22726F6C65223A202275736572222C2022636F6E74656E74223A202277616974227D5D2C20226D61785F746F6B656E73223A20347D7D0A');
CREATE TABLE files (
    id TEXT PRIMARY KEY,
    workload TEXT NOT NULL,
    name TEXT NOT NULL,
    -- Null until the file is whole.
    purpose TEXT,
    bytes BIGINT NOT NULL,
    created_at BIGINT NOT NULL,
    -- Deleting a file sets this. Its parts go later, once no batch is reading them.
    expires_at BIGINT NOT NULL
);
INSERT INTO "files" VALUES('file-01a2c0299c1d73db85a277ba498720c5','search','lines.jsonl','batch',350,1798520282143279,1801112282143279);
INSERT INTO "files" VALUES('file-01a2c0299c3972a0997f72860a4b92d6','search','batch_01a2c0299c22760d8b1e0b33828077e2_output.jsonl','batch_output',1020,1798520282171034,1801112282171034);
INSERT INTO "files" VALUES('file-01a2c0299c62764ebdfbaab5a32047e4','search','lines.jsonl','batch',165,1798520282212372,1801112282212372);
INSERT INTO "files" VALUES('file-01a2c0299ca470498bf55c773d09fbd9','search','lines.jsonl','batch',341,1798520282278109,1801112282278109);
CREATE TABLE hourly (
    hour BIGINT NOT NULL,
    workload TEXT NOT NULL,
    owner TEXT NOT NULL,
    model TEXT NOT NULL,
    pool TEXT NOT NULL,
    tier TEXT NOT NULL,
    requests BIGINT NOT NULL,
    failures BIGINT NOT NULL,
    cache_hits BIGINT NOT NULL,
    input_tokens BIGINT NOT NULL,
    output_tokens BIGINT NOT NULL,
    prefix_tokens BIGINT NOT NULL,
    computed_input_tokens BIGINT NOT NULL,
    useful_tokens BIGINT NOT NULL,
    used_ns BIGINT NOT NULL,
    used_nano_usd BIGINT NOT NULL,
    input_nano_usd BIGINT NOT NULL,
    saved_nano_usd BIGINT NOT NULL,
    PRIMARY KEY (hour, workload, owner, model, pool, tier)
);
INSERT INTO "hourly" VALUES(1798516800000000,'search','team','chat','cloud','spot',2,0,0,98,8,48,50,8,1348188,1348,921,0);
INSERT INTO "hourly" VALUES(1798516800000000,'search','team','chat','','',1,0,1,49,4,0,0,0,0,0,0,825);
INSERT INTO "hourly" VALUES(1798516800000000,'search','team','','','',1,1,0,0,0,0,0,0,0,0,0,0);
INSERT INTO "hourly" VALUES(1798516800000000,'search','team','hosted','upstream:hosted','per-token',4,0,0,28,12,0,28,12,8837373,52000,28000,0);
CREATE TABLE hourly_by_tags (
    hour BIGINT NOT NULL,
    workload TEXT NOT NULL,
    owner TEXT NOT NULL,
    model TEXT NOT NULL,
    pool TEXT NOT NULL,
    tier TEXT NOT NULL,
    tags TEXT NOT NULL,
    -- A digest of `tags`, which can be too long for PostgreSQL to index.
    tags_digest TEXT NOT NULL,
    requests BIGINT NOT NULL,
    failures BIGINT NOT NULL,
    cache_hits BIGINT NOT NULL,
    input_tokens BIGINT NOT NULL,
    output_tokens BIGINT NOT NULL,
    prefix_tokens BIGINT NOT NULL,
    computed_input_tokens BIGINT NOT NULL,
    useful_tokens BIGINT NOT NULL,
    used_ns BIGINT NOT NULL,
    used_nano_usd BIGINT NOT NULL,
    input_nano_usd BIGINT NOT NULL,
    saved_nano_usd BIGINT NOT NULL,
    PRIMARY KEY (hour, workload, owner, model, pool, tier, tags_digest)
);
INSERT INTO "hourly_by_tags" VALUES(1798516800000000,'search','team','chat','cloud','spot','{"team":"ü"}','de6db8d26500986261d6498d610427d3',2,0,0,98,8,48,50,8,1348188,1348,921,0);
INSERT INTO "hourly_by_tags" VALUES(1798516800000000,'search','team','chat','','','{"team":"ü"}','de6db8d26500986261d6498d610427d3',1,0,1,49,4,0,0,0,0,0,0,825);
INSERT INTO "hourly_by_tags" VALUES(1798516800000000,'search','team','','','','{"team":"ü"}','de6db8d26500986261d6498d610427d3',1,1,0,0,0,0,0,0,0,0,0,0);
INSERT INTO "hourly_by_tags" VALUES(1798516800000000,'search','team','hosted','upstream:hosted','per-token','','af1349b9f5f9a1a6a0404dea36dcc949',1,0,0,7,3,0,7,3,2596388,13000,7000,0);
INSERT INTO "hourly_by_tags" VALUES(1798516800000000,'search','team','hosted','upstream:hosted','per-token','{"batch":"batch_01a2c0299c22760d8b1e0b33828077e2","job":"nightly"}','4068e99efae5faeb0a0de0f38ed62377',2,0,0,14,6,0,14,6,4705361,26000,14000,0);
INSERT INTO "hourly_by_tags" VALUES(1798516800000000,'search','team','hosted','upstream:hosted','per-token','{"batch":"batch_01a2c0299ca873d2a3cbd68304cdce92","job":"nightly"}','325c3bad4809d3b321278d7621c80244',1,0,0,7,3,0,7,3,1535624,13000,7000,0);
CREATE TABLE lease (
    singleton BIGINT PRIMARY KEY,
    holder TEXT,
    url TEXT,
    term BIGINT NOT NULL,
    beat BIGINT NOT NULL
);
INSERT INTO "lease" VALUES(1,NULL,NULL,0,0);
CREATE TABLE machines (
    id TEXT PRIMARY KEY,
    pool TEXT NOT NULL,
    tier TEXT NOT NULL,
    hourly_nano_usd BIGINT,
    started_at BIGINT NOT NULL,
    -- The last time that it was known to be running, which is where its bill ends.
    seen_at BIGINT NOT NULL
);
INSERT INTO "machines" VALUES('cloud-f944d109','cloud','spot',3600000000,1798520281556165,1798520282127601);
CREATE TABLE rentals (
    machine TEXT PRIMARY KEY,
    -- The provider's name for it, once a launch has answered.
    instance TEXT,
    ending BIGINT NOT NULL
, bill TEXT);
INSERT INTO "rentals" VALUES('cloud-f944d109','i-cloud-f944d109',0,'cloud-f944d109');
CREATE TABLE requests (
    id TEXT NOT NULL,
    leg BIGINT NOT NULL,
    ended_at BIGINT NOT NULL,
    machine TEXT NOT NULL,
    key_id TEXT,
    outcome TEXT NOT NULL,
    cache TEXT,
    queue_us BIGINT,
    first_token_us BIGINT,
    total_us BIGINT NOT NULL,
    workload TEXT NOT NULL,
    owner TEXT NOT NULL,
    model TEXT NOT NULL,
    pool TEXT NOT NULL,
    tier TEXT NOT NULL,
    tags TEXT NOT NULL,
    requests BIGINT NOT NULL,
    failures BIGINT NOT NULL,
    cache_hits BIGINT NOT NULL,
    input_tokens BIGINT NOT NULL,
    output_tokens BIGINT NOT NULL,
    prefix_tokens BIGINT NOT NULL,
    computed_input_tokens BIGINT NOT NULL,
    useful_tokens BIGINT NOT NULL,
    used_ns BIGINT NOT NULL,
    used_nano_usd BIGINT NOT NULL,
    input_nano_usd BIGINT NOT NULL,
    saved_nano_usd BIGINT NOT NULL, custom_id TEXT,
    PRIMARY KEY (id, leg)
);
INSERT INTO "requests" VALUES('01a2c0299bf772fe9a42ad3b217e0ebc',0,1798520282113410,'cloud-f944d109','2eeef02d5ba6','ok','miss',7004,8840,10191,'search','team','chat','cloud','spot','{"team":"ü"}',1,0,0,49,4,0,49,4,825247,825,621,0,NULL);
INSERT INTO "requests" VALUES('01a2c0299c05712e9488a39ccc5fd70e',0,1798520282119134,'','2eeef02d5ba6','ok','hit',NULL,781,978,'search','team','chat','','','{"team":"ü"}',1,0,1,49,4,0,0,0,0,0,0,825,NULL);
INSERT INTO "requests" VALUES('01a2c0299c0a70428dd599a2b77326b5',0,1798520282127089,'cloud-f944d109','2eeef02d5ba6','ok','bypass',2560,3360,4364,'search','team','chat','cloud','spot','{"team":"ü"}',1,0,0,49,4,48,1,4,522941,523,300,0,NULL);
INSERT INTO "requests" VALUES('01a2c0299c1274bba5a2b854793d201d',0,1798520282131272,'','2eeef02d5ba6','model_not_found',NULL,NULL,NULL,387,'search','team','','','','{"team":"ü"}',1,1,0,0,0,0,0,0,0,0,0,0,NULL);
INSERT INTO "requests" VALUES('01a2c0299c147518b8c706d4a3f501ec',0,1798520282136951,'upstream-7ad93e98','2eeef02d5ba6','ok','bypass',NULL,3094,3884,'search','team','hosted','upstream:hosted','per-token','',1,0,0,7,3,0,7,3,2596388,13000,7000,0,NULL);
INSERT INTO "requests" VALUES('01a2c0299c2f77609fb23691634c2cd7',0,1798520282163059,'upstream-7ad93e98','2eeef02d5ba6','ok','bypass',NULL,3586,4004,'search','team','hosted','upstream:hosted','per-token','{"batch":"batch_01a2c0299c22760d8b1e0b33828077e2","job":"nightly"}',1,0,0,7,3,0,7,3,1948228,13000,7000,0,'line-1');
INSERT INTO "requests" VALUES('01a2c0299c2f77609fb23692d244ed44',0,1798520282164339,'upstream-7ad93e98','2eeef02d5ba6','ok','bypass',NULL,4317,4687,'search','team','hosted','upstream:hosted','per-token','{"batch":"batch_01a2c0299c22760d8b1e0b33828077e2","job":"nightly"}',1,0,0,7,3,0,7,3,2757133,13000,7000,0,'line-0');
INSERT INTO "requests" VALUES('01a2c0299cb073758f54e87c7c453c75',0,1798520282291721,'upstream-7ad93e98','2eeef02d5ba6','ok','bypass',NULL,3225,3629,'search','team','hosted','upstream:hosted','per-token','{"batch":"batch_01a2c0299ca873d2a3cbd68304cdce92","job":"nightly"}',1,0,0,7,3,0,7,3,1535624,13000,7000,0,'line-0');
CREATE TABLE responses (
    id TEXT PRIMARY KEY,
    workload TEXT NOT NULL,
    created_at BIGINT NOT NULL,
    bytes BIGINT NOT NULL,
    -- Both are JSON.
    input TEXT NOT NULL,
    response TEXT NOT NULL
);
INSERT INTO "responses" VALUES('resp_01a2c0299c147518b8c706d4a3f501ec','search',1798520282136951,1206,'[{"role":"user","content":[{"type":"input_text","text":"Remember me"}],"type":"message","id":"item_01a2c0299c147518b8c706d4a3f501ec_0","status":"completed"}]','{"id":"resp_01a2c0299c147518b8c706d4a3f501ec","object":"response","created_at":1798520282,"status":"completed","completed_at":1798520282,"model":"hosted","output":[{"id":"msg_01a2c0299c147518b8c706d4a3f501ec_0","type":"message","status":"completed","role":"assistant","content":[{"type":"output_text","text":"Hi.","annotations":[],"logprobs":[]}]}],"error":null,"incomplete_details":null,"usage":{"input_tokens":7,"input_tokens_details":{"cached_tokens":0,"cache_write_tokens":0},"output_tokens":3,"output_tokens_details":{"reasoning_tokens":0},"total_tokens":10,"cost":0.000013},"instructions":null,"previous_response_id":null,"max_output_tokens":null,"max_tool_calls":null,"temperature":1.0,"top_p":1.0,"presence_penalty":0.0,"frequency_penalty":0.0,"top_logprobs":0,"tool_choice":"auto","parallel_tool_calls":true,"truncation":"disabled","store":true,"background":false,"metadata":{},"safety_identifier":null,"prompt_cache_key":null,"tools":[],"text":{"format":{"type":"text"}},"reasoning":{"effort":null,"summary":null},"service_tier":"default"}');
CREATE INDEX requests_by_end ON requests (ended_at);
CREATE INDEX responses_by_age ON responses (workload, created_at, bytes);
CREATE INDEX files_by_workload ON files (workload, id);
CREATE INDEX batches_by_workload ON batches (workload, id);
CREATE INDEX batches_by_end ON batches (ended_at);
COMMIT;
