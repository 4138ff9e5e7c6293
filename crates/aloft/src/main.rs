//! The command line. It wires the other crates together, and decides nothing itself.

mod check;
mod embedded;
mod machine;
mod serve;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Parser, Subcommand};

/// A step frees and allocates megabytes of activations, which the system allocator would hand back
/// to the kernel and fault in again each time.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Serves open models behind the OpenAI API, and says what every token cost.
#[derive(Parser)]
#[command(version)]
struct Cli {
    /// The registry of models [default: models.toml]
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
}

fn main() -> ExitCode {
    let Cli { config, command } = Cli::parse();
    let config = config.unwrap_or("models.toml".into());
    let outcome = match command {
        Command::Serve(options) => serve::run(&config, options),
        Command::Check(options) => check::run(&config, &options),
    };
    if let Err(error) = outcome {
        eprintln!("error: {error:#}");
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}
