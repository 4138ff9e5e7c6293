use std::path::Path;
use std::time::Duration;

use aloft_registry::{Error, Model, Price, Registry};
use aloft_types::{
    Budget, BudgetAction, HourlyRate, NanoUsd, Period, Precision, Priority, Provider, Source, Tier, WhenIdle, Workload,
};

const SHIPPED: &str = include_str!("../../../models.toml");
const MODEL: &str = "[models.chat]\nsource = \"org/model\"\n";

fn parse(text: &str) -> Result<Registry, Error> {
    Registry::parse(text, Path::new("models.toml"))
}

#[test]
fn a_model_with_a_source_is_a_whole_registry() {
    let source = Source::hub("org/model");
    assert_eq!(parse(MODEL).unwrap(), Registry::single(Model::new("chat".into(), source)));
}

#[test]
fn the_shipped_file_is_valid_with_or_without_its_commented_keys() {
    assert!(parse(SHIPPED).unwrap().pools[0].rate.is_some());
    let is_setting = |line: &&str| line.starts_with('[') || line.split(' ').nth(1) == Some("=");
    let lines: Vec<_> =
        SHIPPED.lines().map(|line| line.strip_prefix("# ").filter(is_setting).unwrap_or(line)).collect();
    let uncommented = parse(&lines.join("\n")).unwrap();
    assert_eq!((uncommented.pools[0].hardware.threads, uncommented.workloads.len()), (Some(2), 2));
}

#[test]
fn a_file_is_read_as_it_was_meant() {
    let text = "\u{feff}[server]\nlisten = \"localhost:9000\"\n[cache]\nsize = \"1gib\"\nttl = \"5 min\"\n\
        [models.\"qwen2.5\"]\nsource = \" https://huggingface.co/org/model/ \"\nprecision = \"Q8\"\ncontext = 8_192\n\
        aliases = \"one\"\nqueue_timeout = \"2M\"\nbatch_tokens = \"32\"\n\
        [pools.box]\ntier = \"On_Demand\"\nhourly_usd = 2\nmemory = \"80GB\"\n";
    let Registry { server, cache, models, pools, .. } = parse(&text.replace('\n', "\r\n")).unwrap();
    assert_eq!(server.listen.to_string(), "127.0.0.1:9000");
    assert_eq!((cache.bytes, cache.ttl), (1 << 30, Duration::from_secs(300)));
    assert_eq!(
        (pools[0].tier, pools[0].rate, pools[0].hardware.memory_bytes),
        (Tier::OnDemand, HourlyRate::from_usd(2.0), Some(80_000_000_000))
    );
    let model = &models[0];
    assert_eq!(
        (&*model.name, model.source.to_string(), &model.aliases[..]),
        ("qwen2.5", "org/model".into(), &["one".to_owned()][..])
    );
    assert_eq!((model.precision, model.context, model.queue_timeout.as_secs()), (Precision::Q8, Some(8192), 120));
    assert_eq!((model.batch.least().tokens, model.batch.least().sequences), (32, 32));
}

#[test]
fn workloads_are_read_and_there_is_always_a_default_one() {
    let text = "[pools.local]\nhourly_usd = 2\n[workloads.search]\nowner = \"search@example.com\"\npriority = \"Critical\"\n\
        budget = { usd = 200, per = \"Day\", action = \"warn\" }\nlimits = { requests_per_minute = 600, tokens_per_minute = 200_000 }";
    let search = Workload {
        owner: Some("search@example.com".into()),
        priority: Priority::Critical,
        budget: Some(Budget { action: BudgetAction::Warn, ..Budget::blocking(NanoUsd(200_000_000_000), Period::Day) }),
        requests_per_minute: Some(600),
        tokens_per_minute: Some(200_000),
        ..Workload::new("search")
    };
    assert_eq!(parse(&format!("{MODEL}{text}")).unwrap().workloads, [search, Workload::new("default")]);
}

#[test]
fn background_work_may_be_let_slow_a_model_within_limits() {
    let slowdown = |text: &str| Some(parse(&format!("{MODEL}{text}")).ok()?.models[0].background_slowdown);
    assert_eq!([slowdown(""), slowdown("background_slowdown = 2")], [Some(None), Some(Some(2.0))]);
    for value in ["1", "10.5", "nan", "'fast'"] {
        assert_eq!(slowdown(&format!("background_slowdown = {value}")), None);
    }
}

