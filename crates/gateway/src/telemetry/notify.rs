//! Messages for people: always to the log, and to a Slack-compatible webhook where there is one.

use std::sync::mpsc::{self, SyncSender};
use std::time::Duration;

use aloft_registry::SecretUrl;
use ureq::tls::{RootCerts, TlsConfig};

const MAX_WAITING: usize = 256;
const ATTEMPTS: u32 = 3;
const ATTEMPT_LIMIT: Duration = Duration::from_secs(10);
const RETRY_PAUSE: Duration = Duration::from_secs(1);

/// The default only logs.
#[derive(Clone, Default)]
pub struct Notifier(Vec<SyncSender<Order>>);

enum Order {
    Deliver(String),
    Acknowledge(SyncSender<()>),
}

impl Notifier {
    pub fn webhook(url: String) -> std::io::Result<Self> {
        let config = ureq::Agent::config_builder()
            .tls_config(TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build())
            // Nothing is sent to an address that the registry does not name.
            .max_redirects(0)
            .timeout_global(Some(ATTEMPT_LIMIT));
        let agent = config.build().into();
        let (sender, orders) = mpsc::sync_channel(MAX_WAITING);
        std::thread::Builder::new().name("webhook".into()).spawn(move || {
            orders.iter().for_each(|order| match order {
                Order::Deliver(text) => deliver(&agent, &url, &text),
                Order::Acknowledge(done) => _ = done.send(()),
            });
        })?;
        Ok(Self(vec![sender]))
    }

    /// One that also sends to a workload's own webhook, if it has one. That has a thread of its own, and so delays no other.
    #[must_use]
    pub fn and_to(&self, url: Option<&SecretUrl>) -> Self {
        let open = |url: &SecretUrl| {
            Self::webhook(url.reveal().map_err(|problem| problem.to_string())?).map_err(|error| error.to_string())
        };
        let own = url
            .map(open)
            .transpose()
            .inspect_err(|problem| tracing::error!(problem, "a workload's webhook cannot be used"));
        Self([self.0.clone(), own.ok().flatten().unwrap_or_default().0].concat())
    }

    /// Gives the messages that are waiting a last few seconds, before the program ends.
    pub fn flush(&self) {
        for webhook in &self.0 {
            let (done, flushed) = mpsc::sync_channel(1);
            if webhook.try_send(Order::Acknowledge(done)).is_err() || flushed.recv_timeout(ATTEMPT_LIMIT).is_err() {
                tracing::error!("the webhook has not taken the latest notifications");
            }
        }
    }

    pub fn send(&self, text: &str) {
        tracing::warn!(text, "notification");
        for webhook in &self.0 {
            if webhook.try_send(Order::Deliver(text.to_owned())).is_err() {
                tracing::error!(text, "the webhook is too far behind to be sent this notification");
            }
        }
    }
}

fn deliver(agent: &ureq::Agent, url: &str, text: &str) {
    // To Slack these three are markup, which can link anywhere and ping a whole channel.
    let escaped = text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
    let body = serde_json::json!({ "text": format!("aloft: {escaped}") }).to_string();
    for attempt in 1..=ATTEMPTS {
        let problem = match agent.post(url).content_type("application/json").send(&body) {
            Ok(response) if response.status().is_success() => return,
            Ok(response) => format!("it answered {}", response.status()),
            // A webhook's URL is its secret.
            Err(error) => error.to_string().replace(url, "its URL"),
        };
        if attempt == ATTEMPTS {
            tracing::error!(problem, text, "the webhook did not take this notification");
        } else {
            std::thread::sleep(RETRY_PAUSE * attempt);
        }
    }
}
