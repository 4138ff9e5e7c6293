//! EC2's query API: signed forms out, and XML back.

use std::time::{Duration, SystemTime};

use aloft_types::{Ec2, Span};
use aws_credential_types::Credentials;
use aws_credential_types::provider::ProvideCredentials;
use aws_sigv4::http_request::{SignableBody, SignableRequest, SigningSettings, sign};
use aws_sigv4::sign::v4::SigningParams;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use tokio::sync::Mutex;
use tokio::time::{sleep, timeout};

use crate::explain::explain;

const VERSION: &str = "2016-11-15";
const FORM: &str = "application/x-www-form-urlencoded; charset=utf-8";
const ATTEMPTS: u32 = 5;
/// It doubles with each attempt.
const FIRST_PAUSE: Duration = Duration::from_millis(250);
/// Credentials are fetched again when they have less than this left.
const CREDENTIALS_MARGIN: Duration = Duration::from_secs(5 * 60);
const MAX_PAGES: usize = 100;
const THROTTLED: [&str; 3] = ["RequestLimitExceeded", "Throttling", "RequestThrottled"];
/// These come with status 400. Credentials from a file or the environment do not say when they will expire.
const EXPIRED: [&str; 2] = ["RequestExpired", "ExpiredToken"];

pub struct Api {
    region: String,
    url: String,
    limit: Duration,
    session: Mutex<Option<(reqwest::Client, Credentials)>>,
}

/// One call's fields.
#[derive(Clone)]
pub struct Form(Vec<(String, String)>);

/// A reply that may be one of several.
pub trait Page: DeserializeOwned {
    fn next_token(&self) -> Option<&str>;
}

/// EC2's lists.
#[derive(Deserialize)]
pub struct Set<T> {
    #[serde(default = "Vec::new")]
    pub item: Vec<T>,
}

