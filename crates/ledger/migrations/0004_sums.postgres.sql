FROM (
    SELECT to_jsonb(tag.key)::text AS field, tag.value::text AS value, sums.*
    -- PostgreSQL's JSON cannot hold NUL. Escaped backslashes go first, so that none is taken for the start of one.
    FROM hourly_by_tags AS sums,
        jsonb_each(replace(replace(NULLIF(sums.tags, ''), '\\', '\u005c'), '\u0000', '\ufffd')::jsonb) AS tag
) AS each_tag
GROUP BY field, hour, workload, owner, model, pool, tier, value;
