//! `aloft review`.

use std::path::PathBuf;

use aloft_gateway::{Notifier, Review};
use aloft_registry::{ReviewPeriod, parse_name};
use anyhow::{Result, ensure};
use jiff::Timestamp;

use crate::output::{self, printable};
use crate::{Config, admin, advise, block_on, data_dir, logging};

#[derive(clap::Args)]
pub struct Options {
    /// weekly or monthly [default: the registry's `review`, or weekly]
    #[arg(long, value_parser = parse_name::<ReviewPeriod>)]
    period: Option<ReviewPeriod>,
    /// The review that this workload gets
    #[arg(long, value_name = "NAME")]
    workload: Option<String>,
    /// Also send it now: to the webhook and to each workload's own, or with --workload to that one's
    #[arg(long)]
    send: bool,
    /// In place of the registry's data_dir
    #[arg(long, value_name = "DIR")]
    data_dir: Option<PathBuf>,
}

pub fn run(config: &Config, Options { period, workload, send, data_dir }: Options) -> Result<()> {
    let mut registry =
        if send || workload.is_some() { config.read_or_default(data_dir) } else { config.read_or_salvage(data_dir) }?;
    if let Some(name) = &workload {
        ensure!(registry.workloads.iter().any(|own| *own.name == **name), "the registry has no workload `{name}`");
        registry.webhook = None;
        registry.workload_webhooks.retain(|own, _| own == name);
    }
    ensure!(
        !send || registry.webhook.is_some() || !registry.workload_webhooks.is_empty(),
        "the registry has no `webhook_url` to send it to"
    );
    let review = block_on(async {
        let ledger = data_dir::required_ledger(&registry.server).await?;
        let advice = advise::read(config.path(), &ledger, advise::Window::default(), None)
            .await
            .map_err(|error| format!("{error:#}"));
        Ok(Review::read(&ledger, period.or(registry.review).unwrap_or(ReviewPeriod::Weekly), Timestamp::now(), advice)
            .await?)
    })?;
    if send {
        logging::show_errors();
        let notifier = admin::notifier(&registry)?;
        review.send(&registry, &notifier).iter().chain([&notifier]).for_each(Notifier::flush);
    }
    let text: String = review.text(&registry, workload.as_deref()).lines().map(|line| printable(line) + "\n").collect();
    Ok(output::print(&text)?)
}
