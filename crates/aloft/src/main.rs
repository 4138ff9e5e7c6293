//! The command line. It wires the other crates together, and decides nothing itself.

// As in the gateway, for the futures that read reports.
#![recursion_limit = "256"]

mod admin;
mod advise;
mod audit;
mod budget;
mod capacity;
mod check;
mod check_engine;
mod check_model;
mod cluster;
mod companions;
mod config;
mod cost;
mod data_dir;
mod devices;
mod environment;
mod events;
mod gpu_check;
mod health;
mod http;
mod import;
mod keys;
mod ledger;
mod loading;
mod logging;
mod machine;
mod output;
mod reload;
mod reprice;
mod request;
mod review;
mod runtime;
mod serve;
mod signals;
mod size;
mod size_engine;
mod startup;
mod status;
mod upstreams;
mod verify;
mod worker;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

use config::Config;
use environment::variable;
use runtime::block_on;

/// A step frees and allocates megabytes of activations, which the system allocator would hand back
/// to the kernel and fault in again each time.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Serves open models behind the OpenAI API, and says what every token cost.
#[derive(Parser)]
#[command(version)]
struct Cli {
    /// The registry of models [default: $ALOFT_CONFIG, or models.toml]
    #[arg(long, global = true, value_name = "FILE")]
    config: Option<PathBuf>,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run the gateway
    Serve(serve::Options),
    /// Validate the registry, and say whether its models fit. Loads no weights
    Check(check::Options),
    /// Have the running gateway read its registry again, and wait until the change is live or refused
    Reload(admin::Target),
    /// Memory for weights and KV cache at each precision, and which GPUs hold it. Loads no weights
    Size(size::Options),
    /// Quality, memory, speed and cost at each precision or against another model, on your own prompts
    Verify(verify::Options),
    /// Check the kernels on this machine's GPU, and measure it. Needs no network and no model
    GpuCheck(gpu_check::Options),
    /// Measure any OpenAI-compatible server under load, or find the highest rate that meets an SLO
    Loadtest(capacity::loadtest::Options),
    /// Replay traffic on a simulated fleet, under aloft's scaling policy and others
    Simulate(capacity::simulate::Options),
    /// Choose the cheapest fleet that meets an SLO, by simulation
    Plan(capacity::plan::Options),
    /// Run a worker for a gateway on another machine, or in another process
    Worker(worker::Options),
    /// Models, workers, queues, and the latest scaling decisions with their reasons
    Status(admin::Target),
    /// Every machine that is costing money, with idle and orphaned ones marked
    Audit(admin::Target),
    /// Move a worker's requests elsewhere, and end it
    Drain(status::Drain),
    /// The bill, broken down. Works whether or not the gateway is running
    Cost(cost::Options),
    /// What to change to pay less, from a replay of the ledger's traffic
    Advise(advise::Options),
    /// The last week or month against the one before, with the forecast and the top advice
    Review(review::Options),
    /// Correct a pool's past price, or match a period to an invoice
    Reprice(reprice::Options),
    /// One request: its timings, workers, attempts and cost
    Request(request::Options),
    /// Who changed what, and when
    Events(events::Options),
    /// Create, list, rotate and revoke keys and join tokens
    Keys(keys::Options),
    /// See how much of each budget is spent, or add to one
    Budget(budget::Options),
    /// Back up, restore or move the whole ledger
    Ledger(ledger::Options),
    /// Print a models.toml for another gateway's config
    #[command(subcommand)]
    Import(import::Source),
    /// Exit 0 if the gateway or the worker here is alive. For a container's health check
    Health(health::Options),
    /// Print a script that completes these commands in a shell
    Completions { shell: clap_complete::Shell },
}

fn print_completions(shell: clap_complete::Shell) -> anyhow::Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "aloft", &mut script);
    Ok(output::print(&String::from_utf8(script)?)?)
}

fn main() -> ExitCode {
    let Cli { config, command } = Cli::parse();
    let config = Config(config.or_else(|| variable("ALOFT_CONFIG").map(PathBuf::from)));
    let outcome = match command {
        Command::Serve(options) => serve::run(&config, options),
        Command::Check(options) => check::run(&config, &options),
        Command::Reload(target) => reload::run(&config, &target),
        Command::Size(options) => size::run(&config, &options),
        Command::Verify(options) => verify::run(&config, &options),
        Command::GpuCheck(options) => gpu_check::run(&options),
        Command::Loadtest(options) => capacity::loadtest::run(&config, &options),
        Command::Simulate(options) => capacity::simulate::run(&config, &options),
        Command::Plan(options) => capacity::plan::run(&config, &options),
        Command::Worker(options) => worker::run(&options),
        Command::Status(target) => status::run(&config, &target),
        Command::Audit(target) => audit::run(&config, &target),
        Command::Drain(options) => status::drain(&config, &options),
        Command::Cost(options) => cost::run(&config, options),
        Command::Advise(options) => advise::run(&config, &options),
        Command::Review(options) => review::run(&config, options),
        Command::Reprice(options) => reprice::run(&config, options),
        Command::Request(options) => request::run(&config, &options),
        Command::Events(options) => events::run(&config, &options),
        Command::Import(source) => import::run(&source),
        Command::Keys(options) => keys::run(&config, options),
        Command::Budget(options) => budget::run(&config, options),
        Command::Ledger(options) => ledger::run(&config, options),
        Command::Health(options) => health::run(&config, options),
        Command::Completions { shell } => print_completions(shell),
    };
    if let Err(error) = outcome {
        eprintln!("error: {error:#}");
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}
