//! Each machine is a pod, made from the operator's template. It needs only to create, list and delete pods.

mod labels;
mod template;

use std::time::Duration;

use aloft_fleet::provider::{Condition, DeploymentInfo, Instance, LaunchError, Order, Provider, ProviderCapabilities};
use aloft_types::{Pods, Pool, Span};
use futures_util::future::BoxFuture;
use http::Request;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{ContainerState, Pod, PodStatus};
use kube::api::{DeleteParams, ListParams};
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::{Api, Client, Config, ResourceExt};
use parking_lot::Mutex;
use tokio::time::timeout;

pub use template::Template;

use crate::explain::explain;
use labels::{DEPLOYMENT_LABEL, MACHINE_ANNOTATION, POOL_LABEL};

/// The client has no time limit of its own.
const CALL_LIMIT: Duration = Duration::from_secs(30);
const PAGE_PODS: u32 = 500;
const MAX_NAME_BYTES: usize = 63;
/// Past a pod's grace period. Only its kubelet can confirm that it has ended, and a lost node's never will.
const FORCE_AFTER: Duration = Duration::from_secs(30);
/// A container that waits for one of these is only starting.
const USUAL_WAITS: [&str; 2] = ["ContainerCreating", "PodInitializing"];

pub struct Kubernetes {
    settings: Pods,
    deployment: String,
    pool_label: String,
    /// Made at first use, and again after any failure, in case the credentials have changed.
    client: Mutex<Option<Client>>,
}

/// `code` is the API server's, where it answered.
struct Fault {
    code: Option<u16>,
    problem: String,
}

impl Kubernetes {
    pub fn new(settings: &Pods, pool: &Pool, info: &DeploymentInfo) -> Self {
        Self {
            settings: settings.clone(),
            deployment: info.deployment.clone(),
            pool_label: label(&pool.name),
            client: Mutex::default(),
        }
    }

    async fn connect(&self) -> Result<Client, Box<dyn std::error::Error + Send + Sync>> {
        let Pods { kubeconfig, context, namespace, .. } = &self.settings;
        let options = KubeConfigOptions { context: context.clone(), ..KubeConfigOptions::default() };
        let mut config = match kubeconfig {
            Some(path) => Config::from_custom_kubeconfig(Kubeconfig::read_from(path)?, &options).await?,
            None if context.is_some() => Config::from_kubeconfig(&options).await?,
            None => Config::infer().await?,
        };
        config.default_namespace = namespace.clone().unwrap_or(config.default_namespace);
        aloft_link::choose_tls_provider();
        Ok(config.try_into()?)
    }

    async fn ask<T, Call: Future<Output = kube::Result<T>>>(
        &self,
        call: impl FnOnce(Client) -> Call,
    ) -> Result<T, Fault> {
        let (known, unanswered) = (self.client.lock().clone(), |problem| Fault { code: None, problem });
        let client = match known {
            Some(client) => client,
            None => self
                .connect()
                .await
                .map_err(|error| unanswered(format!("there is no cluster to ask: {}", explain(&*error))))?,
        };
        let outcome = match timeout(CALL_LIMIT, call(client.clone())).await {
            Ok(Ok(answer)) => Ok(answer),
            Ok(Err(kube::Error::Api(status))) => Err(Fault { code: Some(status.code), problem: status.message }),
            Ok(Err(error)) => Err(unanswered(format!("the cluster cannot be reached: {}", explain(&error)))),
            Err(_) => Err(unanswered(format!("the cluster did not answer within {}", Span(CALL_LIMIT)))),
        };
        *self.client.lock() = outcome.is_ok().then_some(client);
        outcome
    }

    /// Returns the time by which the pod should have ended, if it is still there.
    async fn delete(&self, name: &str, options: DeleteParams) -> Result<Option<Timestamp>, String> {
        match self
            .ask(|client| async move { Api::<Pod>::default_namespaced(client).delete(name, &options).await })
            .await
        {
            Ok(outcome) => Ok(outcome
                .left()
                .and_then(|pod| Timestamp::from_second(pod.metadata.deletion_timestamp?.0.as_second()).ok())),
            Err(Fault { code: Some(404), .. }) => Ok(None),
            Err(fault) => Err(fault.problem),
        }
    }
}

