//! The HTTP request that opens a link, from both ends.

use std::time::Duration;

use aloft_types::protocol::VERSION;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_tungstenite::connect_async_with_config;
use tokio_tungstenite::tungstenite::client::IntoClientRequest;
use tokio_tungstenite::tungstenite::handshake::derive_accept_key;
use tokio_tungstenite::tungstenite::http::{HeaderMap, header};
use tokio_tungstenite::tungstenite::{ClientRequestBuilder, Error};

use crate::LINK_PATH;
use crate::socket::{Socket, config};

const DIAL_LIMIT: Duration = Duration::from_secs(10);
const VERSION_HEADER: &str = "x-aloft-protocol";
const POOL_HEADER: &str = "x-aloft-pool";
const INSTANCE_HEADER: &str = "x-aloft-instance";
const PROCESS_HEADER: &str = "x-aloft-process";
const MAX_FIELD_BYTES: usize = 256;

/// What a worker says of itself, beside its token.
#[derive(Debug, Clone)]
pub struct Introduction {
    pub pool: String,
    /// For people to know a machine by, where no provider has named it.
    pub instance: String,
    /// Random, and the same for as long as the worker runs.
    pub process: String,
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum DialError {
    /// The gateway itself said no, and will again.
    #[error("{0}")]
    Refused(String),
    #[error("{0}")]
    Unavailable(String),
}

/// Our HTTP clients bring two between them, and rustls panics unless it is told which to use.
pub fn choose_tls_provider() {
    // It fails only where this has been done already.
    let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
}

/// `gateway` is an `http` or `https` URL.
pub async fn dial(
    gateway: &str,
    token: &str,
    introduction: &Introduction,
) -> Result<Socket<impl AsyncRead + AsyncWrite + Unpin + use<>>, DialError> {
    let url = format!("{}{LINK_PATH}", gateway.replacen("http", "ws", 1));
    let uri = url.parse().map_err(|error| DialError::Refused(format!("{gateway} is not a URL: {error}")))?;
    let request = ClientRequestBuilder::new(uri)
        .with_header(header::AUTHORIZATION.as_str(), format!("Bearer {token}"))
        .with_header(VERSION_HEADER, VERSION.to_string())
        .with_header(POOL_HEADER, &introduction.pool)
        .with_header(INSTANCE_HEADER, &introduction.instance)
        .with_header(PROCESS_HEADER, &introduction.process)
        .into_client_request()
        .map_err(|_| DialError::Refused("the token, the pool's name and the instance's must be plain text".into()))?;
    choose_tls_provider();
    match tokio::time::timeout(DIAL_LIMIT, connect_async_with_config(request, Some(config()), true)).await {
        Ok(Ok((stream, _))) => Ok(Socket(stream)),
        Ok(Err(Error::Http(response))) => {
            let body: serde_json::Value =
                serde_json::from_slice(response.body().as_deref().unwrap_or_default()).unwrap_or_default();
            // A proxy in front of a gateway that is restarting may answer anything, so only our own errors are final.
            let is_ours = response.headers().contains_key("x-request-id");
            Err(match (response.status().as_u16(), body["error"]["message"].as_str()) {
                (400 | 401 | 403, Some(message)) if is_ours => DialError::Refused(message.into()),
                (_, Some(message)) => DialError::Unavailable(message.into()),
                (_, None) => {
                    DialError::Unavailable(format!("it answered {}, and not as aloft does", response.status()))
                }
            })
        }
        Ok(Err(error)) => Err(DialError::Unavailable(error.to_string())),
        Err(_) => Err(DialError::Unavailable(format!("it did not answer within {DIAL_LIMIT:?}"))),
    }
}

impl Introduction {
    pub fn read(headers: &HeaderMap) -> Result<Self, String> {
        let field = |name: &str| {
            let value =
                headers.get(name).and_then(|value| value.to_str().ok()).filter(|text| text.len() <= MAX_FIELD_BYTES);
            value.map(str::to_owned).ok_or_else(|| {
                format!("this is where `aloft worker` joins, and its {name} header must be up to {MAX_FIELD_BYTES} ASCII characters")
            })
        };
        match field(VERSION_HEADER)? {
            theirs if !theirs.parse().is_ok_and(|theirs: u32| theirs >= VERSION) => Err(format!(
                "the worker speaks protocol {theirs}, and the gateway needs {VERSION} or later; upgrade aloft on the worker"
            )),
            _ => Ok(Self {
                pool: field(POOL_HEADER)?,
                instance: field(INSTANCE_HEADER)?,
                process: field(PROCESS_HEADER)?,
            }),
        }
    }
}

/// The `Sec-WebSocket-Accept` that answers a request. `None` if it does not ask for a WebSocket.
pub fn accept_key(headers: &HeaderMap) -> Option<String> {
    headers.get(header::UPGRADE).filter(|upgrade| upgrade.as_bytes().eq_ignore_ascii_case(b"websocket"))?;
    Some(derive_accept_key(headers.get(header::SEC_WEBSOCKET_KEY)?.as_bytes()))
}
