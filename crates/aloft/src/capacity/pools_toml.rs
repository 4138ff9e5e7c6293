//! A plan's pools, as tables that can be added to the registry of a running gateway.

use aloft_capacity::plan::Holding;
use aloft_registry::Registry;
use aloft_types::{Named, Tier};
use serde_json::json;

/// `model` is the one that they are for, where each of several has a plan. Only the `first` plan has what all of them need.
pub fn write(pools: &[Holding], model: Option<&str>, registry: &Registry, is_first: bool) -> String {
    let mut text = String::new();
    // A file with no [pools] has this one, and a running gateway cannot let it go.
    if is_first && !registry.models.is_empty() && !registry.entries.has_table("pools") {
        text += "\n[pools.local]\n";
    }
    let mut names = Vec::new();
    for pool in pools {
        let suffix =
            model.map(|model| format!("-{}", model.replace(|letter: char| !letter.is_ascii_alphanumeric(), "-")));
        let mut name = format!("{}{}", pool.name, suffix.unwrap_or_default());
        // A pool cannot change its provider while it runs.
        while registry.pools.iter().any(|known| known.name == name) {
            name += "-planned";
        }
        text += &table(&name, pool);
        names.push(name);
    }
    if let Some(model) = model {
        text += &format!("\n# In the table of the model {}, set: pools = {}\n", json!(model), json!(names));
    }
    text
}

fn table(name: &str, pool: &Holding) -> String {
    let Holding { tier, hourly_usd, min_machines, max_machines, idle_timeout_seconds, .. } = pool;
    let is_bare = name.chars().all(|letter| letter.is_ascii_alphanumeric() || "-_".contains(letter));
    let head = format!(
        "\n[pools.{}]\ntier = \"{tier}\"\nhourly_usd = {}\n",
        if is_bare { name.into() } else { json!(name).to_string() },
        (hourly_usd * 1e4).round() / 1e4
    );
    if *tier == Tier::Reserved.name() {
        return format!("{head}provider = \"manual\"\nmax_machines = {max_machines}\n");
    }
    format!(
        "{head}provider = \"command\"\nmin_machines = {min_machines}\nmax_machines = {max_machines}\nidle_timeout = \"{}s\"\n\
         command = {{ launch = \"./provider.py launch\", list = \"./provider.py list\", terminate = \"./provider.py terminate\" }}\n",
        idle_timeout_seconds.ceil().max(1.0)
    )
}