#[test]
fn a_fleet_is_read_and_has_no_embedded_pool_unless_it_names_one() {
    let text = "min_replicas = 0\nslo = { first_token = \"500 ms\" }\n[fleet]\njoin_url = \"WSS://gateway.example.com/v1/\"\n\
        audit_at = 17:30:00\n[pools.cloud]\nprovider = \"Command\"\nmin_machines = 2\nwhen_idle = \"Notify\"\n\
        [pools.cloud.command]\nlaunch = \"./up --fast\"\nlist = [\"./ls\", \"-l\"]\nterminate = \"./down\"";
    let Registry { models, pools, fleet, .. } = parse(&format!("{MODEL}{text}")).unwrap();
    assert_eq!((models[0].replication.min, models[0].slo.first_token.as_millis()), (0, 500));
    assert_eq!(
        (fleet.join_urls.concat(), fleet.audit_at.to_string()),
        ("https://gateway.example.com".into(), "17:30:00".into())
    );
    let [pool] = &pools[..] else { panic!("{pools:?}") };
    assert_eq!((pool.tier, pool.max_machines, pool.when_idle), (Tier::OnDemand, 2, WhenIdle::Notify));
    let Provider::Command(programs) = &pool.provider else { panic!("{pool:?}") };
    assert!(programs.launch == ["sh", "-c", "./up --fast"] && programs.list == ["./ls", "-l"]);
}

#[test]
fn a_folder_is_found_from_the_file_and_wins_over_a_hub_id() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::create_dir_all(folder.path().join("org/model")).unwrap();
    let registry = Registry::parse(MODEL, &folder.path().join("models.toml")).unwrap();
    assert_eq!(registry.models[0].source, Source::Folder(folder.path().join("org/model")));
}

#[test]
fn errors_show_the_line_and_a_hint() {
    let after_model = [
        "precison = \"q8\"",
        "precision = \"q3\"",
        "precision = q8",
        "precision = “q8”",
        "context = \"8k\"",
        "kv_cache = 512",
        "hourly_usd = 0.1",
        "source = \"org/other\"",
        "revision = \"../main\"",
        "aliases = [\"a\", 4]",
        "pools = [\"locl\"]",
        "batch_sequences = 300\nbatch_tokens = 256",
        "[models.qwen2.5]\nsource = \"org/model\"",
        "[models.other]\nsource = \"org/model\"\naliases = [\"chat\"]",
        "[models.other]\ncontext = 512",
        "[models.other]\nsource = \"./absent\"",
        "[cache]\nttl = 60",
        "[server]\nlisten = \":8080\"",
        "[pools.a]\nhourly_usd = -1",
        "[pools.a]\nprovider = \"gce\"",
        "[pools.a]\nprovider = \"kubernetes\"",
        "[pools.a]\nprovider = \"process\"\nec2 = {}",
        "[pools.a]\nprovider = \"ec2\"\nec2 = { region = \"us-east-1\", instance_types = { g6.xlarge = 1 } }",
        "[pools.a]\nprovider = \"ec2\"\ntier = \"spot\"\nec2 = { region = \"r-1\", image = \"ami-1\", instance_types = \"t\" }",
        "[pools.a]\nprovider = \"ec2\"\nec2 = { region = \"r-1\", image = \"ami-1\", instance_types = \"t\", zones = \"x\" }",
        "[pools.a]\nprovider = \"ec2\"\nec2 = { region = \"us-east-1a\" }",
        "[server]\ndatabase = \"mysql://host\"",
        "[server]\ndatabase = \"postgres://a:5432,b:5432/aloft\"",
        "[server]\ndatabase = \"postgres://me:pa/ss@host/aloft\"",
        "[server]\ndatabase_env = \"postgres://host\"",
        "[server]\ntls = { certificate = \"cert.pem\" }",
        "[server]\nrequire_keys = true\nallow_unauthenticated = true",
        "[tracing]\notlp_url = \"http://host\"\nsample = 10",
        "[pools.a]\n[pools.b]",
        "[pools.a]\nmax_machines = 2",
        "[pools.a]\nprovider = \"manual\"\nmax_lifetime = \"1h\"",
        "[pools.a]\nprovider = \"process\"\nmin_machines = 3\nmax_machines = 2",
        "[pools.a]\nprovider = \"command\"\ncommand = { launch = \"up\", list = \"ls\" }",
        "[pools.a]\nprovider = \"process\"\n[fleet]\nmax_hourly_usd = 5",
        "[pools.a]\nhourly_usd = 6\n[fleet]\nmax_hourly_usd = 5",
        "[fleet]\naudit_at = \"9am\"",
        "[fleet]\njoin_url = \"ftp://host\"",
        "min_replicas = 2",
        "idle_timeout = \"5m\"",
        "slo = \"2s\"",
        "slo = { ttft = \"2s\" }",
        "max_model_len = 4096",
        "[workloads.search]\nbudget = { usd = 200 }",
        "[workloads.search]\nbudget = 200",
        "[workloads.search]\nbudget = { usd = 200, per = \"week\" }",
        "[workloads.search]\nlimits = { rpm = 60 }",
        "[workloads.search]\ntokens_per_minute = 60",
        "[workloads.\"two words\"]",
        "[notifications]\nwebhook_url = \"hooks.example.com\"",
    ];
    let whole = ["", "[model.chat]", "[[models]]\nsource = \"org/model\"", "[models]\nsource = \"org/model\""];
    let files = after_model.iter().map(|rest| format!("{MODEL}{rest}\n")).chain(whole.map(String::from));
    insta::assert_snapshot!(files.map(|text| parse(&text).unwrap_err().to_string()).collect::<Vec<_>>().join("\n\n"));
}

