SET statement_timeout = 0;
SET lock_timeout = 0;
SET idle_in_transaction_session_timeout = 0;
SET client_encoding = 'UTF8';
SET standard_conforming_strings = on;
SELECT pg_catalog.set_config('search_path', '', false);
SET check_function_bodies = false;
SET xmloption = content;
SET client_min_messages = warning;
SET row_security = off;
SET default_tablespace = '';
SET default_table_access_method = heap;
CREATE TABLE public._sqlx_migrations (
    version bigint NOT NULL,
    description text NOT NULL,
    installed_on timestamp with time zone DEFAULT now() NOT NULL,
    success boolean NOT NULL,
    checksum bytea NOT NULL,
    execution_time bigint NOT NULL
);
CREATE TABLE public.api_keys (
    id text NOT NULL,
    hash text NOT NULL,
    workload text,
    pool text,
    name text,
    created_at bigint NOT NULL,
    revoked_at bigint
);
CREATE TABLE public.batch_results (
    batch text NOT NULL,
    line bigint NOT NULL,
    failed bigint NOT NULL,
    text text NOT NULL
);
CREATE TABLE public.batches (
    id text NOT NULL,
    workload text NOT NULL,
    key_id text,
    endpoint text NOT NULL,
    input_file text NOT NULL,
    completion_window text NOT NULL,
    metadata text NOT NULL,
    tags text NOT NULL,
    keep_output_us bigint,
    created_at bigint NOT NULL,
    expires_at bigint NOT NULL,
    status text NOT NULL,
    in_progress_at bigint,
    finalizing_at bigint,
    cancelling_at bigint,
    ended_at bigint,
    model text,
    errors text,
    output_file text,
    error_file text,
    total bigint DEFAULT 0 NOT NULL,
    completed bigint DEFAULT 0 NOT NULL,
    failed bigint DEFAULT 0 NOT NULL,
    input_tokens bigint DEFAULT 0 NOT NULL,
    cached_tokens bigint DEFAULT 0 NOT NULL,
    output_tokens bigint DEFAULT 0 NOT NULL,
    reasoning_tokens bigint DEFAULT 0 NOT NULL,
    used_nano_usd bigint
);
CREATE TABLE public.budget_overrides (
    granted_at bigint NOT NULL,
    workload text NOT NULL,
    nano_usd bigint NOT NULL,
    granted_by text NOT NULL,
    reason text
);
CREATE TABLE public.decisions (
    made_at bigint NOT NULL,
    action text NOT NULL,
    subject text NOT NULL,
    reason text NOT NULL
);
CREATE TABLE public.deployment (
    singleton bigint NOT NULL,
    id text NOT NULL,
    secret text
);
CREATE TABLE public.file_parts (
    file text NOT NULL,
    number bigint NOT NULL,
    content bytea NOT NULL
);
CREATE TABLE public.files (
    id text NOT NULL,
    workload text NOT NULL,
    name text NOT NULL,
    purpose text,
    bytes bigint NOT NULL,
    created_at bigint NOT NULL,
    expires_at bigint NOT NULL
);
CREATE TABLE public.hourly (
    hour bigint NOT NULL,
    workload text NOT NULL,
    owner text NOT NULL,
    model text NOT NULL,
    pool text NOT NULL,
    tier text NOT NULL,
    requests bigint NOT NULL,
    failures bigint NOT NULL,
    cache_hits bigint NOT NULL,
    input_tokens bigint NOT NULL,
    output_tokens bigint NOT NULL,
    prefix_tokens bigint NOT NULL,
    computed_input_tokens bigint NOT NULL,
    useful_tokens bigint NOT NULL,
    used_ns bigint NOT NULL,
    used_nano_usd bigint NOT NULL,
    input_nano_usd bigint NOT NULL,
    saved_nano_usd bigint NOT NULL
);
CREATE TABLE public.hourly_by_tags (
    hour bigint NOT NULL,
    workload text NOT NULL,
    owner text NOT NULL,
    model text NOT NULL,
    pool text NOT NULL,
    tier text NOT NULL,
    tags text NOT NULL,
    tags_digest text NOT NULL,
    requests bigint NOT NULL,
    failures bigint NOT NULL,
    cache_hits bigint NOT NULL,
    input_tokens bigint NOT NULL,
    output_tokens bigint NOT NULL,
    prefix_tokens bigint NOT NULL,
    computed_input_tokens bigint NOT NULL,
    useful_tokens bigint NOT NULL,
    used_ns bigint NOT NULL,
    used_nano_usd bigint NOT NULL,
    input_nano_usd bigint NOT NULL,
    saved_nano_usd bigint NOT NULL
);
CREATE TABLE public.lease (
    singleton bigint NOT NULL,
    holder text,
    url text,
    term bigint NOT NULL,
    beat bigint NOT NULL
);
CREATE TABLE public.machines (
    id text NOT NULL,
    pool text NOT NULL,
    tier text NOT NULL,
    hourly_nano_usd bigint,
    started_at bigint NOT NULL,
    seen_at bigint NOT NULL
);
CREATE TABLE public.rentals (
    machine text NOT NULL,
    instance text,
    ending bigint NOT NULL,
    bill text
);
CREATE TABLE public.requests (
    id text NOT NULL,
    leg bigint NOT NULL,
    ended_at bigint NOT NULL,
    machine text NOT NULL,
    key_id text,
    outcome text NOT NULL,
    cache text,
    queue_us bigint,
    first_token_us bigint,
    total_us bigint NOT NULL,
    workload text NOT NULL,
    owner text NOT NULL,
    model text NOT NULL,
    pool text NOT NULL,
    tier text NOT NULL,
    tags text NOT NULL,
    requests bigint NOT NULL,
    failures bigint NOT NULL,
    cache_hits bigint NOT NULL,
    input_tokens bigint NOT NULL,
    output_tokens bigint NOT NULL,
    prefix_tokens bigint NOT NULL,
    computed_input_tokens bigint NOT NULL,
    useful_tokens bigint NOT NULL,
    used_ns bigint NOT NULL,
    used_nano_usd bigint NOT NULL,
    input_nano_usd bigint NOT NULL,
    saved_nano_usd bigint NOT NULL,
    custom_id text
);
CREATE TABLE public.responses (
    id text NOT NULL,
    workload text NOT NULL,
    created_at bigint NOT NULL,
    bytes bigint NOT NULL,
    input text NOT NULL,
    response text NOT NULL
);
COPY public._sqlx_migrations (version, description, installed_on, success, checksum, execution_time) FROM stdin;
1	ledger	2026-12-29 04:58:05.210228+00	t	\\xd2581a512f9f2b27dd3d3483ca86c2fc7c205f6e11a73b2271337d02e4ff2da064682683e5e9529b3822875f115b029a	13858186
2	storage	2026-12-29 04:58:05.224938+00	t	\\x59d2cc4549e91cc513dadd04e160146fe4a7a55804c4523ab2471ad90e7f46107168f0fe0125ada5c0b529667e7d71d9	10190449
3	cluster	2026-12-29 04:58:05.235614+00	t	\\x72dc561000858ce90ebeaaec1cd389da9fbb9bd6e501d95543dbc40f11e8da53c70ba2c283fcfb3754b244bf20989625	3861731
\.
COPY public.api_keys (id, hash, workload, pool, name, created_at, revoked_at) FROM stdin;
e6971829dc52	25c1df606610a3b2dbd0cba1f8badd8f459ad13bea74834fa65c271f0c985587	search	\N	staging	1798520285800256	\N
232efd74d8e0	740b21fc7877aaf4e82c6eb68963987be6a12cb3cb69bc68f971e77619d966ea	default	\N	\N	1798520285827433	1798520285854441
6a0c7fed0f18	d4ed0eee1e757fe74aa045ca42b8aef3b68fa39944e8d28c8da41098851d86fd	\N	rack	\N	1798520286172304	\N
\.
COPY public.batch_results (batch, line, failed, text) FROM stdin;
batch_01a2c029aaf575709ce94f94b02b6092	1	0	{"id":"batch_req_01a2c029ab1276f099d8fc13f518e869","custom_id":"line-0","response":{"status_code":200,"request_id":"01a2c029ab1276f099d8fc13f518e869","body":{"id":"chatcmpl-01a2c029ab1276f099d8fc13f518e869","object":"chat.completion","created":1798520285,"model":"hosted","usage":{"prompt_tokens":7,"completion_tokens":3,"total_tokens":10,"prompt_tokens_details":{"cached_tokens":0},"cost":0.000013},"choices":[{"index":0,"finish_reason":"stop","message":{"role":"assistant","content":"Hi."}}]}},"error":null}
batch_01a2c029aaf575709ce94f94b02b6092	2	0	{"id":"batch_req_01a2c029ab1276f099d8fc1476e294f6","custom_id":"line-1","response":{"status_code":200,"request_id":"01a2c029ab1276f099d8fc1476e294f6","body":{"id":"chatcmpl-01a2c029ab1276f099d8fc1476e294f6","object":"chat.completion","created":1798520285,"model":"hosted","usage":{"prompt_tokens":7,"completion_tokens":3,"total_tokens":10,"prompt_tokens_details":{"cached_tokens":0},"cost":0.000013},"choices":[{"index":0,"finish_reason":"stop","message":{"role":"assistant","content":"Hi."}}]}},"error":null}
batch_01a2c029ab8577c488ffab30725ef789	1	0	{"id":"batch_req_01a2c029ab9d76c4a4dcfdf1936dd3ed","custom_id":"line-0","response":{"status_code":200,"request_id":"01a2c029ab9d76c4a4dcfdf1936dd3ed","body":{"id":"chatcmpl-01a2c029ab9d76c4a4dcfdf1936dd3ed","object":"chat.completion","created":1798520286,"model":"hosted","usage":{"prompt_tokens":7,"completion_tokens":3,"total_tokens":10,"prompt_tokens_details":{"cached_tokens":0},"cost":0.000013},"choices":[{"index":0,"finish_reason":"stop","message":{"role":"assistant","content":"Hi."}}]}},"error":null}
\.
COPY public.batches (id, workload, key_id, endpoint, input_file, completion_window, metadata, tags, keep_output_us, created_at, expires_at, status, in_progress_at, finalizing_at, cancelling_at, ended_at, model, errors, output_file, error_file, total, completed, failed, input_tokens, cached_tokens, output_tokens, reasoning_tokens, used_nano_usd) FROM stdin;
batch_01a2c029aaf575709ce94f94b02b6092	search	e6971829dc52	/v1/chat/completions	file-01a2c029aaed72b7862d290612519e5c	7d	{"job":"nightly"}	{"batch":"batch_01a2c029aaf575709ce94f94b02b6092","job":"nightly"}	\N	1798520285941803	1799125085941803	completed	1798520285961613	1798520285983037	\N	1798520285990778	hosted	\N	file-01a2c029ab24750d825d8d8e2be57705	\N	2	2	0	14	0	6	0	26000
batch_01a2c029ab3d7607af3df588eaeb8067	search	e6971829dc52	/v1/chat/completions	file-01a2c029ab3674d4a58b6a21ba32ecc4	7d	{"job":"nightly"}	{"batch":"batch_01a2c029ab3d7607af3df588eaeb8067","job":"nightly"}	\N	1798520286013843	1799125086013843	failed	\N	\N	\N	1798520286021073	\N	[{"code":"mismatched_url","message":"line 1: `url` must be the batch's endpoint, /v1/chat/completions, not \\"/v1/embeddings\\"","param":"url","line":1}]	\N	\N	0	0	0	0	0	0	0	\N
batch_01a2c029ab8577c488ffab30725ef789	search	e6971829dc52	/v1/chat/completions	file-01a2c029ab7e7749b6e668a694d9be47	7d	{"job":"nightly"}	{"batch":"batch_01a2c029ab8577c488ffab30725ef789","job":"nightly"}	\N	1798520286085295	1799125086085295	in_progress	1798520286102686	\N	\N	\N	hosted	\N	\N	\N	2	1	0	7	0	3	0	13000
\.
COPY public.budget_overrides (granted_at, workload, nano_usd, granted_by, reason) FROM stdin;
1798520285879995	search	5000000000	ann	launch
\.
COPY public.decisions (made_at, action, subject, reason) FROM stdin;
1798520285311450	launch	cloud-92ff72ab	`chat` has 0 of its min_replicas = 1
1798520285798390	join	cloud-92ff72ab	its worker has connected
1798520285799670	load	cloud-92ff72ab	`chat` is kept loaded
1798520285811654	ready	cloud-92ff72ab	it took 500 ms to boot
\.
COPY public.deployment (singleton, id, secret) FROM stdin;
1	aloft-cb3b85db5afadc38	9a48840a54dabf5f3a4e98bbf92b7f53bf86c5152e2c6a36
\.
COPY public.file_parts (file, number, content) FROM stdin;
file-01a2c029aaed72b7862d290612519e5c	0	\\x7b22637573746f6d5f6964223a20226c696e652d30222c20226d6574686f64223a2022504f5354222c202275726c223a20222f76312f636861742f636f6d706c6574696f6e73222c2022626f6479223a207b226d6f64656c223a2022686f73746564222c20226d65737361676573223a205b7b22726f6c65223a202275736572222c2022636f6e74656e74223a202248656c6c6f227d5d2c20226d61785f746f6b656e73223a20347d7d0a7b22637573746f6d5f6964223a20226c696e652d31222c20226d6574686f64223a2022504f5354222c202275726c223a20222f76312f636861742f636f6d706c6574696f6e73222c2022626f6479223a207b226d6f64656c223a2022686f73746564222c20226d65737361676573223a205b7b22726f6c65223a202275736572222c2022636f6e74656e74223a202248656c6c6f227d5d2c20226d61785f746f6b656e73223a20342c20226e223a20307d7d0a
file-01a2c029ab24750d825d8d8e2be57705	0	\\x7b226964223a2262617463685f7265715f3031613263303239616231323736663039396438666331336635313865383639222c22637573746f6d5f6964223a226c696e652d30222c22726573706f6e7365223a7b227374617475735f636f6465223a3230302c22726571756573745f6964223a223031613263303239616231323736663039396438666331336635313865383639222c22626f6479223a7b226964223a2263686174636d706c2d3031613263303239616231323736663039396438666331336635313865383639222c226f626a656374223a22636861742e636f6d706c6574696f6e222c2263726561746564223a313739383532303238352c226d6f64656c223a22686f73746564222c227573616765223a7b2270726f6d70745f746f6b656e73223a372c22636f6d706c6574696f6e5f746f6b656e73223a332c22746f74616c5f746f6b656e73223a31302c2270726f6d70745f746f6b656e735f64657461696c73223a7b226361636865645f746f6b656e73223a307d2c22636f7374223a302e3030303031337d2c2263686f69636573223a5b7b22696e646578223a302c2266696e6973685f726561736f6e223a2273746f70222c226d657373616765223a7b22726f6c65223a22617373697374616e74222c22636f6e74656e74223a2248692e227d7d5d7d7d2c226572726f72223a6e756c6c7d0a7b226964223a2262617463685f7265715f3031613263303239616231323736663039396438666331343736653239346636222c22637573746f6d5f6964223a226c696e652d31222c22726573706f6e7365223a7b227374617475735f636f6465223a3230302c22726571756573745f6964223a223031613263303239616231323736663039396438666331343736653239346636222c22626f6479223a7b226964223a2263686174636d706c2d3031613263303239616231323736663039396438666331343736653239346636222c226f626a656374223a22636861742e636f6d706c6574696f6e222c2263726561746564223a313739383532303238352c226d6f64656c223a22686f73746564222c227573616765223a7b2270726f6d70745f746f6b656e73223a372c22636f6d706c6574696f6e5f746f6b656e73223a332c22746f74616c5f746f6b656e73223a31302c2270726f6d70745f746f6b656e735f64657461696c73223a7b226361636865645f746f6b656e73223a307d2c22636f7374223a302e3030303031337d2c2263686f69636573223a5b7b22696e646578223a302c2266696e6973685f726561736f6e223a2273746f70222c226d657373616765223a7b22726f6c65223a22617373697374616e74222c22636f6e74656e74223a2248692e227d7d5d7d7d2c226572726f72223a6e756c6c7d0a
file-01a2c029ab3674d4a58b6a21ba32ecc4	0	\\x7b22637573746f6d5f6964223a20226c696e652d30222c20226d6574686f64223a2022504f5354222c202275726c223a20222f76312f656d62656464696e6773222c2022626f6479223a207b226d6f64656c223a2022686f73746564222c20226d65737361676573223a205b7b22726f6c65223a202275736572222c2022636f6e74656e74223a202248656c6c6f227d5d2c20226d61785f746f6b656e73223a20347d7d0a
file-01a2c029ab7e7749b6e668a694d9be47	0	\\x7b22637573746f6d5f6964223a20226c696e652d30222c20226d6574686f64223a2022504f5354222c202275726c223a20222f76312f636861742f636f6d706c6574696f6e73222c2022626f6479223a207b226d6f64656c223a2022686f73746564222c20226d65737361676573223a205b7b22726f6c65223a202275736572222c2022636f6e74656e74223a202248656c6c6f227d5d2c20226d61785f746f6b656e73223a20347d7d0a7b22637573746f6d5f6964223a20226c696e652d31222c20226d6574686f64223a2022504f5354222c202275726c223a20222f76312f636861742f636f6d706c6574696f6e73222c2022626f6479223a207b226d6f64656c223a2022686f73746564222c20226d65737361676573223a205b7b22726f6c65223a202275736572222c2022636f6e74656e74223a202277616974227d5d2c20226d61785f746f6b656e73223a20347d7d0a
\.
COPY public.files (id, workload, name, purpose, bytes, created_at, expires_at) FROM stdin;
file-01a2c029aaed72b7862d290612519e5c	search	lines.jsonl	batch	350	1798520285937943	1801112285937943
file-01a2c029ab24750d825d8d8e2be57705	search	batch_01a2c029aaf575709ce94f94b02b6092_output.jsonl	batch_output	1020	1798520285990399	1801112285990399
file-01a2c029ab3674d4a58b6a21ba32ecc4	search	lines.jsonl	batch	165	1798520286009127	1801112286009127
file-01a2c029ab7e7749b6e668a694d9be47	search	lines.jsonl	batch	341	1798520286080984	1801112286080984
\.
COPY public.hourly (hour, workload, owner, model, pool, tier, requests, failures, cache_hits, input_tokens, output_tokens, prefix_tokens, computed_input_tokens, useful_tokens, used_ns, used_nano_usd, input_nano_usd, saved_nano_usd) FROM stdin;
1798516800000000	search	team	chat			1	0	1	49	4	0	0	0	0	0	0	686
1798516800000000	search	team	chat	cloud	spot	2	0	0	98	8	48	50	8	1068565	1069	803	0
1798516800000000	search	team				1	1	0	0	0	0	0	0	0	0	0	0
1798516800000000	search	team	hosted	upstream:hosted	per-token	4	0	0	28	12	0	28	12	8670611	52000	28000	0
\.
COPY public.hourly_by_tags (hour, workload, owner, model, pool, tier, tags, tags_digest, requests, failures, cache_hits, input_tokens, output_tokens, prefix_tokens, computed_input_tokens, useful_tokens, used_ns, used_nano_usd, input_nano_usd, saved_nano_usd) FROM stdin;
1798516800000000	search	team	chat			{"team":"ü"}	de6db8d26500986261d6498d610427d3	1	0	1	49	4	0	0	0	0	0	0	686
1798516800000000	search	team	chat	cloud	spot	{"team":"ü"}	de6db8d26500986261d6498d610427d3	2	0	0	98	8	48	50	8	1068565	1069	803	0
1798516800000000	search	team				{"team":"ü"}	de6db8d26500986261d6498d610427d3	1	1	0	0	0	0	0	0	0	0	0	0
1798516800000000	search	team	hosted	upstream:hosted	per-token		af1349b9f5f9a1a6a0404dea36dcc949	1	0	0	7	3	0	7	3	2714630	13000	7000	0
1798516800000000	search	team	hosted	upstream:hosted	per-token	{"batch":"batch_01a2c029aaf575709ce94f94b02b6092","job":"nightly"}	4d112897cc29625938ee4d456a0c91b3	2	0	0	14	6	0	14	6	4160670	26000	14000	0
1798516800000000	search	team	hosted	upstream:hosted	per-token	{"batch":"batch_01a2c029ab8577c488ffab30725ef789","job":"nightly"}	6abbd5eb94e311c4b298a73a4727d0ab	1	0	0	7	3	0	7	3	1795311	13000	7000	0
\.
COPY public.lease (singleton, holder, url, term, beat) FROM stdin;
1	\N	\N	1	2
\.
COPY public.machines (id, pool, tier, hourly_nano_usd, started_at, seen_at) FROM stdin;
cloud-92ff72ab	cloud	spot	3600000000	1798520285311450	1798520285916809
\.
COPY public.rentals (machine, instance, ending, bill) FROM stdin;
cloud-92ff72ab	i-cloud-92ff72ab	0	cloud-92ff72ab
\.
COPY public.requests (id, leg, ended_at, machine, key_id, outcome, cache, queue_us, first_token_us, total_us, workload, owner, model, pool, tier, tags, requests, failures, cache_hits, input_tokens, output_tokens, prefix_tokens, computed_input_tokens, useful_tokens, used_ns, used_nano_usd, input_nano_usd, saved_nano_usd, custom_id) FROM stdin;
01a2c029aac077d6ac6b640f2d121e4c	0	1798520285898152	cloud-92ff72ab	e6971829dc52	ok	miss	6819	8817	9677	search	team	chat	cloud	spot	{"team":"ü"}	1	0	0	49	4	0	49	4	685606	686	558	0	\N
01a2c029aad2723587d58cd5c6d8c273	0	1798520285907637		e6971829dc52	ok	hit	\N	781	1023	search	team	chat			{"team":"ü"}	1	0	1	49	4	0	0	0	0	0	0	686	\N
01a2c029aad877a290f74dfcc91b5776	0	1798520285916291	cloud-92ff72ab	e6971829dc52	ok	bypass	2475	3471	3957	search	team	chat	cloud	spot	{"team":"ü"}	1	0	0	49	4	48	1	4	382959	383	245	0	\N
01a2c029aae17500b25e8f032dc8f38b	0	1798520285922186		e6971829dc52	model_not_found	\N	\N	\N	353	search	team				{"team":"ü"}	1	1	0	0	0	0	0	0	0	0	0	0	\N
01a2c029aae374398c9e46f2e63b477a	0	1798520285927643	upstream-80de9037	e6971829dc52	ok	bypass	\N	3138	3871	search	team	hosted	upstream:hosted	per-token		1	0	0	7	3	0	7	3	2714630	13000	7000	0	\N
01a2c029ab1276f099d8fc13f518e869	0	1798520285973454	upstream-80de9037	e6971829dc52	ok	bypass	\N	2613	3054	search	team	hosted	upstream:hosted	per-token	{"batch":"batch_01a2c029aaf575709ce94f94b02b6092","job":"nightly"}	1	0	0	7	3	0	7	3	1224495	13000	7000	0	line-0
01a2c029ab1276f099d8fc1476e294f6	0	1798520285975103	upstream-80de9037	e6971829dc52	ok	bypass	\N	4394	4700	search	team	hosted	upstream:hosted	per-token	{"batch":"batch_01a2c029aaf575709ce94f94b02b6092","job":"nightly"}	1	0	0	7	3	0	7	3	2936175	13000	7000	0	line-1
01a2c029ab9d76c4a4dcfdf1936dd3ed	0	1798520286113933	upstream-80de9037	e6971829dc52	ok	bypass	\N	3756	4285	search	team	hosted	upstream:hosted	per-token	{"batch":"batch_01a2c029ab8577c488ffab30725ef789","job":"nightly"}	1	0	0	7	3	0	7	3	1795311	13000	7000	0	line-0
\.
COPY public.responses (id, workload, created_at, bytes, input, response) FROM stdin;
resp_01a2c029aae374398c9e46f2e63b477a	search	1798520285927643	1206	[{"role":"user","content":[{"type":"input_text","text":"Remember me"}],"type":"message","id":"item_01a2c029aae374398c9e46f2e63b477a_0","status":"completed"}]	{"id":"resp_01a2c029aae374398c9e46f2e63b477a","object":"response","created_at":1798520285,"status":"completed","completed_at":1798520285,"model":"hosted","output":[{"id":"msg_01a2c029aae374398c9e46f2e63b477a_0","type":"message","status":"completed","role":"assistant","content":[{"type":"output_text","text":"Hi.","annotations":[],"logprobs":[]}]}],"error":null,"incomplete_details":null,"usage":{"input_tokens":7,"input_tokens_details":{"cached_tokens":0,"cache_write_tokens":0},"output_tokens":3,"output_tokens_details":{"reasoning_tokens":0},"total_tokens":10,"cost":0.000013},"instructions":null,"previous_response_id":null,"max_output_tokens":null,"max_tool_calls":null,"temperature":1.0,"top_p":1.0,"presence_penalty":0.0,"frequency_penalty":0.0,"top_logprobs":0,"tool_choice":"auto","parallel_tool_calls":true,"truncation":"disabled","store":true,"background":false,"metadata":{},"safety_identifier":null,"prompt_cache_key":null,"tools":[],"text":{"format":{"type":"text"}},"reasoning":{"effort":null,"summary":null},"service_tier":"default"}
\.
ALTER TABLE ONLY public._sqlx_migrations
    ADD CONSTRAINT _sqlx_migrations_pkey PRIMARY KEY (version);