#[derive(Debug)]
pub enum Fault {
    /// Nothing was done.
    Refused { code: String, message: String },
    /// Something may have been.
    Unknown(String),
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Errors {
    errors: ErrorList,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct ErrorList {
    error: Vec<Refusal>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Refusal {
    code: String,
    #[serde(default)]
    message: String,
}

impl Form {
    pub fn new(action: &str) -> Self {
        Self(Vec::new()).with("Action", action).with("Version", VERSION)
    }

    pub fn with(mut self, name: &str, value: impl ToString) -> Self {
        self.0.push((name.into(), value.to_string()));
        self
    }

    pub fn maybe(self, name: &str, value: Option<impl ToString>) -> Self {
        value.into_iter().fold(self, |form, value| form.with(name, value))
    }

    /// As `NAME.1`, `NAME.2` and so on.
    pub fn list(self, name: &str, values: impl IntoIterator<Item = impl ToString>) -> Self {
        (1..).zip(values).fold(self, |form, (number, value)| form.with(&format!("{name}.{number}"), value))
    }

    pub fn filter(self, number: usize, name: &str, values: &[&str]) -> Self {
        self.with(&format!("Filter.{number}.Name"), name).list(&format!("Filter.{number}.Value"), values)
    }
}

impl Api {
    pub fn new(settings: &Ec2) -> Self {
        let domain = if settings.region.starts_with("cn-") { "amazonaws.com.cn" } else { "amazonaws.com" };
        let base = settings.endpoint.clone().unwrap_or_else(|| format!("https://ec2.{}.{domain}", settings.region));
        Self { region: settings.region.clone(), url: base + "/", limit: settings.timeout, session: Mutex::default() }
    }

    /// Repeats the very same request while it is throttled or its fate is unknown, and once with new credentials.
    pub async fn call<T: DeserializeOwned>(&self, form: &Form) -> Result<T, Fault> {
        let body = form_urlencoded::Serializer::new(String::new()).extend_pairs(&form.0).finish();
        let (mut attempt, mut doubt) = (1, None);
        loop {
            let fault = match self.send(&body).await {
                Ok(answer) => return Ok(answer),
                Err(Fault::Unknown(problem)) => Fault::Unknown(doubt.insert(problem).clone()),
                // Only EC2 itself knows of the earlier attempt, and would have answered with its machine.
                Err(fault) if fault.is_scarcity() => return Err(fault),
                Err(fault) if fault.is_any(&THROTTLED) || (attempt == 1 && fault.is_any(&EXPIRED)) => {
                    doubt.clone().map_or(fault, Fault::Unknown)
                }
                Err(fault) => return Err(doubt.map_or(fault, Fault::Unknown)),
            };
            if attempt == ATTEMPTS {
                return Err(fault);
            }
            sleep(FIRST_PAUSE.mul_f64(f64::from(1 << attempt) * (0.25 + fastrand::f64() / 4.0))).await;
            attempt += 1;
        }
    }

    pub async fn pages<T: Page>(&self, form: &Form) -> Result<Vec<T>, Fault> {
        let mut pages: Vec<T> = vec![self.call(form).await?];
        while let Some(token) = pages.last().and_then(T::next_token).filter(|token| !token.is_empty()) {
            if pages.len() == MAX_PAGES {
                return Err(Fault::Unknown(format!("EC2's answer has over {MAX_PAGES} pages")));
            }
            let next = form.clone().with("NextToken", token);
            pages.push(self.call(&next).await?);
        }
        Ok(pages)
    }

    async fn send<T: DeserializeOwned>(&self, body: &str) -> Result<T, Fault> {
        let request = self.signed(body).await.map_err(|error| Fault::unsent(&*error))?;
        let exchange = async {
            let response = request.timeout(self.limit).send().await?;
            Ok((response.status(), response.text().await?))
        };
        let (status, text) = exchange.await.map_err(|error: reqwest::Error| match error {
            _ if error.is_connect() => Fault::unsent(&error),
            _ if error.is_timeout() => Fault::Unknown(format!("EC2 did not answer within {}", Span(self.limit))),
            _ => Fault::Unknown(explain(&error)),
        })?;
        if status.is_success() {
            return quick_xml::de::from_str(&text)
                .map_err(|error| Fault::Unknown(format!("EC2's answer cannot be read: {error}")));
        }
        let refusal = quick_xml::de::from_str(&text).ok().and_then(|mut reply: Errors| reply.errors.error.pop());
        let fault = refusal.map(|Refusal { code, message }| Fault::Refused { code, message });
        if matches!(status.as_u16(), 401 | 403) || fault.as_ref().is_some_and(|fault| fault.is_any(&EXPIRED)) {
            *self.session.lock().await = None;
        }
        // No capacity is a 500, and throttling a 503, so the code counts before the status.
        Err(match fault {
            Some(fault) if status.is_client_error() || fault.is_scarcity() || fault.is_any(&THROTTLED) => fault,
            Some(fault) => Fault::Unknown(fault.to_string()),
            None => Fault::Unknown(format!("{} answered {status}, and not as EC2 does", self.url)),
        })
    }

    async fn signed(&self, body: &str) -> Result<reqwest::RequestBuilder, Box<dyn std::error::Error + Send + Sync>> {
        let mut session = self.session.lock().await;
        let is_fresh = |expiry: SystemTime| SystemTime::now() + CREDENTIALS_MARGIN < expiry;
        let (client, credentials) = match &*session {
            Some(known @ (_, credentials)) if credentials.expiry().is_none_or(is_fresh) => known,
            _ => {
                aloft_link::choose_tls_provider();
                let config = aws_config::from_env().region(aws_config::Region::new(self.region.clone())).load().await;
                let provider = config.credentials_provider().ok_or("there are no AWS credentials")?;
                let found = timeout(self.limit, provider.provide_credentials()).await?;
                let credentials =
                    found.map_err(|error| format!("there are no AWS credentials: {}", explain(&error)))?;
                session.insert((
                    reqwest::Client::builder().redirect(reqwest::redirect::Policy::none()).build()?,
                    credentials,
                ))
            }
        };
        let identity = credentials.clone().into();
        let signer =
            SigningParams::builder().identity(&identity).region(&self.region).name("ec2").time(SystemTime::now());
        let signer = signer.settings(SigningSettings::default()).build()?.into();
        let headers = [("content-type", FORM)];
        let signable =
            SignableRequest::new("POST", &self.url, headers.into_iter(), SignableBody::Bytes(body.as_bytes()))?;
        let (instructions, _) = sign(signable, &signer)?.into_parts();
        let request = client.post(&self.url).body(body.to_owned());
        Ok(instructions.headers().chain(headers).fold(request, |request, (name, value)| request.header(name, value)))
    }
}

impl Fault {
    fn unsent(error: &dyn std::error::Error) -> Self {
        Self::Refused { code: "EC2 cannot be asked".into(), message: explain(error) }
    }

    pub fn is(&self, wanted: &str) -> bool {
        matches!(self, Self::Refused { code, .. } if code == wanted)
    }

    fn is_any(&self, codes: &[&str]) -> bool {
        codes.iter().any(|code| self.is(code))
    }

    /// For refusals whose codes stand for many things.
    pub fn says(&self, words: &str) -> bool {
        matches!(self, Self::Refused { message, .. } if message.to_lowercase().contains(words))
    }

    /// This type cannot be had in this zone just now, and another might.
    pub fn is_scarcity(&self) -> bool {
        self.says("no default subnet")
            || self.is_any(&[
                "InsufficientInstanceCapacity",
                "InsufficientCapacity",
                "InsufficientFreeAddressesInSubnet",
                "SpotMaxPriceTooLow",
                "UnfulfillableCapacity",
                "Unsupported",
                "MaxSpotInstanceCountExceeded",
                "VcpuLimitExceeded",
                "InstanceLimitExceeded",
            ])
    }
}

impl std::fmt::Display for Fault {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Refused { code, message } => write!(f, "{code}: {message}"),
            Self::Unknown(problem) => f.write_str(problem),
        }
    }
}
