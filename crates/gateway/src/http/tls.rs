//! The gateway's own TLS. A renewed certificate is taken up without a restart.

use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::RwLock;
use rustls::ServerConfig;
use rustls::crypto::aws_lc_rs;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;

const HANDSHAKE_LIMIT: Duration = Duration::from_secs(10);
const RENEWAL_POLL: Duration = Duration::from_secs(2);
/// The first byte of every TLS connection.
const HANDSHAKE_RECORD: u8 = 0x16;
const USE_HTTPS: &[u8] =
    b"HTTP/1.1 400 Bad Request\r\ncontent-length: 25\r\nconnection: close\r\n\r\nthis port speaks https://";

pub struct Tls {
    files: aloft_registry::Tls,
    /// With the contents that it was made from.
    current: RwLock<(TlsAcceptor, [Vec<u8>; 2])>,
}

pub enum Accepted {
    Secure(Box<TlsStream<TcpStream>>),
    Plain(TcpStream),
}

impl Tls {
    pub fn load(files: &aloft_registry::Tls) -> Result<Self, String> {
        let contents = read(files)?;
        Ok(Self { files: files.clone(), current: RwLock::new((acceptor(files, &contents)?, contents)) })
    }

    /// Never returns. Files that do not make a pair, as between the writing of one and the other, change nothing.
    pub async fn follow(&self) {
        let mut last_problem = None;
        loop {
            sleep(RENEWAL_POLL).await;
            let renewal = read(&self.files).and_then(|contents| {
                let is_new = contents != self.current.read().1;
                is_new.then(|| Ok((acceptor(&self.files, &contents)?, contents))).transpose()
            });
            match renewal {
                Ok(None) => {}
                Ok(Some(renewed)) => {
                    (*self.current.write(), last_problem) = (renewed, None);
                    tracing::info!("the certificate has been renewed");
                }
                Err(problem) if last_problem.replace(problem.clone()).as_ref() == Some(&problem) => {}
                Err(problem) => tracing::warn!(problem, "keeping the certificate that is in use"),
            }
        }
    }

    /// The gateway's own machine may speak plain HTTP: its commands and workers dial an address that no certificate names.
    pub async fn accept(&self, mut stream: TcpStream) -> Option<Accepted> {
        let handshake = async {
            let mut first = [0];
            stream.peek(&mut first).await.ok()?;
            if first == [HANDSHAKE_RECORD] {
                let acceptor = self.current.read().0.clone();
                return Some(Accepted::Secure(acceptor.accept(stream).await.ok()?.into()));
            }
            let [peer, own] =
                [stream.peer_addr(), stream.local_addr()].map(|address| address.ok().as_ref().map(SocketAddr::ip));
            if peer.is_some() && peer == own {
                return Some(Accepted::Plain(stream));
            }
            // Closing with the request unread would reset the connection, and lose the answer.
            let _ = stream.try_read(&mut [0; 4096]);
            stream.write_all(USE_HTTPS).await.ok().and(None)
        };
        timeout(HANDSHAKE_LIMIT, handshake).await.ok().flatten()
    }
}

fn read(files: &aloft_registry::Tls) -> Result<[Vec<u8>; 2], String> {
    let read = |path: &Path| std::fs::read(path).map_err(|error| format!("cannot read {}: {error}", path.display()));
    Ok([read(&files.certificate)?, read(&files.key)?])
}

fn acceptor(files: &aloft_registry::Tls, [chain, key]: &[Vec<u8>; 2]) -> Result<TlsAcceptor, String> {
    let (chain_path, key_path) = (files.certificate.display(), files.key.display());
    let chain =
        CertificateDer::pem_slice_iter(chain).collect::<Result<Vec<_>, _>>().ok().filter(|chain| !chain.is_empty());
    let chain = chain.ok_or_else(|| format!("{chain_path} holds no certificate in PEM form"))?;
    let key = PrivateKeyDer::from_pem_slice(key)
        .map_err(|_| format!("{key_path} holds no unencrypted private key in PEM form"))?;
    let config =
        ServerConfig::builder_with_provider(aws_lc_rs::default_provider().into()).with_safe_default_protocol_versions();
    let config = config.and_then(|config| config.with_no_client_auth().with_single_cert(chain, key));
    Ok(Arc::new(config.map_err(|error| format!("{key_path} is not the key of {chain_path}: {error}"))?).into())
}
