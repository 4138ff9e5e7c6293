//! A real PostgreSQL server of a test's own, on loopback. `pg_config` must be on the path.

use std::net::TcpListener;
use std::os::unix::fs::{MetadataExt, chown};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use tempfile::TempDir;

/// It will not run as root.
const NOBODY: u32 = 65_534;

pub struct Postgres {
    pub port: u16,
    programs: PathBuf,
    folder: TempDir,
}

impl Postgres {
    pub fn start() -> Self {
        let programs = Command::new("pg_config").arg("--bindir").output().expect("PostgreSQL is installed").stdout;
        let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
        let server = Self {
            port,
            programs: String::from_utf8(programs).unwrap().trim().into(),
            folder: TempDir::new().unwrap(),
        };
        if server.folder.path().metadata().unwrap().uid() == 0 {
            chown(server.folder.path(), Some(NOBODY), None).unwrap();
        }
        assert!(server.run("initdb", &["--username=aloft", "--auth=trust", "--encoding=UTF8", "--no-sync"]));
        server.resume();
        server
    }

    pub fn url(&self) -> String {
        format!("postgres://aloft@127.0.0.1:{}/postgres", self.port)
    }

    pub fn execute(&self, statement: &str) {
        assert!(self.run("psql", &["--no-psqlrc", "--command", statement, &self.url()]));
    }

    /// As in a crash.
    pub fn stop(&self) -> bool {
        self.run("pg_ctl", &["stop", "--mode=immediate"])
    }

    pub fn resume(&self) {
        let options = format!("-p {} -h 127.0.0.1 -k '' -F", self.port);
        assert!(self.run("pg_ctl", &["start", "--log=log", "-o", &options]));
    }

    fn run(&self, program: &str, arguments: &[&str]) -> bool {
        let (mut command, folder) = (Command::new(self.programs.join(program)), self.folder.path());
        command.args(arguments).env("PGDATA", "data").current_dir(folder).uid(folder.metadata().unwrap().uid());
        command.stdout(Stdio::null()).status().unwrap().success()
    }
}

impl Drop for Postgres {
    fn drop(&mut self) {
        self.stop();
    }
}
