//! Connections to upstreams: TCP, TLS, the environment's proxy, and a pool.
//!
//! This is hyper's client with nothing over it. reqwest's redirects, retries and URLs took a tenth of a request's CPU.

use std::sync::Arc;
use std::time::Duration;

use axum::BoxError;
use http_body_util::Full;
use hyper::Uri;
use hyper::body::Bytes;
use hyper::http::uri::Scheme;
use hyper_rustls::{HttpsConnector, MaybeHttpsStream};
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::client::legacy::connect::proxy::Tunnel;
use hyper_util::client::proxy::matcher::Matcher;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use rustls::crypto::aws_lc_rs;
use rustls::{ClientConfig, RootCertStore};
use rustls_platform_verifier::BuilderVerifierExt;
use tokio::net::TcpStream;
use tokio::time::timeout;
use tower::util::BoxCloneSyncService;
use tower::{ServiceExt, service_fn};

pub const CONNECT_LIMIT: Duration = Duration::from_secs(5);
/// Shorter than the 5 s after which vLLM and llama-server close a connection, so that no request meets that close.
const IDLE_LIMIT: Duration = Duration::from_secs(4);
/// A connection whose other end has vanished is given up after so many probes.
const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(15);
const KEEPALIVE_PROBES: u32 = 3;
/// For data that is not acknowledged.
#[cfg(target_os = "linux")]
const SEND_LIMIT: Duration = Duration::from_secs(30);

/// To a server, or to a proxy that tunnels to it.
type FirstHop = MaybeHttpsStream<TokioIo<TcpStream>>;

/// It follows no redirect, so nothing is sent to an address that the registry does not name.
pub type Transport = Client<BoxCloneSyncService<Uri, MaybeHttpsStream<FirstHop>, BoxError>, Full<Bytes>>;

/// Without `uses_tls`, no certificates need to be installed.
pub fn transport(uses_tls: bool) -> Result<Transport, rustls::Error> {
    let tls = ClientConfig::builder_with_provider(aws_lc_rs::default_provider().into());
    let tls = tls.with_safe_default_protocol_versions()?;
    let tls = if uses_tls { tls.with_platform_verifier()? } else { tls.with_root_certificates(RootCertStore::empty()) };
    let tls = Arc::new(tls.with_no_client_auth());
    let (proxies, proxy_tls) = (Arc::new(Matcher::from_env()), Arc::clone(&tls));
    let first_hop = service_fn(move |server| first_hop(server, Arc::clone(&proxies), Arc::clone(&proxy_tls)));
    let connector = HttpsConnector::from((first_hop, tls));
    let connect = service_fn(move |server| {
        let connecting = timeout(CONNECT_LIMIT, connector.clone().oneshot(server));
        async { connecting.await.unwrap_or_else(|_| Err(format!("no connection within {CONNECT_LIMIT:?}").into())) }
    });
    let mut client = Client::builder(TokioExecutor::new());
    Ok(client.pool_timer(TokioTimer::new()).pool_idle_timeout(IDLE_LIMIT).build(BoxCloneSyncService::new(connect)))
}

/// Prompts in the clear go through no proxy.
async fn first_hop(server: Uri, proxies: Arc<Matcher>, tls: Arc<ClientConfig>) -> Result<FirstHop, BoxError> {
    let Some(proxy) = proxies.intercept(&server).filter(|_| server.scheme() == Some(&Scheme::HTTPS)) else {
        return Ok(MaybeHttpsStream::Http(tcp().oneshot(server).await?));
    };
    let mut tunnel = Tunnel::new(proxy.uri().clone(), HttpsConnector::from((tcp(), tls)));
    if let Some(credentials) = proxy.basic_auth() {
        tunnel = tunnel.with_auth(credentials.clone());
    }
    Ok(tunnel.oneshot(server).await?)
}

fn tcp() -> HttpConnector {
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    tcp.set_connect_timeout(Some(CONNECT_LIMIT));
    tcp.set_keepalive(Some(KEEPALIVE_INTERVAL));
    tcp.set_keepalive_interval(Some(KEEPALIVE_INTERVAL));
    tcp.set_keepalive_retries(Some(KEEPALIVE_PROBES));
    #[cfg(target_os = "linux")]
    tcp.set_tcp_user_timeout(Some(SEND_LIMIT));
    tcp
}
