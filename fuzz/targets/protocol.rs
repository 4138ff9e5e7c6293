//! A frame of the link between a gateway and a worker. Whatever is read can be written, and then reads the same.
#![no_main]

use aloft_types::protocol::{Command, Hello, Message, Welcome};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let frame = packed(data);
    round_trip::<Welcome>(&frame);
    round_trip::<Hello>(&frame);
    round_trip::<Command>(&frame);
    round_trip::<Message>(&frame);
});

libfuzzer_sys::fuzz_mutator!(|data: &mut [u8], size: usize, max_size: usize, _seed: u32| {
    let frame = packed(&data[..size]);
    let size = frame.len().min(max_size);
    data[..size].copy_from_slice(&frame[..size]);
    libfuzzer_sys::fuzzer_mutate(data, size, max_size)
});

/// The seeds are the released messages, which are kept as JSON. Anything else is MessagePack already.
fn packed(data: &[u8]) -> Vec<u8> {
    serde_json::from_slice::<Value>(data).map_or_else(|_| data.into(), |json| rmp_serde::to_vec(&json).unwrap())
}

fn round_trip<T: Serialize + DeserializeOwned>(frame: &[u8]) {
    let Ok(read) = rmp_serde::from_slice::<T>(frame) else { return };
    let written = rmp_serde::to_vec_named(&read).unwrap();
    let read_again: T = rmp_serde::from_slice(&written).unwrap();
    assert_eq!(rmp_serde::to_vec_named(&read_again).unwrap(), written);
}
