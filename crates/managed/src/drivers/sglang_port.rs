//! SGLang cannot listen on a Unix socket. It gets a loopback port, and a key that keeps the machine's other users out.

use std::fs::{self, File};
use std::io::{self, Read};
use std::net::{Ipv4Addr, SocketAddr};

use reqwest::header::{AUTHORIZATION, HeaderMap, HeaderValue};
use tokio::net::TcpSocket;
use tokio::process::Command;

use crate::client::Client;
use crate::driver::{Flags, Setup};

/// Keeps the kernel from giving the port to another socket in the minutes before SGLang listens on it.
pub struct Port {
    _bound: Option<TcpSocket>,
}

impl Port {
    /// Tells the engine its address and its key, and returns a client that has both.
    pub fn reserve(setup: &Setup<'_>, command: &mut Command) -> Result<(Self, Client), String> {
        if setup.launch.settings.has_flag(&["--config"]) {
            return Err("it reads only one --config, which aloft needs; give those settings as flags in `args`".into());
        }
        let (socket, address) = bind().map_err(|error| format!("cannot find it a port: {error}"))?;
        let key = new_key().map_err(|error| format!("cannot make it a key: {error}"))?;
        // Any user can read a process's flags, but not this folder.
        let config = setup.folder.join("key.yaml");
        fs::write(&config, format!("api-key: \"{key}\"\n")).map_err(|error| format!("cannot save its key: {error}"))?;
        command
            .flag("--host", Some(address.ip()))
            .flag("--port", Some(address.port()))
            .path_flag("--config", &config)
            // Without it, SGLang refuses everyone the routes that load weights and adapters.
            .env_remove("SGLANG_ADMIN_API_KEY");

        let bearer = HeaderValue::try_from(format!("Bearer {key}")).expect("a key is hexadecimal");
        let builder = reqwest::Client::builder().default_headers(HeaderMap::from_iter([(AUTHORIZATION, bearer)]));
        // Only Linux lets a server bind a port that an idle socket has.
        let port = Self { _bound: cfg!(target_os = "linux").then_some(socket) };
        Ok((port, Client::new(builder, format!("http://{address}"))?))
    }
}

fn bind() -> io::Result<(TcpSocket, SocketAddr)> {
    let socket = TcpSocket::new_v4()?;
    // Set afterwards, so that the kernel picks a port that no other engine has reserved.
    socket.bind((Ipv4Addr::LOCALHOST, 0).into())?;
    socket.set_reuseaddr(true)?;
    let address = socket.local_addr()?;
    Ok((socket, address))
}

fn new_key() -> io::Result<String> {
    let mut bytes = [0_u8; 24];
    File::open("/dev/urandom")?.read_exact(&mut bytes)?;
    Ok(bytes.iter().map(|byte| format!("{byte:02x}")).collect())
}
