//! The keys that each table of the file may have, and what to say of any other.

use aloft_types::SamplingDefaults;

use crate::Problem;
use crate::source::is_plain_path;
use crate::table::{Entry, Table, suggest};

pub const MAX_NAME_BYTES: usize = 256;

pub struct Section {
    pub header: &'static str,
    pub keys: &'static [&'static str],
}

pub const TOP: Section = Section {
    header: "this file",
    keys: &[
        "server",
        "cache",
        "models",
        "pools",
        "fleet",
        "workloads",
        "ledger",
        "notifications",
        "tracing",
        "responses",
        "batches",
    ],
};
pub const CACHE: Section = Section { header: "[cache]", keys: &["size", "ttl"] };
pub const LEDGER: Section = Section { header: "[ledger]", keys: &["retention", "journal", "reserve", "max_storage"] };

pub const SERVER: Section = Section {
    header: "[server]",
    keys: &[
        "listen",
        "data_dir",
        "database",
        "database_env",
        "tls",
        "require_keys",
        "allow_unauthenticated",
        "max_body",
        "max_connections",
        "request_memory",
        "cors_origins",
    ],
};

pub const TLS: Section = Section { header: "[server.tls]", keys: &["certificate", "key"] };
pub const NOTIFICATIONS: Section =
    Section { header: "[notifications]", keys: &["webhook_url", "webhook_url_env", "review"] };
pub const TRACING: Section = Section { header: "[tracing]", keys: &["otlp_url", "sample"] };

pub const MODEL: Section = Section {
    header: "[models.NAME]",
    keys: &[
        "source",
        "revision",
        "engine",
        "gpus",
        "precision",
        "kv_precision",
        "context",
        "aliases",
        "pools",
        "min_replicas",
        "max_replicas",
        "schedule",
        "time_zone",
        "idle_timeout",
        "slo",
        "background_slowdown",
        "kv_cache",
        "batch_tokens",
        "batch_sequences",
        "max_queue",
        "queue_timeout",
        "fallback",
        "tool_format",
        "reasoning",
        "chat_template",
        "sampling",
        "generation_config",
        "truncate",
        "speculation",
        "draft",
        "adapter_memory",
    ],
};

pub const ADAPTER: Section = Section {
    header: "a model that has an `adapter`, and so shares its base's weights, replicas and queue",
    keys: &[
        "base",
        "adapter",
        "revision",
        "check_base",
        "aliases",
        "queue_timeout",
        "fallback",
        "tool_format",
        "reasoning",
        "chat_template",
        "sampling",
        "generation_config",
        "truncate",
        "speculation",
    ],
};

pub const ENGINE: Section = Section {
    header: "[models.NAME.engine]",
    keys: &["kind", "command", "args", "env", "start_timeout", "stall_timeout"],
};

pub const POOL_MODEL: Section = Section { header: "[pools.NAME.models.NAME]", keys: &["engine", "gpus"] };

pub const SLO: Section = Section { header: "[models.NAME.slo]", keys: &["first_token", "per_token"] };

pub const SAMPLING: Section = Section { header: "[models.NAME.sampling]", keys: &SamplingDefaults::KEYS };

pub const SPLIT: Section = Section { header: "a name that has a `split`", keys: &["split", "aliases"] };

pub const UPSTREAM_MODEL: Section = Section {
    header: "a model that has an `upstream`",
    keys: &[
        "upstream",
        "aliases",
        "fallback",
        "context",
        "sampling",
        "truncate",
        "max_queue",
        "queue_timeout",
        "hourly_usd",
        "tier",
        "input_usd_per_million",
        "cached_input_usd_per_million",
        "output_usd_per_million",
    ],
};

pub const UPSTREAM: Section = Section {
    header: "[models.NAME.upstream]",
    keys: &[
        "url",
        "kind",
        "model",
        "api_key_env",
        "headers",
        "headers_env",
        "query",
        "query_env",
        "timeout",
        "stream_timeout",
        "retries",
        "max_requests",
    ],
};

pub const POOL: Section = Section {
    header: "[pools.NAME]",
    keys: &[
        "provider",
        "tier",
        "hourly_usd",
        "purchase_usd",
        "years",
        "device",
        "memory",
        "threads",
        "kernels",
        "cuda_graphs",
        "model_cache_limit",
        "min_machines",
        "max_machines",
        "schedule",
        "time_zone",
        "idle_timeout",
        "when_idle",
        "max_lifetime",
        "boot_timeout",
        "orphan_timeout",
        "command",
        "kubernetes",
        "ec2",
        "models",
    ],
};

pub const FLEET: Section = Section { header: "[fleet]", keys: &["max_hourly_usd", "join_url", "audit_at"] };

pub const COMMAND: Section =
    Section { header: "[pools.NAME.command]", keys: &["launch", "list", "terminate", "timeout"] };

pub const KUBERNETES: Section = Section {
    header: "[pools.NAME.kubernetes]",
    keys: &["template", "namespace", "kubeconfig", "context", "pending_timeout"],
};

