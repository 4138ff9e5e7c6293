//! The clock is paused, so these take no time.

use std::time::Duration;

use aloft_link::{Broken, HEARTBEAT, Socket};
use aloft_types::Capability;
use aloft_types::protocol::{Command, Hello, Message, Welcome};
use futures_util::{SinkExt, StreamExt};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::io::{DuplexStream, duplex};
use tokio::sync::mpsc::unbounded_channel;
use tokio::time::{Instant, sleep};
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::Message as Frame;
use tokio_tungstenite::tungstenite::protocol::Role;

/// Every message of the first version that has capabilities. Never edit it: later versions must read it as it is.
const VERSION_7: &str = include_str!("version-7.json");

async fn connected() -> (Socket<DuplexStream>, WebSocketStream<DuplexStream>) {
    let (ours, theirs) = duplex(1 << 20);
    (Socket::accepted(ours).await, WebSocketStream::from_raw_socket(theirs, Role::Client, None).await)
}

async fn received<T: DeserializeOwned>(sent: &Value) -> T {
    let (mut socket, mut peer) = connected().await;
    peer.send(Frame::binary(rmp_serde::to_vec(sent).unwrap())).await.unwrap();
    socket.receive().await.unwrap_or_else(|error| panic!("{error}: {sent}"))
}

async fn sent(item: &impl Serialize) -> Value {
    let (mut socket, mut peer) = connected().await;
    socket.send(item).await.unwrap();
    rmp_serde::from_slice(&peer.next().await.unwrap().unwrap().into_data()).unwrap()
}

/// Whether `newer` has all that `older` has.
fn extends(newer: &Value, older: &Value) -> bool {
    match (newer, older) {
        (Value::Object(newer), Value::Object(older)) => {
            older.iter().all(|(key, older)| newer.get(key).is_some_and(|newer| extends(newer, older)))
        }
        (Value::Array(newer), Value::Array(older)) => {
            newer.len() == older.len() && newer.iter().zip(older).all(|(newer, older)| extends(newer, older))
        }
        _ => newer == older,
    }
}

async fn check_both_ways<T: Serialize + DeserializeOwned>(examples: &Value) {
    for example in examples.as_array().unwrap() {
        let again = sent(&received::<T>(example).await).await;
        assert!(extends(&again, example), "{example} became {again}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_peer_of_version_7_is_understood_and_can_understand() {
    let examples: Value = serde_json::from_str(VERSION_7).unwrap();
    check_both_ways::<Welcome>(&examples["welcome"]).await;
    check_both_ways::<Hello>(&examples["hello"]).await;
    check_both_ways::<Command>(&examples["commands"]).await;
    check_both_ways::<Message>(&examples["messages"]).await;
}

#[tokio::test(start_paused = true)]
async fn the_fields_and_the_capabilities_of_a_later_version_are_ignored() {
    let mut later = serde_json::from_str::<Value>(VERSION_7).unwrap()["hello"][0].take();
    later["engines"] = json!([{ "name": "vllm" }]);
    later["capabilities"] = json!(["images", "generate"]);
    let hello: Hello = received(&later).await;
    assert_eq!(hello.capabilities, [Capability::Generate].into_iter().collect());
}

#[tokio::test(start_paused = true)]
async fn a_peer_that_only_sends_heartbeats_is_kept_and_a_silent_one_is_given_up() {
    let (socket, mut peer) = connected().await;
    let (_commands, outgoing) = unbounded_channel::<Command>();
    let (started, beating) = (Instant::now(), Duration::from_secs(600));
    let heartbeats = async {
        while started.elapsed() < beating {
            sleep(HEARTBEAT).await;
            peer.send(Frame::Ping(Default::default())).await.unwrap();
        }
    };
    let (ending, ()) = tokio::join!(socket.pump(outgoing, |_: Message| true), heartbeats);
    assert!(matches!(ending, Err(Broken::Silent)));
    assert_eq!(started.elapsed().as_secs(), beating.as_secs() + 6);
}
