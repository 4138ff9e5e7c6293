//! The routes that workers use: their link, and the files of models that only this machine has.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::PathBuf;
use std::sync::Arc;

use aloft_fleet::JoinRequest;
use aloft_link::{FILES_PATH, HEARTBEAT, Introduction, LINK_PATH, Socket, accept_key};
use aloft_types::protocol::{Command, Welcome};
use aloft_types::{ApiError, ErrorKind};
use axum::Router;
use axum::extract::rejection::PathRejection;
use axum::extract::{Path, Request, State};
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use tokio::sync::mpsc::unbounded_channel;

use super::app::App;
use super::failure::Failure;
use super::layers::secret;
use crate::workers::{Session, Workers};

/// The most of a file that one request gets.
const PIECE_BYTES: u64 = 8 << 20;

pub fn routes() -> Router<App> {
    Router::new().route(LINK_PATH, get(join)).route(&format!("{FILES_PATH}/{{digest}}/{{offset}}"), get(piece))
}

async fn join(State(app): State<App>, mut request: Request) -> Result<Response, Failure> {
    let invalid = |message: String| ApiError::new(ErrorKind::InvalidValue, message);
    let headers = request.headers();
    let (introduction, token) =
        (Introduction::read(headers).map_err(invalid)?, secret(headers).unwrap_or_default().to_owned());
    let workers = Arc::clone(&app.catalog.now()?.workers);
    let (launch_token, pool_token) = (token.clone(), app.accounts.join_token(&token));
    let admission = workers.control.ask(move |plane| {
        let Introduction { pool: named_pool, instance, process } = &introduction;
        let manual = || pool_token.and_then(|(key, pool)| plane.manual_join_request(&key, &pool, process, instance));
        let joining = plane.rented_join_request(&launch_token).or_else(manual).ok_or_else(bad_token)?;
        plane.welcome(&joining, named_pool).map(|welcome| (joining, welcome))
    });
    let key = accept_key(headers);
    let (joining, welcome) = admission.await??;
    let key =
        key.ok_or_else(|| invalid("this is not a WebSocket upgrade; a proxy in between must pass those on".into()))?;

    let link = run_link(hyper::upgrade::on(&mut request), workers, joining, welcome);
    let is_revocable = app.accounts.join_token(&token).is_some();
    let revocation = async move {
        while app.accounts.join_token(&token).is_some() {
            tokio::time::sleep(HEARTBEAT).await;
        }
    };
    tokio::spawn(async move {
        tokio::select! { _ = link => (), () = revocation, if is_revocable => () }
    });
    let headers =
        [(header::CONNECTION, "upgrade"), (header::UPGRADE, "websocket"), (header::SEC_WEBSOCKET_ACCEPT, &key)];
    Ok((StatusCode::SWITCHING_PROTOCOLS, headers).into_response())
}

/// A worker that fails the handshake has changed nothing, and dials again.
async fn run_link(upgrade: OnUpgrade, workers: Arc<Workers>, joining: JoinRequest, welcome: Welcome) -> Option<()> {
    let mut socket = Socket::accepted(TokioIo::new(upgrade.await.ok()?)).await;
    socket.send(&welcome).await.ok()?;
    let (commands, outgoing) = unbounded_channel();
    let send = move |command| match command {
        // Each would carry its own copy of the prompt, and together they could outgrow a message.
        Command::Start(sequences) => {
            sequences.into_iter().for_each(|sequence| _ = commands.send(Command::Start(vec![sequence])))
        }
        command => _ = commands.send(command),
    };
    let session = Session::open(&workers, joining, socket.receive().await.ok()?, send).await?;
    let deliver = |message| {
        session.deliver(message);
        true
    };
    let broken = socket.pump(outgoing, deliver).await.err()?;
    session.end(broken.to_string());
    None
}

async fn piece(
    State(app): State<App>,
    headers: HeaderMap,
    place: Result<Path<(String, u64)>, PathRejection>,
) -> Result<Vec<u8>, Failure> {
    let workers = Arc::clone(&app.catalog.now()?.workers);
    let control = &workers.control;
    let token = secret(&headers).unwrap_or_default().to_owned();
    let is_pool_token = app.accounts.join_token(&token).is_some();
    if !is_pool_token && control.ask(move |plane| plane.rented_join_request(&token)).await?.is_none() {
        return Err(bad_token().into());
    }
    let Path((digest, offset)) =
        place.map_err(|rejection| ApiError::new(ErrorKind::InvalidValue, rejection.body_text()))?;
    let of_adapter = workers.adapters.path_of(&digest);
    let path = control.ask(move |plane| plane.path_of(&digest)).await?.or(of_adapter);
    let path = path.ok_or_else(|| ApiError::new(ErrorKind::NotFound, "no model has a file with this digest"))?;
    let read =
        tokio::task::spawn_blocking(move || read_piece(path, offset)).await.unwrap_or_else(|error| Err(error.into()));
    Ok(read.map_err(|error| ApiError::new(ErrorKind::Internal, format!("the file cannot be read: {error}")))?)
}

fn read_piece(path: PathBuf, offset: u64) -> io::Result<Vec<u8>> {
    let (mut file, mut piece) = (File::open(path)?, Vec::new());
    file.seek(SeekFrom::Start(offset))?;
    file.take(PIECE_BYTES).read_to_end(&mut piece).map(|_| piece)
}

fn bad_token() -> ApiError {
    let message = "this join token is unknown or revoked, or its machine has been ended; `aloft keys create --pool NAME` makes one";
    ApiError::new(ErrorKind::InvalidKey, message)
}
