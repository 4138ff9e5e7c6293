//! A real worker whose model says what an end-to-end test tells it to. `tests/e2e/scripted.py` runs it.
//!
//! It writes each prompt to stdout, and reads the answer from stdin, each as a JSON string on a line.
//! Its arguments are the gateway's URL, a join token for the pool `scripted`, and the model's folder.

use std::future::pending;
use std::sync::Arc;

use aloft_checkpoint::{Checkpoint, Hub, Manifest};
use aloft_link::Introduction;
use aloft_testkit::scripted::Scripted;
use aloft_text::{ModelText, Overrides};
use aloft_types::model::Model;
use aloft_types::protocol::Hello;
use aloft_types::{Capabilities, Kernels, Source, TokenId};
use aloft_worker::remote::{JoinConfig, work};
use aloft_worker::{Loader, Worker};
use parking_lot::Mutex;
use serde_json::Value;

struct Dialogue {
    text: ModelText,
    /// Each prompt so far, and its answer.
    exchanges: Vec<(Vec<TokenId>, Vec<TokenId>)>,
}

impl Dialogue {
    fn next_token(&mut self, context: &[TokenId]) -> TokenId {
        let continued = self.exchanges.iter().rev().find_map(|(prompt, answer)| {
            let said = context.strip_prefix(&prompt[..]).filter(|said| answer.starts_with(said))?;
            answer.get(said.len()).copied()
        });
        continued.unwrap_or_else(|| {
            let answer = self.ask(context);
            let first = answer[0];
            self.exchanges.push((context.to_vec(), answer));
            first
        })
    }

    fn ask(&self, prompt: &[TokenId]) -> Vec<TokenId> {
        let bytes: Vec<u8> = prompt.iter().flat_map(|&token| self.text.vocabulary().bytes(token).to_vec()).collect();
        println!("{}", Value::from(String::from_utf8_lossy(&bytes)));
        let answer: String = serde_json::from_str(&std::io::stdin().lines().next().unwrap().unwrap()).unwrap();
        let mut tokens = self.text.encode_prompt(&answer, usize::MAX).unwrap();
        tokens.push(self.text.end_tokens()[0]);
        tokens
    }
}

fn main() {
    let [_, gateway, token, folder] = std::env::args().collect::<Vec<_>>().try_into().unwrap();
    let (source, hub) = (Source::Folder(folder.into()), Hub::from_env());
    let manifest = Manifest::of(&source, &hub).unwrap();
    let text = ModelText::new(&manifest.text_origin, &manifest.text, Overrides::default()).unwrap();
    let dialogue = Mutex::new(Dialogue { text, exchanges: Vec::new() });
    let vocabulary = Checkpoint::describe(&source, &hub).unwrap().vocabulary;
    let model = Scripted::computing(vocabulary, move |context| dialogue.lock().next_token(context));

    let start = |_| {
        let hello = Hello {
            version: Some(aloft_types::protocol::ALOFT_VERSION.into()),
            device: "scripted".into(),
            devices: 1,
            memory_bytes: 8 << 30,
            threads: 1,
            kernels: Kernels::Portable,
            arithmetic: 1,
            capabilities: Capabilities::all(),
        };
        let model = model.clone();
        let loader: Loader = Arc::new(move |_, _| Ok(Box::new(model.clone()) as Box<dyn Model>));
        Ok((hello, Worker::spawn(vec![loader], None, None).unwrap()))
    };
    let config = JoinConfig {
        gateways: vec![gateway],
        token,
        introduction: Introduction { pool: "scripted".into(), instance: "test".into(), process: "1".into() },
        orphan_timeout: None,
        max_lifetime: None,
        metadata_url: None,
        health_file: None,
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    eprintln!("{:?}", runtime.block_on(work(&config, &start, pending())));
}