impl Provider for Kubernetes {
    fn launch<'a>(&'a self, order: &'a Order) -> BoxFuture<'a, Result<Instance, LaunchError>> {
        Box::pin(async move {
            let name = label(&format!("{}-{}", &self.deployment[..self.deployment.len().min(12)], order.machine));
            let template = Template::read(&self.settings.template).map_err(LaunchError::Refused)?;
            let pod = template.fill(&name, &self.deployment, &self.pool_label, order).to_string();
            let create = |client: Client| async move {
                // Strictly, or a misspelt selector would be dropped and the pod put on any node.
                let path = format!("/api/v1/namespaces/{}/pods?fieldValidation=Strict", client.default_namespace());
                let request = Request::post(path).header("content-type", "application/json").body(pod.into_bytes());
                client.request_text(request.map_err(kube::Error::HttpError)?).await
            };
            match self.ask(create).await {
                // Its name is its idempotency token.
                Ok(_) | Err(Fault { code: Some(409), .. }) => Ok(Instance {
                    condition: Condition::Unplaced("it is new".into()),
                    ..Instance::new(name, &order.machine)
                }),
                Err(Fault { code, problem }) => {
                    let problem = problem.replace(&order.join_token, "<join token>");
                    Err(if matches!(code, Some(400..500)) {
                        LaunchError::Refused(problem)
                    } else {
                        LaunchError::Unknown(problem)
                    })
                }
            }
        })
    }

    fn list(&self) -> BoxFuture<'_, Result<Vec<Instance>, String>> {
        let selector = format!("{DEPLOYMENT_LABEL}={},{POOL_LABEL}={}", self.deployment, self.pool_label);
        let every_page = move |client| async move {
            let (pods, mut found) = (Api::<Pod>::default_namespaced(client), Vec::new());
            let mut options = ListParams::default().labels(&selector).limit(PAGE_PODS);
            loop {
                let page = pods.list(&options).await?;
                found.extend(page.items.iter().map(instance));
                options.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
                if options.continue_token.is_none() {
                    return Ok(found);
                }
            }
        };
        Box::pin(async { self.ask(every_page).await.map_err(|fault| fault.problem) })
    }

    fn terminate<'a>(&'a self, instance: &'a str) -> BoxFuture<'a, Result<bool, String>> {
        Box::pin(async {
            if self
                .delete(instance, DeleteParams::default())
                .await?
                .is_some_and(|due| Timestamp::now() > due + FORCE_AFTER)
            {
                self.delete(instance, DeleteParams::default().grace_period(0)).await?;
            }
            Ok(false)
        })
    }

    fn capabilities(&self) -> ProviderCapabilities {
        let list_interval = Duration::from_secs(3);
        let list_lag = Duration::from_secs(2);
        ProviderCapabilities {
            list_interval,
            list_lag,
            patience: self.settings.pending_timeout,
            ..ProviderCapabilities::default()
        }
    }
}

fn instance(pod: &Pod) -> Instance {
    let machine = pod.annotations().get(MACHINE_ANNOTATION).map_or("", String::as_str);
    Instance { condition: condition(pod), ..Instance::new(pod.name_any(), machine) }
}

fn condition(pod: &Pod) -> Condition {
    let PodStatus { phase, reason, message, conditions, init_container_statuses, container_statuses, .. } =
        pod.status.clone().unwrap_or_default();
    let containers = init_container_statuses.into_iter().chain(container_statuses).flatten();
    let states: Vec<ContainerState> = containers.filter_map(|container| container.state).collect();
    if pod.spec.as_ref().is_none_or(|spec| spec.node_name.is_none()) {
        let verdict = conditions.into_iter().flatten().find(|condition| condition.type_ == "PodScheduled");
        Condition::Unplaced(
            verdict.and_then(|verdict| verdict.message).unwrap_or("no scheduler has given it a node".into()),
        )
    } else if let Some(phase @ ("Succeeded" | "Failed")) = phase.as_deref() {
        let exit = states.into_iter().filter_map(|state| state.terminated).find(|exit| exit.exit_code != 0);
        let (cause, last_log_line) = exit.map_or((None, None), |exit| (exit.reason, exit.message));
        let last_log_line = last_log_line.and_then(|log| Some(log.trim().lines().next_back()?.to_owned()));
        Condition::Stopped(joined([Some(phase.into()), reason.or(cause), message.or(last_log_line)]))
    } else {
        let mut waits = states.into_iter().filter_map(|state| state.waiting);
        let stuck = waits.find(|wait| wait.reason.as_deref().is_some_and(|reason| !USUAL_WAITS.contains(&reason)));
        stuck.map_or(Condition::Sound, |wait| Condition::Stuck(joined([wait.reason, wait.message])))
    }
}

fn joined(parts: impl IntoIterator<Item = Option<String>>) -> String {
    parts.into_iter().flatten().collect::<Vec<_>>().join(": ")
}

/// `text` itself if it will do as a pod's name and as a label's value, or else something like it that is its alone.
fn label(text: &str) -> String {
    let plain: String = text
        .chars()
        .map(|letter| if letter.is_ascii_alphanumeric() { letter.to_ascii_lowercase() } else { '-' })
        .collect();
    let plain = plain.trim_matches('-');
    if plain == text && text.len() <= MAX_NAME_BYTES {
        return text.into();
    }
    let digest = &blake3::hash(text.as_bytes()).to_hex()[..12];
    format!("{}-{digest}", &plain[..plain.len().min(MAX_NAME_BYTES - digest.len() - 1)]).trim_start_matches('-').into()
}
