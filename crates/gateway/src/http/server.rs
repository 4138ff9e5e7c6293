//! Accepting connections. axum's own loop has no limit on their number, and no time-outs.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, watch};
use tokio::time::timeout;

use crate::Gateway;

/// For a request's headers, and so for an idle connection. Longer than the 60 s of most load
/// balancers, so that they are the side that closes.
const HEADER_LIMIT: Duration = Duration::from_secs(75);
const MAX_HEADER_BYTES: usize = 64 << 10;
/// For a client that has stopped reading.
#[cfg(target_os = "linux")]
const SEND_LIMIT: Duration = Duration::from_secs(120);
const DRAIN_LIMIT: Duration = Duration::from_secs(30);
/// For the errors that tell clients why their replies ended.
const LAST_WORD_LIMIT: Duration = Duration::from_secs(1);
const ACCEPT_RETRY_PAUSE: Duration = Duration::from_millis(250);

/// Serves until `shutdown` completes, and then lets the replies under way finish.
pub async fn serve(
    gateway: Arc<Gateway>,
    settings: &aloft_registry::Server,
    listener: TcpListener,
    shutdown: impl Future,
) {
    let service = TowerToHyperService::new(super::router(Arc::clone(&gateway), settings));
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(HEADER_LIMIT).max_buf_size(MAX_HEADER_BYTES);
    // Each connection holds a receiver until it closes, or becomes a worker's link.
    let (places, draining) = (Arc::new(Semaphore::new(settings.max_connections)), watch::Sender::new(()));
    let mut shutdown = pin!(shutdown);
    loop {
        let (stream, place) = tokio::select! {
            accepted = accept(&listener, &places) => accepted,
            _ = &mut shutdown => break,
        };
        let connection = http.serve_connection(TokioIo::new(stream), service.clone()).with_upgrades();
        let mut draining = draining.subscribe();
        tokio::spawn(async move {
            let mut connection = pin!(connection);
            // An error here is the client's own: it left, or did not speak HTTP.
            tokio::select! {
                _ = connection.as_mut() => {}
                _ = draining.changed() => {
                    connection.as_mut().graceful_shutdown();
                    let _ = connection.await;
                }
            }
            drop(place);
        });
    }
    drop(listener);
    draining.send_replace(());
    let mut drained = pin!(draining.closed());
    if timeout(DRAIN_LIMIT, &mut drained).await.is_err() {
        tracing::warn!("ending the replies that did not finish within {DRAIN_LIMIT:?}");
        gateway.stop_requests().await;
        let _ = timeout(LAST_WORD_LIMIT, drained).await;
    }
}

/// Past the limit, new connections wait in the operating system's backlog.
async fn accept(listener: &TcpListener, places: &Arc<Semaphore>) -> (TcpStream, Option<OwnedSemaphorePermit>) {
    let place = Arc::clone(places).acquire_owned().await.ok();
    loop {
        match listener.accept().await {
            Ok((stream, _)) => {
                // These fail only on a connection that is already dead.
                let _ = stream.set_nodelay(true);
                #[cfg(target_os = "linux")]
                let _ = socket2::SockRef::from(&stream).set_tcp_user_timeout(Some(SEND_LIMIT));
                return (stream, place);
            }
            Err(error) => {
                tracing::warn!(%error, "cannot accept a connection");
                tokio::time::sleep(ACCEPT_RETRY_PAUSE).await;
            }
        }
    }
}
