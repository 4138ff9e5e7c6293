//! Checks the shape of the code: the edges between crates, the gateway's layers, and that no files import in a circle.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use syn::buffer::{Cursor, TokenBuffer};
use syn::visit::{self, Visit};
use syn::{Attribute, Item, UseTree, Visibility};

/// Each crate, and the aloft crates that it may depend on. Dev-dependencies are free.
const CRATE_EDGES: &[(&str, &str)] = &[
    ("types", ""),
    ("checkpoint", "types"),
    ("grammar", "types"),
    ("kernels", "types"),
    ("ledger", "types"),
    ("link", "types"),
    ("policy", "types"),
    ("registry", "types"),
    ("sampler", "types"),
    ("scheduler", "types"),
    ("text", "types"),
    ("wire", "types"),
    ("engine", "types grammar sampler scheduler"),
    ("models", "types checkpoint kernels sampler"),
    ("managed", "types link"),
    ("worker", "types engine grammar link managed"),
    ("verify", "types engine text"),
    ("fleet", "types checkpoint ledger policy registry wire"),
    ("providers", "types fleet link registry"),
    ("gateway", "types checkpoint fleet grammar ledger link policy registry text wire"),
    ("capacity", "types link policy registry scheduler wire"),
    (
        "aloft",
        "types capacity checkpoint engine fleet gateway kernels ledger link managed models providers registry text verify wire \
         worker",
    ),
    ("emulator", "kernels"),
    ("testkit", "types checkpoint"),
];

/// Who may depend on a crate, or on any crate whose name continues it, as `candle-nn` continues `candle`.
const RESTRICTED: &[(&str, Users)] = &[
    ("tokio", Users::AllBut("types policy scheduler engine")),
    ("candle", Users::Only("checkpoint kernels models emulator")),
    ("axum", Users::Only("gateway")),
    ("kube", Users::Only("providers")),
    ("k8s", Users::Only("providers")),
    ("aws", Users::Only("providers")),
    ("aloft-providers", Users::Only("aloft")),
    ("aloft-testkit", Users::Only("")),
    ("aloft-emulator", Users::Only("")),
];

/// The gateway's top-level modules. Each may use only those after it.
const GATEWAY_LAYERS: &str = "http admin batches pipeline storage catalog backend workers cache metering accounts resources stream \
    telemetry tasks ids";

