//! A cloud on loopback, for the `command` provider. Its machines are real worker processes.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};
use serde_json::{Value, json};

use crate::eventually;

pub struct Cloud {
    port: u16,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
pub struct State {
    pub machines: Vec<Machine>,
    /// Every machine that there has been.
    pub created: usize,
    /// The next call of this name stops at this point, and never answers.
    pub trap: Option<(&'static str, Point)>,
    /// Machines are made, but their workers do not start.
    pub boots_slowly: bool,
    /// `terminate` answers, but the machine stays.
    pub ends_slowly: bool,
    /// What `launch` prints in place of an instance, and whether it makes a machine all the same.
    pub launch_answer: Option<(String, bool)>,
    trapped: Vec<TcpStream>,
    program: PathBuf,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Point {
    BeforeActing,
    BeforeAnswering,
}

pub struct Machine {
    /// What it was launched with, and its `instance`.
    pub order: Value,
    worker: Option<Child>,
}

impl Cloud {
    /// `program` is aloft.
    pub fn start(program: &Path) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let state = Arc::new(Mutex::new(State { program: program.into(), ..State::default() }));
        let (port, serving) = (listener.local_addr().unwrap().port(), Arc::downgrade(&state));
        std::thread::spawn(move || {
            for socket in listener.incoming().flatten() {
                let mut lines = BufReader::new(&socket).lines().map_while(Result::ok);
                if let (Some(call), Some(input), Some(state)) = (lines.next(), lines.next(), serving.upgrade()) {
                    state.lock().answer(&call, serde_json::from_str(&input).unwrap(), socket);
                }
            }
        });
        Self { port, state }
    }

    /// The lines of a `[pools.NAME]` that rents here.
    pub fn provider(&self) -> String {
        let program = |call| {
            format!("['bash', '-c', 'exec 3<>/dev/tcp/127.0.0.1/{}; echo {call} >&3; cat >&3; cat <&3']", self.port)
        };
        let [launch, list, terminate] = ["launch", "list", "terminate"].map(program);
        format!("provider = 'command'\ncommand = {{ launch = {launch}, list = {list}, terminate = {terminate} }}\n")
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }

    pub fn await_trap(&self) {
        eventually(|| self.state().trap.is_none().then_some(()));
    }
}

impl State {
    pub fn add(&mut self, mut order: Value) -> Value {
        self.created += 1;
        order["instance"] = format!("i-{}", self.created).into();
        self.machines.push(Machine { order: order.clone(), worker: None });
        order["instance"].take()
    }

    pub fn boot_all(&mut self) {
        for Machine { order, worker } in self.machines.iter_mut().filter(|machine| machine.worker.is_none()) {
            let Some(arguments) = order["worker_arguments"].as_array() else { continue };
            let mut command = Command::new(&self.program);
            command
                .args(arguments.iter().filter_map(Value::as_str))
                .env("ALOFT_JOIN_TOKEN", order["join_token"].as_str().unwrap());
            *worker = Some(command.stderr(Stdio::null()).spawn().unwrap());
        }
    }

    fn answer(&mut self, call: &str, input: Value, mut socket: TcpStream) {
        let trap = self.trap.take_if(|(name, _)| *name == call).map(|(_, point)| point);
        let answer = if trap == Some(Point::BeforeActing) { String::new() } else { self.act(call, input) };
        if trap.is_some() { self.trapped.push(socket) } else { _ = socket.write_all(answer.as_bytes()) }
    }

    /// It does not look at the idempotency token, so a repeated launch makes a second machine.
    fn act(&mut self, call: &str, input: Value) -> String {
        match (call, self.launch_answer.clone()) {
            ("launch", Some((answer, makes_one))) => {
                makes_one.then(|| self.add(input));
                answer
            }
            ("launch", None) => {
                let instance = self.add(input);
                if !self.boots_slowly {
                    self.boot_all();
                }
                json!({ "instance": instance }).to_string()
            }
            ("list", _) => {
                json!({ "machines": self.machines.iter().map(|machine| &machine.order).collect::<Vec<_>>() })
                    .to_string()
            }
            _ => {
                self.machines.retain(|machine| self.ends_slowly || machine.order["instance"] != input["instance"]);
                String::new()
            }
        }
    }
}

impl Drop for Machine {
    fn drop(&mut self) {
        if let Some(worker) = &mut self.worker {
            let _ = worker.kill();
            let _ = worker.wait();
        }
    }
}
