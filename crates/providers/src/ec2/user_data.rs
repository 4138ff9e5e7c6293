//! The script that a new machine runs as root. However it ends, the machine powers off, which terminates it.

use aloft_types::Ec2;

use aloft_fleet::provider::Order;

/// Past `max_lifetime`, so that the worker and the gateway each get to end it first.
const TIMER_SLACK_MINUTES: u64 = 5;

pub fn script(settings: &Ec2, is_spot: bool, order: &Order) -> String {
    let minutes = order.max_lifetime_seconds.unwrap_or_default().div_ceil(60) + TIMER_SLACK_MINUTES;
    let notice = is_spot.then_some(["--ec2-metadata-url", &settings.metadata_url]).into_iter().flatten();
    let arguments: Vec<_> = order.worker_arguments.iter().map(String::as_str).chain(notice).map(quoted).collect();
    format!(
        "#!/bin/bash
trap 'shutdown -P now' EXIT
shutdown -P +{minutes}
export HOME=${{HOME:-/root}}
set -e
{setup}
export ALOFT_JOIN_TOKEN={token}
{command} {arguments}
",
        setup = settings.setup.as_deref().unwrap_or_default(),
        token = quoted(&order.join_token),
        command = settings.command,
        arguments = arguments.join(" "),
    )
}

fn quoted(word: &str) -> String {
    format!("'{}'", word.replace('\'', r"'\''"))
}
