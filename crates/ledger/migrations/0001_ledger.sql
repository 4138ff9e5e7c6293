-- This SQL runs unchanged on SQLite and PostgreSQL. Times are microseconds since 1970, in UTC.
-- A label that a request lacks is the empty string. `Measures` describes the counted columns.

CREATE TABLE machines (
    id TEXT PRIMARY KEY,
    pool TEXT NOT NULL,
    tier TEXT NOT NULL,
    hourly_nano_usd BIGINT,
    started_at BIGINT NOT NULL,
    -- The last time that it was known to be running, which is where its bill ends.
    seen_at BIGINT NOT NULL
);

-- One row. Its id is on every machine that this ledger's gateways launch.
CREATE TABLE deployment (
    singleton BIGINT PRIMARY KEY,
    id TEXT NOT NULL
);

-- The rented machines that may exist: a row is made before the launch, and deleted after the end.
CREATE TABLE rentals (
    machine TEXT PRIMARY KEY,
    -- The provider's name for it, once a launch has answered.
    instance TEXT,
    ending BIGINT NOT NULL
);

-- A request has a leg for each machine that worked on it. Leg 0 is the one that counts it.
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
    saved_nano_usd BIGINT NOT NULL,
    PRIMARY KEY (id, leg)
);
CREATE INDEX requests_by_end ON requests (ended_at);

-- Sums of `requests`, written in the same transaction and kept for ever.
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

-- The same sums split by tags. They are apart so that unique tags slow only the reports by tag.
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

CREATE TABLE budget_overrides (
    granted_at BIGINT NOT NULL,
    workload TEXT NOT NULL,
    nano_usd BIGINT NOT NULL,
    granted_by TEXT NOT NULL,
    reason TEXT
);
