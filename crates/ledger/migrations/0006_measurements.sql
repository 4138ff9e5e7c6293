-- What the fleet has learnt of its pools and models, so that a restart does not lose it.
CREATE TABLE measurements (
    subject TEXT PRIMARY KEY,
    -- JSON, which only the fleet reads.
    value TEXT NOT NULL,
    measured_at BIGINT NOT NULL
);