enum Users {
    Only(&'static str),
    AllBut(&'static str),
}

#[test]
fn crates_depend_only_on_what_they_may() {
    let mut problems = Vec::new();
    for (name, folder) in crates() {
        let Some((_, allowed)) = CRATE_EDGES.iter().find(|(listed, _)| *listed == name) else {
            problems.push(format!("{name} is missing from CRATE_EDGES"));
            continue;
        };
        for dependency in dependencies(&folder) {
            let is_unlisted = dependency.strip_prefix("aloft-").is_some_and(|other| !has_word(allowed, other));
            if is_unlisted || is_restricted(&name, &dependency) {
                problems.push(format!("{name} may not depend on {dependency}"));
            }
        }
    }
    assert_none(&problems);
}

#[test]
fn each_layer_of_the_gateway_uses_only_those_below_it() {
    let layer = |file: &str| file.split(['/', '.']).next().unwrap().to_owned();
    let depth = |file: &str| ["lib"].into_iter().chain(GATEWAY_LAYERS.split(' ')).position(|name| name == layer(file));
    let mut problems = Vec::new();
    for (file, imports) in import_graph(&crates()["gateway"].join("src")) {
        if depth(&file).is_none() {
            problems.push(format!("{file}: {} is missing from GATEWAY_LAYERS", layer(&file)));
        }
        for import in imports.iter().filter(|import| depth(import).is_some() && depth(import) < depth(&file)) {
            problems.push(format!("{file} uses {import}, which is in a layer above it"));
        }
    }
    assert_none(&problems);
}

#[test]
fn no_files_import_each_other_in_a_circle() {
    let mut problems = Vec::new();
    for (name, folder) in crates() {
        for circle in circles(&import_graph(&folder.join("src"))) {
            problems.push(format!("{name}: {circle}"));
        }
    }
    assert_none(&problems);
}

#[test]
fn a_planted_circle_is_found() {
    let circles_with = |last_file: &str| {
        let source = tempfile::tempdir().unwrap();
        fs::create_dir(source.path().join("b")).unwrap();
        for (file, text) in [
            ("lib.rs", "mod a; mod b; pub use a::A;"),
            ("a.rs", "use crate::b::B; pub struct A(B);"),
            ("b/mod.rs", "mod c; pub struct B(c::C);"),
            ("b/c.rs", &format!("pub struct C; {last_file}")),
        ] {
            fs::write(source.path().join(file), text).unwrap();
        }
        circles(&import_graph(source.path()))
    };
    for planted in [
        "use crate::A;",
        "use crate::{a::{A as Renamed}};",
        "use crate::a::{self}; fn f(_: a::A) {}",
        "use crate::*; fn f(_: A) {}",
        "fn f(_: super::super::a::A) {}",
        "fn f() { assert!(crate::A::is_ready()); }",
    ] {
        assert_eq!(circles_with(planted), ["a.rs -> b/mod.rs -> b/c.rs -> a.rs"], "{planted}");
    }
    for harmless in ["", "pub use crate::A;", "#[cfg(test)] mod tests { use crate::A; }", "use other::A;"] {
        assert_none(&circles_with(harmless));
    }
}

#[track_caller]
fn assert_none(problems: &[String]) {
    assert!(problems.is_empty(), "\n{}\n", problems.join("\n"));
}

fn has_word(words: &str, word: &str) -> bool {
    words.split_whitespace().any(|listed| listed == word)
}

/// The folder of each crate, by the folder's name.
fn crates() -> BTreeMap<String, PathBuf> {
    let entries = fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("..")).unwrap().map(Result::unwrap);
    let folders = entries.filter(|entry| entry.path().join("Cargo.toml").exists());
    folders.map(|entry| (entry.file_name().into_string().unwrap(), entry.path())).collect()
}

/// A crate's normal dependencies, on any target.
fn dependencies(folder: &Path) -> Vec<String> {
    let manifest: toml::Value = toml::from_str(&fs::read_to_string(folder.join("Cargo.toml")).unwrap()).unwrap();
    let mut sections = vec![&manifest];
    if let Some(targets) = manifest.get("target").and_then(toml::Value::as_table) {
        sections.extend(targets.values());
    }
    let tables = sections.into_iter().filter_map(|section| section.get("dependencies")?.as_table());
    tables.flat_map(|table| table.keys().cloned()).collect()
}

fn is_restricted(user: &str, dependency: &str) -> bool {
    let is_in = |family: &str| dependency == family || dependency.starts_with(&format!("{family}-"));
    RESTRICTED.iter().filter(|(family, _)| is_in(family)).any(|(_, users)| match users {
        Users::Only(names) => !has_word(names, user),
        Users::AllBut(names) => has_word(names, user),
    })
}

/// For each file of a crate, the other files that define what it uses. Names are relative to `src`.
type ImportGraph = BTreeMap<String, BTreeSet<String>>;

fn import_graph(source: &Path) -> ImportGraph {
    let root = if source.join("lib.rs").exists() { "lib.rs" } else { "main.rs" };
    let mut tree = ModuleTree { source: source.to_owned(), modules: Vec::new() };
    tree.add(None, root, "", &parse(&source.join(root)));

    let mut graph = ImportGraph::new();
    for (id, module) in tree.modules.iter().enumerate() {
        let imports = graph.entry(module.file.clone()).or_default();
        for path in &module.uses {
            if let Some(Target::ItemIn(owner)) = tree.resolve(id, path, 0)
                && tree.modules[owner].file != module.file
            {
                imports.insert(tree.modules[owner].file.clone());
            }
        }
    }
    graph
}

/// One circle for each edge that leads back, in a depth-first walk.
fn circles(graph: &ImportGraph) -> Vec<String> {
    fn walk<'a>(graph: &'a ImportGraph, trail: &[&'a str], seen: &mut BTreeSet<&'a str>, found: &mut Vec<String>) {
        let (file, before) = trail.split_last().unwrap();
        if let Some(start) = before.iter().position(|earlier| earlier == file) {
            found.push(trail[start..].join(" -> "));
        } else if seen.insert(file) {
            for import in &graph[*file] {
                walk(graph, &[trail, &[import]].concat(), seen, found);
            }
        }
    }
    let mut seen = BTreeSet::new();
    let mut found = Vec::new();
    for file in graph.keys() {
        walk(graph, &[file], &mut seen, &mut found);
    }
    found
}

fn parse(file: &Path) -> Vec<Item> {
    let text = fs::read_to_string(file).unwrap_or_else(|error| panic!("{}: {error}", file.display()));
    syn::parse_file(&text).unwrap_or_else(|error| panic!("{}: {error}", file.display())).items
}

type ModuleId = usize;
type Segments = Vec<String>;

const ROOT: ModuleId = 0;
/// Ends the lookup of a name that stands for itself, as in `use anyhow::anyhow`.
const MAX_HOPS: usize = 12;

struct ModuleTree {
    source: PathBuf,
    modules: Vec<Module>,
}

#[derive(Default)]
struct Module {
    file: String,
    parent: Option<ModuleId>,
    children: BTreeMap<String, ModuleId>,
    defined: BTreeSet<String>,
    /// The names that `use` items bind, whether or not they re-export.
    bound: BTreeMap<String, Segments>,
    globs: Vec<Segments>,
    /// Every path in the module, but for those of re-exports.
    uses: BTreeSet<Segments>,
}

enum Target {
    Module(ModuleId),
    ItemIn(ModuleId),
}

impl ModuleTree {
    /// Adds a module and all below it. The files of its children are in `folder`.
    fn add(&mut self, parent: Option<ModuleId>, file: &str, folder: &str, items: &[Item]) -> ModuleId {
        let id = self.modules.len();
        self.modules.push(Module { file: file.to_owned(), parent, ..Module::default() });
        for item in items {
            let Item::Mod(child) = item else {
                self.modules[id].define(item);
                self.modules[id].visit_item(item);
                continue;
            };
            if child.attrs.iter().any(is_cfg_test) {
                continue;
            }
            let name = child.ident.to_string();
            let child_folder = format!("{folder}{name}/");
            let child_id = if let Some((_, items)) = &child.content {
                self.add(Some(id), file, &child_folder, items)
            } else {
                let flat = format!("{folder}{name}.rs");
                let file = if self.source.join(&flat).exists() { flat } else { format!("{child_folder}mod.rs") };
                self.add(Some(id), &file, &child_folder, &parse(&self.source.join(&file)))
            };
            self.modules[id].children.insert(name, child_id);
        }
        id
    }