#[test]
fn a_file_that_is_not_utf8_says_so() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let utf16: Vec<u8> = MODEL.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for (bytes, complaint) in [(&utf16[..], "UTF-16"), (b"# one\n# caf\xe9\n", "not UTF-8 on line 2")] {
        std::fs::write(file.path(), bytes).unwrap();
        assert!(Registry::read(file.path()).unwrap_err().to_string().contains(complaint));
    }
}

#[test]
fn any_damage_to_a_file_gives_a_registry_or_a_printable_error() {
    let mut random = fastrand::Rng::with_seed(7);
    let noise: Vec<char> = "[]\"'=.#\n\r\t\\{},-é東 0ex".chars().collect();
    for _ in 0..3_000 {
        let mut letters: Vec<char> = SHIPPED.chars().collect();
        for _ in 0..random.usize(1..6) {
            let at = random.usize(..letters.len() - 3);
            letters.splice(at..at + random.usize(..3), random.choice(noise.iter().copied()));
        }
        let text: String = letters[..random.usize(letters.len() / 2..=letters.len())].iter().collect();
        match parse(&text) {
            Ok(registry) => assert!(!registry.models.is_empty()),
            Err(error) => {
                assert!(error.to_string().contains("models.toml") && error.line() <= Some(text.split('\n').count()))
            }
        }
    }
}

#[test]
fn gguf_files_upstreams_and_splits_are_read_in_each_of_their_forms() {
    for source in ["org/repo/sub/m.Q4.gguf", "https://huggingface.co/org/repo/blob/main/sub/m.Q4.gguf"] {
        let Model { source, precision, .. } = parse(&MODEL.replace("org/model", source)).unwrap().models.remove(0);
        assert_eq!((source.to_string(), precision), ("org/repo/sub/m.Q4.gguf".into(), Precision::Stored));
    }
    let text = "[models.a]\nupstream = 'HTTP://host:8000/'\nhourly_usd = '$2'\nfallback = 'b'\n\
        [models.b]\nupstream = { url = ['https://x/api/v3/chat/completions', 'http://y/v1/'], model = 'theirs' }\ninput_usd_per_million = 0.15\n\
        [models.both]\nsplit = { a = 9, b = 1 }\n[workloads.w]\nbudget = { usd = 1 }";
    let Registry { upstreams, splits, .. } = parse(text).unwrap();
    assert_eq!(
        [&upstreams[0].urls[..], &upstreams[1].urls].concat(),
        ["http://host:8000/v1", "https://x/api/v3", "http://y/v1"]
    );
    assert_eq!((&*upstreams[0].model, upstreams[0].price), ("a", HourlyRate::from_usd(2.0).map(Price::Hourly)));
    assert!(matches!(upstreams[1].price, Some(Price::Tokens(prices)) if prices.cost(1_000, 0, 50) == NanoUsd(150_000)));
    assert_eq!(splits[0].shares, [("a".into(), 9), ("b".into(), 1)]);
}