ALTER TABLE ONLY public.api_keys
    ADD CONSTRAINT api_keys_hash_key UNIQUE (hash);
ALTER TABLE ONLY public.api_keys
    ADD CONSTRAINT api_keys_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.batch_results
    ADD CONSTRAINT batch_results_pkey PRIMARY KEY (batch, line);
ALTER TABLE ONLY public.batches
    ADD CONSTRAINT batches_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.decisions
    ADD CONSTRAINT decisions_pkey PRIMARY KEY (made_at, action, subject);
ALTER TABLE ONLY public.deployment
    ADD CONSTRAINT deployment_pkey PRIMARY KEY (singleton);
ALTER TABLE ONLY public.file_parts
    ADD CONSTRAINT file_parts_pkey PRIMARY KEY (file, number);
ALTER TABLE ONLY public.files
    ADD CONSTRAINT files_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.hourly_by_tags
    ADD CONSTRAINT hourly_by_tags_pkey PRIMARY KEY (hour, workload, owner, model, pool, tier, tags_digest);
ALTER TABLE ONLY public.hourly
    ADD CONSTRAINT hourly_pkey PRIMARY KEY (hour, workload, owner, model, pool, tier);
ALTER TABLE ONLY public.lease
    ADD CONSTRAINT lease_pkey PRIMARY KEY (singleton);
ALTER TABLE ONLY public.machines
    ADD CONSTRAINT machines_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.rentals
    ADD CONSTRAINT rentals_pkey PRIMARY KEY (machine);
ALTER TABLE ONLY public.requests
    ADD CONSTRAINT requests_pkey PRIMARY KEY (id, leg);
ALTER TABLE ONLY public.responses
    ADD CONSTRAINT responses_pkey PRIMARY KEY (id);
CREATE INDEX batches_by_end ON public.batches USING btree (ended_at);
CREATE INDEX batches_by_workload ON public.batches USING btree (workload, id);
CREATE INDEX files_by_workload ON public.files USING btree (workload, id);
CREATE INDEX requests_by_end ON public.requests USING btree (ended_at);
CREATE INDEX responses_by_age ON public.responses USING btree (workload, created_at, bytes);
