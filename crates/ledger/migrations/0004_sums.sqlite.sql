FROM (
    SELECT json_quote(tag.key) AS field, json_quote(tag.value) AS value, sums.*
    FROM hourly_by_tags AS sums, json_each(NULLIF(sums.tags, '')) AS tag
) AS each_tag
GROUP BY field, hour, workload, owner, model, pool, tier, value;
