//! The operator's pod, and what aloft adds to it for each machine.

use std::path::Path;

use k8s_openapi::api::core::v1::{Container, Pod};
use serde_json::{Value, json};

use super::labels::{DEPLOYMENT_LABEL, MACHINE_ANNOTATION, POOL_LABEL};
use aloft_fleet::provider::Order;

const TOKEN_VARIABLE: &str = "ALOFT_JOIN_TOKEN";
const DO_NOT_DISRUPT: &str = "karpenter.sh/do-not-disrupt";
/// Past `max_lifetime`, so that the worker and the gateway each get to end it first.
const DEADLINE_SLACK_SECONDS: u64 = 60;
const POD_KEYS: &str = "apiVersion kind metadata spec status";
const METADATA_KEYS: &str = "labels annotations name generateName namespace uid resourceVersion generation \
    creationTimestamp ownerReferences finalizers managedFields";

/// It stays JSON, so that fields which are newer than this program reach the cluster.
pub struct Template {
    pod: Value,
    /// Which container is the worker.
    worker: usize,
}

impl Template {
    pub fn read(path: &Path) -> Result<Self, String> {
        let text = aloft_registry::read_text(path).map_err(|problem| problem.message);
        text.and_then(|text| Self::parse(text.trim_start_matches('\u{feff}')))
            .map_err(|problem| format!("its pod template, {}, {problem}", path.display()))
    }

    fn parse(text: &str) -> Result<Self, String> {
        // As kubectl does, for `defaultMode: 0440`.
        let options = serde_saphyr::options! { legacy_octal_numbers: true };
        let documents: Vec<Value> = serde_saphyr::from_str_multiple_with_options(text, options)
            .map_err(|error| format!("is not YAML: {error}"))?;
        let documents: Vec<_> = documents.iter().filter(|document| !document.is_null()).collect();
        let [document] = documents[..] else {
            return Err(format!("has {} documents, and must have one", documents.len()));
        };
        // A Deployment's or a Job's template will do, and so will a PodTemplate's.
        let places = ["/spec/template", "/template", ""].into_iter().filter_map(|place| document.pointer(place));
        let pod =
            places.into_iter().find(|pod| pod["spec"]["containers"].is_array()).ok_or("has no `spec.containers`")?;
        // The API server judges `spec`. It would never see a selector that slipped out of there.
        if let Some(key) = stranger(pod, POD_KEYS) {
            return Err(format!("has `{key}` beside the pod's `spec`; should it be inside?"));
        } else if let Some(key) = stranger(&pod["metadata"], METADATA_KEYS) {
            return Err(format!("has `{key}` in the pod's `metadata`, which is not a field of that"));
        }
        let metadata = json!({ "labels": pod["metadata"]["labels"], "annotations": pod["metadata"]["annotations"] });
        let pod = json!({ "apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": pod["spec"] });

        let typed: Pod = serde_path_to_error::deserialize(&pod).map_err(|error| format!("is not a pod: {error}"))?;
        let containers = typed.spec.map(|spec| spec.containers).unwrap_or_default();
        let worker = containers.iter().position(|container| container.name == "worker" || containers.len() == 1);
        let worker = worker.ok_or("must have one container, or one that is named `worker`")?;
        let Container { image, command, args, .. } = &containers[worker];
        if image.is_none() {
            return Err("names no `image` for the worker".into());
        } else if command.iter().flatten().any(|word| word == "worker" || word.contains("aloft worker")) {
            return Err("must not have `worker` in its `command`: aloft adds `worker --join …` to that".into());
        } else if args.iter().flatten().next().is_some_and(|first| !first.starts_with('-')) {
            return Err("may have only options in the worker's `args`: aloft puts `worker --join …` before them".into());
        }
        Ok(Self { pod, worker })
    }

    /// It has no owner, so it outlives the gateway's own pod.
    pub fn fill(mut self, name: &str, deployment: &str, pool: &str, order: &Order) -> Value {
        let metadata = &mut self.pod["metadata"];
        metadata["name"] = name.into();
        metadata["labels"][DEPLOYMENT_LABEL] = deployment.into();
        metadata["labels"][POOL_LABEL] = pool.into();
        metadata["annotations"][MACHINE_ANNOTATION] = order.machine.clone().into();
        // aloft drains and ends its own workers. An eviction to pack nodes tighter would cost a cold start.
        if metadata["annotations"][DO_NOT_DISRUPT].is_null() {
            metadata["annotations"][DO_NOT_DISRUPT] = "true".into();
        }

        let spec = &mut self.pod["spec"];
        spec["restartPolicy"] = "Never".into();
        if let Some(seconds) = order.max_lifetime_seconds {
            spec["activeDeadlineSeconds"] = (seconds + DEADLINE_SLACK_SECONDS).into();
        }
        if spec["automountServiceAccountToken"].is_null() {
            spec["automountServiceAccountToken"] = false.into();
        }
        let worker = &mut spec["containers"][self.worker];
        let own = |key: &str| worker[key].as_array().cloned().unwrap_or_default().into_iter();
        let token = json!({ "name": TOKEN_VARIABLE, "value": order.join_token });
        let environment = own("env").filter(|variable| variable["name"] != TOKEN_VARIABLE).chain([token]).collect();
        let arguments = order.worker_arguments.iter().cloned().map(Value::from).chain(own("args")).collect();
        worker["env"] = environment;
        worker["args"] = arguments;
        // Why a worker failed is then in its pod's status, where the gateway can read it.
        worker["terminationMessagePolicy"] = "FallbackToLogsOnError".into();
        self.pod
    }
}

/// The first key of `object` that is not among the words of `known`.
fn stranger<'a>(object: &'a Value, known: &str) -> Option<&'a String> {
    object.as_object()?.keys().find(|&key| !known.split(' ').any(|word| word == key))
}

#[cfg(test)]
mod tests {
    use super::{Order, Template};

    #[test]
    fn karpenter_leaves_a_worker_alone_unless_its_template_says_otherwise() {
        let order =
            Order { machine: "m".into(), join_token: "t".into(), worker_arguments: vec![], max_lifetime_seconds: None };
        for (metadata, expected) in
            [("{}", "true"), ("{ annotations: { karpenter.sh/do-not-disrupt: 'false' } }", "false")]
        {
            let text = format!("metadata: {metadata}\nspec:\n  containers: [{{ name: a, image: b }}]");
            let pod = Template::parse(&text).unwrap().fill("name", "deployment", "pool", &order);
            assert_eq!(pod["metadata"]["annotations"]["karpenter.sh/do-not-disrupt"], expected);
        }
    }

    #[test]
    fn what_kubectl_takes_is_taken_and_what_would_be_lost_is_refused() {
        let pod = |worker: &str, rest: &str| {
            Template::parse(&format!("spec:\n  containers: [{{ name: a, image: b, {worker} }}]\n{rest}\n"))
        };
        let taken = pod("command: [tini, --, aloft]", "  volumes: [{ name: v, secret: { defaultMode: 0440 } }]\n---");
        assert_eq!(taken.unwrap().pod["spec"]["volumes"][0]["secret"]["defaultMode"], 0o440);
        for (worker, rest, problem) in [
            ("", "nodeSelector: { spot: 'true' }", "`nodeSelector` beside"),
            ("", "metadata: { lables: {} }", "`lables` in"),
            ("", "---\nkind: Service", "2 documents"),
            ("command: [sh, -c, aloft worker]", "", "`command`"),
            ("args: [worker]", "", "`args`"),
        ] {
            assert!(pod(worker, rest).err().unwrap().contains(problem), "{problem}");
        }
    }
}