#[test]
fn errors_in_how_models_are_served_name_their_cause() {
    let hosted = "[models.hosted]\nupstream = 'http://host'\n";
    let errors = [
        format!("{MODEL}precision = 'stored'"),
        "[models.m]\nsource = 'absent.gguf'".into(),
        format!("{MODEL}fallback = 'hostd'\n{hosted}"),
        format!("{MODEL}fallback = 'hosted'\n{hosted}fallback = 'chat'"),
        format!("{hosted}precision = 'q8'"),
        format!("{hosted}truncate = true"),
        format!("{hosted}hourly_usd = 1\noutput_usd_per_million = 1"),
        "[models.m]\nupstream = { url = 'host:8000' }".into(),
        "[models.m]\nupstream = { model = 'x' }".into(),
        "[models.m]\nupstream = { api_base = 'http://host' }".into(),
        "[models.m]\nupstream = { url = 'http://host', api_key_env = 'sk-123' }".into(),
        "[models.m]\nupstream = 'https://host/v1?api-version=1'".into(),
        "[models.m]\nupstream = { url = 'http://host', kind = 'vlm' }".into(),
        "[models.m]\nupstream = { url = 'http://host', headers = { Content-Length = '1' } }".into(),
        "[models.m]\nupstream = { url = 'http://host', headers = { a = 'b' }, headers_env = { A = 'B' } }".into(),
        "[models.m]\nupstream = { url = 'http://host', query_env = { key = 'sk-123' } }".into(),
        format!("{hosted}cached_input_usd_per_million = 1"),
        format!("{hosted}[workloads.w]\nbudget = {{ usd = 1 }}"),
        format!("{MODEL}[models.both]\nsplit = {{ chta = 1 }}"),
        format!("{MODEL}[models.both]\nsplit = {{ chat = 0 }}"),
        format!("{MODEL}[pools.p]\nprovider = 'process'\nmax_machines = 0"),
        format!("{MODEL}[pools.p]\nprovider = 'process'\nhourly_usd = 2\n[fleet]\nmax_hourly_usd = 1"),
        format!("{MODEL}sampling = 'model'"),
        format!("{MODEL}sampling = {{ temprature = 1 }}"),
        format!("{MODEL}sampling = {{ top_p = 95 }}"),
        format!("{hosted}sampling = {{ top_k = 0.5 }}"),
        format!("{hosted}generation_config = true"),
        "[models.m]\nsource = 'org/repo/file.gguf'\ngeneration_config = true".into(),
        format!("{MODEL}chat_template = 'absent.jinja'"),
        format!("{MODEL}engine = 'vllm'\nchat_template = 'absent.jinja'"),
    ];
    insta::assert_snapshot!(errors.map(|text| parse(&text).unwrap_err().to_string()).join("\n\n"));
}

#[test]
fn off_peak_windows_are_read_as_people_write_them() {
    let batches = |settings: &str| parse(&format!("{MODEL}[batches]\n{settings}")).map(|registry| registry.batches);
    let windows = |texts: &str| {
        let off_peak = batches(&format!("off_peak = {texts}\ntime_zone = 'asia/tokyo'\nmax_spot_hourly_usd = 1"))
            .unwrap()
            .off_peak
            .unwrap();
        let days = |days: [bool; 7]| days.map(|day| if day { 'x' } else { '-' }).into_iter().collect::<String>();
        off_peak
            .windows
            .iter()
            .map(|window| format!("{} {} {}", days(window.days), window.start.hour(), window.end.hour()))
            .collect::<Vec<_>>()
    };
    assert_eq!(windows("'22:00 – 6:00'"), ["xxxxxxx 22 6"]);
    assert_eq!(windows("['Sat-Mon', 'tuesday, Thu 18:00-24:00']"), ["x----xx 0 0", "-x-x--- 18 0"]);
    for (settings, cause) in [
        ("off_peak = 'Sat'", "needs a price ceiling"),
        ("off_peak = '22-6'\nmax_spot_hourly_usd = 1", "cannot have \"22-6\""),
        ("max_spot_hourly_usd = 1", "applies only off-peak"),
        ("time_zone = 'Berlin'", "Europe/Berlin"),
    ] {
        assert!(batches(settings).unwrap_err().to_string().contains(cause), "{settings}");
    }
}

#[test]
fn a_bought_machine_costs_its_price_over_its_life_and_its_running_costs() {
    let pool =
        |settings: &str| parse(&format!("{MODEL}[pools.rack]\n{settings}")).map(|registry| registry.pools[0].rate);
    assert_eq!(pool("purchase_usd = 17_520\nyears = 2\nhourly_usd = 0.25").unwrap(), HourlyRate::from_usd(1.25));
    for (settings, cause) in
        [("years = 2", "set `purchase_usd` too"), ("purchase_usd = 1\ntier = 'spot'", "machine that you own")]
    {
        assert!(pool(settings).unwrap_err().to_string().contains(cause), "{settings}");
    }
}

#[test]
fn a_workloads_models_and_a_pools_schedule_must_be_able_to_work() {
    for (settings, cause) in [
        ("[workloads.a]\nmodels = ['chta']", "chat"),
        ("[pools.p]\nschedule = { 'Mon-Fri 08:00-18:00' = 2 }", "would do nothing"),
        (
            "[pools.p]\nprovider = 'process'\nmax_machines = 1\nschedule = { 'Mon-Fri 08:00-18:00' = 2 }",
            "over `max_machines`",
        ),
    ] {
        assert!(parse(&format!("{MODEL}{settings}")).unwrap_err().problem.to_string().contains(cause), "{settings}");
    }
}

#[test]
fn a_broken_file_still_says_where_its_ledger_is() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("models.toml");
    std::fs::write(&path, "[server]\r\ndata_dir = 'books' # here\r\ndatabase_env = 'DB'\r\n[models.oops\r\n").unwrap();
    let server = Registry::salvage(&path).server;
    assert!(server.data_dir == folder.path().join("books") && server.database.is_some());
}
