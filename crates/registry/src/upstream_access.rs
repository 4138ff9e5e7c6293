//! What an upstream's requests carry beside their bodies: headers and query parameters, some of them secret.

use crate::Problem;
use crate::table::{Entry, Table};
use crate::values::{string, variable};

/// In each of `headers`, `headers_env`, `query` and `query_env`.
const MAX_PARAMETERS: usize = 32;
/// They describe the body or the connection, so another value would break the request.
const OWN_HEADERS: [&str; 5] = ["accept-encoding", "connection", "content-length", "content-type", "transfer-encoding"];

/// A header, or a parameter of the query.
#[derive(Debug, Clone, PartialEq)]
pub struct Parameter {
    /// A header's is in lower case.
    pub name: String,
    pub value: ParameterValue,
}

#[derive(Debug, Clone, PartialEq)]
pub enum ParameterValue {
    Text(String),
    /// The name of the environment variable that holds it.
    Variable(String),
}

pub fn headers(upstream: &Table<'_>) -> Result<Vec<Parameter>, Problem> {
    let name = |entry: &Entry<'_>| {
        let name = entry.key.to_ascii_lowercase();
        let value = entry.value.get_ref().as_str().unwrap_or_default();
        if name.is_empty() || !name.chars().all(|letter| letter.is_ascii_alphanumeric() || "-_.".contains(letter)) {
            Err(entry.problem("a header's name may hold only letters, digits, `.`, `_` and `-`"))
        } else if OWN_HEADERS.contains(&&*name) {
            Err(entry.problem(format!("aloft decides the header `{name}` itself")))
        } else if name == "authorization" && upstream.entry("api_key_env").is_some() {
            Err(entry.problem("`api_key_env` sets this header already").hint("keep one of the two"))
        } else if value.trim().contains(char::is_control) {
            Err(entry.problem("a header's value must be one line of printable text"))
        } else {
            Ok(name)
        }
    };
    parameters(upstream, ["headers", "headers_env"], name)
}

pub fn query(upstream: &Table<'_>) -> Result<Vec<Parameter>, Problem> {
    let name = |entry: &Entry<'_>| match entry.key {
        "" => Err(entry.problem("a parameter needs a name")),
        name => Ok(name.to_owned()),
    };
    parameters(upstream, ["query", "query_env"], name)
}

/// The first table holds values, and the second holds the names of variables.
fn parameters(
    upstream: &Table<'_>,
    [of_texts, of_variables]: [&str; 2],
    name: impl Fn(&Entry<'_>) -> Result<String, Problem>,
) -> Result<Vec<Parameter>, Problem> {
    let mut parameters: Vec<Parameter> = Vec::new();
    for key in [of_texts, of_variables] {
        let table = upstream.table(key, &format!("models.NAME.upstream.{key}"))?;
        if let Some(excess) = table.entries.get(MAX_PARAMETERS) {
            return Err(excess.problem(format!("`{key}` may have at most {MAX_PARAMETERS} entries")));
        }
        for entry in &table.entries {
            let name = name(entry)?;
            if parameters.iter().any(|known| known.name == name) {
                return Err(entry.problem(format!("`{name}` is given twice")));
            }
            let value = table.get(entry.key, |value| match key == of_texts {
                true => string(value).map(ParameterValue::Text),
                false => variable(value).map(ParameterValue::Variable),
            })?;
            parameters.extend(value.map(|value| Parameter { name, value }));
        }
    }
    Ok(parameters)
}
