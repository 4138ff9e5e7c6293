//! Accepting connections. axum's own loop has no limit on their number, and no time-outs.

use std::pin::pin;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use axum::Router;
use axum::body::Body;
use futures_util::future::OptionFuture;
use hyper::Request;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::time::timeout;

use super::app::Parts;
use super::connections::{Place, Places, Spare};
use super::tls::{Accepted, Tls};
use super::{layers, paths, routes, standby};
use crate::tasks::STOP_WAIT;

/// For a request's headers, and so for an idle connection. Longer than the 60 s of most load
/// balancers, so that they are the side that closes.
const HEADER_LIMIT: Duration = Duration::from_secs(75);
const SPARE_HEADER_LIMIT: Duration = Duration::from_secs(2);
const MAX_HEADER_BYTES: usize = 64 << 10;
/// For a client that has stopped reading.
#[cfg(target_os = "linux")]
const SEND_LIMIT: Duration = Duration::from_secs(120);
const DRAIN_LIMIT: Duration = Duration::from_secs(30);
/// For the errors that tell clients why their replies ended.
const LAST_WORD_LIMIT: Duration = Duration::from_secs(1);
const ACCEPT_RETRY_PAUSE: Duration = Duration::from_millis(250);

/// It answers as a standby until it is given a gateway.
pub struct Server {
    settings: aloft_registry::Server,
    tls: Option<Tls>,
    standby: Router,
    active: OnceLock<(Router, Arc<Parts>)>,
}

impl Server {
    pub fn new(settings: &aloft_registry::Server) -> Result<Arc<Self>, String> {
        let tls = settings.tls.as_ref().map(Tls::load).transpose()?;
        Ok(Self { settings: settings.clone(), tls, standby: standby::router(), active: OnceLock::new() }.into())
    }

    pub(crate) fn activate(&self, parts: &Arc<Parts>) {
        self.active.get_or_init(|| (routes::router(Arc::clone(parts), &self.settings), Arc::clone(parts)));
    }

    /// Serves until `shutdown` completes, and then lets the replies under way finish.
    pub async fn run(self: Arc<Self>, listener: TcpListener, shutdown: impl Future) {
        // Each connection holds a receiver until it closes, or becomes a worker's link.
        let (places, draining) = (Places::new(self.settings.max_connections), watch::Sender::new(()));
        let accepting = async {
            loop {
                let (stream, place) = (accept(&listener).await, places.take().await);
                tokio::spawn(Arc::clone(&self).secure(stream, place, draining.subscribe()));
            }
        };
        let renewals = OptionFuture::from(self.tls.as_ref().map(Tls::follow));
        tokio::select! { () = accepting => {}, Some(()) = renewals => {}, _ = shutdown => {} }
        drop(listener);
        draining.send_replace(());
        let mut drained = pin!(draining.closed());
        if timeout(DRAIN_LIMIT, &mut drained).await.is_err() {
            tracing::warn!("ending the replies that did not finish within {DRAIN_LIMIT:?}");
            if let Some((_, parts)) = self.active.get() {
                let _ = timeout(STOP_WAIT, parts.metering.requests.stop()).await;
            }
            let _ = timeout(LAST_WORD_LIMIT, drained).await;
        }
    }

    async fn secure(self: Arc<Self>, stream: TcpStream, place: Place, draining: watch::Receiver<()>) {
        let accepted = match &self.tls {
            Some(tls) => Box::pin(tls.accept(stream)).await,
            None => Some(Accepted::Plain(stream)),
        };
        match accepted {
            Some(Accepted::Plain(stream)) => self.serve_connection(stream, place.spare.as_ref(), draining).await,
            Some(Accepted::Secure(stream)) => self.serve_connection(stream, place.spare.as_ref(), draining).await,
            None => {}
        }
    }

    async fn serve_connection(
        &self,
        stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
        spare: Option<&Spare>,
        mut draining: watch::Receiver<()>,
    ) {
        let route = service_fn(|mut request: Request<Incoming>| {
            if let Some(spare) = spare {
                request.extensions_mut().insert(spare.clone());
            }
            paths::normalize(&mut request);
            let router = self.active.get().map_or(&self.standby, |(router, _)| router);
            layers::with_request_id(request.map(Body::new), router.clone())
        });
        let mut http = http1::Builder::new();
        http.timer(TokioTimer::new()).max_buf_size(MAX_HEADER_BYTES).keep_alive(spare.is_none());
        http.header_read_timeout(if spare.is_some() { SPARE_HEADER_LIMIT } else { HEADER_LIMIT });
        let mut connection = pin!(http.serve_connection(TokioIo::new(stream), route).with_upgrades());
        // An error here is the client's own: it left, or did not speak HTTP.
        tokio::select! {
            _ = connection.as_mut() => {}
            _ = draining.changed() => {
                connection.as_mut().graceful_shutdown();
                let _ = connection.await;
            }
        }
    }
}

async fn accept(listener: &TcpListener) -> TcpStream {
    loop {
        match listener.accept().await {
            Ok((stream, _)) => {
                // These fail only on a connection that is already dead.
                let _ = stream.set_nodelay(true);
                #[cfg(target_os = "linux")]
                let _ = socket2::SockRef::from(&stream).set_tcp_user_timeout(Some(SEND_LIMIT));
                return stream;
            }
            Err(error) => {
                tracing::warn!(%error, "cannot accept a connection");
                tokio::time::sleep(ACCEPT_RETRY_PAUSE).await;
            }
        }
    }
}
