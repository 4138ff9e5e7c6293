//! From a LiteLLM proxy's config to a registry.

use std::collections::{BTreeMap, HashSet};
use std::path::Path;

use aloft_registry::Registry;
use anyhow::{Result, ensure};
use toml::{Table, Value};

use super::deployment::{self, Defaults, Deployment};
use super::settings::Settings;

#[derive(Default)]
struct Import {
    models: Table,
    /// The upstreams that answer for each of LiteLLM's names.
    arms: BTreeMap<String, Vec<String>>,
    notes: Vec<String>,
}

/// The registry, and what did not carry over.
pub fn convert(mut config: serde_json::Value) -> Result<(Table, Vec<String>)> {
    // LiteLLM's Helm chart has it under this key.
    let config = config.get_mut("proxy_config").map(serde_json::Value::take).unwrap_or(config);
    ensure!(
        config.get("include").is_none() || config.get("model_list").is_some(),
        "it has no `model_list` of its own; import the files that it includes"
    );
    let mut top = Settings::new("", config);
    let entries = top.list("model_list");
    ensure!(
        !entries.is_empty(),
        "it has no `model_list`; models that are kept in LiteLLM's database cannot be imported"
    );
    let [mut library, mut router, general] =
        ["litellm_settings", "router_settings", "general_settings"].map(|name| top.section(name));
    let mut upstream = deployment::connection(&mut library);
    upstream.extend(deployment::connection(&mut router));
    let defaults = Defaults {
        upstream,
        api_base: library.text("api_base"),
        credentials: top.list("credential_list"),
        variables: top.mapping("environment_variables"),
    };

    let mut import = Import::default();
    for (name, deployments) in import.read_groups(entries, &defaults) {
        import.add_group(&name, &deployments);
    }
    ensure!(!import.models.is_empty(), "none of its models can be imported:\n  {}", import.notes.join("\n  "));
    for (alias, target) in router.mapping("model_group_alias") {
        import.add_alias(&alias, target.as_str().or(target["model"].as_str()).unwrap_or_default());
    }
    for rule in [router.list("fallbacks"), library.list("fallbacks")].concat() {
        for (name, targets) in rule.as_object().into_iter().flatten() {
            import.add_fallbacks(name, targets.as_array().map_or(std::slice::from_ref(targets), Vec::as_slice));
        }
    }
    let for_all = [router.list("default_fallbacks"), library.list("default_fallbacks")].concat();
    for name in Vec::from_iter(
        import.arms.keys().filter(|name| !for_all.is_empty() && for_all.iter().all(|target| target != *name)).cloned(),
    ) {
        import.add_fallbacks(&name, &for_all);
    }

    let Import { models, mut notes, .. } = import;
    notes.extend(
        defaults.variables.keys().map(|name| {
            format!("environment_variables.{name}: set it in the gateway's environment, if a model needs it")
        }),
    );
    let unpriced = models
        .iter()
        .filter(|(_, model)| model.get("upstream").is_some() && model.get("input_usd_per_million").is_none());
    notes.extend(unpriced.map(|(name, _)| format!("{name}: any price that LiteLLM took from its own list; set `input_usd_per_million` and `output_usd_per_million`, or `hourly_usd`")));
    notes.extend([library, router, general, top].into_iter().flat_map(Settings::rest));
    // Whether LiteLLM asked for keys may have been set in its environment, and an open gateway is the worse mistake.
    let server = Table::from_iter([("require_keys".to_owned(), true.into())]);
    let mut seen = HashSet::new();
    notes.retain(|note| seen.insert(note.clone()));
    Ok((Table::from_iter([("server".to_owned(), server.into()), ("models".to_owned(), models.into())]), notes))
}

impl Import {
    fn read_groups(&mut self, entries: Vec<serde_json::Value>, defaults: &Defaults) -> Vec<(String, Vec<Deployment>)> {
        let mut groups: Vec<(String, Vec<Deployment>)> = Vec::new();
        for (index, entry) in entries.into_iter().enumerate() {
            let label = entry["model_name"].as_str().map_or(format!("model_list[{index}]"), String::from);
            let mut entry = Settings::new(&format!("{label}: "), entry);
            let Some(name) = entry.text("model_name") else {
                self.notes.push(format!("{label}: the whole entry, since it has no `model_name`"));
                continue;
            };
            let (mut params, mut info) = (entry.section("litellm_params"), entry.section("model_info"));
            match deployment::read(&name, &mut params, &mut info, defaults, &mut self.notes) {
                Ok(mut deployment) => {
                    // LiteLLM weighs by these where there is no weight. They stay listed, since they are limits too.
                    deployment.weight = deployment.weight.or(params.peek("rpm")).or(params.peek("tpm"));
                    self.notes.extend([entry, params, info].into_iter().flat_map(Settings::rest));
                    match groups.iter_mut().find(|(own, _)| *own == name) {
                        Some((_, group)) => group.push(deployment),
                        None => groups.push((name, vec![deployment])),
                    }
                }
                Err(reason) => self.notes.push(format!("{name}: the whole entry, since {reason}")),
            }
        }
        groups
    }

