-- Who may do what, who did what, and corrections to past prices.

-- `admin` or `viewer`, for a key to the admin API. It has neither a workload nor a pool.
ALTER TABLE api_keys ADD COLUMN role TEXT;
-- The one workload that a viewer may see.
ALTER TABLE api_keys ADD COLUMN scope TEXT;
ALTER TABLE api_keys ADD COLUMN expires_at BIGINT;
ALTER TABLE api_keys ADD COLUMN last_used_at BIGINT;
-- The first key of those that were rotated into this one. They share one budget.
ALTER TABLE api_keys ADD COLUMN first_id TEXT;
ALTER TABLE api_keys ADD COLUMN budget_nano_usd BIGINT;
ALTER TABLE api_keys ADD COLUMN budget_per TEXT;
ALTER TABLE api_keys ADD COLUMN requests_per_minute BIGINT;
ALTER TABLE api_keys ADD COLUMN tokens_per_minute BIGINT;

UPDATE api_keys SET last_used_at = uses.latest
FROM (SELECT key_id, MAX(ended_at) AS latest FROM requests WHERE key_id IS NOT NULL GROUP BY key_id) AS uses
WHERE uses.key_id = api_keys.id;

-- The split that dealt the request, the model that it fell back from and why, and the servers that it was sent to.
ALTER TABLE requests ADD COLUMN split TEXT;
ALTER TABLE requests ADD COLUMN passed_over TEXT;
ALTER TABLE requests ADD COLUMN passed_over_for TEXT;
ALTER TABLE requests ADD COLUMN attempts BIGINT;

CREATE TABLE events (
    made_at BIGINT NOT NULL,
    actor TEXT NOT NULL,
    action TEXT NOT NULL,
    subject TEXT NOT NULL,
    detail TEXT NOT NULL,
    -- The one that it concerns, whose viewers may see it.
    workload TEXT,
    PRIMARY KEY (made_at, action, subject)
);

-- Reports apply these as they read. No other row is ever changed for one.
CREATE TABLE corrections (
    number BIGINT PRIMARY KEY,
    made_at BIGINT NOT NULL,
    actor TEXT NOT NULL,
    reason TEXT NOT NULL,
    pool TEXT NOT NULL,
    since BIGINT NOT NULL,
    until BIGINT NOT NULL,
    -- One of these two.
    hourly_nano_usd BIGINT,
    invoice_nano_usd BIGINT,
    undone_at BIGINT
);
