//! One blocking HTTP request, with JSON both ways.

use std::time::Duration;

use anyhow::Result;
use serde_json::Value;
use ureq::tls::{RootCerts, TlsConfig};

pub const REQUEST_LIMIT: Duration = Duration::from_secs(30);

/// Sends JSON, and returns the status and the JSON that came back, or null.
pub fn exchange(request: ureq::http::request::Builder, body: String, limit: Duration) -> Result<(u16, Value)> {
    let request = request.header("content-type", "application/json").body(body)?;
    let config = ureq::Agent::config_builder()
        .tls_config(TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build())
        .http_status_as_error(false)
        .allow_non_standard_methods(true)
        .max_redirects(0)
        .timeout_connect(Some(REQUEST_LIMIT))
        .timeout_global(Some(limit));
    // A secret in the clear goes through no proxy.
    let config = if request.uri().scheme_str() == Some("http") { config.proxy(None) } else { config };
    let mut response = ureq::Agent::from(config.build()).run(request)?;
    Ok((response.status().as_u16(), serde_json::from_str(&response.body_mut().read_to_string()?).unwrap_or_default()))
}