    /// Like servers become one upstream, and unlike ones the arms of a split.
    fn add_group(&mut self, name: &str, deployments: &[Deployment]) {
        let first = &deployments[0];
        let with_urls = |deployment: &Deployment, urls: Value| {
            let mut table = deployment.table.clone();
            table.get_mut("upstream").and_then(Value::as_table_mut).map(|upstream| upstream.insert("url".into(), urls));
            Value::from(table)
        };
        let mut tables = Table::new();
        if deployments.iter().all(|own| own.table == first.table && own.weight == first.weight) {
            let mut urls = Vec::from_iter(deployments.iter().map(|own| own.url.clone()));
            urls.dedup();
            tables.insert(
                name.into(),
                with_urls(first, if urls.len() == 1 { urls.remove(0).into() } else { urls.into() }),
            );
        } else {
            let largest = deployments.iter().filter_map(|own| own.weight).fold(f64::MIN_POSITIVE, f64::max);
            let are_whole =
                deployments.iter().filter_map(|own| own.weight).all(|weight| weight.fract() == 0.0 && weight <= 1e4);
            let mut split = Table::new();
            for (number, own) in (1..).zip(deployments) {
                let weight =
                    own.weight.map_or(1.0, |weight| if are_whole { weight } else { (weight / largest * 1e3).ceil() });
                split.insert(format!("{name}-{number}"), (weight as i64).into());
                tables.insert(format!("{name}-{number}"), with_urls(own, own.url.clone().into()));
            }
            tables.insert(name.into(), Table::from_iter([("split".to_owned(), split.into())]).into());
        }
        let arms = Vec::from_iter(
            tables.iter().filter(|(_, table)| table.get("upstream").is_some()).map(|(arm, _)| arm.clone()),
        );
        let is_taken = tables.keys().any(|own| self.models.contains_key(own));
        if is_taken {
            self.notes.push(format!("{name}: the whole entry, since another has its name or that of one of its arms"));
        } else if self.change(&format!("{name}: the whole entry"), |models| models.extend(tables)) {
            self.arms.insert(name.into(), arms);
        }
    }

    fn add_alias(&mut self, alias: &str, target: &str) {
        if !self.arms.contains_key(target) {
            return self.notes.push(format!("the alias {alias}, since `{target}` was not imported"));
        }
        self.change(&format!("the alias {alias}"), |models| {
            let aliases =
                models[target].as_table_mut().map(|model| model.entry("aliases").or_insert(Value::Array(Vec::new())));
            aliases.and_then(Value::as_array_mut).into_iter().for_each(|aliases| aliases.push(alias.into()));
        });
    }

    /// A model has one fallback, which cannot be a split.
    fn add_fallbacks(&mut self, name: &str, targets: &[serde_json::Value]) {
        let Some(arms) = self.arms.get(name).cloned() else {
            return self.notes.push(format!("the fallbacks of {name}, which was not imported"));
        };
        for target in targets.iter().map(|target| target.as_str().unwrap_or_default()) {
            let what = format!("the fallback from {name} to {target}");
            match self.arms.get(target).map(|own| own[0].clone()) {
                None => self.notes.push(format!("{what}, which was not imported")),
                Some(_) if self.models[&arms[0]].get("fallback").is_some() => {
                    self.notes.push(format!("{what}, since a model has one fallback; that one can have its own"))
                }
                Some(fallback) => {
                    let set = |model: &mut Value| {
                        model.as_table_mut().map(|model| model.insert("fallback".into(), fallback.clone().into()))
                    };
                    self.change(&what, |models| arms.iter().for_each(|arm| _ = set(&mut models[arm])));
                }
            }
        }
    }

    /// Keeps the change only if the registry would take it.
    fn change(&mut self, what: &str, edit: impl FnOnce(&mut Table)) -> bool {
        let mut models = self.models.clone();
        edit(&mut models);
        let text = Table::from_iter([("models".to_owned(), models.clone().into())]).to_string();
        let checked = Registry::parse(&text, Path::new("models.toml"));
        match &checked {
            Ok(_) => self.models = models,
            Err(error) => self.notes.push(format!("{what}, which aloft refuses: {}", error.problem.message)),
        }
        checked.is_ok()
    }
}
