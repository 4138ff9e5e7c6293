//! A real PostgreSQL server of a test's own, on loopback. `pg_config` must be on the path.

use std::net::{TcpListener, TcpStream};
use std::os::unix::fs::{MetadataExt, chown};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use tempfile::TempDir;

/// It will not run as root.
const NOBODY: u32 = 65_534;

pub struct Postgres {
    pub port: u16,
    programs: PathBuf,
    folder: TempDir,
}

/// PgBouncer in front of one, which gives each transaction the next of two server connections.
pub struct Pooler {
    pub url: String,
    process: Child,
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

    pub fn pooler(&self) -> Pooler {
        let (folder, port) =
            (self.folder.path(), TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port());
        let settings = format!(
            "[databases]\npostgres = host=127.0.0.1 port={} user=aloft\n[pgbouncer]\nlisten_addr = 127.0.0.1\n\
             listen_port = {port}\nunix_socket_dir =\nauth_type = any\npool_mode = transaction\n\
             default_pool_size = 2\nserver_round_robin = 1\n",
            self.port
        );
        std::fs::write(folder.join("pgbouncer.ini"), settings).unwrap();
        let mut command = Command::new("/usr/sbin/pgbouncer");
        command.args(["--quiet", "pgbouncer.ini"]).current_dir(folder).uid(folder.metadata().unwrap().uid());
        let url = format!("postgres://aloft@127.0.0.1:{port}/postgres");
        let pooler = Pooler { url, process: command.spawn().expect("PgBouncer is installed") };
        crate::eventually(|| TcpStream::connect(("127.0.0.1", port)).ok());
        pooler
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

impl Drop for Pooler {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
