use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Child, Command, Stdio};

use aloft_testkit::http::Client;
use serde_json::Value;

pub fn aloft(folder: &Path, arguments: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_aloft"));
    command.current_dir(folder).args(arguments).env("HF_HUB_OFFLINE", "1").env_remove("ALOFT_LOG");
    command
}

/// `aloft serve` on a free port. It is killed when dropped.
pub struct Serving {
    pub client: Client,
    pub child: Child,
}

impl Serving {
    pub fn start(folder: &Path, arguments: &[&str]) -> Self {
        let mut child = aloft(folder, &["serve", "--listen", "127.0.0.1:0"])
            .args(arguments)
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        let mut log = BufReader::new(child.stderr.take().unwrap()).lines().map_while(Result::ok);
        let url = log.find_map(|line| {
            let line: Value = serde_json::from_str(&line).unwrap_or_else(|_| panic!("{line}"));
            line["url"].as_str().map(str::to_owned)
        });
        std::thread::spawn(|| log.count());
        let address = url.unwrap().trim_start_matches("http://").trim_end_matches("/v1").parse().unwrap();
        Self { client: Client(address), child }
    }
}

impl Drop for Serving {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
