-- What clients store: responses, files and batches. Each row belongs to one workload.

-- For a line of a batch. The batch is in the request's tags.
ALTER TABLE requests ADD COLUMN custom_id TEXT;

CREATE TABLE responses (
    id TEXT PRIMARY KEY,
    workload TEXT NOT NULL,
    created_at BIGINT NOT NULL,
    bytes BIGINT NOT NULL,
    -- Both are JSON.
    input TEXT NOT NULL,
    response TEXT NOT NULL
);
CREATE INDEX responses_by_age ON responses (workload, created_at, bytes);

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
CREATE INDEX files_by_workload ON files (workload, id);

CREATE TABLE file_parts (
    file TEXT NOT NULL,
    number BIGINT NOT NULL,
    content BYTEA NOT NULL,
    PRIMARY KEY (file, number)
);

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
CREATE INDEX batches_by_workload ON batches (workload, id);
CREATE INDEX batches_by_end ON batches (ended_at);

-- Each is written with its row in `requests`, and deleted once it is in the batch's files.
CREATE TABLE batch_results (
    batch TEXT NOT NULL,
    line BIGINT NOT NULL,
    failed BIGINT NOT NULL,
    text TEXT NOT NULL,
    PRIMARY KEY (batch, line)
);
