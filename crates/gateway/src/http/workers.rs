//! The routes that workers use: their link, and the files of models that only this machine has.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::PathBuf;
use std::sync::Arc;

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

use super::layers::secret;
use super::{App, Failure};
use crate::dispatch::{Applicant, Dispatcher};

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
    let dispatcher = Arc::clone(&app.gateway.catalog_now()?.dispatcher);
    let manual = || {
        let (id, pool) = app.gateway.accounts.join_token(&token)?;
        dispatcher.manual_applicant(&id, &pool, &introduction)
    };
    let applicant = dispatcher.rented_applicant(&token).or_else(manual).ok_or_else(bad_token)?;
    let welcome = dispatcher.welcome(&applicant, &introduction)?;
    let key = accept_key(headers)
        .ok_or_else(|| invalid("this is not a WebSocket upgrade; a proxy in between must pass those on".into()))?;

    let link = converse(hyper::upgrade::on(&mut request), dispatcher, applicant, welcome);
    let is_revocable = app.gateway.accounts.join_token(&token).is_some();
    let revocation = async move {
        while app.gateway.accounts.join_token(&token).is_some() {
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
async fn converse(
    upgrade: OnUpgrade,
    dispatcher: Arc<Dispatcher>,
    applicant: Applicant,
    welcome: Welcome,
) -> Option<()> {
    let mut socket = Socket::accepted(TokioIo::new(upgrade.await.ok()?)).await;
    socket.send(&welcome).await.ok()?;
    let (commands, outgoing) = unbounded_channel();
    let session = dispatcher.join(applicant, socket.receive().await.ok()?, move |command| match command {
        // Each would carry its own copy of the prompt, and together they could outgrow a message.
        Command::Start(sequences) => {
            sequences.into_iter().for_each(|sequence| _ = commands.send(Command::Start(vec![sequence])))
        }
        command => _ = commands.send(command),
    })?;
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
    let (catalog, token) = (app.gateway.catalog_now()?, secret(&headers).unwrap_or_default());
    if catalog.dispatcher.rented_applicant(token).is_none() && app.gateway.accounts.join_token(token).is_none() {
        return Err(bad_token().into());
    }
    let Path((digest, offset)) =
        place.map_err(|rejection| ApiError::new(ErrorKind::InvalidValue, rejection.body_text()))?;
    let path = catalog.dispatcher.path_of(&digest);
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
