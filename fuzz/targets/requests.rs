//! A client's body, on every endpoint and for every kind of backend, and as a batch or a line of one.
#![no_main]

use aloft_fuzz::assert_json;
use aloft_types::{Answer, EngineKind, Named};
use aloft_wire::batch::{Line, Order};
use aloft_wire::upstream::Amendment;
use aloft_wire::{Endpoint, Envelope, managed};

aloft_fuzz::mutate_json!("requests.txt");

libfuzzer_sys::fuzz_target!(|body: &[u8]| {
    _ = Order::parse(body);
    _ = Envelope::parse_input(Endpoint::Messages, body);
    if let Ok(line) = Line::parse(Endpoint::Chat, body) {
        assert_json(&line.answered("1", 200, "{}"));
    }
    for endpoint in Endpoint::ALL {
        if let Ok(envelope) = Envelope::parse(endpoint, body) {
            serve(&envelope);
        }
    }
});

fn serve(envelope: &Envelope) {
    if envelope.is_to_be_stored() {
        _ = (envelope.references(), envelope.items("1"));
    }
    if let Ok((_, render)) = envelope.translate(8) {
        assert_json(&render.whole(&envelope.heading("1", 2, "ours", None), &Answer::default()));
    }
    if let Ok((mut outgoing, _)) = envelope.forward("theirs") {
        outgoing.prompt();
        for amendment in [Amendment::RenameCap, Amendment::MoveToolImages, Amendment::DropEchoes] {
            outgoing.amend(amendment);
        }
        assert_json(&outgoing.body);
    }
    for &engine in EngineKind::ALL {
        let Ok((rendered, _)) = envelope.for_engine(engine, "workload") else { continue };
        let job = rendered.jobs.first().expect("a request has a job");
        assert_json(&job.body);
        managed::without_cap(job);
    }
}