    /// What `path` means in the module `from`, after following re-exports. `None` if that is outside the crate.
    fn resolve(&self, from: ModuleId, path: &[String], hops: usize) -> Option<Target> {
        if hops > MAX_HOPS {
            return None;
        }
        let mut at = from;
        for (index, name) in path.iter().enumerate() {
            let module = &self.modules[at];
            // A function may have its module's name, and only the module can have more after it.
            let has_more = index + 1 < path.len();
            let target = match (name.as_str(), module.children.get(name), module.bound.get(name)) {
                ("crate", ..) => Target::Module(ROOT),
                ("self", ..) => Target::Module(at),
                ("super", ..) => Target::Module(module.parent?),
                (_, Some(child), _) if has_more => Target::Module(*child),
                _ if module.defined.contains(name) => Target::ItemIn(at),
                (_, _, Some(original)) => self.resolve(at, original, hops + 1)?,
                (_, Some(child), _) => Target::Module(*child),
                _ => match self.find_in_globs(at, name, hops) {
                    Some(target) => target,
                    // A macro defined it, unless it is an exported macro, which is at the root wherever it was defined.
                    None if index > 0 && at != ROOT => Target::ItemIn(at),
                    None => return None,
                },
            };
            match target {
                Target::Module(next) => at = next,
                item => return Some(item),
            }
        }
        Some(Target::Module(at))
    }