pub const EC2: Section = Section {
    header: "[pools.NAME.ec2]",
    keys: &[
        "region",
        "image",
        "launch_template",
        "instance_types",
        "subnets",
        "zones",
        "security_groups",
        "instance_profile",
        "tags",
        "setup",
        "command",
        "endpoint",
        "metadata_url",
        "timeout",
    ],
};

pub const WORKLOAD: Section = Section {
    header: "[workloads.NAME]",
    keys: &["owner", "priority", "budget", "limits", "queue_timeout", "models", "webhook_url", "webhook_url_env"],
};

pub const BUDGET: Section = Section { header: "[workloads.NAME.budget]", keys: &["usd", "per", "action", "counts"] };

pub const LIMITS: Section =
    Section { header: "[workloads.NAME.limits]", keys: &["requests_per_minute", "tokens_per_minute"] };

pub const RESPONSES: Section = Section { header: "[responses]", keys: &["store", "retention", "max_storage"] };

pub const BATCHES: Section = Section {
    header: "[batches]",
    keys: &["retention", "max_storage", "upstream_requests", "off_peak", "time_zone", "max_spot_hourly_usd"],
};

/// vLLM's and LiteLLM's names for our keys.
const OTHER_NAMES: [(&str, &str); 11] = [
    ("model", "source"),
    ("max_model_len", "context"),
    ("tensor_parallel_size", "gpus"),
    ("dtype", "precision"),
    ("quantization", "precision"),
    ("max_num_seqs", "batch_sequences"),
    ("max_num_batched_tokens", "batch_tokens"),
    ("api_base", "url"),
    ("api_key", "api_key_env"),
    ("rpm", "requests_per_minute"),
    ("tpm", "tokens_per_minute"),
];

/// The name of a pool or a workload goes into headers, URLs and commands as it is.
pub fn check_name(entry: &Entry<'_>) -> Result<(), Problem> {
    if !is_plain_path(entry.key) || entry.key.contains('/') || entry.key.len() > MAX_NAME_BYTES {
        return Err(entry.problem("this name may hold only letters, digits, `.`, `_` and `-`"));
    }
    Ok(())
}

impl Section {
    /// The table `[parent.NAME]`.
    pub fn open<'a>(&self, entry: &Entry<'a>, parent: &str) -> Result<Table<'a>, Problem> {
        let table = entry.table(&format!("{parent}.NAME"))?;
        if let Some(rest) = self.rest_of_dotted_name(&table) {
            let name = format!("{}.{rest}", entry.key);
            let problem = entry.problem(format!("TOML reads the dot in `{name}` as a table within a table"));
            return Err(problem.hint(format!("quote the name: [{parent}.\"{name}\"]")));
        }
        self.check(&table).map(|()| table)
    }

    /// The rest of a name that its dots split into tables, with this section's keys in the last.
    fn rest_of_dotted_name(&self, table: &Table<'_>) -> Option<String> {
        table.entries.iter().filter(|entry| !self.keys.contains(&entry.key)).find_map(|entry| {
            let inner = entry.table("").ok()?;
            let holds_settings = inner.entries.iter().any(|entry| self.keys.contains(&entry.key));
            let deeper = self.rest_of_dotted_name(&inner).map(|rest| format!("{}.{rest}", entry.key));
            deeper.or(holds_settings.then(|| entry.key.to_owned()))
        })
    }

    pub fn check(&self, table: &Table<'_>) -> Result<(), Problem> {
        let Some(stray) = table.entries.iter().find(|entry| !self.keys.contains(&entry.key)) else { return Ok(()) };
        let hint = match [
            SERVER,
            CACHE,
            LEDGER,
            NOTIFICATIONS,
            MODEL,
            SLO,
            SAMPLING,
            POOL,
            COMMAND,
            FLEET,
            WORKLOAD,
            BUDGET,
            LIMITS,
            UPSTREAM_MODEL,
            BATCHES,
            RESPONSES,
            KUBERNETES,
            EC2,
            TLS,
            TRACING,
            ENGINE,
        ]
        .iter()
        // Its keys, such as `model`, would be a poor guess anywhere else.
        .chain((self.keys == UPSTREAM_MODEL.keys).then_some(&UPSTREAM))
        .find(|section| section.keys.contains(&stray.key))
        {
            Some(section) if section.header == MODEL.header && self.keys.contains(&"aliases") => {
                "it is for a model that aloft runs itself, from a `source`".into()
            }
            Some(section) => format!("it belongs under {}", section.header),
            None => match OTHER_NAMES.iter().find(|(theirs, ours)| *theirs == stray.key && self.keys.contains(ours)) {
                Some((_, ours)) => format!("aloft calls it `{ours}`"),
                None => suggest(stray.key, self.keys),
            },
        };
        Err(stray.problem(format!("unknown key `{}` in {}", stray.key, self.header)).hint(hint))
    }
}
