//! Frames and heartbeats. Both ends run the same code.

use std::time::Duration;

use futures_util::{SinkExt, Stream, StreamExt};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::time::{MissedTickBehavior, interval, timeout};
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::protocol::{Role, WebSocketConfig};
use tokio_tungstenite::tungstenite::{Error, Message};

pub const HEARTBEAT: Duration = Duration::from_secs(1);
/// Silence is counted in heartbeats and not by the clock, so an end that was itself paused blames nobody.
const SILENT_BEATS: u32 = 6;
const MAX_MESSAGE_BYTES: usize = 256 << 20;

pub struct Socket<S>(pub(crate) WebSocketStream<S>);

#[derive(Debug, thiserror::Error)]
pub enum Broken {
    #[error("the connection closed")]
    Closed,
    #[error("nothing was heard for {:?}", HEARTBEAT * SILENT_BEATS)]
    Silent,
    #[error("a message could not be understood ({0})")]
    Garbled(#[from] rmp_serde::decode::Error),
    #[error("a message could not be written ({0})")]
    Unwritable(#[from] rmp_serde::encode::Error),
    #[error("the connection failed ({0})")]
    Failed(#[from] Error),
}

pub(crate) fn config() -> WebSocketConfig {
    let config = WebSocketConfig::default().read_buffer_size(16 << 10);
    config.max_message_size(Some(MAX_MESSAGE_BYTES)).max_frame_size(Some(MAX_MESSAGE_BYTES))
}

impl<S: AsyncRead + AsyncWrite + Unpin> Socket<S> {
    /// The gateway's end, over a connection that has been upgraded.
    pub async fn accepted(stream: S) -> Self {
        Self(WebSocketStream::from_raw_socket(stream, Role::Server, Some(config())).await)
    }

    /// For the first word, which is small enough never to wait.
    pub async fn send(&mut self, item: &impl Serialize) -> Result<(), Broken> {
        Ok(self.0.send(encode(item)?).await?)
    }

    pub async fn receive<T: DeserializeOwned>(&mut self) -> Result<T, Broken> {
        receive(&mut self.0).await
    }

    /// Carries items both ways. It ends well once `outgoing` is closed and sent, or `deliver` returns false.
    pub async fn pump<Out: Serialize, In: DeserializeOwned>(
        self,
        mut outgoing: UnboundedReceiver<Out>,
        mut deliver: impl FnMut(In) -> bool,
    ) -> Result<(), Broken> {
        let (mut sink, mut stream) = self.0.split();
        let sending = async {
            let mut beats = interval(HEARTBEAT);
            beats.set_missed_tick_behavior(MissedTickBehavior::Delay);
            loop {
                let message = tokio::select! {
                    item = outgoing.recv() => match item { Some(item) => encode(&item)?, None => break },
                    _ = beats.tick() => Message::Ping(Default::default()),
                };
                sink.send(message).await?;
            }
            // Dropping a socket with unread data resets it, and could lose the last words.
            sink.close().await?;
            tokio::time::sleep(HEARTBEAT).await;
            Ok(())
        };
        let receiving = async {
            while deliver(receive(&mut stream).await?) {}
            Ok(())
        };
        tokio::select! { biased; ending = receiving => ending, ending = sending => ending }
    }
}

/// MessagePack, with fields by name, so that a later version can add some.
fn encode(item: &impl Serialize) -> Result<Message, Broken> {
    Ok(Message::binary(rmp_serde::to_vec_named(item)?))
}

async fn receive<T: DeserializeOwned>(
    stream: &mut (impl Stream<Item = Result<Message, Error>> + Unpin),
) -> Result<T, Broken> {
    let mut silent_beats = 0;
    while silent_beats < SILENT_BEATS {
        match timeout(HEARTBEAT, stream.next()).await {
            Ok(Some(Ok(Message::Binary(bytes)))) => return Ok(rmp_serde::from_slice(&bytes)?),
            Ok(None | Some(Ok(Message::Close(_)) | Err(Error::Protocol(_) | Error::Io(_)))) => {
                return Err(Broken::Closed);
            }
            Ok(Some(Err(error))) => return Err(error.into()),
            Ok(Some(Ok(_))) => silent_beats = 0,
            Err(_) => silent_beats += 1,
        }
    }
    Err(Broken::Silent)
}