    fn find_in_globs(&self, at: ModuleId, name: &str, hops: usize) -> Option<Target> {
        // A glob whose path starts with this very name cannot be where the name comes from.
        let mut globs = self.modules[at].globs.iter().filter(|glob| glob[0] != name);
        globs.find_map(|glob| match self.resolve(at, glob, hops + 1)? {
            Target::Module(source) => self.resolve(source, &[name.to_owned()], hops + 1),
            Target::ItemIn(_) => None,
        })
    }
}

fn is_cfg_test(attribute: &Attribute) -> bool {
    attribute.path().is_ident("cfg") && attribute.parse_args::<syn::Ident>().is_ok_and(|condition| condition == "test")
}

impl Module {
    fn define(&mut self, item: &Item) {
        let name = match item {
            Item::Const(item) => &item.ident,
            Item::Enum(item) => &item.ident,
            Item::Fn(item) => &item.sig.ident,
            Item::Macro(syn::ItemMacro { ident: Some(name), .. }) => name,
            Item::Static(item) => &item.ident,
            Item::Struct(item) => &item.ident,
            Item::Trait(item) => &item.ident,
            Item::Type(item) => &item.ident,
            Item::Union(item) => &item.ident,
            _ => return,
        };
        self.defined.insert(name.to_string());
    }

    fn add_use(&mut self, prefix: &[String], tree: &UseTree, is_reexport: bool) {
        let joined = |last: &syn::Ident| [prefix, &[last.to_string()]].concat();
        let (name, path) = match tree {
            UseTree::Path(tree) => return self.add_use(&joined(&tree.ident), &tree.tree, is_reexport),
            UseTree::Glob(_) => return self.globs.push(prefix.to_vec()),
            UseTree::Group(group) => {
                for tree in &group.items {
                    self.add_use(prefix, tree, is_reexport);
                }
                return;
            }
            UseTree::Name(tree) if tree.ident == "self" => (prefix.last().unwrap().clone(), joined(&tree.ident)),
            UseTree::Name(tree) => (tree.ident.to_string(), joined(&tree.ident)),
            UseTree::Rename(tree) => (tree.rename.to_string(), joined(&tree.ident)),
        };
        if !is_reexport {
            self.uses.insert(path.clone());
        }
        self.bound.insert(name, path);
    }

    /// Finds the paths among a macro's tokens: names joined by `::`, which do not follow a dot.
    fn add_tokens(&mut self, mut cursor: Cursor) {
        while let Some((token, mut rest)) = cursor.token_tree() {
            if let Some((inside, ..)) = cursor.any_group() {
                self.add_tokens(inside);
            } else if cursor.ident().is_some() {
                let mut path = vec![token.to_string()];
                while let Some((name, after)) = skip(rest, ':').and_then(|rest| skip(rest, ':')?.ident()) {
                    path.push(name.to_string());
                    rest = after;
                }
                self.uses.insert(path);
            } else if let Some(after) =
                skip(cursor, '.').and_then(|rest| skip(rest, '.').or_else(|| Some(rest.ident()?.1)))
            {
                rest = after;
            }
            cursor = rest;
        }
    }
}

/// What follows `punctuation`, if it comes next.
fn skip(cursor: Cursor<'_>, punctuation: char) -> Option<Cursor<'_>> {
    let (next, rest) = cursor.punct()?;
    (next.as_char() == punctuation).then_some(rest)
}

impl Visit<'_> for Module {
    fn visit_item_use(&mut self, item: &syn::ItemUse) {
        self.add_use(&[], &item.tree, !matches!(item.vis, Visibility::Inherited));
    }

    fn visit_path(&mut self, path: &syn::Path) {
        self.uses.insert(path.segments.iter().map(|segment| segment.ident.to_string()).collect());
        visit::visit_path(self, path);
    }

    fn visit_macro(&mut self, invocation: &syn::Macro) {
        self.visit_path(&invocation.path);
        self.add_tokens(TokenBuffer::new2(invocation.tokens.clone()).begin());
    }
}
