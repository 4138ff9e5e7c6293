//! Paths' ids and queries' options, with errors in the API's own shape.

use aloft_ledger::Page;
use aloft_types::{ApiError, ErrorKind};
use aloft_wire::openai;
use axum::extract::{FromRequestParts, Path, Query};
use axum::http::request::Parts;
use serde_json::Value;

use super::failure::Failure;

/// The one variable part of a path.
pub struct Id(pub String);

pub struct Options(Vec<(String, String)>);

impl<S: Send + Sync> FromRequestParts<S> for Id {
    type Rejection = Failure;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self, Failure> {
        let id = Path::<String>::from_request_parts(parts, state).await.ok().filter(|id| !id.contains('\0'));
        Ok(Self(id.ok_or_else(|| ApiError::new(ErrorKind::NotFound, "the id in this path is not text"))?.0))
    }
}

impl<S: Send + Sync> FromRequestParts<S> for Options {
    type Rejection = Failure;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, Failure> {
        let options = Query::try_from_uri(&parts.uri)
            .map_err(|error| ApiError::new(ErrorKind::InvalidValue, error.body_text()))?;
        Ok(Self(options.0))
    }
}

impl Options {
    /// The last, of one that is given several times.
    pub fn get<'a>(&'a self, name: &'a str) -> Option<&'a str> {
        self.all(name).last().filter(|value| !value.is_empty())
    }

    pub fn all<'a>(&'a self, name: &'a str) -> impl Iterator<Item = &'a str> {
        self.0.iter().filter(move |(own, _)| own == name).map(|(_, value)| value.as_str())
    }

    pub fn only(&self, known: &[&str]) -> Result<(), ApiError> {
        let stray = self.0.iter().map(|(name, _)| name).find(|name| !known.contains(&name.as_str()));
        stray.map_or(Ok(()), |stray| Err(ApiError::invalid(stray, format!("the options are: {}", known.join(", ")))))
    }

    pub fn page(&self, usual: usize, most: usize) -> Result<Page, ApiError> {
        let limit = self
            .get("limit")
            .map_or(Some(usual), |limit| limit.parse().ok())
            .filter(|limit| (1..=most).contains(limit));
        Ok(Page {
            after: self.get("after").map(str::to_owned),
            limit: limit.ok_or_else(|| {
                ApiError::invalid("limit", format!("`limit` must be a whole number from 1 to {most}"))
            })?,
            is_ascending: match self.get("order") {
                Some("asc") => true,
                Some("desc") | None => false,
                Some(_) => return Err(ApiError::invalid("order", "`order` must be `asc` or `desc`")),
            },
        })
    }
}

/// `items` goes on past the page if there are more.
pub fn listed(mut items: impl Iterator<Item = Value>, page: &Page) -> Value {
    let shown = items.by_ref().take(page.limit).collect();
    openai::page(shown, items.next().is_some())
}
