//! The operator's own programs. Each gets one line of JSON on stdin, and answers in JSON on stdout.

use std::pin::pin;
use std::process::Stdio;
use std::time::Duration;

use aloft_types::{Named, Pool, Programs, Span};
use futures_util::future::BoxFuture;
use rustix::process::{Pid, Signal, kill_process_group};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};
use tokio::process::Child;
use tokio::time::timeout;

use aloft_fleet::provider::{DeploymentInfo, Instance, LaunchError, Order, Provider, ProviderCapabilities};

const MAX_OUTPUT_BYTES: u64 = 8 << 20;
/// Of a program's own words, in an error.
const MAX_QUOTED_CHARACTERS: usize = 300;
const MAX_NAME_BYTES: usize = 256;
/// After a program has exited, for its pipes: something that it started may hold them open.
const LINGER: Duration = Duration::from_millis(200);

pub struct Command {
    programs: Programs,
    deployment: String,
    /// What every call is told.
    context: Value,
}

#[derive(Deserialize)]
struct Launched {
    instance: Option<String>,
    refused: Option<String>,
}

#[derive(Deserialize)]
struct Listed {
    machines: Vec<Entry>,
}

#[derive(Deserialize)]
struct Entry {
    deployment: String,
    pool: String,
    #[serde(flatten)]
    instance: Instance,
}

impl Command {
    pub fn new(programs: &Programs, pool: &Pool, info: &DeploymentInfo) -> Self {
        let context = json!({ "deployment": info.deployment, "pool": pool.name, "tier": pool.tier.name() });
        Self { programs: programs.clone(), deployment: info.deployment.clone(), context }
    }

    async fn ask<T: DeserializeOwned>(&self, name: &str, program: &[String], fields: Value) -> Result<T, String> {
        let output = self.run(name, program, fields).await?;
        let text = String::from_utf8_lossy(&output);
        serde_json::from_str(text.trim_start_matches('\u{feff}'))
            .map_err(|error| format!("`{name}` did not print the JSON that it should ({error}): {}", quoted(&text)))
    }

    async fn run(&self, name: &str, program: &[String], fields: Value) -> Result<Vec<u8>, String> {
        let objects = [&self.context, &fields].into_iter().filter_map(Value::as_object);
        let input = Value::Object(objects.flat_map(Clone::clone).collect());
        let mut child = tokio::process::Command::new(&program[0])
            .args(&program[1..])
            .current_dir(&self.programs.folder)
            .env_remove("ALOFT_ADMIN_KEY")
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .process_group(0)
            .spawn()
            .map_err(|error| format!("`{name}` cannot be started: {}: {error}", program[0]))?;

        let (mut stdout, mut stderr) = (Vec::new(), Vec::new());
        let group = child.id().and_then(|pid| Pid::from_raw(pid as i32));
        let conversation = converse(&mut child, format!("{input}\n"), &mut stdout, &mut stderr);
        let Ok(status) = timeout(self.programs.timeout, conversation).await else {
            if let Some(group) = group {
                _ = kill_process_group(group, Signal::KILL);
            }
            return Err(format!("`{name}` did not finish within its timeout of {}", Span(self.programs.timeout)));
        };
        match status.map_err(|error| format!("`{name}` failed: {error}"))? {
            _ if stdout.len() as u64 >= MAX_OUTPUT_BYTES => {
                Err(format!("`{name}` printed over {} MiB", MAX_OUTPUT_BYTES >> 20))
            }
            status if status.success() => Ok(stdout),
            status => Err(format!("`{name}` failed ({status}): {}", quoted(&String::from_utf8_lossy(&stderr)))),
        }
    }
}

async fn converse(
    child: &mut Child,
    input: String,
    stdout: &mut Vec<u8>,
    stderr: &mut Vec<u8>,
) -> std::io::Result<std::process::ExitStatus> {
    if let Some(mut stdin) = child.stdin.take() {
        // A program need not read it.
        let _ = stdin.write_all(input.as_bytes()).await;
    }
    let (out, err) = (child.stdout.take(), child.stderr.take());
    let mut reading = pin!(async { tokio::join!(read(out, stdout), read(err, stderr)) });
    tokio::select! {
        _ = &mut reading => child.wait().await,
        status = child.wait() => {
            let _ = timeout(LINGER, reading).await;
            status
        }
    }
}

async fn read(pipe: Option<impl AsyncRead + Unpin>, buffer: &mut Vec<u8>) {
    if let Some(pipe) = pipe {
        let _ = pipe.take(MAX_OUTPUT_BYTES).read_to_end(buffer).await;
    }
}

/// The end of some output, on one line.
fn quoted(text: &str) -> String {
    let line = text.split_whitespace().collect::<Vec<_>>().join(" ");
    let start = line.char_indices().nth_back(MAX_QUOTED_CHARACTERS).map_or(0, |(index, _)| index);
    if line.is_empty() { "it printed nothing".into() } else { line[start..].into() }
}

fn is_name(text: &str) -> bool {
    (1..=MAX_NAME_BYTES).contains(&text.len()) && !text.contains(char::is_control)
}

impl Provider for Command {
    fn launch<'a>(&'a self, order: &'a Order) -> BoxFuture<'a, Result<Instance, LaunchError>> {
        Box::pin(async move {
            let answer = self.ask("launch", &self.programs.launch, json!(order)).await;
            match answer.map_err(|problem| LaunchError::Unknown(problem.replace(&order.join_token, "<join token>")))? {
                Launched { instance: Some(instance), .. } if is_name(&instance) => {
                    Ok(Instance::new(instance, &order.machine))
                }
                Launched { instance: None, refused: Some(reason) } => Err(LaunchError::Refused(quoted(&reason))),
                _ => Err(LaunchError::Unknown(format!(
                    "`launch` must print `instance`, as one line of up to {MAX_NAME_BYTES} bytes, or `refused`"
                ))),
            }
        })
    }

    /// The program may list a whole account. What does not carry our marks is never touched.
    fn list(&self) -> BoxFuture<'_, Result<Vec<Instance>, String>> {
        Box::pin(async {
            let Listed { machines } = self.ask("list", &self.programs.list, Value::Null).await?;
            let ours = machines
                .into_iter()
                .filter(|entry| entry.deployment == self.deployment && self.context["pool"] == entry.pool);
            let check = |Entry { instance, .. }| match is_name(&instance.instance) {
                true => Ok(instance),
                false => Err(format!("`list` must give each `instance` as one line of up to {MAX_NAME_BYTES} bytes")),
            };
            ours.map(check).collect()
        })
    }

    fn terminate<'a>(&'a self, instance: &'a str) -> BoxFuture<'a, Result<bool, String>> {
        Box::pin(async move {
            self.run("terminate", &self.programs.terminate, json!({ "instance": instance })).await.map(|_| false)
        })
    }

    fn capabilities(&self) -> ProviderCapabilities {
        ProviderCapabilities::default()
    }
}
