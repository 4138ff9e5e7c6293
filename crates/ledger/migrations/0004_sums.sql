-- Sums that stay small and quick to read, whatever clients put in their tags. `folding.rs` has the limits.
-- A value that a client chose is kept as JSON: a string, or `null` once it is folded.

-- The request's `user` field.
ALTER TABLE requests ADD COLUMN end_user TEXT;

-- In new rows, `tags_digest` covers these two as well. Each is empty for requests that lack it.
ALTER TABLE hourly_by_tags ADD COLUMN key_id TEXT NOT NULL DEFAULT '';
ALTER TABLE hourly_by_tags ADD COLUMN end_user TEXT NOT NULL DEFAULT '';

-- The sums split by one field at a time, so that a report on one tag reads nothing of the others.
CREATE TABLE hourly_by_field (
    -- A tag's key as a JSON string; `user`; or empty, for the sum of all the requests that are in this table.
    field TEXT NOT NULL,
    hour BIGINT NOT NULL,
    workload TEXT NOT NULL,
    owner TEXT NOT NULL,
    model TEXT NOT NULL,
    pool TEXT NOT NULL,
    tier TEXT NOT NULL,
    key_id TEXT NOT NULL,
    value TEXT NOT NULL,
    -- Stands for `key_id` and `value`, which can be too long for PostgreSQL to index.
    digest TEXT NOT NULL,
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
    PRIMARY KEY (field, hour, workload, owner, model, pool, tier, digest)
);

INSERT INTO hourly_by_field
SELECT '', hour, workload, owner, model, pool, tier, '', '', '',
    requests, failures, cache_hits, input_tokens, output_tokens, prefix_tokens, computed_input_tokens, useful_tokens,
    used_ns, used_nano_usd, input_nano_usd, saved_nano_usd
FROM hourly;

-- The sums so far, with nothing folded. The statement ends in a file for each database, since their JSON functions differ.
-- A row of `hourly_by_tags` is in only one of a field's groups, so its digest can stand for that group.
INSERT INTO hourly_by_field
SELECT field, hour, workload, owner, model, pool, tier, '', value, MIN(tags_digest),
    SUM(requests), SUM(failures), SUM(cache_hits), SUM(input_tokens), SUM(output_tokens), SUM(prefix_tokens),
    SUM(computed_input_tokens), SUM(useful_tokens), SUM(used_ns), SUM(used_nano_usd), SUM(input_nano_usd),
    SUM(saved_nano_usd)
