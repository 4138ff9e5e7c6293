//! Whoever calls the admin API, and what they may do there.

use aloft_ledger::Holder;
use aloft_types::{ApiError, ErrorKind};
use serde_json::{Value, json};

const MAX_NOTE_CHARACTERS: usize = 256;
const MAX_LOGIN_CHARACTERS: usize = 64;

#[derive(Clone)]
pub struct Operator {
    /// As events name them.
    pub actor: String,
    pub(super) holder: Holder,
    pub(super) has_own_key: bool,
}

impl Operator {
    /// Someone with no key of their own, who came in by `way`. Their `login` is their own word, and is not checked.
    pub fn unnamed(way: &str, login: Option<&str>) -> Self {
        let printable = |login: &str| {
            login.chars().filter(|letter| !letter.is_control()).take(MAX_LOGIN_CHARACTERS).collect::<String>()
        };
        let actor = login.map_or(way.to_owned(), |login| format!("{way} ({})", printable(login)));
        Self { actor, holder: Holder::Admin, has_own_key: false }
    }

    pub(super) fn key_name(&self) -> Option<&str> {
        self.has_own_key.then_some(&self.actor)
    }

    /// The one workload that they may see.
    pub fn scope(&self) -> Option<&str> {
        self.holder.scope()
    }

    pub fn may_see(&self, workload: Option<&str>) -> bool {
        self.scope().is_none_or(|own| Some(own) == workload)
    }

    pub fn check_may_change(&self) -> Result<(), ApiError> {
        match self.holder {
            Holder::Admin => Ok(()),
            _ => Err(ApiError::new(ErrorKind::Forbidden, "this is a viewer's key, which changes nothing")),
        }
    }

    pub fn check_sees_all(&self) -> Result<(), ApiError> {
        let refusal = |own| ApiError::new(ErrorKind::Forbidden, format!("this key sees only the workload `{own}`"));
        self.scope().map(refusal).map_or(Ok(()), Err)
    }

    pub fn to_json(&self) -> Value {
        json!({ "actor": self.actor, "role": self.holder.role(), "workload": self.scope() })
    }
}

/// Checks text that an operator has written for others to read.
pub(super) fn note(field: &str, text: Option<String>) -> Result<Option<String>, ApiError> {
    match text {
        Some(text) if text.chars().count() > MAX_NOTE_CHARACTERS || text.contains(char::is_control) => Err(
            ApiError::invalid(field, format!("`{field}` must be one line of at most {MAX_NOTE_CHARACTERS} characters")),
        ),
        text => Ok(text),
    }
}
